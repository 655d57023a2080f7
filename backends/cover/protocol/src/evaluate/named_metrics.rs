//! A run's metrics as a flat list of names and values, and how tables format each metric.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::scores::{PATTERN_AVERAGE, RATE_AVERAGE, rate_name};
use super::{BEST_EPOCH, CaseScores, Scorer, text_gate_rate};
use crate::annotations::{self, Case};
use crate::corpus::Corpus;
use crate::masks::RATES;
use crate::metrics::RegressionMetrics;
use crate::modality::ModalityMask;
use crate::prediction_table::PredictionTable;
use crate::settings::{EvalSettings, Mode};
use crate::{diagnosis, mrbench_h};

const CASE_METRICS: [&str; 7] = [
    "Cons",
    "Conf",
    "ShortErr",
    "Conf_by_v",
    "Conf_wo_t",
    "n_consensus",
    "n_conflict",
];
/// The only metric that is not measured on the test split, and so the only one that a search may
/// use.
pub const VALIDATION_SCORE: &str = "valid.Corr";
const TEXT_GATE_RATE: &str = "text_gate_rate";

/// Every metric that a run can have: those of [`run_metrics`], then [`BEST_EPOCH`], and then the
/// metrics of a diagnosis and of MR-Bench-H.
pub fn metric_names() -> Vec<String> {
    let patterns = ModalityMask::PATTERNS
        .map(ModalityMask::name)
        .into_iter()
        .chain([PATTERN_AVERAGE])
        .map(String::from);
    let groups = patterns
        .chain(RATES.map(rate_name))
        .chain([RATE_AVERAGE.to_owned()]);
    let others = CASE_METRICS
        .into_iter()
        .chain([TEXT_GATE_RATE, VALIDATION_SCORE, BEST_EPOCH])
        .map(String::from);
    groups
        .flat_map(|group| grouped_names(&group))
        .chain(others)
        .chain(diagnosis::metric_names())
        .chain(mrbench_h::metric_names())
        .collect()
}

fn grouped_names(group: &str) -> [String; 4] {
    RegressionMetrics::NAMES.map(|metric| format!("{group}.{metric}"))
}

/// Like [`table_metrics`], from the files of a prepared corpus, a prediction table and annotations.
pub fn run_metrics(
    corpus: &Path,
    table: &Path,
    annotations: Option<&Path>,
    evaluation: &EvalSettings,
) -> Result<Vec<(String, f64)>> {
    let corpus = Corpus::open(corpus)?;
    let cases = annotations
        .map(|folder| annotations::cases(folder, &corpus, corpus.test()))
        .transpose()?;
    table_metrics(
        &corpus,
        &PredictionTable::load(table)?,
        cases.as_deref(),
        evaluation,
    )
    .with_context(|| format!("cannot score `{}`", table.display()))
}

/// A run's metrics on the test split, given that split's `cases`. An undefined one is NaN.
///
/// `valid.Corr` is the score that chose the training's epoch, in the training's `valid_mode`. A run
/// in robust mode is validated with its own `tau_test` instead.
pub fn table_metrics(
    corpus: &Corpus,
    table: &PredictionTable,
    cases: Option<&[Case]>,
    evaluation: &EvalSettings,
) -> Result<Vec<(String, f64)>> {
    let steered = table.test.text_gate.is_some();
    ensure!(
        steered == (evaluation.mode == Mode::Steering),
        "steered predictions and the mode `steering` go together"
    );
    let tau = match evaluation.mode {
        Mode::Robust => Some(
            evaluation
                .tau_test
                .or(table.tau)
                .context("robust mode needs `tau_test`: the training has no τ")?,
        ),
        Mode::Accuracy | Mode::Steering => None,
    };
    let test = Scorer {
        range: corpus.label_range(),
        labels: corpus.test().labels(),
        cases,
    };
    let mut metrics = Vec::new();
    for scores in [
        test.patterns(&table.test, tau)?,
        test.rates(&table.test, tau, evaluation.rate_streams)?,
    ] {
        metrics.extend(
            scores
                .entries()
                .flat_map(|(group, row)| grouped_names(group).into_iter().zip(row.values())),
        );
    }
    if let Some(scores) = test.mrbench_a(&table.test, tau)? {
        metrics.extend(case_metrics(scores));
    }
    if let Some(rate) = text_gate_rate(&table.test) {
        metrics.push((TEXT_GATE_RATE.to_owned(), rate));
    }

    let valid = Scorer::new(corpus.label_range(), corpus.valid().labels());
    let valid_tau = tau.or(table.valid_mode.tau(table.tau).filter(|_| !steered));
    let validation = valid.validation(&table.valid, valid_tau, table.valid_masks.as_deref())?;
    metrics.push((VALIDATION_SCORE.to_owned(), validation.average.corr));
    Ok(metrics)
}

/// The scores as pairs of metric name and value, without those that are absent.
fn case_metrics(scores: CaseScores) -> impl Iterator<Item = (String, f64)> {
    let values = [
        Some(scores.cons),
        Some(scores.conf),
        Some(scores.short_err),
        scores.conf_by_v,
        scores.conf_wo_t,
        Some(scores.n_consensus as f64),
        Some(scores.n_conflict as f64),
    ];
    CASE_METRICS
        .into_iter()
        .zip(values)
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
}

/// A metric's direction, and its number format in the paper's tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MetricFormat {
    /// `None` for a metric that is neither better nor worse when higher, such as a count.
    pub higher_is_better: Option<bool>,
    /// The factor that the value is multiplied by, such as 100 for a percentage.
    pub scale: f64,
    /// The number of decimals of the scaled value.
    pub decimals: usize,
}

/// The format of one of [`metric_names`] in a table that has the metrics `shown`.
///
/// The paper gives a correlation three decimals, but multiplies it by 100 beside MR-Bench-A's
/// percentages.
pub fn metric_format(name: &str, shown: &[impl AsRef<str>]) -> Option<MetricFormat> {
    let format = |higher_is_better, scale, decimals| {
        Some(MetricFormat {
            higher_is_better,
            scale,
            decimals,
        })
    };
    let has_case_metrics = shown
        .iter()
        .any(|metric| CASE_METRICS.contains(&metric.as_ref()));
    match name.split('.').next()? {
        "auroc" => return format(Some(true), 1.0, 3),
        "reliance" => return format(None, 1.0, 3),
        "disagreement" => return format(None, 100.0, 1),
        _ => {}
    }
    match name.rsplit('.').next()? {
        "acc" => format(Some(true), 100.0, 1),
        "always_negative" => format(None, 100.0, 1),
        "n" | "n_right" | "n_misled" | "n_answered" | "n_unanswered" => format(None, 1.0, 0),
        "MAE" => format(Some(false), 1.0, 3),
        "Corr" if !has_case_metrics => format(Some(true), 1.0, 3),
        "Corr" | "Acc2" | "F1" | "Cons" | "Conf" | "Conf_by_v" | "Conf_wo_t" => {
            format(Some(true), 100.0, 1)
        }
        "ShortErr" => format(Some(false), 100.0, 1),
        BEST_EPOCH => format(None, 1.0, 1),
        TEXT_GATE_RATE => format(None, 100.0, 1),
        "n_consensus" | "n_conflict" => format(None, 1.0, 0),
        _ => None,
    }
}

/// Adds to a table's metrics the controls that `LS.acc` must be read with. On its own, `LS.acc`
/// rewards a model that inverts the text or that calls every clip negative, and it counts the items
/// of corpora that were not run as wrong.
pub fn with_companions(shown: Vec<String>) -> Vec<String> {
    const LS_ACCURACY: &str = "LS.acc";
    const CONTROLS: [&str; 2] = ["NS.acc", "LS.always_negative"];
    const UNANSWERED: &str = "n_unanswered";
    if !shown.iter().any(|name| name == LS_ACCURACY) {
        return shown;
    }
    let mut columns = Vec::new();
    for name in shown {
        if name == LS_ACCURACY {
            columns.push(name);
            columns.extend(CONTROLS.map(String::from));
        } else if !CONTROLS.contains(&&*name) && name != UNANSWERED {
            columns.push(name);
        }
    }
    columns.push(UNANSWERED.into());
    columns
}
