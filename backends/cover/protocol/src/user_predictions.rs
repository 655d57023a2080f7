//! The predictions of a user's own method, which become a table like any other method's.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::corpus::{Corpus, LabelRange, Split, SplitName};
use crate::metrics::polarity;
use crate::modality::ModalityMask;
use crate::prediction_table::{PredictionTable, Predictions};
use formats::jsonl;

#[derive(Deserialize)]
struct Row {
    split: SplitName,
    #[serde(deserialize_with = "jsonl::id")]
    id: String,
    pattern: String,
    /// On the label scale.
    pred: jsonl::Number,
}

type Given<'a> = HashMap<(SplitName, &'a str, ModalityMask), f32>;

fn describe((split, id, pattern): (SplitName, &str, ModalityMask)) -> String {
    format!("the sample {id:?} of `{split}` under {pattern}")
}

/// Reads rows {`split`, `id`, `pattern`, `pred`}: one for each validation and test sample under
/// each pattern. Under permanent missingness a validation sample needs only its own pattern.
pub fn read(path: &Path, corpus: &Corpus) -> Result<PredictionTable> {
    jsonl::read(path, |rows: Vec<(usize, Row)>| {
        let mut given = Given::with_capacity(rows.len());
        for (number, row) in &rows {
            let pattern = row
                .pattern
                .parse()
                .with_context(|| format!("on line {number}"))?;
            let sample = (row.split, &*row.id, pattern);
            ensure!(
                given.insert(sample, row.pred.0 as f32).is_none(),
                "line {number} repeats {}",
                describe(sample)
            );
        }
        let table = PredictionTable {
            valid: predictions(&given, corpus.valid(), corpus.label_range())?,
            test: predictions(&given, corpus.test(), corpus.label_range())?,
            valid_keys: corpus.valid().masks().map(Vec::from),
            ..PredictionTable::default()
        };
        refuse_strays(&given, corpus)?;
        Ok(table)
    })
}

/// Rows of other splits than the scored ones do no harm.
fn refuse_strays(given: &Given, corpus: &Corpus) -> Result<()> {
    for split in [corpus.valid(), corpus.test()] {
        let ids: HashSet<&str> = split.ids().iter().map(String::as_str).collect();
        let is_stray = |(name, id, _): &&(SplitName, &str, ModalityMask)| {
            *name == split.name() && !ids.contains(id)
        };
        if let Some(&stray) = given.keys().filter(is_stray).min() {
            bail!("it predicts {}, which the corpus lacks", describe(stray));
        }
    }
    Ok(())
}

fn predictions(given: &Given, split: &Split, range: LabelRange) -> Result<Predictions> {
    let mut table = Predictions::default();
    for (index, id) in split.ids().iter().enumerate() {
        for (row, pattern) in table.patterns.iter_mut().zip(ModalityMask::PATTERNS) {
            let sample = (
                split.name(),
                &**id,
                split.masks().map_or(pattern, |keys| keys[index]),
            );
            let label = given
                .get(&sample)
                .with_context(|| format!("it has no prediction for {}", describe(sample)))?;
            row.push(to_unit(*label, range));
        }
    }
    Ok(table)
}

/// A prediction very near 0 must keep its sign, which is all that accuracy reads.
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
