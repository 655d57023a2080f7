//! MISA against the vectors of the MMSA toolkit.

use crate::mult::{GRADIENTS, VALUES};
use crate::support::*;
use cover_models::baselines::Model;
use cover_models::baselines::misa::Misa;
use cover_models::baselines::views::Views;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::Backend;
use nn::Module;
use nn::parameters::Weights;
use nn::rng::RngKey;
use serde_json::{Value, json};

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({ "width": 8 })
}

fn open(backend: &Backend) -> (Case, Model<Misa>, Weights) {
    let case = Case::open(backend, "misa");
    let training = json!({
        "lambda_diff": 0.3, "lambda_sim": 0.7, "lambda_recon": 0.9, "lr": 1e-3, "grad_clip": 0.1,
    });
    let (model, weights) = case.model(settings("misa", &[&tiny(), &training]), Misa::new);
    (case, model, weights)
}

fn forward(backend: &Backend) {
    let (case, model, weights) = open(backend);
    case.assert_predictions("eval.pred", &model, &weights, 0, VALUES);

    let ctx = model.eval_ctx(&weights);
    let misa = &model.method;
    let batch = case.blind();
    let views = Views::from_batch(&batch);
    let subspaces = misa.subspaces(&ctx, &batch, &views);
    for (modality, parts) in Modality::ALL.into_iter().zip(&subspaces) {
        for (name, actual) in [
            (
                "utt",
                &misa.utterances(&ctx, &batch, modality, &views.sources(modality)),
            ),
            ("u", &parts.whole),
            ("private", &parts.private),
            ("shared", &parts.shared),
        ] {
            case.assert(
                &format!("eval.{name}_{}", modality.letter()),
                actual.clone(),
                VALUES,
            );
        }
    }
    case.assert("eval.tokens", misa.tokens(&ctx, &subspaces), VALUES);
}

fn step(backend: &Backend) {
    let (case, model, weights) = open(backend);
    case.assert_step(
        "",
        (&model, &weights),
        0,
        &case.blind(),
        [VALUES, GRADIENTS],
    );
}

fn trajectory(backend: &Backend) {
    let (case, model, weights) = open(backend);
    case.assert_trajectory("", &model, &weights);
}

on_devices!(forward, step, trajectory);

#[test]
fn a_batch_of_one_or_of_one_modality_has_a_finite_gradient() {
    let (case, model, weights) = open(&Backend::cpu());
    for size in [1, 9] {
        let mut batch = case.batch();
        batch.masks = vec![ModalityMask::T; size];
        batch.labels.truncate(size);
        let step = model.step(&weights, 0, &batch, RngKey::new(0));
        let gradient = case.backend.read(step.gradient).unwrap();
        assert!(gradient.iter().all(|value| value.is_finite()));
    }
}

#[test]
fn it_has_as_many_parameters_as_the_toolkits() {
    let model = Model::new(
        &Backend::cpu(),
        &settings("misa", &[]),
        50,
        [768, 5, 20],
        3.0,
    )
    .unwrap();
    let tensors = model.state_dict(&model.initial_weights()).unwrap();
    let count: usize = tensors.values().map(|(_, values)| values.len()).sum();
    assert_eq!(count, 1_134_445);
}
