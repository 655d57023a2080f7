//! DiCMoR against the vectors of its authors' code.

use crate::recovery::*;
use crate::support::*;
use cover_models::baselines::dicmor::Dicmor;
use cover_models::baselines::recovery::{Generator, RecoveryBatch};
use nn::Backend;
use nn::Module;
use nn::rng::RngKey;
use serde_json::{Value, json};

const TOLERANCE: Tolerance = |_, largest| 1e-5 + 1e-4 * largest;

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({
        "width": 12, "heads": 3, "levels": 2, "flow_steps": 4, "flow_hidden": 10,
        "refiner_blocks": 2, "refiner_reduction": 4,
    })
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "dicmor");
    let (model, weights) = case.model(settings("dicmor", &[&tiny()]), Dicmor::new);
    let ctx = model.eval_ctx(&weights);
    let batch = case.batch();
    let recovery = RecoveryBatch::training(&ctx, &model.method.network, &batch, true);
    let latents = model.method.generator.prepare(&ctx, &recovery).readable;
    for (letter, flowed) in ["l", "a", "v"].into_iter().zip(latents) {
        let (latent, log_determinant) = flowed.unwrap();
        case.assert(&format!("flow.z_{letter}"), latent, TOLERANCE);
        case.assert(&format!("flow.logdet_{letter}"), log_determinant, TOLERANCE);
    }
    assert_evaluation(&case, (&model, &weights), TOLERANCE);
}

fn step(backend: &Backend) {
    let case = Case::open(backend, "dicmor");
    for (name, regime) in regimes() {
        let (model, weights) = case.model(settings("dicmor", &[&tiny(), &regime]), Dicmor::new);
        assert_both_stages(&case, name, (&model, &weights), TOLERANCE);
    }
}

on_devices!(forward, step);

#[test]
fn a_batch_of_any_single_pattern_trains() {
    let case = Case::open(&Backend::cpu(), "dicmor");
    for (_, regime) in regimes() {
        let (model, weights) = case.model(settings("dicmor", &[&tiny(), &regime]), Dicmor::new);
        assert_any_single_pattern_trains(&case, &model, &weights);
    }
}

#[test]
fn a_flow_below_zero_bits_learns_nothing() {
    let case = Case::open(&Backend::cpu(), "dicmor");
    let (model, _) = case.model(settings("dicmor", &[&tiny()]), Dicmor::new);
    // Projections of 0 under narrow priors have a density far above 1.
    let mut state_dict = model.state_dict(&model.initial_weights()).unwrap();
    for (name, (_, values)) in &mut state_dict {
        if name.starts_with("proj_") {
            values.fill(0.0);
        } else if name.starts_with("prior_") && name.ends_with("bias") {
            values[12..].fill(-3.0);
        }
    }
    let step = model.step(
        &model.load_state_dict(state_dict).unwrap(),
        1,
        &case.batch(),
        RngKey::new(0),
    );
    for (name, loss) in &step.losses[1..4] {
        assert_eq!(case.backend.read(loss.clone()).unwrap(), [0.0], "{name}");
    }
    let gradient = case.backend.read(step.gradient).unwrap();
    for (name, (_, values)) in model.spec.layout.unflatten(&gradient) {
        let idle = name.starts_with("flow_") || name.starts_with("prior_");
        assert!(!idle || values.iter().all(|&value| value == 0.0), "{name}");
    }
}
