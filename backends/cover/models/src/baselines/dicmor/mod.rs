//! DiCMoR: each modality has a flow into one latent space, with a Gaussian for each class of
//! sentiment. A missing modality is its flow's inverse of an available one's latent.

mod flow;

use super::mult::LETTERS;
use super::recovery::{Generator, Recovery, Scene, plan};
use super::{Case, Parts};
use cover_protocol::baselines::dicmor;
use flow::Flow;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::rows::{gather, select};
use nn::parameters::{Init, Slot, Spec};
use nn::pass::Pass;
use std::f32::consts::{LN_2, TAU};

/// From −3 to 3, as the priors' tensors are named.
const CLASSES: [&str; 7] = ["hn", "n", "wn", "neutral", "wp", "p", "hp"];

pub type Dicmor = Recovery<Flows>;

/// The index of a label's class, on a scale from `-limit` to `limit`.
fn class(label: f32, limit: f32) -> usize {
    let rounded = (label * (3.0 / limit)).round_ties_even();
    (rounded.clamp(-3.0, 3.0) + 3.0) as usize
}

pub struct Flows {
    flows: [Flow; 3],
    joiners: [Linear; 3],
    /// For each class, the means and then the log deviations, before their gains.
    priors: Slot,
    prior_gains: Slot,
    label_limit: f32,
}

/// What the flows make of a batch.
pub struct Latents {
    /// Of each modality's readable rows, if it has any: their latents and log determinants.
    pub readable: [Option<(Matrix, Matrix)>; 3],
    /// Every row's latent, without gradient. Zeros where it may not be read.
    sources: [Matrix; 3],
}

impl Flows {
    fn new(parts: &mut Parts, settings: &dicmor::Dicmor) -> Self {
        let (layout, width) = (&mut parts.layout, settings.width);
        let mut table = |part: &str, shape: &[usize]| {
            let spec =
                |class| Spec::new(format!("prior_{class}.{part}"), shape, Init::Constant(0.0));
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
            label_limit: parts.label_limit,
        }
    }
}

impl Generator for Flows {
    const TERMS: [&'static str; 3] = ["flow_l", "flow_a", "flow_v"];
    type Shared = Latents;

    fn prepare(&self, pass: &Pass, scene: &Scene) -> Latents {
        let size = scene.batch.size();
        let readable = [0, 1, 2].map(|m| {
            let rows = &scene.readable[m];
            (!rows.is_empty()).then(|| {
                let x = select(pass, scene.projected[m].clone(), size, rows.iter().copied());
                self.flows[m].forward(pass, x, rows.len())
            })
        });
        let sources = [0, 1, 2].map(|m| match (&readable[m], &scene.readable[m]) {
            (Some((latents, _)), rows) => {
                let places = (0..size).map(|row| rows.binary_search(&row).ok());
                select(pass, latents.clone().without_autodiff(), rows.len(), places)
            }
            (None, _) => scene.projected[m].clone(),
        });
        Latents { readable, sources }
    }

    fn draft(&self, pass: &Pass, scene: &Scene, latents: &Latents, target: usize) -> Matrix {
        let invert = |latents| self.flows[target].inverse(&pass.aside("inverse"), latents);
        let jobs = (target, &scene.jobs[target][..]);
        scene.merge(pass, jobs, &latents.sources, invert, &self.joiners[target])
    }

    /// The bits for each entry, but not below 0.
    fn loss(&self, pass: &Pass, scene: &Scene, latents: &Latents, m: usize) -> Option<Matrix> {
        let (latent, log_determinants) = latents.readable[m].clone()?;
        let (rows, [all_steps, width]) = (&scene.readable[m], latent.dims());
        let classes = (0..all_steps).map(|at| {
            let row = rows[at / (all_steps / rows.len())];
            class(scene.batch.labels[row], self.label_limit)
        });
        let table = pass.get(self.priors) * (pass.get(self.prior_gains) * 3.0).exp();
        let priors = gather(pass, table, classes);
        let [mean, log_deviation] = [0, width].map(|start| priors.clone().narrow(1, start, width));
        let surprise =
            ((latent - mean) / log_deviation.clone().exp()).square() * 0.5 + log_deviation;
        let nats = pass.sum(pass.sum(surprise, 0), 1) - pass.sum(log_determinants, 0);
        let bits = (nats / (all_steps * width) as f32 + 0.5 * TAU.ln()) / LN_2;
        // A product keeps a NaN, which must stop the run, where a maximum might hide it.
        let positive = bits.clone().without_autodiff().greater_elem(0.0).float();
        Some(bits * positive)
    }

    fn weight(job: Case) -> f32 {
        job.key.count() as f32 / 2.0
    }
}

impl Dicmor {
    pub fn new(parts: &mut Parts, settings: dicmor::Dicmor) -> Self {
        let flows = Flows::new(parts, &settings);
        Self::with(parts, flows, plan!(settings))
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
