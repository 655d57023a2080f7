//! The losses of one training step.

use super::head::{Encoded, HeadOutput};
use super::packing::View;
use super::{Fusion, Projected};
use burn::tensor::Tensor;
use burn::tensor::activation::log_sigmoid;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::settings::{GateAgreement, GateTargets, LearnedGate, RegressionLoss};
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::kernels::Matrix;

/// How near a judgment must be to the label to agree with it under [`GateAgreement::Close`].
const CLOSE: f32 = 0.15;
/// The triplet loss's distance to the nearest negative when there is only one fusion token.
const NO_NEGATIVE: f32 = 10.0;

/// `B` training samples. Labels are on the [0,1] scale.
#[derive(Clone)]
pub struct Batch {
    /// The text, audio and visual features, each `[B · frames, width]`.
    pub features: [Matrix; 3],
    pub masks: Vec<ModalityMask>,
    pub labels: Vec<f32>,
    /// The unimodal labels, `[3, B]`, row-major. Empty if the method uses none.
    pub unimodal: Vec<f32>,
    /// Each sample's weight in the task loss.
    pub weights: Vec<f32>,
}

/// The losses of one batch, and the intermediate values that the reference tests compare.
pub struct Losses {
    /// The terms of the loss under the authors' names, each `[1, 1]`. The last is `total`.
    pub terms: Vec<(&'static str, Matrix)>,
    /// The predictions under the authors' names, with samples along the second axis.
    pub outputs: Vec<(&'static str, Matrix)>,
    /// The full view's fusion states, `[K, B, D]`.
    pub fusion: Tensor<3>,
}

/// The blended, main and auxiliary predictions of the full views, each `[1, B]`.
fn full_view(predicted: &HeadOutput, samples: usize) -> [Matrix; 3] {
    [&predicted.y, &predicted.main, &predicted.auxiliary]
        .map(|y| y.clone().narrow(0, 0, samples).reshape([1, samples]))
}

/// The disagreement gate's weights of audio and visual, `[2, B]`, from the single-modality
/// predictions and presence flags, both `[3, B]`. This repeats `cover_protocol::gate` on the
/// device, so that a step need not wait for a download.
fn disagreement(singles: &Matrix, present: &Matrix, tau: f64) -> Expr<2> {
    let rows = |all: &Matrix, first, count| Expr::new(all.clone().narrow(0, first, count));
    let text = rows(singles, 0, 1) - 0.5;
    let others = rows(singles, 1, 2) - 0.5;
    let decided = 1.0 - others.abs().lt((tau / 2.0) as f32);
    let fired = (others * text).lt(0.0) * decided * rows(present, 1, 2);
    &fired / fired.sum(0).clamp_min(1.0)
}

/// The triplet loss, which pulls each fusion token towards the same token of other samples, and
/// pushes it away from the other tokens.
fn triplet(ctx: &ForwardCtx, fusion: Tensor<3>) -> Matrix {
    let [tokens, samples, width] = fusion.dims();
    let count = tokens * samples;
    let states = Expr::new(fusion);
    let states = (&states / states.l2_norm(1e-12)).evaluate(ctx);
    let states = states.reshape([count, width]);
    let distance = 1.0 - Expr::new(ctx.linear(states.clone(), states));
    let pairs = |test: &dyn Fn(usize, usize) -> bool| {
        let flags = (0..count).flat_map(|a| (0..count).map(move |b| f32::from(test(a, b))));
        Expr::new(ctx.backend.matrix(flags.collect(), [count, count]))
    };
    let same_token = pairs(&|a, b| a / samples == b / samples);
    let positive = (&distance * pairs(&|a, b| a / samples == b / samples && a != b)).max(1);
    let negative = -(-(distance * (1.0 - &same_token) + same_token * NO_NEGATIVE)).max(1);
    let margins = (positive - negative + 1.0).relu().evaluate(ctx);
    Expr::new(margins).mean(0).evaluate(ctx)
}

/// The mean of `errors` weighted by `weights`, or 0 if all weights are 0.
fn weighted_mean(ctx: &ForwardCtx, errors: Expr<2>, weights: &[f32]) -> Matrix {
    let weight_matrix = ctx.backend.matrix(weights.to_vec(), errors.dims());
    let sums = (errors * weight_matrix).sum(1) / weights.iter().sum::<f32>().max(1e-6);
    let sums = sums.evaluate(ctx);
    if sums.dims()[0] == 1 {
        sums
    } else {
        ctx.sum(sums, 0)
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
    /// Whether training needs the single-modality views, for the unimodal loss or for the gate.
    fn needs_singles(&self) -> bool {
        self.settings.lambda_uni > 0.0 || self.settings.tau.is_some()
    }

    /// The views that need gradients: every full view and then, if needed, each modality's single
    /// views.
    pub(super) fn training_views(&self, masks: &[ModalityMask]) -> Vec<Option<View>> {
        let mut views: Vec<_> = masks
            .iter()
            .enumerate()
            .map(|(sample, &mask)| Some(View::new(mask, sample)))
            .collect();
        if !self.needs_singles() {
            return views;
        }
        for modality in Modality::ALL {
            // A missing modality's single view is skipped, except the text's, which the gate reads.
            let gate_reads = modality == Modality::Text && self.settings.tau.is_some();
            let single = |(sample, mask): (usize, &ModalityMask)| {
                (mask.has(modality) || gate_reads).then(|| View::new(mask.single(modality), sample))
            };
            views.extend(masks.iter().enumerate().map(single));
        }
        views
    }

    /// The element-wise regression loss.
    fn error(&self, prediction: Matrix, label: Matrix) -> Expr<2> {
        let difference = Expr::new(prediction) - label;
        match self.settings.regression {
            RegressionLoss::Mse => difference.square(),
            RegressionLoss::L1 => difference.abs(),
        }
    }

    /// The losses of a batch. `gate_scale` is the warm-up factor γ of whichever gate the model has.
    pub fn losses(
        &self,
        ctx: &ForwardCtx,
        projected: &Projected,
        batch: &Batch,
        gate_scale: f64,
    ) -> Losses {
        let settings = &self.settings;
        let samples = batch.masks.len();
        let rows = |values: &[f32]| {
            ctx.backend
                .matrix(values.to_vec(), [values.len() / samples, samples])
        };
        let labels = rows(&batch.labels);
        let flags: Vec<f32> = Modality::ALL
            .iter()
            .flat_map(|&modality| {
                batch
                    .masks
                    .iter()
                    .map(move |mask| f32::from(mask.has(modality)))
            })
            .collect();

        let views = self.training_views(&batch.masks);
        let mut terms = Vec::new();
        let mut outputs = Vec::new();
        let (encoded, predicted): (Encoded, _) = if let Some(gates) = &self.gates {
            let full: Vec<_> = views.into_iter().flatten().collect();
            let gated = gates.forward(self, ctx, projected, &full, gate_scale);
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
            terms.push(("gate", 1.0, weighted_mean(ctx, Expr::new(errors), &flags)));
            outputs.extend([
                ("y_views", singles),
                ("y_cf", gated.references.narrow(0, 3, 1)),
                ("gate_logits", gated.logits),
            ]);
            (gated.encoded, gated.predicted)
        } else {
            let encoded = self.encode(ctx, projected, &views);
            let predicted = self.head.forward(ctx, &encoded);
            (encoded, predicted)
        };

        let [y, main, auxiliary] = full_view(&predicted, samples);
        let mut gated = y.clone();
        if self.needs_singles() {
            let singles = predicted.y.reshape([4, samples]).narrow(0, 1, 3);
            if settings.lambda_uni > 0.0 {
                let errors = self.error(singles.clone(), rows(&batch.unimodal));
                terms.push((
                    "uni",
                    settings.lambda_task * settings.lambda_uni,
                    weighted_mean(ctx, errors, &flags),
                ));
            }
            let singles = singles.without_autodiff();
            if let Some(tau) = settings.tau {
                let weights = disagreement(&singles, &rows(&flags), tau);
                let prediction = Expr::new(y.clone());
                let others = singles.clone().narrow(0, 1, 2);
                let shift =
                    (&weights * (Expr::new(others) - &prediction)).sum(0) * gate_scale as f32;
                let (shifted, [weights]) = (prediction + shift).evaluate_with(ctx, [weights]);
                gated = shifted;
                outputs.push(("gate_weights", weights));
            }
            outputs.push(("y_views", singles));
        }

        let fusion = encoded.fusion.narrow(1, 0, samples);
        let task = weighted_mean(ctx, self.error(gated.clone(), labels), &batch.weights);
        let gap = (Expr::new(main.clone()) - auxiliary.clone()).square();
        let always = [
            ("task", settings.lambda_task, task),
            ("con", settings.lambda_con, gap.mean(1).evaluate(ctx)),
            ("reg", settings.lambda_reg, triplet(ctx, fusion.clone())),
        ];
        terms.splice(0..0, always);
        let sum = terms
            .iter()
            .map(|(_, weight, term)| Expr::new(term.clone()) * *weight as f32)
            .reduce(|a, b| a + b)
            .expect("there are parts")
            .evaluate(ctx);
        outputs.extend([
            ("y", y),
            ("y_main", main),
            ("y_aux", auxiliary),
            ("y_tilde", gated),
        ]);
        Losses {
            terms: terms
                .into_iter()
                .map(|(name, _, term)| (name, term))
                .chain([("total", sum)])
                .collect(),
            outputs,
            fusion,
        }
    }
}
