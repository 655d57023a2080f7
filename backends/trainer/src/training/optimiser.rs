//! Clipping by the global norm, AdamW and the running average of the weights.

use super::Step;
use crate::engine::Engine;
use crate::kernels::Matrix;
use crate::kernels::{AdamStep, Moments};
use crate::parameters::{ALIGNMENT, Weights};
use anyhow::{Result, ensure};

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;

/// The optimiser's settings.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub weight_decay: f64,
    /// The largest norm of the whole gradient; 0 for no limit.
    pub clip: f64,
    /// The decay of the running average; 0 for none.
    pub ema: f64,
}

/// Everything that one step hands to the next.
#[derive(Clone)]
pub struct Learner {
    pub moments: Moments,
    pub statistics: Matrix,
    pub updates: u64,
}

/// What a step measured.
#[derive(Clone, Debug)]
pub struct Measured {
    pub parts: Vec<(&'static str, f32)>,
    /// Before clipping.
    pub gradient_norm: f32,
}

impl Learner {
    pub fn new(
        Weights {
            trained,
            statistics,
        }: Weights,
    ) -> Self {
        let moments = Moments {
            mean: trained.zeros_like(),
            square: trained.zeros_like(),
            average: trained.clone(),
            weights: trained,
        };
        Self {
            moments,
            statistics,
            updates: 0,
        }
    }

    /// The weights that training continues from.
    pub fn live(&self) -> Weights {
        Weights {
            trained: self.moments.weights.clone(),
            statistics: self.statistics.clone(),
        }
    }

    /// The weights that are evaluated. The statistics are never averaged.
    pub fn averaged(&self) -> Weights {
        Weights {
            trained: self.moments.average.clone(),
            statistics: self.statistics.clone(),
        }
    }

    /// Applies a step, unless its loss or gradient is not finite. Reading those is the only time
    /// that a step waits for the device.
    pub fn update(
        self,
        engine: &Engine,
        settings: AdamW,
        step: Step,
        lr: f64,
    ) -> Result<(Self, Measured)> {
        let squares = engine.sum_axis(
            step.gradient
                .clone()
                .reshape([ALIGNMENT as i64, -1])
                .square(),
            1,
        );
        let squares = engine.sum_axis(squares, 0);
        let numbers = step
            .parts
            .iter()
            .map(|(_, part)| part.clone().without_autodiff())
            .chain([squares.sqrt()]);
        let numbers = engine.read(Matrix::cat(numbers.collect(), 0))?;
        let parts: Vec<_> = step
            .parts
            .iter()
            .map(|(name, _)| *name)
            .zip(numbers.iter().copied())
            .collect();
        let gradient_norm = numbers[parts.len()];
        for (name, value) in &parts {
            ensure!(
                value.is_finite(),
                "the loss is not finite: `{name}` is {value}"
            );
        }
        ensure!(
            gradient_norm.is_finite(),
            "the gradient is not finite: its norm is {gradient_norm}"
        );

        let count = (self.updates + 1) as f64;
        let clipped = if settings.clip > 0.0 {
            settings.clip / (f64::from(gradient_norm) + 1e-6)
        } else {
            1.0
        };
        let adam = AdamStep {
            gradient_scale: clipped.min(1.0) as f32,
            rates: BETAS.map(|beta| (1.0 - beta) as f32),
            shrink: (1.0 - lr * settings.weight_decay) as f32,
            step: (lr / (1.0 - BETAS[0].powf(count))) as f32,
            root_scale: (1.0 - BETAS[1].powf(count)).sqrt().recip() as f32,
            epsilon: EPSILON,
            average_keep: settings.ema.min((1.0 + count) / (10.0 + count)) as f32,
        };
        let moments = engine.adamw(self.moments, &step.gradient, adam);
        Ok((
            Self {
                moments,
                statistics: step.statistics,
                updates: self.updates + 1,
            },
            Measured {
                parts,
                gradient_norm,
            },
        ))
    }
}
