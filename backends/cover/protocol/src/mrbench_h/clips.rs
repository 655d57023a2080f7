//! A trained model's predictions for the clips of its own corpus.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Answer, Category, Item};
use crate::corpus::{Corpus, LabelRange, Split, SplitName};
use crate::metrics::{four_decimals, polarity};
use crate::modality::ModalityMask;
use crate::prediction_table::Predictions;
use formats::files;

/// The name of the file that the job which predicts the clips writes.
const FILE: &str = "clips.json";
/// The authors' names of the views that a model is scored on, and their masks.
pub(super) const VIEWS: [(&str, ModalityMask); 3] = [
    ("full", ModalityMask::TAV),
    ("transcript", ModalityMask::T),
    ("nonverbal", ModalityMask::AV),
];

/// The counts over one corpus's items, which [`pool`] adds up over runs.
const COUNTS: [&str; 4] = ["LS.n_right", "LS.n_misled", "NS.n_right", "n_answered"];
/// The metrics of the benchmark itself, which are the same for every model.
const CONSTANTS: [&str; 4] = ["LS.n", "NS.n", "LS.always_negative", "NS.always_negative"];
/// The metrics that [`pool`] computes.
const POOLED: [&str; 4] = ["LS.acc", "NS.acc", "LS.ShortErr", "n_unanswered"];

/// Every metric of a run with `mrbench_h`.
pub fn metric_names() -> impl Iterator<Item = String> {
    [POOLED, CONSTANTS, COUNTS]
        .concat()
        .into_iter()
        .map(String::from)
}

/// Whether a metric describes the whole benchmark, and not one corpus's items.
pub fn is_pooled(metric: &str) -> bool {
    POOLED.contains(&metric) || CONSTANTS.contains(&metric)
}

fn items_from<'a>(items: &'a [Item], name: &'a str) -> impl Iterator<Item = &'a Item> {
    items.iter().filter(move |item| item.source == name)
}

/// Collects the samples of the items that come from `corpus`, in the items' order. `None` if there
/// are no such items.
pub fn gather(items: &[Item], corpus: &Corpus) -> Result<Option<Split>> {
    let mut by_id = HashMap::new();
    for split in SplitName::ALL
        .into_iter()
        .filter_map(|name| corpus.split(name))
    {
        let ids = split.ids().iter().enumerate();
        by_id.extend(ids.map(|(index, id)| ((split.name(), id), (split, index))));
    }
    let find = |item: &Item| {
        let name = item.split()?;
        by_id.get(&(name, &item.source_id)).copied().with_context(|| {
            let Item { uid, source, source_id, .. } = item;
            format!("the item {uid:?} is the sample {source_id:?}, which the split `{name}` of `{source}` lacks")
        })
    };
    let samples: Vec<_> = items_from(items, corpus.name())
        .map(find)
        .collect::<Result<_>>()?;
    if samples.is_empty() {
        return Ok(None);
    }
    Split::gather(&samples).map(Some)
}

/// A run's result on MR-Bench-H: all items, and the predictions for those from the run's corpus.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clips {
    items: Vec<Item>,
    corpus: String,
    range: LabelRange,
    predictions: Predictions,
}

impl Clips {
    /// `predictions` are for the samples of [`gather`].
    pub fn new(items: Vec<Item>, corpus: &Corpus, predictions: Predictions) -> Result<Self> {
        predictions.check(items_from(&items, corpus.name()).count())?;
        Ok(Self {
            items,
            corpus: corpus.name().into(),
            range: corpus.label_range(),
            predictions,
        })
    }

    /// Reads the output folder of a job that predicted clips.
    pub fn load(folder: &Path) -> Result<Self> {
        files::read_mapped(&folder.join(FILE), |map| Ok(serde_json::from_slice(&map)?))
    }

    /// Writes what [`Self::load`] reads.
    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write(&folder.join(FILE), &serde_json::to_vec(self)?)
    }

    /// Each item of the corpus with its prediction on the label scale.
    fn scores(&self, mask: ModalityMask, tau: Option<f64>) -> Result<Vec<(&Item, f32)>> {
        if self.predictions.is_empty() {
            return Ok(Vec::new());
        }
        let units = self
            .predictions
            .look_up(&vec![mask; self.predictions.len()], tau)?;
        let scores = units.into_iter().map(|unit| self.range.to_label(unit));
        Ok(items_from(&self.items, &self.corpus).zip(scores).collect())
    }

    /// The rows of the authors' prediction file, in robust mode if there is a `tau`. The model's
    /// name gets the suffix `-robust` or `-steering` where that applies.
    pub fn answers(&self, model: &str, seed: u64, tau: Option<f64>) -> Result<Vec<Answer>> {
        let (suffix, views) = match (tau, &self.predictions.text_gate) {
            (_, Some(_)) => ("-steering", &VIEWS[..1]),
            (Some(_), None) => ("-robust", &VIEWS[..]),
            (None, None) => ("", &VIEWS[..]),
        };
        let mut rows = Vec::new();
        for &(view, mask) in views {
            for (item, score) in self.scores(mask, tau)? {
                let answer = Answer {
                    uid: item.uid.clone(),
                    model: format!("{model}{suffix}"),
                    view: view.into(),
                    seed: Some(seed.try_into()?),
                    score: four_decimals(score.into()),
                    polarity: Some(polarity(score)),
                };
                rows.push((item.split()?.as_str(), answer));
            }
        }
        rows.sort_by_key(|(split, _)| *split);
        Ok(rows.into_iter().map(|(_, answer)| answer).collect())
    }

    /// The run's counts, which [`pool`] combines with those of the runs on other corpora, and the
    /// benchmark's constants.
    pub fn metrics(&self, tau: Option<f64>) -> Result<Vec<(String, f64)>> {
        let scores = self.scores(ModalityMask::TAV, tau)?;
        let count_answers = |category, answer: fn(&Item) -> Option<i8>| {
            let gives = |&&(item, score): &&(&Item, f32)| {
                item.category == category && score != 0.0 && Some(polarity(score)) == answer(item)
            };
            scores.iter().filter(gives).count()
        };
        let counts = [
            count_answers(Category::Language, |item| Some(item.label_polarity)),
            count_answers(Category::Language, |item| item.distractor_polarity),
            count_answers(Category::NonVerbal, |item| Some(item.label_polarity)),
            scores.len(),
        ];
        let sizes = Category::ALL.map(|category| category.items_in(&self.items).count());
        let always_negative = Category::ALL.map(|category| category.always_negative(&self.items));
        let values = counts.into_iter().chain(sizes).map(|count| count as f64);
        let names = COUNTS.into_iter().chain(CONSTANTS).map(String::from);
        Ok(names.zip(values.chain(always_negative)).collect())
    }
}

/// The benchmark's scores from one seed's runs on different corpora. `metric` looks up one of a
/// run's [`Clips::metrics`]. An item that no run has answered counts as wrong.
pub fn pool<R>(
    runs: &[R],
    metric: impl Fn(&R, &str) -> Option<f64>,
) -> Option<[(&'static str, f64); 4]> {
    let sums = COUNTS.map(|name| {
        runs.iter()
            .map(|run| metric(run, name))
            .sum::<Option<f64>>()
    });
    let [ls_right, ls_misled, ns_right, answered] = sums;
    let ls = metric(runs.first()?, "LS.n")?;
    let ns = metric(runs.first()?, "NS.n")?;
    let values = [
        ls_right? / ls,
        ns_right? / ns,
        ls_misled? / ls,
        ls + ns - answered?,
    ];
    Some(std::array::from_fn(|index| (POOLED[index], values[index])))
}
