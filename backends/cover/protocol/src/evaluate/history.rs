//! The validation scores in a training's `history.json`, and the epoch that they choose.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use sweeps::{Params, from_params};

use super::ScoreTable;
use crate::baselines::Settings;
use crate::baselines::lnln::Lnln;
use crate::metrics::RegressionMetrics;
use crate::parameters::RunParams;

/// The metric that names the epoch whose weights were tested.
pub const BEST_EPOCH: &str = "best_epoch";

/// The part of a `history.json` entry that [`best_epoch`] reads. The training loop writes the whole
/// entry.
#[derive(Debug, Deserialize)]
pub struct HistoryEntry {
    /// `None` for a method of one stage.
    stage: Option<usize>,
    /// `None` in a stage that is not validated.
    valid: Option<ValidationScores>,
}

/// [`RegressionMetrics`] as a history stores them. An undefined metric is `None`, since JSON has no
/// NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredMetrics {
    #[serde(rename = "MAE")]
    pub mae: Option<f64>,
    #[serde(rename = "Corr")]
    pub corr: Option<f64>,
    #[serde(rename = "Acc2")]
    pub acc2: Option<f64>,
    #[serde(rename = "F1")]
    pub f1: Option<f64>,
}

impl From<RegressionMetrics> for StoredMetrics {
    fn from(metrics: RegressionMetrics) -> Self {
        let [mae, corr, acc2, f1] = metrics
            .values()
            .map(|value| value.is_finite().then_some(value));
        Self {
            mae,
            corr,
            acc2,
            f1,
        }
    }
}

/// The scores of one validation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ValidationScores {
    /// The scores under each modality mask, by the mask's name.
    #[serde(flatten)]
    pub patterns: IndexMap<String, StoredMetrics>,
    #[serde(rename = "Avg")]
    pub average: StoredMetrics,
}

impl From<ScoreTable> for ValidationScores {
    fn from(table: ScoreTable) -> Self {
        let rows = table.rows.into_iter();
        Self {
            patterns: rows.map(|(name, metrics)| (name, metrics.into())).collect(),
            average: table.average.into(),
        }
    }
}

/// The last stage's first epoch with the highest validation score, counted from 1 through all
/// stages. This is the epoch that the training loop keeps.
pub fn best_epoch(history: &[HistoryEntry]) -> Option<usize> {
    let last_stage = history.last()?.stage;
    let mut best: Option<(usize, f64)> = None;
    for (epoch, entry) in (1..).zip(history) {
        if entry.stage != last_stage {
            continue;
        }
        let score = entry.valid.as_ref()?.average.corr?;
        if best.is_none_or(|(_, best_score)| score > best_score) {
            best = Some((epoch, score));
        }
    }
    best.map(|(epoch, _)| epoch)
}

/// The epochs over which a run's learning rate or its gate ramps up, whichever takes longer.
pub fn warmup_epochs(params: &Params) -> f64 {
    let run = RunParams(params);
    if run.method_name() == Some(Lnln::NAME) {
        return from_params::<Lnln>(params).map_or(0.0, |lnln| lnln.warmup_epochs() as f64);
    }
    [run.warmup_epochs(), run.gate_warmup()]
        .into_iter()
        .flatten()
        .fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn best(epochs: &[(usize, Option<f64>)]) -> Option<usize> {
        let entry = |&(stage, score): &(usize, Option<f64>)| {
            let valid = score.map(|score| json!({ "Avg": { "Corr": score } }));
            serde_json::from_value(json!({ "stage": stage, "valid": valid })).unwrap()
        };
        best_epoch(&Vec::from_iter(epochs.iter().map(entry)))
    }

    #[test]
    fn the_first_of_the_last_stages_highest_scores_is_kept() {
        let second_stage = [(2, Some(0.1)), (2, Some(0.3)), (2, Some(0.3))];
        assert_eq!(best(&second_stage), Some(2));
        for first_stage in [(1, Some(0.9)), (1, None)] {
            assert_eq!(best(&[&[first_stage][..], &second_stage].concat()), Some(3));
        }
        assert_eq!(best(&[]), None);
    }
}
