//! MPLMM against the vectors of its authors' code.

use crate::recovery::{assert_any_single_pattern_trains, assert_first_stage, regimes};
use crate::support::*;
use cover_models::baselines::mplmm::Mplmm;
use cover_models::baselines::{self, Baseline};
use nn::Backend;
use nn::Module;
use nn::operations::rows::select_sequences;
use serde_json::{Value, json};

const TOLERANCE: Tolerance = |_, largest| 1e-5 + 1e-4 * largest;

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({ "width": 12, "heads": 3, "levels": 2, "prompt_length": 4 })
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "mplmm");
    let (model, weights) = case.model(settings("mplmm", &[&tiny()]), Mplmm::new);
    case.assert_predictions("eval.pred", &model, &weights, 1, TOLERANCE);

    let ctx = &model.eval_ctx(&weights);
    let batch = case.blind();
    let method = &model.method;
    let cases = baselines::RowView::from_batch(&batch);
    let inputs = method.inputs(ctx, &batch, &cases);
    for (letter, input) in ["l", "a", "v"].into_iter().zip(&inputs) {
        case.assert(&format!("eval.input_{letter}"), input.clone(), TOLERANCE);
    }
    let masks = batch.masks.iter().map(|mask| mask.index());
    let matrices = select_sequences(ctx, method.pattern_matrices(ctx), 8, masks);
    case.assert("eval.type_matrix", matrices, TOLERANCE);
    let prompted = method.prompted(ctx, &inputs, &cases);
    case.assert("eval.a_mem.input", prompted[1].clone(), TOLERANCE);
    case.assert(
        "eval.fused",
        method.network.pool(ctx, prompted, cases.len()),
        TOLERANCE,
    );
}

fn step(backend: &Backend) {
    let case = Case::open(backend, "mplmm");
    for (name, regime) in regimes() {
        let (model, weights) = case.model(settings("mplmm", &[&tiny(), &regime]), Mplmm::new);
        assert_first_stage(&case, name, (&model, &weights), TOLERANCE);
        case.assert_step(
            "stage2.",
            (&model, &weights),
            1,
            &case.blind(),
            [TOLERANCE; 2],
        );
    }
}

fn step_from_blank_prompts(backend: &Backend) {
    let case = Case::open(backend, "mplmm");
    let (model, _) = case.model(settings("mplmm", &[&tiny()]), Mplmm::new);
    let mut state_dict = case.weights.clone();
    let initial = model.initial_weights();
    let prompts = model.state_dict(&initial).unwrap().into_iter();
    state_dict
        .extend(prompts.filter(|(name, _)| name.contains("prompt") || name.starts_with("m_")));
    let weights = model.load_state_dict(state_dict).unwrap();
    case.assert_predictions("stage2_zero.pred", &model, &weights, 1, TOLERANCE);
    let batch = case.blind();
    let gradient = case.assert_step(
        "stage2_zero.",
        (&model, &weights),
        1,
        &batch,
        [TOLERANCE; 2],
    );
    // Adam would turn the least rounding error into a full step.
    for name in ["missing_type_prompt", "m_l", "m_a", "m_v"] {
        assert!(gradient[name].1.iter().all(|&value| value == 0.0), "{name}");
    }
}

on_devices!(forward, step, step_from_blank_prompts);

#[test]
fn a_batch_of_any_single_pattern_trains() {
    let case = Case::open(&Backend::cpu(), "mplmm");
    let (model, weights) = case.model(settings("mplmm", &[&tiny()]), Mplmm::new);
    assert_any_single_pattern_trains(&case, &model, &weights);
}

#[test]
fn the_second_stage_starts_its_projections_and_output_afresh() {
    let case = Case::open(&Backend::cpu(), "mplmm");
    let (model, _) = case.model(settings("mplmm", &[&tiny()]), Mplmm::new);
    let mut state_dict = case.weights.clone();
    let initial = model.initial_weights();
    model
        .method
        .prepare_next_stage(&mut state_dict, &model.state_dict(&initial).unwrap());
    state_dict.retain(|name, tensor| case.weights[name] != *tensor);
    let renewed = [
        "out_layer.bias",
        "out_layer.weight",
        "proj_a.weight",
        "proj_l.weight",
        "proj_v.weight",
    ];
    assert_eq!(Vec::from_iter(state_dict.keys()), renewed);
}
