//! Evaluation mode.

use crate::support::*;
use burn::tensor::DType;
use cover_models::backbone::{self, prompt};
use cover_models::fusion::{Fusion, Projected, View};
use cover_protocol::pattern::{Key, Modality};
use cover_protocol::settings::Steering;
use nn::Backend;
use nn::Module;
use nn::kernels::RowMix;
use nn::parameters::{StateDict, Weights};
use serde_json::Value;

struct Case {
    description: Value,
    model: Fusion,
    weights: Weights,
    vectors: StateDict,
    projected: Projected,
}

impl Case {
    fn load(backend: &Backend, name: &str) -> Self {
        let folder = golden("forward").join(name);
        let description = json(&folder.join("case.json"));
        let model = model(backend, &description, &[]);
        let weights = model
            .load_state_dict(tensors(&folder.join("weights.safetensors")))
            .unwrap();
        let vectors = tensors(&folder.join("vectors.safetensors"));
        let (projected, _) = model.project(
            &model.evaluation(&weights),
            &weights.statistics,
            &features(backend, &vectors),
        );
        Self {
            description,
            model,
            weights,
            vectors,
            projected,
        }
    }

    /// Every sample under each of `keys`.
    fn views(&self, keys: &[Key]) -> Vec<View> {
        keys.iter()
            .flat_map(|&key| (0..self.projected.samples).map(move |sample| View::of(key, sample)))
            .collect()
    }
}

#[test]
fn prompts_have_the_authors_text_and_tokens() {
    for name in ["qwen3", "qwen2", "llama", "qwen3_deep"] {
        let folder = golden("backbones").join(name);
        let wanted = json(&folder.join("prompts.json"));
        assert_eq!(
            serde_json::json!(Key::ALL.map(prompt::text)),
            wanted["texts"]
        );
        assert_eq!(
            serde_json::json!(backbone::open(&folder).unwrap().prompts),
            wanted["ids"]
        );
    }
}

pub fn table(backend: &Backend, name: &str) {
    let case = Case::load(backend, name);
    let Case {
        model,
        vectors,
        projected,
        ..
    } = &case;
    let (pass, samples) = (model.evaluation(&case.weights), projected.samples);
    let [rows, width] = projected.table.dims();
    let frames = model.sequences.frames;
    let features =
        projected
            .table
            .clone()
            .narrow(0, rows - 3 * samples * frames, 3 * samples * frames);
    assert_tensor(
        backend,
        vectors,
        "projected",
        features
            .reshape([3, samples, frames * width])
            .swap_dims(0, 1),
        STATES,
    );

    let run = |views: Vec<View>| {
        let encoded = model.encode(
            &pass,
            projected,
            &views.into_iter().map(Some).collect::<Vec<_>>(),
        );
        let readout = model.head.readout(&pass, &encoded);
        (
            model.head.predict(&pass, &encoded, readout.clone()),
            readout,
            encoded.fusion,
        )
    };
    let (predicted, readout, fusion) = run(case.views(&Key::ALL));
    for (name, found) in [
        ("y", predicted.y),
        ("y_main", predicted.main),
        ("y_aux", predicted.auxiliary),
    ] {
        assert_tensor(backend, vectors, name, found, PREDICTIONS);
    }
    assert_tensor(backend, vectors, "readout", readout, STATES);
    assert_tensor(backend, vectors, "fusion", fusion.swap_dims(0, 1), STATES);
    let content_free = case
        .views(&Key::ALL)
        .iter()
        .map(|view| View::content_free(view.prompt))
        .collect();
    assert_tensor(backend, vectors, "y_cf", run(content_free).0.y, PREDICTIONS);

    robust_mode(&case);
    hidden_states(&case);
}

/// Through the prediction table, in two batches.
fn robust_mode(case: &Case) {
    let (model, samples, tau) = (
        &case.model,
        case.projected.samples,
        number(&case.description["tau"]),
    );
    let frames = model.sequences.frames;
    let batches = [(0, 2), (2, samples - 2)].map(|(first, count)| {
        features(&model.backend, &case.vectors).map(|x| x.narrow(0, first * frames, count * frames))
    });
    let table = model
        .predict(&case.weights, batches.into_iter(), None)
        .unwrap();
    for key in Key::PATTERNS {
        let wanted = |name: &str, rows: usize| {
            &case.vectors[name].1[key.index() * rows * samples..][..rows * samples]
        };
        assert_close(
            "y_tilde",
            &table.look_up(&vec![key; samples], Some(tau)).unwrap(),
            wanted("y_tilde", 1),
            PREDICTIONS,
        );
        for sample in 0..samples {
            let singles = Modality::ALL.map(|modality| {
                if key.has(modality) {
                    table.single(modality)[sample]
                } else {
                    table.empty.unwrap()
                }
            });
            assert_eq!(
                cover_protocol::gate::weights(key, singles, tau),
                [0, 1].map(|j| wanted("gate_weights", 2)[j * samples + sample])
            );
        }
    }
}

fn hidden_states(case: &Case) {
    let (model, vectors, debug) = (&case.model, &case.vectors, &case.description["debug"]);
    let (backend, layers) = (&model.backend, model.decoder.config.layers);
    let view = View::of(
        Key::ALL[number(&debug["key"]) as usize],
        number(&debug["sample"]) as usize,
    );
    let packing = model
        .sequences
        .pack(&[Some(view)], case.projected.samples, true);
    let (length, width) = (
        vectors["debug.attention_mask"].1.iter().sum::<f32>() as usize,
        model.decoder.config.hidden_size,
    );
    let rows = RowMix::gather(packing.last_rows(0, 0..length));
    assert_eq!(length, packing.rows.input.rows());
    let unpadded = |values: &[f32]| values[values.len() - length * width..].to_vec();
    let wanted: Vec<_> = vectors["debug.hidden_states"]
        .1
        .chunks(vectors["debug.embeddings"].1.len())
        .map(unpadded)
        .collect();
    assert_eq!(wanted.len(), layers + 1);

    let mut found = Vec::new();
    model.decoder.infer(
        &model.evaluation(&case.weights),
        &case.projected.table,
        &packing.rows,
        |depth, state| {
            let source = if depth == layers {
                &state.normed
            } else {
                &state.residual
            };
            found.push(
                backend
                    .read(backend.mix_rows(source, &rows, DType::F32))
                    .unwrap(),
            );
            state
        },
    );
    assert_close("hidden states", &found.concat(), &wanted.concat(), STATES);
    assert_close(
        "embeddings",
        &found[0],
        &unpadded(&vectors["debug.embeddings"].1),
        STATES,
    );
    assert_close(
        "last hidden",
        &found[layers],
        &unpadded(&vectors["debug.last_hidden"].1),
        STATES,
    );
}

pub fn steering(backend: &Backend) {
    let case = Case::load(backend, "qwen3_deep");
    let (pass, views) = (
        case.model.evaluation(&case.weights),
        case.views(&Key::ALL[1..]),
    );
    for (name, references) in [("all", 4), ("text", 1)] {
        let settings = &case.description["steering"][name];
        let steering = Steering {
            alpha: number(&settings["alpha"]),
            tau_d: number(&settings["tau_d"]),
            text_only: references == 1,
        };
        let steered = case
            .model
            .steer(&pass, &case.projected, &views, steering)
            .unwrap();
        assert_tensor(
            backend,
            &case.vectors,
            &format!("steering.{name}.y"),
            steered.y,
            PREDICTIONS,
        );
        for (part, found, tolerance) in [
            ("d", steered.distances, PREDICTIONS),
            ("fired", steered.fired, 0.0),
        ] {
            let by_key = found
                .narrow(0, 0, references)
                .reshape([references, 7, case.projected.samples])
                .swap_dims(0, 1);
            assert_tensor(
                backend,
                &case.vectors,
                &format!("steering.{name}.{part}"),
                by_key,
                tolerance,
            );
        }
    }
}

pub fn learned_gate(backend: &Backend) {
    let case = Case::load(backend, "learned_gate");
    let (model, vectors, samples) = (&case.model, &case.vectors, case.projected.samples);
    let gates = model.gates.as_ref().unwrap();
    let gated = gates.forward(
        model,
        &model.evaluation(&case.weights),
        &case.projected,
        &case.views(&Key::ALL[1..]),
        1.0,
    );
    for (name, found) in [
        ("y", gated.predicted.y),
        ("y_main", gated.predicted.main),
        ("y_aux", gated.predicted.auxiliary),
        ("y_cf", gated.references.clone().narrow(0, 3, 1)),
    ] {
        assert_tensor(backend, vectors, name, found, PREDICTIONS);
    }
    assert_tensor(
        backend,
        vectors,
        "y_views",
        gated
            .references
            .narrow(0, 0, 3)
            .reshape([3, 7, samples])
            .swap_dims(0, 1),
        PREDICTIONS,
    );
    assert_tensor(
        backend,
        vectors,
        "gate_logits",
        gated.logits.reshape([4, 7, samples]).swap_dims(0, 1),
        STATES,
    );
}
