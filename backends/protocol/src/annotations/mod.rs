//! MR-Bench-A's annotations in the authors' format: a folder with `<corpus>_<split>.jsonl`.
//!
//! Reading matches rows to samples by id. The functions named `from_…` are the `annotate` stage.

mod build;
mod case;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use build::{from_experts, from_human_labels, from_supplied, training_judgments};
pub use case::{Case, CaseCounts, CaseType};

use crate::corpus::{Corpus, Split, SplitName};
use crate::files;
use crate::pattern::Modality;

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
        unimodal: ByModality<f32>,
    }
    let rows: Vec<Row> = read_rows(folder, corpus, split)?;
    let column = |modality: Modality| {
        rows.iter()
            .map(|Row { unimodal }| [unimodal.t, unimodal.a, unimodal.v][modality.index()])
            .collect()
    };
    Ok(Modality::ALL.map(column))
}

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

/// The row of each of a split's samples. Rows of other samples are allowed.
fn read_rows<T: DeserializeOwned>(folder: &Path, corpus: &Corpus, split: &Split) -> Result<Vec<T>> {
    #[derive(Deserialize)]
    struct Named {
        id: Value,
    }
    files::read_mapped(&file(folder, corpus.name(), split.name()), |map| {
        let text = str::from_utf8(&map).context("it is not UTF-8")?;
        let mut lines = HashMap::with_capacity(split.len());
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            if line.trim().is_empty() {
                continue;
            }
            let id = match parse_line::<Named>(number, line)?.id {
                Value::String(id) => id,
                other => other.to_string(),
            };
            ensure!(
                !lines.contains_key(&id),
                "line {number} repeats the id {id:?}"
            );
            lines.insert(id, (number, line));
        }
        let row = |id| {
            let &(number, line) = lines
                .get(id)
                .with_context(|| format!("it has no row for the sample {id:?}"))?;
            parse_line(number, line)
        };
        split.ids().iter().map(row).collect()
    })
}

fn parse_line<T: DeserializeOwned>(number: usize, line: &str) -> Result<T> {
    serde_json::from_str(line).with_context(|| format!("in the row on line {number}"))
}
