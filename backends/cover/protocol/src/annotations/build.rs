//! The `annotate` stage: writes annotations in the authors' format, from each source of judgments.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ByModality, Case, CaseCounts, file, read_rows};
use crate::corpus::{Corpus, Split, SplitName};
use crate::metrics::{four_decimals, polarity};
use formats::files;

/// Annotates a corpus from its own human unimodal labels.
pub fn from_human_labels(corpus: &Corpus, out: &Path) -> Result<()> {
    write_folder(corpus, "human unimodal labels", out, |split| {
        let labels = split.unimodal_labels().with_context(|| {
            format!(
                "the split `{}` of `{}` has no human unimodal labels",
                split.name(),
                corpus.name()
            )
        })?;
        Ok(case_rows(corpus, split, &by_sample(split, labels)?))
    })
}

/// Annotates a corpus from experts' judgments on the label scale, indexed by split (training,
/// validation, test), modality and sample.
pub fn from_experts(corpus: &Corpus, judgments: &[[Vec<f32>; 3]; 3], out: &Path) -> Result<()> {
    write_folder(corpus, "out-of-fold experts", out, |split| {
        let judgments = by_sample(split, &judgments[split.name() as usize])?;
        let mut rows = case_rows(corpus, split, &judgments);
        for (row, &judgments) in rows.iter_mut().zip(&judgments) {
            row["unimodal"] = rounded(judgments);
        }
        Ok(rows)
    })
}

/// Copies the annotations in the folder `supplied`, after checking that they cover the corpus.
pub fn from_supplied(corpus: &Corpus, supplied: &Path, out: &Path) -> Result<()> {
    write_folder(corpus, "supplied annotations", out, |split| {
        // Parse the cases first, so that an error names the supplied file and the line.
        super::cases(supplied, corpus, split)?;
        read_rows(supplied, corpus, split)
    })
}

/// Writes judgments of the training split alone, without case types, as permanent missingness needs.
pub fn training_judgments(corpus: &Corpus, judgments: &[Vec<f32>; 3], out: &Path) -> Result<()> {
    let rows = corpus
        .train()
        .ids()
        .iter()
        .zip(by_sample(corpus.train(), judgments)?);
    let rows: Vec<_> = rows
        .map(|(id, judgments)| json!({ "id": id, "unimodal": rounded(judgments) }))
        .collect();
    write_rows(corpus, SplitName::Train, &rows, out)
}

/// Checks a split's judgments, and transposes them to one triple for each sample.
fn by_sample(split: &Split, judgments: &[Vec<f32>; 3]) -> Result<Vec<[f64; 3]>> {
    let name = split.name();
    ensure!(
        judgments.iter().all(|column| column.len() == split.len()),
        "the judgments do not cover the split `{name}`"
    );
    ensure!(
        judgments.iter().flatten().all(|value| value.is_finite()),
        "a judgment of the split `{name}` is not finite"
    );
    Ok((0..split.len())
        .map(|sample| judgments.each_ref().map(|column| column[sample].into()))
        .collect())
}

/// The annotation row of each sample: its id, case type and polarities.
fn case_rows(corpus: &Corpus, split: &Split, judgments: &[[f64; 3]]) -> Vec<Value> {
    let kappa = corpus.label_range().kappa();
    let row = |((id, &label), &judgments): ((&String, &f32), &[f64; 3])| {
        let case = Case::from_judgments(label.into(), judgments, kappa);
        json!({
            "id": id,
            "case_type": case.case_type,
            "label_polarity": case.label_polarity,
            "polarity": ByModality::from(judgments.map(polarity)),
            "shortcut_polarity": case.shortcut_polarity,
        })
    };
    split
        .ids()
        .iter()
        .zip(split.labels())
        .zip(judgments)
        .map(row)
        .collect()
}

fn rounded(judgments: [f64; 3]) -> Value {
    json!(ByModality::from(judgments.map(four_decimals)))
}

/// Writes the rows of each split, and `<corpus>_stats.json` with the counts of the case types.
fn write_folder(
    corpus: &Corpus,
    judged_by: &str,
    out: &Path,
    rows: impl Fn(&Split) -> Result<Vec<Value>>,
) -> Result<()> {
    let mut stats = json!({ "dataset": corpus.name(), "kappa": corpus.label_range().kappa(), "judgments": judged_by });
    for split in corpus.required() {
        let rows = rows(split)?;
        let cases: Vec<_> = rows
            .iter()
            .map(Case::deserialize)
            .collect::<Result<_, _>>()?;
        stats[split.name().as_str()] = json!(CaseCounts::count(&cases));
        write_rows(corpus, split.name(), &rows, out)?;
    }
    files::write(
        &out.join(format!("{}_stats.json", corpus.name())),
        format!("{stats:#}\n").as_bytes(),
    )
}

fn write_rows(corpus: &Corpus, split: SplitName, rows: &[Value], out: &Path) -> Result<()> {
    let lines: Vec<_> = rows.iter().map(|row| format!("{row}\n")).collect();
    files::write(&file(out, corpus.name(), split), lines.concat().as_bytes())
}
