//! The losses of one training step.

use super::head::{Encoded, Predicted};
use super::packing::View;
use super::{Fusion, Projected};
use burn::tensor::Tensor;
use burn::tensor::activation::log_sigmoid;
use cover_protocol::pattern::{Key, Modality};
use cover_protocol::settings::{GateAgreement, GateTargets, LearnedGate, Regression};
use nn::formula::Term;
use nn::kernels::Matrix;
use nn::pass::Pass;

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

/// The disagreement gate's weights of audio and visual, `[2, B]`. This is `cover_protocol::gate` on the
/// device, so that a step need not wait for it.
fn disagreement(singles: &Matrix, present: &Matrix, tau: f64) -> Term<2> {
    let rows = |all: &Matrix, first, count| Term::of(all.clone().narrow(0, first, count));
    let (text, others) = (rows(singles, 0, 1) - 0.5, rows(singles, 1, 2) - 0.5);
    let decided = 1.0 - others.abs().below((tau / 2.0) as f32);
    let fired = (others * text).below(0.0) * decided * rows(present, 1, 2);
    &fired / fired.sum(0).at_least(1.0)
}

/// Pulls each fusion token towards the same token of other samples, and away from other tokens.
fn triplet(pass: &Pass, fusion: Tensor<3>) -> Matrix {
    let [tokens, samples, width] = fusion.dims();
    let count = tokens * samples;
    let states = Term::of(fusion);
    let states = (&states / states.length(1e-12)).evaluate(pass);
    let states = states.reshape([count, width]);
    let distance = 1.0 - Term::of(pass.linear(states.clone(), states));
    let pairs = |test: &dyn Fn(usize, usize) -> bool| {
        let flags = (0..count).flat_map(|a| (0..count).map(move |b| f32::from(test(a, b))));
        Term::of(pass.backend.matrix(flags.collect(), [count, count]))
    };
    let same_token = pairs(&|a, b| a / samples == b / samples);
    let positive = (&distance * pairs(&|a, b| a / samples == b / samples && a != b)).max(1);
    let negative = -(-(distance * (1.0 - &same_token) + same_token * NO_NEGATIVE)).max(1);
    let margins = (positive - negative + 1.0).relu().evaluate(pass);
    Term::of(margins).mean(0).evaluate(pass)
}

/// The mean of `errors` in the proportions of `weights`, which is 0 if they all are.
fn weighted_mean(pass: &Pass, errors: Term<2>, weights: &[f32]) -> Matrix {
    let share = pass.backend.matrix(weights.to_vec(), errors.dims());
    let sums = (errors * share).sum(1) / weights.iter().sum::<f32>().max(1e-6);
    match sums.evaluate(pass) {
        sums if sums.dims()[0] == 1 => sums,
        sums => pass.sum(sums, 0),
    }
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

    fn error(&self, prediction: Matrix, label: Matrix) -> Term<2> {
        let difference = Term::of(prediction) - label;
        match self.settings.regression {
            Regression::Mse => difference.square(),
            Regression::L1 => difference.abs(),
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
            pass.backend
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
            parts.push(("gate", 1.0, weighted_mean(pass, Term::of(errors), &flags)));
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
                    weighted_mean(pass, errors, &flags),
                ));
            }
            let singles = singles.without_autodiff();
            if let Some(tau) = settings.tau {
                let weights = disagreement(&singles, &rows(&flags), tau);
                let (own, others) = (Term::of(y.clone()), singles.clone().narrow(0, 1, 2));
                let shift = (&weights * (Term::of(others) - &own)).sum(0) * gate_scale as f32;
                let (shifted, [weights]) = (own + shift).evaluate_with(pass, [weights]);
                gated = shifted;
                outputs.push(("gate_weights", weights));
            }
            outputs.push(("y_views", singles));
        }

        let fusion = encoded.fusion.narrow(1, 0, samples);
        let task = weighted_mean(pass, self.error(gated.clone(), labels), &batch.weights);
        let gap = (Term::of(main.clone()) - auxiliary.clone()).square();
        let always = [
            ("task", settings.lambda_task, task),
            ("con", settings.lambda_con, gap.mean(1).evaluate(pass)),
            ("reg", settings.lambda_reg, triplet(pass, fusion.clone())),
        ];
        parts.splice(0..0, always);
        let sum = parts
            .iter()
            .map(|(_, weight, part)| Term::of(part.clone()) * *weight as f32)
            .reduce(|a, b| a + b)
            .expect("there are parts")
            .evaluate(pass);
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
