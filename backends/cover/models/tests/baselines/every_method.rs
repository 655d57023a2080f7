//! What must hold for all twelve methods, at the sizes of the reference vectors.

use crate::any_model::{AnyModel, corpus};
use crate::support::{assert_close, merge};
use cover_models::Trained;
use cover_protocol::metrics::RegressionMetrics;
use cover_protocol::modality::ModalityMask;
use nn::Backend;
use nn::training::Callbacks;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

/// Trains a method, and then checks what its test predictions do and do not depend on.
fn learns_from_what_it_is_shown(method: &str, sizes: &Value) {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    let (corpus, relabelled) = (
        corpus(&path("corpus"), |label| label),
        corpus(&path("other"), |label| -label),
    );
    let model = AnyModel::new(method, sizes, 8, "targets");
    let test = corpus.test();
    let Trained { best, table, .. } = model
        .train(&corpus, &path("checkpoint"), &Callbacks::NONE)
        .unwrap();

    let labels = corpus.train().labels();
    let mean = labels.iter().sum::<f32>() / labels.len() as f32;
    let constant = RegressionMetrics::compute(&vec![mean; test.len()], test.labels()).mae;
    let error = |row: &Vec<f32>| {
        let predictions = row.iter().map(|&unit| corpus.label_range().to_label(unit));
        RegressionMetrics::compute(&Vec::from_iter(predictions), test.labels()).mae
    };
    let error = table.test.patterns.iter().map(error).sum::<f64>() / 7.0;
    assert!(
        error < 0.6 * constant,
        "the MAE is {error}, and the mean's {constant}"
    );

    assert_eq!(model.predict_split(&best, relabelled.test()), table.test);
    for (mask, row) in ModalityMask::PATTERNS.into_iter().zip(&table.test.patterns) {
        for samples in [&[20][..], &[34, 3, 20]] {
            let actual = model.predict_blind(&best, test, samples, mask);
            let expected = Vec::from_iter(samples.iter().map(|&sample| row[sample]));
            assert_close(mask.name(), &actual, &expected, |_, _| 1e-5);
        }
    }
}

/// A training's results without its timings, for comparison.
fn comparable(mut trained: Trained) -> impl PartialEq {
    for entry in trained.history.iter_mut() {
        entry.train_time = 0.0;
    }
    let weights = [trained.best.parameters, trained.best.buffers];
    (
        weights.map(|row| Backend::cpu().read(row).unwrap()),
        trained.history,
        trained.table,
    )
}

/// Interrupts a training after every fifth step, which falls inside gradient accumulations, and
/// before each validation. The result must equal that of an uninterrupted training.
fn resumes_exactly(method: &str, sizes: &Value, hidden_features: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    let corpus = corpus(&path("corpus"), |label| label);
    let new_model = || AnyModel::new(method, sizes, 2, hidden_features);
    let unbroken = new_model()
        .train(&corpus, &path("unbroken"), &Callbacks::NONE)
        .unwrap();

    let interrupt = AtomicBool::new(false);
    let stop = |done: u64, total: u64, _: &[(&str, f64)]| {
        let ends_epoch = done.is_multiple_of(total / unbroken.history.len() as u64);
        interrupt.store(ends_epoch || done.is_multiple_of(5), Ordering::Relaxed);
    };
    let callbacks = Callbacks {
        interrupt: &interrupt,
        report: &stop,
        history: None,
    };
    let mut stops = 0;
    let resumed = loop {
        interrupt.store(false, Ordering::Relaxed);
        match new_model().train(&corpus, &path("broken"), &callbacks) {
            Some(trained) => break trained,
            None => stops += 1,
        }
    };
    assert!(stops >= 2 * resumed.history.len(), "only {stops} stops");
    let stages = BTreeSet::from_iter(resumed.history.iter().map(|entry| entry.stage));
    assert_eq!(resumed.history.len(), 2 * stages.len());
    assert!(comparable(resumed) == comparable(unbroken));
}

fn with(mut sizes: Value, more: Value) -> Value {
    merge(&mut sizes, &more);
    sizes
}

macro_rules! methods {
    ($($method:ident = $sizes:expr,)*) => {
        const METHODS: &[&str] = &[$(stringify!($method)),*];
        $(mod $method {
            use super::*;
            const NAME: &str = stringify!($method);

            #[test]
            fn learns_and_reads_no_missing_modality_label_or_other_sample() {
                learns_from_what_it_is_shown(NAME, &$sizes);
            }

            /// Under `never` the hidden features are NaN, so reading one would stop the training.
            #[test]
            fn resumes_exactly_in_every_stage() {
                resumes_exactly(NAME, &$sizes, "never");
                if cover_protocol::baselines::find(NAME).is_some_and(|baseline| baseline.reads_hidden) {
                    resumes_exactly(NAME, &$sizes, "targets");
                }
            }
        })*
    };
}

methods! {
    cover = json!({ "lora_r": 4 }),
    llm_fusion = json!({ "lora_r": 4 }),
    learned_gate = json!({ "lora_r": 4 }),
    mult = crate::mult::tiny(),
    misa = crate::misa::tiny(),
    // Layers this narrow cannot learn with the preset's dropout of 0.5.
    mmin = with(crate::mmin::tiny(), json!({ "text_dropout": 0.1, "stage1_head_dropout": 0.1, "stage2_head_dropout": 0.1 })),
    tfr_net = crate::tfr_net::tiny(),
    momke = crate::momke::tiny(),
    lnln = crate::lnln::tiny(),
    imder = crate::imder::tiny(),
    dicmor = crate::dicmor::tiny(),
    mplmm = crate::mplmm::tiny(),
}

#[test]
fn no_baseline_is_left_out() {
    for baseline in cover_protocol::baselines::BASELINES {
        assert!(METHODS.contains(&baseline.name), "{}", baseline.name);
    }
}
