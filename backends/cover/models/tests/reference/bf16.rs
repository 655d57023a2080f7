//! Tests of bf16 and the tensor cores, which only CUDA has.

use crate::step::load;
use crate::support::*;
use cover_protocol::settings::Precision;
use nn::Backend;
use nn::context::ForwardCtx;
use nn::kernels::{Heads, PrefixGroup};
use nn::parameters::StateDict;
use nn::rng::RngKey;
use nn::self_test;
use serde_json::json;

#[test]
#[ignore = "needs a CUDA GPU, or tests/cuda/run"]
fn lora_on_tensor_cores_is_the_cpus() {
    let distances =
        crate::agreement::lora_distances(&cover_models::cuda_backend(Precision::Bf16).unwrap());
    assert!(
        distances.iter().all(|&distance| distance < 0.005),
        "{distances:?}"
    );
}

#[test]
#[ignore = "needs a CUDA GPU, or tests/cuda/run"]
fn attention_on_tensor_cores_is_the_cpus() {
    let mut groups: Vec<PrefixGroup> = Vec::new();
    for (prefix, count, suffix) in [
        (75, 3, 159),
        (236, 0, 0),
        (1, 2, 1),
        (128, 2, 64),
        (179, 5, 55),
    ] {
        groups.push(PrefixGroup {
            start: groups.last().map_or(0, PrefixGroup::end),
            prefix,
            count,
            suffix,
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
        let [actual, expected] = [
            cover_models::cuda_backend(Precision::Bf16).unwrap(),
            Backend::cpu(),
        ]
        .map(|backend| {
            let outputs = self_test::decoder::attention(&backend, heads, &groups, normed, true);
            Vec::from_iter(outputs.into_iter().map(|x| backend.read(x).unwrap()))
        });
        let distances: Vec<_> = actual
            .iter()
            .zip(&expected)
            .map(|(actual, expected)| distance(actual, expected))
            .collect();
        println!("{heads:?}: output, log sums, q, k, v: {distances:.4?}");
        // A few roundings of 2⁻⁹ each.
        assert!(distances.iter().all(|&distance| distance < 0.01));
    }
}

/// `benches/precision_peer.py` writes the folder that `PEER_CASE` names.
#[test]
#[ignore = "needs a CUDA GPU or tests/cuda/run, and the PyTorch peer"]
fn a_step_is_within_twice_the_peers_distance_from_f32() {
    let folder = std::path::PathBuf::from(std::env::var_os("PEER_CASE").expect("PEER_CASE is set"));
    let backend = cover_models::cuda_backend(Precision::Bf16).unwrap();
    let (model, weights, batch) = load(&backend, &folder, "no_gate", &json!({}));
    let ctx = ForwardCtx::training(&backend, &model.layout, &weights.parameters, RngKey::new(0));
    let (projected, _) = model.project(&ctx, &weights.buffers, &batch.features);
    let losses = model.losses(&ctx, &projected, &batch, 1.0);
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
        model.layout.unflatten(
            &backend
                .read(ctx.backward(losses.terms.last().unwrap().1.clone()))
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
        let values = |state_dict: &StateDict| {
            exact
                .keys()
                .filter(|name| name.contains(part))
                .flat_map(|name| state_dict[name].1.clone())
                .collect::<Vec<_>>()
        };
        let [ours, peer] =
            [&ours, &peer].map(|state_dict| distance(&values(state_dict), &values(&exact)));
        println!(
            "{part:10} orch {ours:.2e}  PyTorch {peer:.2e}  ratio {:.2}",
            ours / peer
        );
        ratios.push(ours / peer);
    }
    assert!(ratios.iter().all(|&ratio| ratio <= 2.0));
}
