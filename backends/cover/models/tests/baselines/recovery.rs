//! The checks that DiCMoR and IMDer share. MPLMM uses those of the first stage.

use crate::support::*;
use cover_models::baselines::recovery::{Generator, Recovery, RecoveryBatch};
use cover_models::baselines::{self, Baseline, Model};
use nn::Module;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::operations::rows::select_sequences;
use nn::parameters::Weights;
use serde_json::{Value, json};

/// The two settings of `hidden_features`, each with its name in the vectors.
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
    let prefix = format!("stage1_{regime}.");
    let ctx = model.eval_ctx(weights);
    let batch = if model.stages[0].complete {
        let batch = case.complete();
        let all = [cover_protocol::modality::ModalityMask::TAV];
        let actual = model.method.predict(&ctx, 0, &batch, &all);
        case.assert(&format!("{prefix}pred"), actual, tolerance);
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

/// Scatters a target's per-request sequences to the batch's rows, with zeros for the rows that have
/// the target.
pub fn by_row(
    ctx: &ForwardCtx,
    recovery: &RecoveryBatch,
    target: usize,
    sequences: Matrix,
) -> Matrix {
    let requests = &recovery.requests[target];
    let places = (0..recovery.batch.size())
        .map(|row| requests.iter().position(|request| request.row == row));
    select_sequences(ctx, sequences, requests.len(), places)
}

/// Compares the generated sequences, the completed sequences and MulT's outputs.
pub fn assert_evaluation<G: Generator>(
    case: &Case,
    (model, weights): (&Model<Recovery<G>>, &Weights),
    tolerance: Tolerance,
) {
    case.assert_predictions("eval.pred", model, weights, 1, tolerance);
    let ctx = &model.eval_ctx(weights);
    let batch = case.blind();
    let method = &model.method;
    let recovery = RecoveryBatch::evaluation(
        ctx,
        &method.network,
        &batch,
        baselines::RowView::from_batch(&batch),
    );
    let shared = method.generator.prepare(ctx, &recovery);
    let completed = recovery.completed(ctx, &method.recover(ctx, &recovery, &shared));
    for (m, letter) in ["l", "a", "v"].into_iter().enumerate() {
        let generated = method.generator.generate(ctx, &recovery, &shared, m);
        case.assert(
            &format!("eval.raw_{letter}"),
            by_row(ctx, &recovery, m, generated),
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
        .cross_modal
        .forward(ctx, &completed, batch.size());
    case.assert(
        "eval.fused",
        method.network.pool(ctx, crossed, batch.size()),
        tolerance,
    );
}

/// Checks batches in which every row has the same mask, which leave whole parts of a model without
/// input.
pub fn assert_any_single_pattern_trains<B: Baseline>(
    case: &Case,
    model: &Model<B>,
    weights: &Weights,
) {
    for mask in cover_protocol::modality::ModalityMask::PATTERNS {
        let mut batch = case.batch();
        batch.masks.fill(mask);
        let step = model.step(weights, 1, &batch, nn::rng::RngKey::new(0));
        let gradient = case.backend.read(step.gradient).unwrap();
        assert!(gradient.iter().all(|value| value.is_finite()), "{mask}");
        let errors = (model.predict(weights, 1, &batch, &[mask]).unwrap().iter())
            .zip(&batch.labels)
            .map(|(actual, label)| (actual - label).abs())
            .sum::<f32>();
        let task = case.backend.read(step.losses[0].1.clone()).unwrap();
        assert_close(
            mask.name(),
            &task,
            &[errors / batch.size() as f32],
            |_, _| 1e-4,
        );
    }
}
