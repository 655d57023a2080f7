//! Which epoch a training kept, and how long its warm-up was.

use serde::Deserialize;
use sweeps::{Params, from_params};

use crate::baselines::Settings;
use crate::baselines::lnln::Lnln;

/// The metric that names the epoch whose weights were tested.
pub const BEST_EPOCH: &str = "best_epoch";

/// The fields of an entry of `history.json` that choose the epoch.
#[derive(Debug, Deserialize)]
pub struct HistoryEntry {
    /// `None` for a method of one stage.
    stage: Option<usize>,
    /// `None` in a stage that is not validated.
    valid: Option<Validation>,
}

#[derive(Debug, Deserialize)]
struct Validation {
    #[serde(rename = "Avg")]
    average: Average,
}

#[derive(Debug, Deserialize)]
struct Average {
    #[serde(rename = "Corr")]
    correlation: Option<f64>,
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
        let score = entry.valid.as_ref()?.average.correlation?;
        if best.is_none_or(|(_, best_score)| score > best_score) {
            best = Some((epoch, score));
        }
    }
    best.map(|(epoch, _)| epoch)
}

/// The epochs over which a run's learning rate or its gate ramps up, whichever takes longer.
pub fn warmup_epochs(params: &Params) -> f64 {
    if params.get("method").and_then(|method| method.as_str()) == Some(Lnln::NAME) {
        return from_params::<Lnln>(params).map_or(0.0, |lnln| lnln.warmup_epochs() as f64);
    }
    ["warmup_epochs", "gate_warmup"]
        .into_iter()
        .filter_map(|key| params.get(key)?.as_f64())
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
