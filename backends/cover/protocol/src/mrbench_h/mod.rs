//! MR-Bench-H: clips in which human annotators found a misleading signal. In the category LS the
//! language misleads, and in NS the audio or the visual signal does.

mod clips;
mod scores;

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};

pub use clips::{Clips, gather, is_pooled, metric_names, pool};
pub use scores::Scores;

use crate::corpus::{SplitName, known};
use crate::metrics::fraction;
use crate::polarity_json;
use crate::spelling::same_name;
use formats::jsonl;

/// Which signal of a clip misleads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Category {
    /// LS: the text.
    #[serde(rename = "L")]
    Language,
    /// NS: the audio or the visual signal.
    #[serde(rename = "V")]
    NonVerbal,
}

impl Category {
    /// Both categories, in the paper's order.
    pub const ALL: [Self; 2] = [Self::Language, Self::NonVerbal];

    /// `LS` or `NS`.
    pub fn name(self) -> &'static str {
        ["LS", "NS"][self as usize]
    }

    /// The items of this category.
    fn items_in(self, items: &[Item]) -> impl Iterator<Item = &Item> + Clone {
        items.iter().filter(move |item| item.category == self)
    }

    /// The accuracy of a model that calls every clip negative.
    pub fn always_negative(self, items: &[Item]) -> f64 {
        fraction(self.items_in(items).map(|item| item.label_polarity < 0))
    }
}

/// One clip of the benchmark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    #[serde(deserialize_with = "jsonl::id")]
    uid: String,
    #[serde(deserialize_with = "corpus_name")]
    source: String,
    #[serde(deserialize_with = "jsonl::id")]
    source_id: String,
    #[serde(default, deserialize_with = "jsonl::optional_id")]
    source_split: Option<String>,
    category: Category,
    #[serde(deserialize_with = "polarity_json::required")]
    label_polarity: i8,
    /// The misleading answer. Without one, no answer to the item is a shortcut error.
    #[serde(deserialize_with = "polarity_json::optional")]
    distractor_polarity: Option<i8>,
}

impl Item {
    /// Reads the benchmark's file.
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        jsonl::read(path, |rows: Vec<(usize, Self)>| {
            ensure!(!rows.is_empty(), "it has no items");
            let mut seen = HashSet::new();
            for (number, Self { uid, .. }) in &rows {
                ensure!(seen.insert(uid), "line {number} repeats the uid {uid:?}");
            }
            Ok(rows.into_iter().map(|(_, item)| item).collect())
        })
    }

    /// The split of the source corpus that holds the item's features.
    pub fn split(&self) -> Result<SplitName> {
        let written = self.source_split.as_deref().unwrap_or("null");
        let named = written.to_lowercase().replace(' ', "");
        match (&*self.source, &*named) {
            ("iemocap", "session5" | "test") | ("meld", "test") => Ok(SplitName::Test),
            ("iemocap" | "meld" | "mustardpp", _) => Ok(SplitName::Pool),
            _ => (SplitName::ALL
                .into_iter()
                .find(|split| split.as_str() == named))
            .with_context(|| {
                let Self { uid, source, .. } = self;
                format!("the `source_split` of the item {uid:?} is `{written}`, which is no split of `{source}`")
            }),
        }
    }
}

/// One model's answer to one item, as a row of the authors' prediction files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    #[serde(deserialize_with = "jsonl::id")]
    uid: String,
    model: String,
    /// The modalities that the model was shown, such as `full`.
    #[serde(deserialize_with = "view_name")]
    view: String,
    #[serde(default, deserialize_with = "jsonl::optional_integer")]
    seed: Option<i64>,
    /// The prediction on the label scale. Scoring does not read it.
    #[serde(skip_deserializing)]
    score: f64,
    /// The predicted polarity. A missing one counts as wrong.
    #[serde(default, deserialize_with = "polarity_json::optional")]
    polarity: Option<i8>,
}

impl Answer {
    /// Reads a file of predictions.
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        jsonl::read(path, |rows: Vec<(usize, Self)>| {
            ensure!(!rows.is_empty(), "it has no rows");
            // A single row without a polarity is a wrong answer, but a whole file of them means a
            // misspelt key.
            ensure!(
                rows.iter().any(|(_, answer)| answer.polarity.is_some()),
                "no row has a `polarity`"
            );
            Ok(rows.into_iter().map(|(_, answer)| answer).collect())
        })
    }

    /// The name of the model that gave the answer.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Formats answers as the content of a prediction file.
    pub fn to_jsonl(answers: &[Self]) -> Result<String> {
        let line = |answer| Ok(serde_json::to_string(answer)? + "\n");
        answers.iter().map(line).collect()
    }
}

/// Reads a corpus's name, which may be spelled as the paper does.
fn corpus_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let written = String::deserialize(deserializer)?;
    Ok(known::find_by_spelling(&written).map_or(written, |known| known.name.into()))
}

/// Reads a view's name in any spelling, so that `Full` and `full` are one view.
fn view_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let written = String::deserialize(deserializer)?;
    let usual = clips::VIEWS
        .iter()
        .find(|(name, _)| same_name(name, &written));
    Ok(usual.map_or(written, |(name, _)| name.to_string()))
}
