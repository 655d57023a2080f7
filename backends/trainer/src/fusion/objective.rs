//! The losses of one training step.

use super::head::{Encoded, Predicted};
use super::packing::View;
use super::{Fusion, Projected};
use crate::kernels::Matrix;
use crate::layers::{length, mean, total};
use crate::pass::Pass;
use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, relu};
use protocol::pattern::{Key, Modality};
use protocol::settings::{GateAgreement, GateTargets, LearnedGate, Regression};

/// How near a judgment must be to agree under [`GateAgreement::Close`].
const CLOSE: f32 = 0.15;
/// The distance to the nearest other slot when there is none.
const NO_NEGATIVE: f32 = 10.0;

/// `B` training samples. Labels are on the [0,1] scale.
#[derive(Clone)]
pub struct Batch {
    /// Each `[B · frames, width]`.
    pub features: [Matrix; 3],
    pub keys: Vec<Key>,
    pub labels: Vec<f32>,
    /// `[3, B]`, row-major. Empty if the method reads none.
    pub unimodal: Vec<f32>,
    pub weights: Vec<f32>,
}

/// What a step computed.
pub struct Losses {
    /// The parts by the authors' names, the last being `total`. Each is `[1, 1]`.
    pub parts: Vec<(&'static str, Matrix)>,
    /// The predictions behind them, by the authors' names, with samples along the second axis.
    pub outputs: Vec<(&'static str, Matrix)>,
    /// The full view's fusion states, `[K, B, D]`.
    pub fusion: Tensor<3>,
}

/// The full view's predictions, each `[1, B]`.
fn full_view(predicted: &Predicted, samples: usize) -> [Matrix; 3] {
    [&predicted.y, &predicted.main, &predicted.auxiliary]
        .map(|y| y.clone().narrow(0, 0, samples).reshape([1, samples]))
}

/// The disagreement gate's weights of audio and visual, `[2, B]`. This is `protocol::gate` on the
/// device, so that a step need not wait for it.
fn disagreement(singles: Matrix, present: Matrix, tau: f64) -> Matrix {
    let centred = singles - 0.5;
    let (text, others) = (centred.clone().narrow(0, 0, 1), centred.narrow(0, 1, 2));
    let opposed = (others.clone() * text).lower_elem(0.0).float();
    let fired =
        opposed * others.abs().greater_equal_elem(tau / 2.0).float() * present.narrow(0, 1, 2);
    fired.clone() / fired.sum_dim(0).clamp_min(1.0)
}

/// Pulls each fusion token towards the same token of other samples, and away from other tokens.
fn triplet(pass: &Pass, fusion: Tensor<3>) -> Matrix {
    let [tokens, samples, width] = fusion.dims();
    let count = tokens * samples;
    let states = fusion.reshape([count, width]);
    let states = states.clone() / length(states, 1e-12);
    let distance = 1.0f32 - pass.linear(states.clone(), states);
    let pairs = |test: &dyn Fn(usize, usize) -> bool| {
        let flags = (0..count).flat_map(|a| (0..count).map(move |b| f32::from(test(a, b))));
        pass.engine.matrix(flags.collect(), [count, count])
    };
    let same_token = pairs(&|a, b| a / samples == b / samples);
    let positive =
        (distance.clone() * pairs(&|a, b| a / samples == b / samples && a != b)).max_dim(1);
    let negative = (distance * (1.0f32 - same_token.clone()) + same_token * NO_NEGATIVE).min_dim(1);
    mean(relu(positive - negative + 1.0))
}

/// The cross-entropy of each gate against "this modality disagrees with the label", `[3, B]`.
fn gate_errors(settings: LearnedGate, logits: Matrix, judgments: Matrix, labels: Matrix) -> Matrix {
    let mut agrees = ((judgments.clone() - 0.5) * (labels.clone() - 0.5))
        .greater_elem(0.0)
        .float();
    if settings.gate_agreement == GateAgreement::Close {
        agrees = agrees * (judgments - labels).abs().lower_elem(CLOSE).float();
    }
    agrees * logits.clone() - log_sigmoid(logits)
}

impl Fusion {
    fn needs_singles(&self) -> bool {
        self.settings.lambda_uni > 0.0 || self.settings.tau.is_some()
    }

    /// The views that have gradients: every full view and then, if needed, each modality's singles.
    pub(super) fn training_views(&self, keys: &[Key]) -> Vec<Option<View>> {
        let mut views: Vec<_> = keys
            .iter()
            .enumerate()
            .map(|(sample, &key)| Some(View::of(key, sample)))
            .collect();
        for modality in Modality::ALL.into_iter().filter(|_| self.needs_singles()) {
            // Of the views of missing modalities, only the gate reads one: that of the text.
            let gate_reads = modality == Modality::Text && self.settings.tau.is_some();
            let single = |(sample, key): (usize, &Key)| {
                (key.has(modality) || gate_reads).then(|| View::of(key.single(modality), sample))
            };
            views.extend(keys.iter().enumerate().map(single));
        }
        views
    }

    fn error(&self, prediction: Matrix, label: Matrix) -> Matrix {
        match self.settings.regression {
            Regression::Mse => (prediction - label).square(),
            Regression::L1 => (prediction - label).abs(),
        }
    }

    /// The losses of a batch, with either gate at `gate_scale`.
    pub fn losses(
        &self,
        pass: &Pass,
        projected: &Projected,
        batch: &Batch,
        gate_scale: f64,
    ) -> Losses {
        let (settings, samples) = (&self.settings, batch.keys.len());
        let rows = |values: &[f32]| {
            pass.engine
                .matrix(values.to_vec(), [values.len() / samples, samples])
        };
        let labels = rows(&batch.labels);
        let flags: Vec<f32> = Modality::ALL
            .iter()
            .flat_map(|&modality| {
                batch
                    .keys
                    .iter()
                    .map(move |key| f32::from(key.has(modality)))
            })
            .collect();
        let present = rows(&flags);
        let mean_over_present =
            |errors: Matrix| total(errors * present.clone()) / flags.iter().sum::<f32>().max(1.0);

        let views = self.training_views(&batch.keys);
        let (mut parts, mut outputs) = (Vec::new(), Vec::new());
        let (encoded, predicted): (Encoded, _) = if let Some(gates) = &self.gates {
            let full: Vec<_> = views.into_iter().flatten().collect();
            let gated = gates.forward(self, pass, projected, &full, gate_scale);
            let singles = gated.references.clone().narrow(0, 0, 3);
            let judgments = match gates.settings.gate_targets {
                GateTargets::Unimodal => rows(&batch.unimodal),
                GateTargets::Views => singles.clone(),
            };
            let errors = gate_errors(
                gates.settings,
                gated.logits.clone().narrow(0, 0, 3),
                judgments,
                labels.clone(),
            );
            parts.push(("gate", 1.0, mean_over_present(errors)));
            outputs.extend([
                ("y_views", singles),
                ("y_cf", gated.references.narrow(0, 3, 1)),
                ("gate_logits", gated.logits),
            ]);
            (gated.encoded, gated.predicted)
        } else {
            let encoded = self.encode(pass, projected, &views);
            let predicted = self
                .head
                .predict(pass, &encoded, self.head.readout(pass, &encoded));
            (encoded, predicted)
        };

        let [y, main, auxiliary] = full_view(&predicted, samples);
        let mut gated = y.clone();
        if self.needs_singles() {
            let singles = predicted.y.reshape([4, samples]).narrow(0, 1, 3);
            if settings.lambda_uni > 0.0 {
                let errors = self.error(singles.clone(), rows(&batch.unimodal));
                parts.push((
                    "uni",
                    settings.lambda_task * settings.lambda_uni,
                    mean_over_present(errors),
                ));
            }
            let singles = singles.without_autodiff();
            if let Some(tau) = settings.tau {
                let weights = disagreement(singles.clone(), present.clone(), tau);
                gated = gated
                    + (weights.clone() * (singles.clone().narrow(0, 1, 2) - y.clone())).sum_dim(0)
                        * gate_scale;
                outputs.push(("gate_weights", weights));
            }
            outputs.push(("y_views", singles));
        }

        let fusion = encoded.fusion.narrow(1, 0, samples);
        let task = total(self.error(gated.clone(), labels) * rows(&batch.weights))
            / batch.weights.iter().sum::<f32>().max(1e-6);
        let always = [
            ("task", settings.lambda_task, task),
            (
                "con",
                settings.lambda_con,
                mean((main.clone() - auxiliary.clone()).square()),
            ),
            ("reg", settings.lambda_reg, triplet(pass, fusion.clone())),
        ];
        parts.splice(0..0, always);
        let sum = parts
            .iter()
            .map(|(_, weight, part)| part.clone() * *weight)
            .reduce(|a, b| a + b)
            .expect("there are parts");
        outputs.extend([
            ("y", y),
            ("y_main", main),
            ("y_aux", auxiliary),
            ("y_tilde", gated),
        ]);
        Losses {
            parts: parts
                .into_iter()
                .map(|(name, _, part)| (name, part))
                .chain([("total", sum)])
                .collect(),
            outputs,
            fusion,
        }
    }
}
