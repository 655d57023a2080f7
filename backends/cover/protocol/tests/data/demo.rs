//! The generated corpus and its planted shortcut.

use std::fs;

use cover_protocol::annotations;
use cover_protocol::corpus::Split;
use cover_protocol::demo::{self, LABEL_RANGE, SAMPLES};
use cover_protocol::evaluate::Scorer;
use cover_protocol::metrics::mean;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::prediction_table::Predictions;

use crate::{Prepared, assert_refused};

fn generate(frames: usize) -> anyhow::Result<Prepared> {
    Prepared::by(|out| demo::write(frames, out))
}

#[test]
fn it_is_the_same_each_time_and_at_any_frames() {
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
    assert_refused(generate(0), &["`frames` must be"]);
}

/// The columns of the modalities in `key`, of a corpus with one frame.
fn columns(split: &Split, key: ModalityMask) -> Vec<Vec<f64>> {
    let present = Modality::ALL
        .into_iter()
        .filter(|&modality| key.has(modality));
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
fn linear_fit(train: &Split, test: &Split, key: ModalityMask) -> Vec<f32> {
    let mut residuals: Vec<f64> = train.labels().iter().map(|&label| label.into()).collect();
    let mut predictions = vec![0.0; test.len()];
    let pairs: Vec<_> = columns(train, key)
        .into_iter()
        .zip(columns(test, key))
        .collect();
    for (seen, unseen) in pairs.iter().cycle().take(10 * pairs.len()) {
        let step = mean(seen.iter().zip(&residuals).map(|(x, r)| x * r))
            / mean(seen.iter().map(|x| x * x));
        residuals
            .iter_mut()
            .zip(seen)
            .for_each(|(residual, x)| *residual -= step * x);
        predictions
            .iter_mut()
            .zip(unseen)
            .for_each(|(prediction, x)| *prediction += step * x);
    }
    predictions
        .into_iter()
        .map(|label| LABEL_RANGE.to_unit(label as f32))
        .collect()
}

#[test]
fn plain_fusion_follows_the_words_and_the_override_mends_many_conflicts() {
    let Prepared { folder, corpus, .. } = generate(1).unwrap();
    annotations::from_human_labels(&corpus, folder.path()).unwrap();
    let cases = annotations::cases(folder.path(), &corpus, corpus.test()).unwrap();
    let scorer = Scorer {
        range: LABEL_RANGE,
        labels: corpus.test().labels(),
        cases: Some(&cases),
    };
    let predictions = Predictions {
        empty: Some(0.5),
        ..Predictions::from_fn(|key| linear_fit(corpus.train(), corpus.test(), key))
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
