//! MR-Bench-A's annotations in the authors' format: a folder with `<corpus>_<split>.jsonl`.
//!
//! Reading matches rows to samples by id. The functions named `from_…` are the `annotate` stage.

mod build;
mod case;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use build::{from_experts, from_human_labels, from_supplied, training_judgments};
pub use case::{Case, CaseCounts, CaseType};

use crate::corpus::{Corpus, Split, SplitName};
use crate::evaluate::CaseScores;
use crate::modality::Modality;
use formats::jsonl;

/// The file of one split's annotations.
pub fn file(folder: &Path, corpus_name: &str, split: SplitName) -> PathBuf {
    folder.join(format!("{corpus_name}_{split}.jsonl"))
}

/// The case of each of a split's samples, in the split's order.
pub fn cases(folder: &Path, corpus: &Corpus, split: &Split) -> Result<Vec<Case>> {
    read_rows(folder, corpus, split)
}

/// The experts' text, audio and visual judgments of a split's samples, on the label scale.
pub fn judgments(folder: &Path, corpus: &Corpus, split: &Split) -> Result<[Vec<f32>; 3]> {
    #[derive(Deserialize)]
    struct Row {
        unimodal: ByModality<jsonl::Number>,
    }
    let rows: Vec<Row> = read_rows(folder, corpus, split)?;
    let column = |modality: Modality| {
        rows.iter()
            .map(|Row { unimodal }| [unimodal.t, unimodal.a, unimodal.v][modality.index()].0 as f32)
            .collect()
    };
    Ok(Modality::ALL.map(column))
}

/// A JSON object with a value for text, audio and visual.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ByModality<T> {
    t: T,
    a: T,
    v: T,
}

impl<T> From<[T; 3]> for ByModality<T> {
    fn from([t, a, v]: [T; 3]) -> Self {
        Self { t, a, v }
    }
}

/// Scores any model on MR-Bench-A. The file `predictions` must have a row {`id`, `pred`}, on the
/// label scale, for each row of the file `annotations`.
pub fn score(annotations: &Path, predictions: &Path) -> Result<CaseScores> {
    #[derive(Deserialize)]
    struct Prediction {
        pred: jsonl::Number,
    }
    let ids = ids(annotations)?;
    let rows: Vec<Prediction> = rows_by_id(predictions, &ids)?;
    let values: Vec<_> = rows.iter().map(|row| row.pred.0).collect();
    Ok(CaseScores::compute(
        &rows_by_id(annotations, &ids)?,
        &values,
    ))
}

/// The number of rows of `predictions` that [`score`] leaves out, because no annotation has their id.
pub fn count_unannotated(annotations: &Path, predictions: &Path) -> Result<usize> {
    let annotated: HashSet<_> = ids(annotations)?.into_iter().collect();
    let predicted = ids(predictions)?;
    Ok(predicted
        .iter()
        .filter(|id| !annotated.contains(*id))
        .count())
}

fn ids(path: &Path) -> Result<Vec<String>> {
    jsonl::read(path, |rows: Vec<(_, RowId)>| {
        ensure!(!rows.is_empty(), "it has no rows");
        Ok(rows.into_iter().map(|(_, row)| row.id).collect())
    })
}

/// A row of an annotation file, of which only the sample id is read.
#[derive(Deserialize)]
struct RowId {
    #[serde(deserialize_with = "jsonl::id")]
    id: String,
}

fn read_rows<T: DeserializeOwned>(folder: &Path, corpus: &Corpus, split: &Split) -> Result<Vec<T>> {
    rows_by_id(&file(folder, corpus.name(), split.name()), split.ids())
}

/// Reads the row of each of `ids`, in that order. Rows with other ids are ignored.
fn rows_by_id<T: DeserializeOwned>(path: &Path, ids: &[String]) -> Result<Vec<T>> {
    jsonl::read_lines(path, |lines| {
        let mut by_id = HashMap::with_capacity(lines.len());
        for line in lines {
            let RowId { id } = line.parse()?;
            ensure!(
                !by_id.contains_key(&id),
                "line {} repeats the id {id:?}",
                line.number
            );
            by_id.insert(id, line);
        }
        let row = |id| {
            let line = by_id.get(id);
            line.with_context(|| format!("it has no row for the sample {id:?}"))?
                .parse()
        };
        ids.iter().map(row).collect()
    })
}
