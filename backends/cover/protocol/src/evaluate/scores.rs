//! The groups of scores in the authors' result files.

use serde::{Serialize, Serializer};

use crate::annotations::{Case, CaseType};
use crate::metrics::{RegressionMetrics, fraction, polarity};

pub(super) const PATTERN_AVERAGE: &str = "Avg";
pub(super) const RATE_AVERAGE: &str = "Rate";

pub(super) fn rate_name(rate: f64) -> String {
    format!("rate_{rate}")
}

/// Metrics for each pattern or each missing rate. Serialises as one JSON object whose last entry is
/// the average.
#[derive(Clone, Debug, PartialEq)]
pub struct ScoreTable {
    /// Each pattern's or rate's name and metrics.
    pub rows: Vec<(String, RegressionMetrics)>,
    /// The average over the rows.
    pub average: RegressionMetrics,
    average_name: &'static str,
}

impl ScoreTable {
    pub(super) fn new(rows: Vec<(String, RegressionMetrics)>, average_name: &'static str) -> Self {
        let metrics: Vec<_> = rows.iter().map(|row| row.1).collect();
        Self {
            rows,
            average: RegressionMetrics::average(&metrics),
            average_name,
        }
    }

    /// A table without rows, for samples that each have their own mask.
    pub(super) fn only_average(average: RegressionMetrics) -> Self {
        Self {
            rows: Vec::new(),
            average,
            average_name: PATTERN_AVERAGE,
        }
    }

    /// The rows, and then the average.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &RegressionMetrics)> {
        let rows = self
            .rows
            .iter()
            .map(|(name, metrics)| (name.as_str(), metrics));
        rows.chain([(self.average_name, &self.average)])
    }
}

impl Serialize for ScoreTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.entries())
    }
}

/// MR-Bench-A's scores, as fractions; NaN for a group without cases.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CaseScores {
    /// The number of consensus cases.
    pub n_consensus: usize,
    /// The number of conflict cases.
    pub n_conflict: usize,
    /// The fraction of consensus cases that are predicted with the label's polarity.
    #[serde(rename = "Cons")]
    pub cons: f64,
    /// The fraction of conflict cases that are predicted with the label's polarity.
    #[serde(rename = "Conf")]
    pub conf: f64,
    /// The fraction of conflict cases that are predicted with the text's polarity.
    #[serde(rename = "ShortErr")]
    pub short_err: f64,
    /// `conf` of the visual single view.
    #[serde(rename = "Conf_by_v", skip_serializing_if = "Option::is_none")]
    pub conf_by_v: Option<f64>,
    /// `conf` without the text.
    #[serde(rename = "Conf_wo_t", skip_serializing_if = "Option::is_none")]
    pub conf_wo_t: Option<f64>,
}

impl CaseScores {
    /// Scores one label-scale prediction for each case. A prediction of exactly 0 is wrong.
    pub fn compute<T: Copy + Into<f64>>(cases: &[Case], predictions: &[T]) -> Self {
        assert_eq!(
            cases.len(),
            predictions.len(),
            "one prediction for each case"
        );
        let group = |wanted| {
            cases
                .iter()
                .zip(predictions)
                .filter(move |(case, _)| case.case_type == wanted)
        };
        let rate_of = |wanted, answer: fn(&Case) -> i8| {
            fraction(group(wanted).map(|(case, &prediction)| polarity(prediction) == answer(case)))
        };
        Self {
            n_consensus: group(CaseType::Consensus).count(),
            n_conflict: group(CaseType::Conflict).count(),
            cons: rate_of(CaseType::Consensus, |case| case.label_polarity),
            conf: rate_of(CaseType::Conflict, |case| case.label_polarity),
            short_err: rate_of(CaseType::Conflict, |case| case.shortcut_polarity),
            conf_by_v: None,
            conf_wo_t: None,
        }
    }
}
