//! Computes the paper's metrics from a prediction table.

mod history;
mod named_metrics;
mod scores;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use history::{
    BEST_EPOCH, HistoryEntry, StoredMetrics, ValidationScores, best_epoch, warmup_epochs,
};
pub use named_metrics::{
    MetricFormat, VALIDATION_SCORE, metric_format, metric_names, run_metrics, table_metrics,
    with_companions,
};
pub use scores::{CaseScores, ScoreTable};

use crate::annotations::Case;
use crate::corpus::LabelRange;
use crate::masks::{self, RATES};
use crate::metrics::{RegressionMetrics, fraction};
use crate::modality::{Modality, ModalityMask};
use crate::prediction_table::Predictions;
use crate::settings::Steering;

/// Scores predictions against one split's labels and annotations.
///
/// In every method, `Some(tau)` selects robust mode with that threshold, and `None` accuracy mode.
#[derive(Clone, Copy, Debug)]
pub struct Scorer<'a> {
    /// The corpus's label scale.
    pub range: LabelRange,
    /// The split's labels, on that scale.
    pub labels: &'a [f32],
    /// The split's MR-Bench-A cases, if it is annotated.
    pub cases: Option<&'a [Case]>,
}

impl<'a> Scorer<'a> {
    /// A scorer without annotations.
    pub fn new(range: LabelRange, labels: &'a [f32]) -> Self {
        Self {
            range,
            labels,
            cases: None,
        }
    }

    /// The metrics under each of the seven patterns, and their average `Avg`.
    pub fn patterns(&self, predictions: &Predictions, tau: Option<f64>) -> Result<ScoreTable> {
        let row = |mask: ModalityMask| {
            Ok((
                mask.name().to_owned(),
                self.regression(predictions, &self.repeat_mask(mask), tau)?,
            ))
        };
        Ok(ScoreTable::new(
            ModalityMask::PATTERNS
                .into_iter()
                .map(row)
                .collect::<Result<_>>()?,
            scores::PATTERN_AVERAGE,
        ))
    }

    /// The metrics at each of the seven missing rates, and their average `Rate`.
    pub fn rates(
        &self,
        predictions: &Predictions,
        tau: Option<f64>,
        streams: usize,
    ) -> Result<ScoreTable> {
        let row = |rate| {
            let masks = masks::at_rate(self.labels.len(), rate, streams);
            Ok((
                scores::rate_name(rate),
                self.regression(predictions, &masks, tau)?,
            ))
        };
        Ok(ScoreTable::new(
            RATES.into_iter().map(row).collect::<Result<_>>()?,
            scores::RATE_AVERAGE,
        ))
    }

    /// An epoch's validation metrics, as in `history.json`. `average.corr` is the validation score.
    ///
    /// `tau` is the training's threshold. Under permanent missingness, `masks` has each sample's
    /// fixed mask.
    pub fn validation(
        &self,
        predictions: &Predictions,
        tau: Option<f64>,
        masks: Option<&[ModalityMask]>,
    ) -> Result<ScoreTable> {
        match masks {
            Some(masks) => {
                predictions.check_lengths(self.labels.len())?;
                Ok(ScoreTable::only_average(self.regression(
                    predictions,
                    masks,
                    tau,
                )?))
            }
            None => self.patterns(predictions, tau),
        }
    }

    /// MR-Bench-A's scores, if the split has annotations.
    pub fn mrbench_a(
        &self,
        predictions: &Predictions,
        tau: Option<f64>,
    ) -> Result<Option<CaseScores>> {
        let Some(cases) = self.cases else {
            return Ok(None);
        };
        let under = |mask| self.on_label_scale(predictions, &self.repeat_mask(mask), tau);
        let scores = CaseScores::compute(cases, &under(ModalityMask::TAV)?);
        // A steered table has no unsteered visual view, which the two extra scores need.
        if scores.n_conflict == 0 || predictions.text_gate.is_some() {
            return Ok(Some(scores));
        }
        let visual: Vec<_> = predictions
            .single(Modality::Visual)
            .iter()
            .map(|&unit| self.range.to_label(unit))
            .collect();
        Ok(Some(CaseScores {
            conf_by_v: Some(CaseScores::compute(cases, &visual).conf),
            conf_wo_t: Some(CaseScores::compute(cases, &under(ModalityMask::AV)?).conf),
            ..scores
        }))
    }

    /// The authors' `results.json`, or `results_override.json`: accuracy mode and, with a
    /// `tau_test`, robust mode. Rates are left out if `rate_streams` is `None`.
    pub fn results(
        &self,
        predictions: &Predictions,
        tau_test: Option<f64>,
        rate_streams: Option<usize>,
    ) -> Result<Value> {
        let mut results =
            json!({ "accuracy": self.mode_results(predictions, None, rate_streams)? });
        if tau_test.is_some() {
            results["robust"] = self.mode_results(predictions, tau_test, rate_streams)?;
        }
        Ok(results)
    }

    /// The authors' `results_steering.json`, from predictions that were steered with `steering`.
    pub fn steering_results(&self, predictions: &Predictions, steering: Steering) -> Result<Value> {
        let mut results = self.mode_results(predictions, None, None)?;
        results["text_gate_rate"] =
            json!(text_gate_rate(predictions).context("the predictions are not steered")?);
        results["alpha"] = json!(steering.alpha);
        results["tau_d"] = json!(steering.tau_d);
        Ok(results)
    }

    /// All scores at one gate threshold: by pattern, and by missing rate and on MR-Bench-A if
    /// available.
    fn mode_results(
        &self,
        predictions: &Predictions,
        tau: Option<f64>,
        rate_streams: Option<usize>,
    ) -> Result<Value> {
        predictions.check(self.labels.len())?;
        let mut results = json!({ "patterns": self.patterns(predictions, tau)? });
        if let Some(tau) = tau {
            results["tau_test"] = json!(tau);
        }
        if let Some(streams) = rate_streams {
            results["rates"] = json!(self.rates(predictions, tau, streams)?);
        }
        if let Some(scores) = self.mrbench_a(predictions, tau)? {
            results["mrbench_a"] = json!(scores);
        }
        Ok(results)
    }

    fn repeat_mask(&self, mask: ModalityMask) -> Vec<ModalityMask> {
        vec![mask; self.labels.len()]
    }

    /// Each sample's prediction under its mask, converted to the label scale.
    fn on_label_scale(
        &self,
        predictions: &Predictions,
        masks: &[ModalityMask],
        tau: Option<f64>,
    ) -> Result<Vec<f32>> {
        Ok(predictions
            .look_up(masks, tau)?
            .into_iter()
            .map(|unit| self.range.to_label(unit))
            .collect())
    }

    /// The regression metrics of the predictions under `masks`.
    fn regression(
        &self,
        predictions: &Predictions,
        masks: &[ModalityMask],
        tau: Option<f64>,
    ) -> Result<RegressionMetrics> {
        Ok(RegressionMetrics::compute(
            &self.on_label_scale(predictions, masks, tau)?,
            self.labels,
        ))
    }
}

/// How often the text's reference view triggered steering, over the patterns that have text.
fn text_gate_rate(predictions: &Predictions) -> Option<f64> {
    let rows = ModalityMask::PATTERNS
        .iter()
        .zip(predictions.text_gate.as_ref()?);
    Some(fraction(
        rows.filter(|(mask, _)| mask.has(Modality::Text))
            .flat_map(|(_, fired)| fired)
            .copied(),
    ))
}
