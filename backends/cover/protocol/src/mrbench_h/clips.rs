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

/// The file in the output of the job that predicts the clips.
const FILE: &str = "clips.json";
/// The authors' names for what a model is shown.
pub(super) const VIEWS: [(&str, ModalityMask); 3] = [
    ("full", ModalityMask::TAV),
    ("transcript", ModalityMask::T),
    ("nonverbal", ModalityMask::AV),
];

/// One run's share of the benchmark, which [`pool`] adds up.
const COUNTS: [&str; 4] = ["LS.n_right", "LS.n_misled", "NS.n_right", "n_answered"];
/// What is true of the benchmark whichever model answers.
const CONSTANTS: [&str; 4] = ["LS.n", "NS.n", "LS.always_negative", "NS.always_negative"];
/// What [`pool`] gives.
const POOLED: [&str; 4] = ["LS.acc", "NS.acc", "LS.ShortErr", "n_unanswered"];

/// Every metric of a run with `mrbench_h`.
pub fn metric_names() -> impl Iterator<Item = String> {
    [POOLED, CONSTANTS, COUNTS]
        .concat()
        .into_iter()
        .map(String::from)
}

/// Whether a metric is of the whole benchmark, and not of one corpus's items.
pub fn is_pooled(metric: &str) -> bool {
    POOLED.contains(&metric) || CONSTANTS.contains(&metric)
}

fn of_corpus<'a>(items: &'a [Item], name: &'a str) -> impl Iterator<Item = &'a Item> {
    items.iter().filter(move |item| item.source == name)
}

/// The samples behind the items of this corpus, in the items' order; `None` if it has none.
pub fn gather(items: &[Item], corpus: &Corpus) -> Result<Option<Split>> {
    let mut places = HashMap::new();
    for split in SplitName::ALL
        .into_iter()
        .filter_map(|name| corpus.split(name))
    {
        let ids = split.ids().iter().enumerate();
        places.extend(ids.map(|(index, id)| ((split.name(), id), (split, index))));
    }
    let find = |item: &Item| {
        let name = item.split()?;
        places.get(&(name, &item.source_id)).copied().with_context(|| {
            let Item { uid, source, source_id, .. } = item;
            format!("the item {uid:?} is the sample {source_id:?}, which the split `{name}` of `{source}` lacks")
        })
    };
    let samples: Vec<_> = of_corpus(items, corpus.name())
        .map(find)
        .collect::<Result<_>>()?;
    (!samples.is_empty())
        .then(|| Split::gather(&samples))
        .transpose()
}

/// The whole benchmark, and the predictions for one corpus's items.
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
        predictions.check(of_corpus(&items, corpus.name()).count())?;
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
    fn scores(&self, key: ModalityMask, tau: Option<f64>) -> Result<Vec<(&Item, f32)>> {
        if self.predictions.is_empty() {
            return Ok(Vec::new());
        }
        let units = self
            .predictions
            .look_up(&vec![key; self.predictions.len()], tau)?;
        let scores = units.into_iter().map(|unit| self.range.to_label(unit));
        Ok(of_corpus(&self.items, &self.corpus).zip(scores).collect())
    }

    /// The rows of the authors' file, in robust mode if there is a `tau`. `-robust` or `-steering`
    /// is added to the model's name.
    pub fn answers(&self, model: &str, seed: u64, tau: Option<f64>) -> Result<Vec<Answer>> {
        let (suffix, views) = match (tau, &self.predictions.text_gate) {
            (_, Some(_)) => ("-steering", &VIEWS[..1]),
            (Some(_), None) => ("-robust", &VIEWS[..]),
            (None, None) => ("", &VIEWS[..]),
        };
        let mut rows = Vec::new();
        for &(view, key) in views {
            for (item, score) in self.scores(key, tau)? {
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

    /// What the run adds to the benchmark's figures, which [`pool`] gives.
    pub fn metrics(&self, tau: Option<f64>) -> Result<Vec<(String, f64)>> {
        let scores = self.scores(ModalityMask::TAV, tau)?;
        let giving = |category, answer: fn(&Item) -> Option<i8>| {
            let gives = |&&(item, score): &&(&Item, f32)| {
                item.category == category && score != 0.0 && Some(polarity(score)) == answer(item)
            };
            scores.iter().filter(gives).count()
        };
        let counts = [
            giving(Category::Language, |item| Some(item.label_polarity)),
            giving(Category::Language, |item| item.distractor_polarity),
            giving(Category::NonVerbal, |item| Some(item.label_polarity)),
            scores.len(),
        ];
        let sizes = Category::ALL.map(|category| category.of(&self.items).count());
        let floors = Category::ALL.map(|category| category.always_negative(&self.items));
        let values = counts.into_iter().chain(sizes).map(|count| count as f64);
        let names = COUNTS.into_iter().chain(CONSTANTS).map(String::from);
        Ok(names.zip(values.chain(floors)).collect())
    }
}

/// The benchmark's figures from one seed's runs on different corpora. `metric` looks up one of a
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
    let (ls, ns) = (
        metric(runs.first()?, CONSTANTS[0])?,
        metric(runs.first()?, CONSTANTS[1])?,
    );
    let values = [
        ls_right? / ls,
        ns_right? / ns,
        ls_misled? / ls,
        ls + ns - answered?,
    ];
    Some(std::array::from_fn(|index| (POOLED[index], values[index])))
}
