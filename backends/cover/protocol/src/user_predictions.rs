//! Reads the predictions of a user's own program into a prediction table, which is then scored like
//! a built-in method's.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::corpus::{Corpus, LabelRange, Split, SplitName};
use crate::metrics::polarity;
use crate::modality::ModalityMask;
use crate::prediction_table::{PredictionTable, Predictions};
use formats::jsonl;

/// One line of a user's predictions file: the prediction for one sample under one pattern.
#[derive(Deserialize)]
struct Row {
    split: SplitName,
    #[serde(deserialize_with = "jsonl::id")]
    id: String,
    pattern: String,
    /// On the label scale.
    pred: jsonl::Number,
}

/// The predictions on the label scale, by split, sample id and pattern.
type RowsBySample<'a> = HashMap<(SplitName, &'a str, ModalityMask), f32>;

fn describe((split, id, pattern): (SplitName, &str, ModalityMask)) -> String {
    format!("the sample {id:?} of `{split}` under {pattern}")
}

/// Reads rows {`split`, `id`, `pattern`, `pred`}: one for each validation and test sample under
/// each pattern. Under permanent missingness a validation sample needs only its own pattern.
pub fn read(path: &Path, corpus: &Corpus) -> Result<PredictionTable> {
    jsonl::read(path, |rows: Vec<(usize, Row)>| {
        let mut by_sample = RowsBySample::with_capacity(rows.len());
        for (number, row) in &rows {
            let pattern = row
                .pattern
                .parse()
                .with_context(|| format!("on line {number}"))?;
            let sample = (row.split, &*row.id, pattern);
            ensure!(
                by_sample.insert(sample, row.pred.0 as f32).is_none(),
                "line {number} repeats {}",
                describe(sample)
            );
        }
        let table = PredictionTable {
            valid: split_predictions(&by_sample, corpus.valid(), corpus.label_range())?,
            test: split_predictions(&by_sample, corpus.test(), corpus.label_range())?,
            valid_masks: corpus.valid().masks().map(Vec::from),
            ..PredictionTable::default()
        };
        reject_unknown_samples(&by_sample, corpus)?;
        Ok(table)
    })
}

/// Rejects a row for a validation or test sample that the corpus lacks. Rows of other splits are
/// ignored.
fn reject_unknown_samples(by_sample: &RowsBySample, corpus: &Corpus) -> Result<()> {
    for split in [corpus.valid(), corpus.test()] {
        let ids: HashSet<&str> = split.ids().iter().map(String::as_str).collect();
        let is_unknown = |(name, id, _): &&(SplitName, &str, ModalityMask)| {
            *name == split.name() && !ids.contains(id)
        };
        if let Some(&unknown) = by_sample.keys().filter(is_unknown).min() {
            bail!("it predicts {}, which the corpus lacks", describe(unknown));
        }
    }
    Ok(())
}

/// Builds one split's predictions. Fails if a sample lacks a row for a pattern that it needs.
fn split_predictions(
    by_sample: &RowsBySample,
    split: &Split,
    range: LabelRange,
) -> Result<Predictions> {
    let mut table = Predictions::default();
    for (index, id) in split.ids().iter().enumerate() {
        for (row, pattern) in table.patterns.iter_mut().zip(ModalityMask::PATTERNS) {
            let sample = (
                split.name(),
                id.as_str(),
                split.masks().map_or(pattern, |masks| masks[index]),
            );
            let label = by_sample
                .get(&sample)
                .with_context(|| format!("it has no prediction for {}", describe(sample)))?;
            row.push(to_unit(*label, range));
        }
    }
    Ok(table)
}

/// Maps a prediction to [0,1]. One very near 0 is nudged so that rounding keeps its sign, which is
/// all that accuracy depends on.
fn to_unit(label: f32, range: LabelRange) -> f32 {
    let mut unit = range.to_unit(label);
    while label != 0.0 && polarity(range.to_label(unit)) != polarity(label) {
        unit = if label > 0.0 {
            unit.next_up()
        } else {
            unit.next_down()
        };
    }
    unit
}
