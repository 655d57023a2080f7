//! The protocol's metrics and statistics, in float64. A value that is undefined is NaN.

use serde::Serialize;

/// The paper's four regression metrics of a set of predictions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct RegressionMetrics {
    /// Mean absolute error on the label scale.
    #[serde(rename = "MAE")]
    pub mae: f64,
    /// Pearson's correlation; 0 if either side is constant.
    #[serde(rename = "Corr")]
    pub corr: f64,
    /// Binary accuracy of the sign, over the samples whose label is not 0.
    #[serde(rename = "Acc2")]
    pub acc2: f64,
    /// F1 of the two signs over the same samples, weighted by support.
    #[serde(rename = "F1")]
    pub f1: f64,
}

impl RegressionMetrics {
    /// The names in result files.
    pub const NAMES: [&str; 4] = ["MAE", "Corr", "Acc2", "F1"];

    /// Scores one prediction for each label. Both are on the label scale.
    pub fn compute<T: Copy + Into<f64>>(predictions: &[T], labels: &[T]) -> Self {
        assert_eq!(
            predictions.len(),
            labels.len(),
            "one prediction for each label"
        );
        let pairs: Vec<(f64, f64)> = predictions
            .iter()
            .zip(labels)
            .map(|(&p, &y)| (p.into(), y.into()))
            .collect();
        let (acc2, f1) = binary_accuracy_and_f1(&pairs);
        Self {
            mae: mean(pairs.iter().map(|(p, y)| (p - y).abs())),
            corr: pearson(&pairs),
            acc2,
            f1,
        }
    }

    /// The average over patterns or rates: Fisher's mean for `corr`, and otherwise a mean that
    /// skips NaN.
    pub fn average(rows: &[Self]) -> Self {
        let mean_of = |metric: fn(&Self) -> f64| {
            mean(rows.iter().map(metric).filter(|value| !value.is_nan()))
        };
        Self {
            mae: mean_of(|row| row.mae),
            corr: fisher_mean(rows.iter().map(|row| row.corr)),
            acc2: mean_of(|row| row.acc2),
            f1: mean_of(|row| row.f1),
        }
    }

    /// The values in the order of [`Self::NAMES`].
    pub fn values(&self) -> [f64; 4] {
        [self.mae, self.corr, self.acc2, self.f1]
    }
}

/// The Pearson correlation of predictions and labels, or 0 if either is constant.
fn pearson(pairs: &[(f64, f64)]) -> f64 {
    let prediction_mean = mean(pairs.iter().map(|pair| pair.0));
    let label_mean = mean(pairs.iter().map(|pair| pair.1));
    let central_moment = |product: fn(f64, f64) -> f64| {
        mean(
            pairs
                .iter()
                .map(|(p, y)| product(p - prediction_mean, y - label_mean)),
        )
    };
    let prediction_std = central_moment(|p, _| p * p).sqrt();
    let label_std = central_moment(|_, y| y * y).sqrt();
    if prediction_std < 1e-8 || label_std < 1e-8 {
        return 0.0;
    }
    (central_moment(|p, y| p * y) / (prediction_std * label_std)).clamp(-1.0, 1.0)
}

/// Accuracy and weighted F1. A prediction of exactly 0 counts as negative.
fn binary_accuracy_and_f1(pairs: &[(f64, f64)]) -> (f64, f64) {
    let mut counts = [[0.0_f64; 2]; 2];
    for &(prediction, label) in pairs.iter().filter(|(_, label)| *label != 0.0) {
        counts[usize::from(label > 0.0)][usize::from(prediction > 0.0)] += 1.0;
    }
    let right = counts[0][0] + counts[1][1];
    let wrong = counts[0][1] + counts[1][0];
    let weighted_f1 = |class: usize| {
        let hits = 2.0 * counts[class][class];
        (counts[class][0] + counts[class][1]) * hits / (hits + wrong).max(1.0)
    };
    (
        right / (right + wrong),
        (weighted_f1(0) + weighted_f1(1)) / (right + wrong),
    )
}

/// The arithmetic mean.
pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values
        .into_iter()
        .fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// The fraction of flags that are true.
pub fn fraction(flags: impl IntoIterator<Item = bool>) -> f64 {
    mean(flags.into_iter().map(f64::from))
}

/// The mean of correlations under Fisher's transformation.
pub fn fisher_mean(correlations: impl IntoIterator<Item = f64>) -> f64 {
    const LIMIT: f64 = 0.999_999;
    mean(
        correlations
            .into_iter()
            .map(|r| r.clamp(-LIMIT, LIMIT).atanh()),
    )
    .tanh()
}

/// The sign of a value: +1, −1, or 0 for zero.
pub fn polarity(value: impl Into<f64>) -> i8 {
    let value = value.into();
    i8::from(value > 0.0) - i8::from(value < 0.0)
}

/// The area under the ROC curve; tied scores share their mean rank.
pub fn auroc(scores: &[f64], positive: &[bool]) -> f64 {
    assert_eq!(scores.len(), positive.len(), "one class for each score");
    let mut cases: Vec<_> = scores.iter().zip(positive).collect();
    cases.sort_by(|a, b| a.0.total_cmp(b.0));
    let mut positives = 0.0;
    let mut negatives = 0.0;
    let mut wins = 0.0;
    for tied in cases.chunk_by(|a, b| a.0 == b.0) {
        let tied_positives = tied.iter().filter(|case| *case.1).count() as f64;
        let tied_negatives = tied.len() as f64 - tied_positives;
        wins += tied_positives * (negatives + tied_negatives / 2.0);
        positives += tied_positives;
        negatives += tied_negatives;
    }
    wins / (positives * negatives)
}

/// Wilson's 95% interval for `hits` of `trials`, in percent.
pub fn wilson(hits: usize, trials: usize) -> [f64; 2] {
    const Z: f64 = 1.96;
    let n = trials as f64;
    let p = hits as f64 / n;
    let centre = p + Z * Z / (2.0 * n);
    let half_width = Z * (p * (1.0 - p) / n + Z * Z / (4.0 * n * n)).sqrt();
    [centre - half_width, centre + half_width].map(|end| 100.0 * end / (1.0 + Z * Z / n))
}

/// The quantile `q`, from 0 to 1, interpolated linearly between the sorted values.
pub fn quantile(values: &[f64], q: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else {
        return f64::NAN;
    };
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = q * last as f64;
    let below = sorted[position.floor() as usize];
    let above = sorted[position.ceil() as usize];
    below + (above - below) * position.fract()
}

/// The means over the first two thirds of the layers and over the rest. `by_layer` starts with
/// the embeddings, which count in neither.
pub fn early_late(by_layer: &[f64]) -> [f64; 2] {
    let layers = by_layer.get(1..).unwrap_or_default();
    let (early, late) = layers.split_at(2 * layers.len() / 3);
    [early, late].map(|part| mean(part.iter().copied()))
}

/// Rounds to four decimals, as in the authors' files. A float32 times 10⁴ is exact in float64, so
/// this equals Python's `round`.
pub(crate) fn four_decimals(value: f64) -> f64 {
    (value * 1e4).round_ties_even() / 1e4
}
