//! The entries of a training's `history.json`, in the authors' format.

use cover_protocol::evaluate::ScoreTable;
use cover_protocol::metrics::RegressionMetrics;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// One epoch of a fusion model or a baseline. `valid` is `None` in a stage that is not validated.
pub type EpochRecord = nn::training::EpochRecord<Option<ValidationScores>>;

/// [`RegressionMetrics`] as a history stores them. An undefined metric is `None`, since JSON has no
/// NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    #[serde(rename = "MAE")]
    pub mae: Option<f64>,
    #[serde(rename = "Corr")]
    pub corr: Option<f64>,
    #[serde(rename = "Acc2")]
    pub acc2: Option<f64>,
    #[serde(rename = "F1")]
    pub f1: Option<f64>,
}

impl From<RegressionMetrics> for Scores {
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
    pub patterns: IndexMap<String, Scores>,
    #[serde(rename = "Avg")]
    pub average: Scores,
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
