//! MulT against the vectors of the MMSA toolkit.

use crate::support::*;
use cover_models::baselines::Model;
use cover_models::baselines::mult::Mult;
use nn::Backend;
use nn::Module;
use serde_json::{Value, json};

pub const VALUES: Tolerance = |_, largest| 1e-4 * largest.max(1.0);
pub const GRADIENTS: Tolerance = |_, largest| 1e-3 * largest;

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({ "width": 12, "heads": 3, "levels": 2, "kernel_t": 5, "kernel_a": 1, "kernel_v": 3 })
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "mult");
    let (model, weights) = case.model(settings("mult", &[&tiny()]), Mult::new);
    case.assert_predictions("eval.pred", &model, &weights, 0, VALUES);

    let ctx = model.eval_ctx(&weights);
    let network = &model.method.network;
    let batch = case.blind();
    let samples = batch.size();
    let cross_modal = &network.cross_modal;
    let projected = cross_modal.project_masked(&ctx, &batch);
    let [text, audio, _] = projected.clone();
    case.assert("eval.proj_l", text.clone(), VALUES);
    for (layers, name) in ["eval.a_with_l.input", "eval.a_with_l.layer0"]
        .into_iter()
        .enumerate()
    {
        let encoder = &cross_modal.encoders[1][0];
        let keys_values = encoder.keys_values(&ctx, text.clone(), samples);
        let state = encoder.cross_state(&ctx, audio.clone(), &keys_values[..layers], samples);
        case.assert(name, state, VALUES);
    }
    let crossed = cross_modal.forward(&ctx, &projected, samples);
    case.assert("eval.l_with_a", crossed[0].clone().narrow(1, 0, 12), VALUES);
    case.assert("eval.a_with_l", crossed[1].clone().narrow(1, 0, 12), VALUES);
    case.assert(
        "eval.v_mem",
        network.self_encoders[2].forward(&ctx, crossed[2].clone(), samples),
        VALUES,
    );
    case.assert("eval.fused", network.pool(&ctx, crossed, samples), VALUES);
}

fn step(backend: &Backend) {
    let case = Case::open(backend, "mult");
    for (prefix, positions) in [("", true), ("nopos.", false)] {
        let settings = settings("mult", &[&tiny(), &json!({ "positions": positions })]);
        let (model, weights) = case.model(settings, Mult::new);
        case.assert_predictions(&format!("{prefix}eval.pred"), &model, &weights, 0, VALUES);
        case.assert_step(
            prefix,
            (&model, &weights),
            0,
            &case.blind(),
            [VALUES, GRADIENTS],
        );
    }
}

fn trajectory(backend: &Backend) {
    let case = Case::open(backend, "mult");
    let optimiser = json!({ "lr": 1e-3, "accumulate": 3, "grad_clip": 0.1 });
    let (model, weights) = case.model(settings("mult", &[&tiny(), &optimiser]), Mult::new);
    case.assert_trajectory("", &model, &weights);
}

/// The parameter counts of a method's presets for MOSI, MOSEI, CH-SIMS and CH-SIMSv2.
pub fn parameters(method: &str, hidden_features: &str) -> [usize; 4] {
    let corpora = [
        ("mosi", [768, 5, 20]),
        ("mosei", [768, 74, 35]),
        ("sims", [768, 33, 709]),
        ("simsv2", [768, 25, 177]),
    ];
    corpora.map(|(corpus, dims)| {
        let preset = json!(
            cover_protocol::baselines::find(method)
                .unwrap()
                .preset(corpus)
        );
        let settings = settings(
            method,
            &[&preset, &json!({ "hidden_features": hidden_features })],
        );
        let layout = Model::new(&Backend::cpu(), &settings, 50, dims, 3.0)
            .unwrap()
            .spec
            .layout;
        let tensors = layout.unflatten(&vec![0.0; layout.numel()]);
        tensors.values().map(|(_, values)| values.len()).sum()
    })
}

#[test]
fn the_presets_have_upstreams_sizes() {
    assert_eq!(
        parameters("mult", "never"),
        [2_571_551, 982_951, 1_870_701, 985_141]
    );
}

on_devices!(forward, step, trajectory);
