//! The fusion model's forward pass in evaluation mode, against the reference vectors.

use crate::support::*;
use burn::tensor::DType;
use cover_models::backbone::{self, prompt};
use cover_models::fusion::{Fusion, Projected, View};
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::settings::Steering;
use nn::Backend;
use nn::Module;
use nn::kernels::CsrMatrix;
use nn::parameters::{StateDict, Weights};
use serde_json::Value;

/// A model with its stored weights, inputs and expected outputs.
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
            &model.eval_ctx(&weights),
            &weights.buffers,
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

    /// A view of every sample under each of `masks`.
    fn views(&self, masks: &[ModalityMask]) -> Vec<View> {
        masks
            .iter()
            .flat_map(|&mask| {
                (0..self.projected.samples).map(move |sample| View::new(mask, sample))
            })
            .collect()
    }
}

#[test]
fn prompts_have_the_authors_text_and_tokens() {
    for name in ["qwen3", "qwen2", "llama", "qwen3_deep"] {
        let folder = golden("backbones").join(name);
        let expected = json(&folder.join("prompts.json"));
        assert_eq!(
            serde_json::json!(ModalityMask::ALL.map(prompt::text)),
            expected["texts"]
        );
        assert_eq!(
            serde_json::json!(backbone::open(&folder).unwrap().prompts),
            expected["ids"]
        );
    }
}

/// Checks the projections, predictions and hidden states of the case `name`.
pub fn table(backend: &Backend, name: &str) {
    let case = Case::load(backend, name);
    let Case {
        model,
        vectors,
        projected,
        ..
    } = &case;
    let ctx = model.eval_ctx(&case.weights);
    let samples = projected.samples;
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
            &ctx,
            projected,
            &views.into_iter().map(Some).collect::<Vec<_>>(),
        );
        let readout = model.head.readout(&ctx, &encoded);
        (
            model.head.predict(&ctx, &encoded, readout.clone()),
            readout,
            encoded.fusion,
        )
    };
    let (predicted, readout, fusion) = run(case.views(&ModalityMask::ALL));
    for (name, actual) in [
        ("y", predicted.y),
        ("y_main", predicted.main),
        ("y_aux", predicted.auxiliary),
    ] {
        assert_tensor(backend, vectors, name, actual, PREDICTIONS);
    }
    assert_tensor(backend, vectors, "readout", readout, STATES);
    assert_tensor(backend, vectors, "fusion", fusion.swap_dims(0, 1), STATES);
    let content_free = case
        .views(&ModalityMask::ALL)
        .iter()
        .map(|view| View::content_free(view.prompt))
        .collect();
    assert_tensor(backend, vectors, "y_cf", run(content_free).0.y, PREDICTIONS);

    robust_mode(&case);
    hidden_states(&case);
}

/// Checks the gated predictions through the prediction table, which is filled in two batches.
fn robust_mode(case: &Case) {
    let model = &case.model;
    let samples = case.projected.samples;
    let tau = number(&case.description["tau"]);
    let frames = model.sequences.frames;
    let batches = [(0, 2), (2, samples - 2)].map(|(first, count)| {
        features(&model.backend, &case.vectors).map(|x| x.narrow(0, first * frames, count * frames))
    });
    let table = model
        .predict(&case.weights, batches.into_iter(), None)
        .unwrap();
    for mask in ModalityMask::PATTERNS {
        let expected = |name: &str, rows: usize| {
            &case.vectors[name].1[mask.index() * rows * samples..][..rows * samples]
        };
        assert_close(
            "y_tilde",
            &table.look_up(&vec![mask; samples], Some(tau)).unwrap(),
            expected("y_tilde", 1),
            PREDICTIONS,
        );
        for sample in 0..samples {
            let singles = Modality::ALL.map(|modality| {
                if mask.has(modality) {
                    table.single(modality)[sample]
                } else {
                    table.empty.unwrap()
                }
            });
            assert_eq!(
                cover_protocol::gate::weights(mask, singles, tau),
                [0, 1].map(|j| expected("gate_weights", 2)[j * samples + sample])
            );
        }
    }
}

fn hidden_states(case: &Case) {
    let model = &case.model;
    let vectors = &case.vectors;
    let debug = &case.description["debug"];
    let backend = &model.backend;
    let layers = model.decoder.config.layers;
    let view = View::new(
        ModalityMask::ALL[number(&debug["key"]) as usize],
        number(&debug["sample"]) as usize,
    );
    let packing = model
        .sequences
        .pack(&[Some(view)], case.projected.samples, true);
    let length = vectors["debug.attention_mask"].1.iter().sum::<f32>() as usize;
    let width = model.decoder.config.hidden_size;
    let rows = CsrMatrix::gather(packing.last_rows(0, 0..length));
    assert_eq!(length, packing.rows.input.rows());
    let unpadded = |values: &[f32]| values[values.len() - length * width..].to_vec();
    let expected: Vec<_> = vectors["debug.hidden_states"]
        .1
        .chunks(vectors["debug.embeddings"].1.len())
        .map(unpadded)
        .collect();
    assert_eq!(expected.len(), layers + 1);

    let mut actual = Vec::new();
    model.decoder.infer(
        &model.eval_ctx(&case.weights),
        &case.projected.table,
        &packing.rows,
        |depth, state| {
            let source = if depth == layers {
                &state.normed
            } else {
                &state.residual
            };
            actual.push(
                backend
                    .read(backend.sparse_mm(source, &rows, DType::F32))
                    .unwrap(),
            );
            state
        },
    );
    assert_close(
        "hidden states",
        &actual.concat(),
        &expected.concat(),
        STATES,
    );
    assert_close(
        "embeddings",
        &actual[0],
        &unpadded(&vectors["debug.embeddings"].1),
        STATES,
    );
    assert_close(
        "last hidden",
        &actual[layers],
        &unpadded(&vectors["debug.last_hidden"].1),
        STATES,
    );
}

pub fn steering(backend: &Backend) {
    let case = Case::load(backend, "qwen3_deep");
    let ctx = case.model.eval_ctx(&case.weights);
    let views = case.views(&ModalityMask::ALL[1..]);
    for (name, references) in [("all", 4), ("text", 1)] {
        let settings = &case.description["steering"][name];
        let steering = Steering {
            alpha: number(&settings["alpha"]),
            tau_d: number(&settings["tau_d"]),
            text_only: references == 1,
        };
        let steered = case
            .model
            .steer(&ctx, &case.projected, &views, steering)
            .unwrap();
        assert_tensor(
            backend,
            &case.vectors,
            &format!("steering.{name}.y"),
            steered.y,
            PREDICTIONS,
        );
        for (part, actual, tolerance) in [
            ("d", steered.distances, PREDICTIONS),
            ("fired", steered.fired, 0.0),
        ] {
            let by_key = actual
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
    let model = &case.model;
    let vectors = &case.vectors;
    let samples = case.projected.samples;
    let gates = model.gates.as_ref().unwrap();
    let gated = gates.forward(
        model,
        &model.eval_ctx(&case.weights),
        &case.projected,
        &case.views(&ModalityMask::ALL[1..]),
        1.0,
    );
    for (name, actual) in [
        ("y", gated.predicted.y),
        ("y_main", gated.predicted.main),
        ("y_aux", gated.predicted.auxiliary),
        ("y_cf", gated.references.clone().narrow(0, 3, 1)),
    ] {
        assert_tensor(backend, vectors, name, actual, PREDICTIONS);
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
