//! LNLN against the vectors of its authors' modules.

use crate::mmin::{CLOSE, assert_patterns, assert_rates, regimes};
use crate::support::*;
use cover_models::baselines::Model;
use cover_models::baselines::lnln::Lnln;
use cover_models::baselines::views::{NAMES, Views};
use cover_protocol::modality::Modality;
use nn::Backend;
use nn::Module;
use nn::kernels::Matrix;
use serde_json::{Value, json};

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({ "width": 12, "heads": 2, "discriminator_width": 6 })
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "lnln");
    let (model, weights) = case.model(settings("lnln", &[&tiny()]), Lnln::new);
    assert_patterns(&case, &model, &weights);

    let ctx = model.eval_ctx(&weights);
    let lnln = &model.method;
    let batch = case.batch();
    let views = Views::from_batch(&batch);
    let encoded = lnln.encode(&ctx, &batch, &views, true);
    for (modality, name) in Modality::ALL.into_iter().zip(NAMES) {
        let tokens = encoded[modality.index()].pick(&ctx, &views.sources(modality));
        case.assert(&format!("eval.tokens.{name}"), tokens, CLOSE);
    }
    let trace = lnln.forward(&ctx, &encoded, &views);
    for (name, actual) in [
        ("eval.completeness", trace.completeness),
        ("eval.proxy", trace.proxy),
        ("eval.corrected", trace.corrected.clone()),
        ("eval.dominant", trace.dominant),
        ("eval.hyper", trace.hyper),
        ("eval.fused", trace.fused),
    ] {
        case.assert(name, actual, CLOSE);
    }

    let pairs = [Modality::Audio, Modality::Visual, Modality::Text]
        .map(|modality| lnln.reconstruct(&ctx, &batch, &encoded, modality).unwrap());
    for (side, name) in ["reconstructed", "complete"].into_iter().enumerate() {
        let parts = pairs.iter().map(|pair| pair[side].clone().reshape([9, -1]));
        case.assert(
            &format!("train_targets.{name}"),
            Matrix::cat(parts.collect(), 1),
            CLOSE,
        );
    }
    let tokens = Matrix::cat(vec![trace.corrected, pairs[2][1].clone()], 0);
    case.assert(
        "train_targets.logits",
        lnln.discriminate(&ctx, tokens),
        CLOSE,
    );
}

fn step(backend: &Backend) {
    let case = Case::open(backend, "lnln");
    for (regime, setting, [_, batch]) in regimes(&case) {
        let (model, weights) = case.model(settings("lnln", &[&tiny(), &setting]), Lnln::new);
        case.assert_step(
            &format!("train_{regime}."),
            (&model, &weights),
            0,
            &batch,
            [CLOSE; 2],
        );
    }
}

on_devices!(forward, step);

#[test]
fn the_rate_rises_from_zero_and_falls_as_a_cosine() {
    let expected = [
        (1, 0.0),
        (2, 0.05),
        (20, 0.95),
        (21, 1.0),
        (22, 1.0),
        (23, 0.999923848),
        (24, 0.999695414),
        (112, 0.5),
        (200, 0.000304586),
    ];
    assert_rates("lnln", 1e-4, &expected);
}

#[test]
fn a_run_too_short_for_a_warm_up_starts_at_the_peak_rate() {
    let settings = settings("lnln", &[&tiny(), &json!({ "epochs": 1 })]);
    let model = Model::new(&Backend::cpu(), &settings, 5, [1; 3], 3.0).unwrap();
    assert_eq!((model.stages[0].lr)(0), 1e-4);
}
