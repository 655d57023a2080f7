//! One training step: outputs, losses, every gradient and the running statistics.

use crate::support::*;
use cover_models::fusion::{Batch, Fusion};
use cover_protocol::modality::ModalityMask;
use nn::Backend;
use nn::Module;
use nn::context::ForwardCtx;
use nn::parameters::{StateDict, Weights};
use nn::rng::RngKey;
use serde_json::{Value, json};

/// Loads a case's model, weights and batch. `more` overrides its settings.
pub fn load(
    backend: &Backend,
    folder: &std::path::Path,
    name: &str,
    more: &Value,
) -> (Fusion, Weights, Batch) {
    let common = json(&folder.join("cases.json"));
    let case = &common["cases"][name];
    let model = model(backend, &common, &[case, more]);
    let mut state_dict = tensors(&folder.join("weights.safetensors"));
    if model.gates.is_some() {
        state_dict.extend(tensors(&folder.join("gate_weights.safetensors")));
    }
    let data = tensors(&folder.join("batch.safetensors"));
    let values = |name: &str| data[name].1.clone();
    let batch = Batch {
        features: features(backend, &data),
        masks: to_masks(&values(case["mask"].as_str().unwrap())),
        labels: values("y"),
        unimodal: ["y_t", "y_a", "y_v"].map(values).concat(),
        weights: if case["use_sample_weight"] == true {
            values("sample_weight")
        } else {
            vec![1.0; values("y").len()]
        },
    };
    let weights = model.load_state_dict(state_dict).unwrap();
    (model, weights, batch)
}

/// Checks every stored case of one backbone.
pub fn cases(backend: &Backend, backbone: &str) {
    let folder = golden("step").join(backbone);
    for (name, case) in json(&folder.join("cases.json"))["cases"]
        .as_object()
        .unwrap()
    {
        // Without dropout, sharing tokens must change nothing.
        for share in [true, false]
            .into_iter()
            .filter(|&share| share || name == "cover")
        {
            let (model, weights, batch) =
                load(backend, &folder, name, &json!({ "share_views": share }));
            check(
                name,
                case,
                &tensors(&folder.join(format!("{name}.safetensors"))),
                &model,
                &weights,
                &batch,
            );
        }
    }
}

fn check(
    name: &str,
    case: &Value,
    expected: &StateDict,
    model: &Fusion,
    weights: &Weights,
    batch: &Batch,
) {
    let backend = &model.backend;
    let ctx = ForwardCtx::training(backend, &model.layout, &weights.parameters, RngKey::new(0));
    let (projected, buffers) = model.project(&ctx, &weights.buffers, &batch.features);
    let losses = model.losses(&ctx, &projected, batch, number(&case["gate_scale"]));

    let outputs = expected
        .keys()
        .filter(|name| !name.contains('.') && *name != "fusion");
    for output in outputs {
        let (_, actual) = losses
            .outputs
            .iter()
            .find(|(own, _)| own == output)
            .unwrap();
        let mut actual = backend.read(actual.clone()).unwrap();
        let mut values = expected[output].1.clone();
        if output == "y_views" && model.gates.is_none() {
            // The view of a missing modality is run only where the gate reads it.
            let samples = batch.masks.len();
            let run = |i: usize| {
                batch.masks[i % samples].to_array()[i / samples]
                    || (i < samples && model.settings.tau.is_some())
            };
            [actual, values] = [actual, values]
                .map(|all| (0..all.len()).filter(|&i| run(i)).map(|i| all[i]).collect());
        }
        let tolerance = match output.as_str() {
            "gate_weights" => 0.0,
            "gate_logits" => STATES,
            _ => PREDICTIONS,
        };
        assert_close(&format!("{name} {output}"), &actual, &values, tolerance);
    }
    assert_tensor(
        backend,
        expected,
        "fusion",
        losses.fusion.swap_dims(0, 1),
        STATES,
    );

    assert_eq!(losses.terms.len(), case["loss"].as_object().unwrap().len());
    for (part, actual) in &losses.terms {
        assert_close(
            &format!("{name} {part}"),
            &backend.read(actual.clone()).unwrap(),
            &numbers(&case["loss"][part]),
            PREDICTIONS,
        );
    }
    for (buffer, (_, actual)) in model.buffers.unflatten(&backend.read(buffers).unwrap()) {
        assert_close(
            &buffer,
            &actual,
            &expected[&format!("after.{buffer}")].1,
            PREDICTIONS,
        );
    }
    let gradient = backend
        .read(ctx.backward(losses.terms.last().unwrap().1.clone()))
        .unwrap();
    let mut gradients = [model.layout.unflatten(&gradient), under(expected, "grad.")];
    if name.ends_with("_singular") {
        // In the singular cases the gradient's norm is in the millions. Gradients that are zero in
        // exact arithmetic are then rounding noise on both sides, so they are not compared.
        let noise = |name: &str| {
            name.starts_with("proj.") && (name.ends_with(".0.bias") || name.ends_with(".4.bias"))
        };
        for state_dict in gradients.iter_mut() {
            state_dict.retain(|name, _| !noise(name));
        }
    }
    assert_gradients(name, &gradients[0], &gradients[1]);
}

/// With `norm_over = "observed"`, hidden features do not affect a step. By default they do.
pub fn hidden_features(backend: &Backend) {
    let step = |norm_over: &str, masks: &[ModalityMask], shift: f32| {
        let more = json!({ "norm_over": norm_over });
        let (model, weights, mut batch) = load(backend, &golden("step/qwen3"), "cover", &more);
        batch.masks = masks
            .iter()
            .copied()
            .cycle()
            .take(batch.masks.len())
            .collect();
        for (j, features) in batch.features.iter_mut().enumerate() {
            let rows = features.dims()[0];
            let hidden = |row: usize| !batch.masks[row / model.sequences.frames].to_array()[j];
            let shifts = (0..rows).map(|row| shift * f32::from(hidden(row)));
            *features = features.clone() + backend.matrix(shifts.collect(), [rows, 1]);
        }
        let step = model.step(&weights, &batch, 1.0, RngKey::new(0));
        [step.gradient, step.buffers, weights.buffers].map(|x| backend.read(x).unwrap())
    };
    let gap = |a: &[f32], b: &[f32]| {
        a.iter()
            .zip(b)
            .fold(0.0_f32, |gap, (a, b)| (a - b).abs().max(gap))
    };
    let [plain, shifted] = [0.0, 3.0].map(|shift| step("all", &ModalityMask::PATTERNS, shift));
    assert!(gap(&plain[0], &shifted[0]) > 1e-2 && gap(&plain[1], &shifted[1]) > 1e-2);
    let [plain, shifted] = [0.0, 3.0].map(|shift| step("observed", &ModalityMask::PATTERNS, shift));
    assert_close("gradient", &shifted[0], &plain[0], 2e-5);
    assert_close("statistics", &shifted[1], &plain[1], 1e-5);

    let [all, observed] = ["all", "observed"].map(|over| step(over, &[ModalityMask::TAV], 0.0));
    assert_close("gradient of complete samples", &observed[0], &all[0], 2e-5);
    assert_close("their statistics", &observed[1], &all[1], 1e-5);

    // The statistics are those of text, audio and visual, in thirds.
    let [gradient, after, before] = step("observed", &[ModalityMask::T], 3.0);
    let third = after.len() / 3;
    assert!(gradient.iter().all(|value| value.is_finite()) && gap(&after, &before) > 1e-2);
    assert_close("unseen modalities", &after[third..], &before[third..], 1e-5);
}
