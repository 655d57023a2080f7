//! DiCMoR: each modality has a normalising flow into one latent space, with a Gaussian prior for
//! each sentiment class. A missing modality is recovered by inverting its flow on an available
//! modality's latent.

mod flow;

use super::mult::LETTERS;
use super::recovery::{Generator, Recovery, RecoveryBatch, recovery_config};
use super::{ModelSpec, RowView};
use cover_protocol::baselines::dicmor;
use flow::Flow;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::rows::{gather, select_sequences};
use nn::parameters::{Init, ParamId, ParamSpec};
use std::f32::consts::{LN_2, TAU};

/// The sentiment classes from −3 to 3, as the priors' tensors are named.
const CLASSES: [&str; 7] = ["hn", "n", "wn", "neutral", "wp", "p", "hp"];

/// The DiCMoR baseline.
pub type Dicmor = Recovery<Flows>;

/// The index of a label's class, on a scale from `-limit` to `limit`.
fn class(label: f32, limit: f32) -> usize {
    let rounded = (label * (3.0 / limit)).round_ties_even();
    (rounded.clamp(-3.0, 3.0) + 3.0) as usize
}

/// DiCMoR's generator: the three flows and the class priors.
pub struct Flows {
    flows: [Flow; 3],
    /// For each target, combines what is recovered from two sources.
    joiners: [Linear; 3],
    /// A row for each class: the means, then the log standard deviations, before their gains.
    priors: ParamId,
    prior_gains: ParamId,
    label_limit: f32,
}

/// The flows' outputs for a batch.
pub struct Latents {
    /// For each modality, the latents and log-determinants of its readable rows, if it has any.
    pub readable: [Option<(Matrix, Matrix)>; 3],
    /// Every row's latent without gradient, with zeros for the rows that may not be read.
    sources: [Matrix; 3],
}

impl Flows {
    fn new(spec: &mut ModelSpec, settings: &dicmor::Dicmor) -> Self {
        let layout = &mut spec.layout;
        let width = settings.width;
        let mut table = |part: &str, shape: &[usize]| {
            let spec =
                |class| ParamSpec::new(format!("prior_{class}.{part}"), shape, Init::Constant(0.0));
            layout.add_joined(CLASSES.map(spec).into(), CLASSES.len())
        };
        Self {
            priors: table("conv.bias", &[2 * width]),
            prior_gains: table("scale", &[1, 2 * width, 1, 1]),
            flows: LETTERS.map(|m| {
                let name = format!("flow_{m}");
                Flow::new(
                    layout,
                    &name,
                    width,
                    settings.flow_hidden,
                    settings.flow_steps,
                )
            }),
            joiners: LETTERS
                .map(|m| Linear::new(layout, &format!("cat_{m}"), &[width, 2 * width, 1])),
            label_limit: spec.label_limit,
        }
    }
}

impl Generator for Flows {
    const TERMS: [&'static str; 3] = ["flow_l", "flow_a", "flow_v"];
    type Shared = Latents;

    fn prepare(&self, ctx: &ForwardCtx, recovery: &RecoveryBatch) -> Latents {
        let size = recovery.batch.size();
        let readable = [0, 1, 2].map(|m| {
            let rows = &recovery.readable[m];
            (!rows.is_empty()).then(|| {
                let x = select_sequences(
                    ctx,
                    recovery.projected[m].clone(),
                    size,
                    rows.iter().copied(),
                );
                self.flows[m].forward(ctx, x, rows.len())
            })
        });
        let sources = [0, 1, 2].map(|m| match (&readable[m], &recovery.readable[m]) {
            (Some((latents, _)), rows) => {
                let indices = (0..size).map(|row| rows.binary_search(&row).ok());
                select_sequences(ctx, latents.clone().without_autodiff(), rows.len(), indices)
            }
            (None, _) => recovery.projected[m].clone(),
        });
        Latents { readable, sources }
    }

    fn generate(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        latents: &Latents,
        target: usize,
    ) -> Matrix {
        let invert = |latents| self.flows[target].inverse(&ctx.no_grad("inverse"), latents);
        let requests = (target, &recovery.requests[target][..]);
        recovery.merge(
            ctx,
            requests,
            &latents.sources,
            invert,
            &self.joiners[target],
        )
    }

    /// The negative log-likelihood in bits per element, clamped to at least 0.
    fn loss(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        latents: &Latents,
        m: usize,
    ) -> Option<Matrix> {
        let (latent, log_determinants) = latents.readable[m].clone()?;
        let rows = &recovery.readable[m];
        let [all_steps, width] = latent.dims();
        let classes = (0..all_steps).map(|at| {
            let row = rows[at / (all_steps / rows.len())];
            class(recovery.batch.labels[row], self.label_limit)
        });
        let table = ctx.param(self.priors) * (ctx.param(self.prior_gains) * 3.0).exp();
        let priors = gather(ctx, table, classes);
        let [mean, log_deviation] = [0, width].map(|start| priors.clone().narrow(1, start, width));
        let neg_log_density =
            ((latent - mean) / log_deviation.clone().exp()).square() * 0.5 + log_deviation;
        let nats = ctx.sum(ctx.sum(neg_log_density, 0), 1) - ctx.sum(log_determinants, 0);
        let bits = (nats / (all_steps * width) as f32 + 0.5 * TAU.ln()) / LN_2;
        // Multiplying keeps a NaN, which must stop the training, where a maximum might hide it.
        let positive = bits.clone().without_autodiff().greater_elem(0.0).float();
        Some(bits * positive)
    }

    fn weight(request: RowView) -> f32 {
        request.mask.count() as f32 / 2.0
    }
}

impl Dicmor {
    pub fn new(spec: &mut ModelSpec, settings: dicmor::Dicmor) -> Self {
        let flows = Flows::new(spec, &settings);
        Self::with(spec, flows, recovery_config!(settings))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn another_label_scale_is_stretched_over_the_seven_classes() {
        let labels = [-1.0, -0.6, -0.5, 0.1, 0.2, 0.8, 1.0];
        assert_eq!(labels.map(|y| super::class(y, 1.0)), [0, 1, 1, 3, 4, 5, 6]);
    }
}
