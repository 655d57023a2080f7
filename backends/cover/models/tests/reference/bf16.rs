//! bf16 and the tensor cores, which only CUDA has.

use crate::step::load;
use crate::support::*;
use cover_protocol::settings::Precision;
use nn::Backend;
use nn::draws::Draws;
use nn::kernels::{Group, Heads};
use nn::parameters::StateDict;
use nn::pass::Pass;
use nn::self_test;
use serde_json::json;

#[test]
#[ignore = "needs a CUDA card, or tests/cuda/run"]
fn lora_on_tensor_cores_is_the_cpus() {
    let distances =
        crate::agreement::lora_distances(&cover_models::cuda_backend(Precision::Bf16).unwrap());
    assert!(
        distances.iter().all(|&distance| distance < 0.005),
        "{distances:?}"
    );
}

#[test]
#[ignore = "needs a CUDA card, or tests/cuda/run"]
fn attention_on_tensor_cores_is_the_cpus() {
    let mut groups: Vec<Group> = Vec::new();
    for (prefix, count, own) in [
        (75, 3, 159),
        (236, 0, 0),
        (1, 2, 1),
        (128, 2, 64),
        (179, 5, 55),
    ] {
        groups.push(Group {
            start: groups.last().map_or(0, Group::end),
            prefix,
            count,
            own,
        });
    }
    for (queries, keys, width, normed) in [
        (4, 2, 128, true),
        (6, 2, 64, false),
        (2, 2, 16, true),
        (3, 1, 12, false),
    ] {
        let heads = Heads {
            queries,
            keys,
            width,
        };
        let [found, wanted] = [
            cover_models::cuda_backend(Precision::Bf16).unwrap(),
            Backend::cpu(),
        ]
        .map(|backend| {
            let outputs = self_test::decoder::attention(&backend, heads, &groups, normed, true);
            Vec::from_iter(outputs.into_iter().map(|x| backend.read(x).unwrap()))
        });
        let distances: Vec<_> = found
            .iter()
            .zip(&wanted)
            .map(|(found, wanted)| distance(found, wanted))
            .collect();
        println!("{heads:?}: output, log sums, q, k, v: {distances:.4?}");
        // A few roundings of 2⁻⁹ each.
        assert!(distances.iter().all(|&distance| distance < 0.01));
    }
}

/// `benches/precision_peer.py` writes the folder that `PEER_CASE` names.
#[test]
#[ignore = "needs a CUDA card or tests/cuda/run, and the PyTorch peer"]
fn a_step_is_within_twice_the_peers_distance_from_f32() {
    let folder = std::path::PathBuf::from(std::env::var_os("PEER_CASE").expect("PEER_CASE is set"));
    let backend = cover_models::cuda_backend(Precision::Bf16).unwrap();
    let (model, weights, batch) = load(&backend, &folder, "no_gate", &json!({}));
    let pass = Pass::training(&backend, &model.layout, &weights.trained, Draws::new(0));
    let (projected, _) = model.project(&pass, &weights.statistics, &batch.features);
    let losses = model.losses(&pass, &projected, &batch, 1.0);
    let mut ours: StateDict = losses
        .outputs
        .iter()
        .map(|(name, y)| {
            (
                format!("output.{name}"),
                (vec![], backend.read(y.clone()).unwrap()),
            )
        })
        .collect();
    ours.extend(
        model.layout.unpack(
            &backend
                .read(pass.gradient(losses.parts.last().unwrap().1.clone()))
                .unwrap(),
        ),
    );

    let [exact, peer] =
        ["f32", "bf16"].map(|name| tensors(&folder.join(format!("{name}.safetensors"))));
    let mut ratios = Vec::new();
    for part in [
        "output.y",
        "lora_A",
        "lora_B",
        "special",
        "proj.",
        "regressor",
    ] {
        let values = |named: &StateDict| {
            exact
                .keys()
                .filter(|name| name.contains(part))
                .flat_map(|name| named[name].1.clone())
                .collect::<Vec<_>>()
        };
        let [ours, peer] = [&ours, &peer].map(|named| distance(&values(named), &values(&exact)));
        println!(
            "{part:10} orch {ours:.2e}  PyTorch {peer:.2e}  ratio {:.2}",
            ours / peer
        );
        ratios.push(ours / peer);
    }
    assert!(ratios.iter().all(|&ratio| ratio <= 2.0));
}
