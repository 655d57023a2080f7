//! MoMKE against the vectors of its authors' modules.

use crate::mmin::{CLOSE, assert_patterns, regimes};
use crate::support::*;
use cover_models::baselines::momke::{Momke, ORDER};
use cover_models::baselines::views::{NAMES, Views};
use cover_protocol::modality::Modality;
use nn::Backend;
use nn::Module;
use nn::kernels::Matrix;
use nn::operations::rows::select_sequences;
use serde_json::{Value, json};

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({ "width": 12, "levels": 3 })
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "momke");
    let (model, weights) = case.model(settings("momke", &[&tiny()]), Momke::new);
    assert_patterns(&case, &model, &weights);

    let ctx = model.eval_ctx(&weights);
    let momke = &model.method;
    let batch = case.blind();
    for (modality, name) in Modality::ALL.into_iter().zip(NAMES) {
        let rows = batch.rows_with(modality);
        let scatter = |x| select_sequences(&ctx, x, rows.len(), batch.indices_with(modality));
        let x = momke.project(&ctx, &batch, modality, &rows);
        let shares = momke.route(&ctx, modality, x.clone());
        case.assert(&format!("eval.router.{name}"), scatter(shares), CLOSE);
        if modality == Modality::Text {
            let read = ORDER.map(|expert| momke.expert(&ctx, expert, x.clone(), rows.len()));
            case.assert(
                "eval.experts_on_text",
                scatter(Matrix::cat(read.into(), 1)),
                CLOSE,
            );
        }
    }
    let joint = momke.joint(&ctx, &batch, &Views::from_batch(&batch));
    case.assert("eval.joint", joint.clone(), CLOSE);
    case.assert(
        "eval.step_pred",
        momke.head.forward(&ctx, momke.fuse(&ctx, joint)),
        CLOSE,
    );
}

fn frames_pooled_first(backend: &Backend) {
    let mut case = Case::open(backend, "momke");
    for name in NAMES {
        let (shape, values) = case.tensors.get_mut(name).unwrap();
        let frames = std::mem::replace(&mut shape[1], 1);
        let width = shape[2];
        let mean = |at: usize| {
            let column = values[at / width * frames * width + at % width..]
                .iter()
                .step_by(width);
            column.take(frames).sum::<f32>() / frames as f32
        };
        *values = (0..shape[0] * width).map(mean).collect();
    }
    let (model, weights) = case.model(settings("momke", &[&tiny()]), Momke::new);
    case.assert_predictions("eval.pred_pool_first", &model, &weights, 1, CLOSE);
}

fn step(backend: &Backend) {
    let case = Case::open(backend, "momke");
    for (regime, setting, [first, second]) in regimes(&case) {
        let (model, weights) = case.model(settings("momke", &[&tiny(), &setting]), Momke::new);
        let prefix = format!("stage1_{regime}.");
        let ctx = model.eval_ctx(&weights);
        assert_eq!(model.stages[0].complete, regime == "targets");
        let alone = Modality::ALL.map(|modality| {
            let rows = first.rows_with(modality);
            let predictions = model.method.predict_unimodal(&ctx, &first, modality, &rows);
            select_sequences(&ctx, predictions, rows.len(), first.indices_with(modality))
        });
        case.assert(
            &format!("{prefix}pred"),
            Matrix::cat(alone.into(), 1),
            CLOSE,
        );
        for (stage, prefix, batch) in [(0, &prefix[..], first), (1, "stage2.", second)] {
            let gradient = case.assert_step(prefix, (&model, &weights), stage, &batch, [CLOSE; 2]);
            // Decay would erase a tensor that is trained in a stage that does not use it.
            for name in gradient.keys() {
                let used = case
                    .tensors
                    .contains_key(&format!("{prefix}gradnorm.{name}"));
                assert_eq!(
                    (model.stages[stage].group)(name, 0).is_some(),
                    used,
                    "{name}"
                );
            }
        }
    }
}

on_devices!(forward, frames_pooled_first, step);
