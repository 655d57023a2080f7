//! The checks that DiCMoR's and IMDer's vectors have in common. MPLMM's share the first stage's.

use crate::support::*;
use cover_models::baselines::recovery::{Generator, Recovery, Scene};
use cover_models::baselines::{self, Baseline, Model};
use nn::Module;
use nn::kernels::Matrix;
use nn::operations::rows::select;
use nn::parameters::Weights;
use nn::pass::Pass;
use serde_json::{Value, json};

/// Each regime's name in the vectors, and its setting.
pub fn regimes() -> [(&'static str, Value); 2] {
    [("targets", "targets"), ("permanent", "never")]
        .map(|(name, setting)| (name, json!({ "hidden_features": setting })))
}

pub fn assert_first_stage<B: Baseline>(
    case: &Case,
    regime: &str,
    (model, weights): (&Model<B>, &Weights),
    tolerance: Tolerance,
) {
    assert_eq!(model.stages[0].complete, regime == "targets");
    let (prefix, pass) = (format!("stage1_{regime}."), model.evaluation(weights));
    let batch = if model.stages[0].complete {
        let (batch, all) = (case.complete(), [cover_protocol::pattern::Key::TAV]);
        let found = model.method.predict(&pass, 0, &batch, &all);
        case.assert(&format!("{prefix}pred"), found, tolerance);
        batch
    } else {
        case.assert_predictions(&format!("{prefix}pred"), model, weights, 0, tolerance);
        case.blind()
    };
    case.assert_step(&prefix, (model, weights), 0, &batch, [tolerance; 2]);
}

pub fn assert_both_stages<B: Baseline>(
    case: &Case,
    regime: &str,
    model: (&Model<B>, &Weights),
    tolerance: Tolerance,
) {
    assert_first_stage(case, regime, model, tolerance);
    let batch = match regime {
        "targets" => case.batch(),
        _ => case.blind(),
    };
    case.assert_step(
        &format!("stage2_{regime}."),
        model,
        1,
        &batch,
        [tolerance; 2],
    );
}

/// A sequence for each of a target's jobs, among zeros for the rows that have it.
pub fn by_row(pass: &Pass, scene: &Scene, target: usize, sequences: Matrix) -> Matrix {
    let jobs = &scene.jobs[target];
    let places = (0..scene.batch.size()).map(|row| jobs.iter().position(|job| job.row == row));
    select(pass, sequences, jobs.len(), places)
}

/// The drafts, the completed sequences and what MulT makes of them.
pub fn assert_evaluation<G: Generator>(
    case: &Case,
    (model, weights): (&Model<Recovery<G>>, &Weights),
    tolerance: Tolerance,
) {
    case.assert_predictions("eval.pred", model, weights, 1, tolerance);
    let (pass, batch, method) = (&model.evaluation(weights), case.blind(), &model.method);
    let scene = Scene::evaluation(pass, &method.network, &batch, baselines::Case::own(&batch));
    let shared = method.generator.prepare(pass, &scene);
    let completed = scene.completed(pass, &method.recover(pass, &scene, &shared));
    for (m, letter) in ["l", "a", "v"].into_iter().enumerate() {
        let drafts = method.generator.draft(pass, &scene, &shared, m);
        case.assert(
            &format!("eval.raw_{letter}"),
            by_row(pass, &scene, m, drafts),
            tolerance,
        );
        case.assert(
            &format!("eval.input_{letter}"),
            completed[m].clone(),
            tolerance,
        );
    }
    let crossed = method
        .network
        .crossing
        .forward(pass, &completed, batch.size());
    case.assert(
        "eval.fused",
        method.network.pool(pass, crossed, batch.size()),
        tolerance,
    );
}

/// Batches of one pattern leave whole parts of a model with nothing to do.
pub fn assert_any_single_pattern_trains<B: Baseline>(
    case: &Case,
    model: &Model<B>,
    weights: &Weights,
) {
    for key in cover_protocol::pattern::Key::PATTERNS {
        let mut batch = case.batch();
        batch.keys.fill(key);
        let step = model.step(weights, 1, &batch, nn::draws::Draws::new(0));
        let gradient = case.backend.read(step.gradient).unwrap();
        assert!(gradient.iter().all(|value| value.is_finite()), "{key}");
        let errors = (model.predict(weights, 1, &batch, &[key]).unwrap().iter())
            .zip(&batch.labels)
            .map(|(found, label)| (found - label).abs())
            .sum::<f32>();
        let task = case.backend.read(step.parts[0].1.clone()).unwrap();
        assert_close(
            key.name(),
            &task,
            &[errors / batch.size() as f32],
            |_, _| 1e-4,
        );
    }
}
