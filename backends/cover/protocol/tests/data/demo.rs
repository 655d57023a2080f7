//! The generated corpus and its planted shortcut.

use std::fs;

use cover_protocol::annotations;
use cover_protocol::corpus::Split;
use cover_protocol::demo::{self, LABEL_RANGE, SAMPLES};
use cover_protocol::evaluate::Scorer;
use cover_protocol::metrics::mean;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::prediction_table::Predictions;

use crate::{TestCorpus, assert_rejected};

fn generate(frames: usize) -> anyhow::Result<TestCorpus> {
    TestCorpus::write_with(|out| demo::write(frames, out))
}

#[test]
fn the_corpus_is_deterministic_and_its_labels_do_not_depend_on_frames() {
    let [first, again, longer] = [10, 10, 50].map(|frames| generate(frames).unwrap());
    assert!(fs::read(&first.path).unwrap() == fs::read(&again.path).unwrap());
    assert_eq!(first.corpus.test().labels(), longer.corpus.test().labels());
    assert_eq!(
        longer
            .corpus
            .test()
            .sample(Modality::Text, SAMPLES[2] - 1)
            .len(),
        50 * demo::DIMS[0]
    );
    assert_rejected(generate(0), &["`frames` must be"]);
}

/// The feature columns of the modalities in `mask`, for a corpus with one frame.
fn columns(split: &Split, mask: ModalityMask) -> Vec<Vec<f64>> {
    let present = Modality::ALL
        .into_iter()
        .filter(|&modality| mask.has(modality));
    let of_modality = |modality: Modality| {
        let width = demo::DIMS[modality.index()];
        (0..width).map(move |feature| {
            split.features(modality)[feature..]
                .iter()
                .step_by(width)
                .map(|value| value.to_f64())
                .collect()
        })
    };
    present.flat_map(of_modality).collect()
}

/// A linear model's test predictions, fitted by a few sweeps of coordinate descent.
fn linear_fit(train: &Split, test: &Split, mask: ModalityMask) -> Vec<f32> {
    let mut residuals: Vec<f64> = train.labels().iter().map(|&label| label.into()).collect();
    let mut predictions = vec![0.0; test.len()];
    let pairs: Vec<_> = columns(train, mask)
        .into_iter()
        .zip(columns(test, mask))
        .collect();
    for (train_column, test_column) in pairs.iter().cycle().take(10 * pairs.len()) {
        let step = mean(train_column.iter().zip(&residuals).map(|(x, r)| x * r))
            / mean(train_column.iter().map(|x| x * x));
        for (residual, x) in residuals.iter_mut().zip(train_column) {
            *residual -= step * x;
        }
        for (prediction, x) in predictions.iter_mut().zip(test_column) {
            *prediction += step * x;
        }
    }
    predictions
        .into_iter()
        .map(|label| LABEL_RANGE.to_unit(label as f32))
        .collect()
}

#[test]
fn plain_fusion_follows_the_text_and_the_gate_fixes_many_conflicts() {
    let TestCorpus { folder, corpus, .. } = generate(1).unwrap();
    annotations::from_human_labels(&corpus, folder.path()).unwrap();
    let cases = annotations::cases(folder.path(), &corpus, corpus.test()).unwrap();
    let scorer = Scorer {
        range: LABEL_RANGE,
        labels: corpus.test().labels(),
        cases: Some(&cases),
    };
    let predictions = Predictions {
        empty: Some(0.5),
        ..Predictions::from_fn(|mask| linear_fit(corpus.train(), corpus.test(), mask))
    };
    let [plain, robust] =
        [None, Some(0.3)].map(|tau| scorer.mrbench_a(&predictions, tau).unwrap().unwrap());
    assert!((36..=40).contains(&plain.n_conflict), "{plain:?}");
    assert!(plain.short_err > 0.6 && plain.cons > 0.9, "{plain:?}");
    assert!(
        robust.short_err < plain.short_err - 0.25 && robust.cons > 0.8,
        "{robust:?}"
    );
}
