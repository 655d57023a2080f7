//! Clipping, summing gradients over batches, Adam and the running average of the weights.

use super::Step;
use crate::Backend;
use crate::kernels::{AdamStep, Matrix, Moments};
use crate::parameters::{ALIGNMENT, Weights};
use anyhow::{Result, ensure};
use burn::tensor::s;
use std::ops::Range;

const BETA2: f64 = 0.999;
const EPSILON: f32 = 1e-8;

/// How the gradient is limited. A limit of 0 is none.
#[derive(Clone, Copy, Debug)]
pub enum Clip {
    /// The norm of each group of tensors.
    Norm(f64),
    /// Each element of the sum, after every batch.
    Value(f64),
}

/// How the weights are drawn towards 0.
#[derive(Clone, Copy, Debug)]
pub enum Decay {
    /// AdamW: they shrink by this times the learning rate.
    Decoupled(f64),
    /// Adam: this times the weights is added to the clipped gradient.
    Coupled(f64),
}

/// A stretch of the weights that starts and ends at a multiple of the alignment.
#[derive(Clone, Debug)]
pub struct Part {
    pub range: Range<usize>,
    /// The group that it is clipped with. Without one it gets no update, no decay and no count.
    pub group: Option<usize>,
}

/// What is done with one batch's gradient.
#[derive(Clone, Debug)]
pub struct Optimiser {
    pub beta1: f64,
    pub decay: Decay,
    pub clip: Clip,
    /// The decay of the running average; 0 for none.
    pub ema: f64,
    /// All of the weights, cut alike at every step. Empty if they are one group.
    pub parts: Vec<Part>,
    /// The updates that are made with the sum of the gradients so far.
    pub updates: usize,
    /// Whether the next batch adds to that sum. It goes with [`Clip::Value`].
    pub keep_sum: bool,
}

impl Optimiser {
    /// AdamW on all the weights at every batch, clipped by their one norm.
    pub fn adamw(weight_decay: f64, clip: f64, ema: f64) -> Self {
        Self {
            beta1: 0.9,
            decay: Decay::Decoupled(weight_decay),
            clip: Clip::Norm(clip),
            ema,
            parts: Vec::new(),
            updates: 1,
            keep_sum: false,
        }
    }

    /// The numbers of a part's update number `count`.
    fn numbers(&self, count: u64, lr: f64, gradient_scale: f64) -> AdamStep {
        let count = count as f64;
        AdamStep {
            gradient_scale: gradient_scale as f32,
            rates: [self.beta1, BETA2].map(|beta| (1.0 - beta) as f32),
            shrink: match self.decay {
                Decay::Decoupled(decay) => (1.0 - lr * decay) as f32,
                Decay::Coupled(_) => 1.0,
            },
            step: (lr / (1.0 - self.beta1.powf(count))) as f32,
            root_scale: (1.0 - BETA2.powf(count)).sqrt().recip() as f32,
            epsilon: EPSILON,
            average_keep: self.ema.min((1.0 + count) / (10.0 + count)) as f32,
        }
    }

    fn update(
        &self,
        backend: &Backend,
        moments: Moments,
        gradient: Matrix,
        step: AdamStep,
    ) -> Moments {
        let Decay::Coupled(decay) = self.decay else {
            return backend.adamw(moments, &gradient, step);
        };
        let gradient = gradient * step.gradient_scale + moments.weights.clone() * decay;
        let step = AdamStep {
            gradient_scale: 1.0,
            ..step
        };
        backend.adamw(moments, &gradient, step)
    }
}

/// Everything that one step hands to the next.
#[derive(Clone)]
pub struct Learner {
    pub moments: Moments,
    pub statistics: Matrix,
    /// The updates that each of the optimiser's parts has had.
    pub counts: Vec<u64>,
    /// The gradients that the next batch adds to.
    pub sum: Option<Matrix>,
}

/// What a step measured.
#[derive(Clone, Debug)]
pub struct Measured {
    pub parts: Vec<(&'static str, f32)>,
    /// Before clipping. Under [`Clip::Value`] it is the sum of the magnitudes.
    pub gradient_norm: f32,
}

/// Neighbouring parts that are updated alike.
struct Run {
    range: Range<usize>,
    group: usize,
    count: u64,
}

fn columns(row: &Matrix, range: &Range<usize>) -> Matrix {
    row.clone().slice(s![.., range.clone()])
}

/// The parts of the loss, and the squared norm of each run's gradient. Reading them is the only
/// time that a step waits for the device.
fn measure(
    backend: &Backend,
    step: &Step,
    runs: &[Run],
    clip: Clip,
) -> Result<(Measured, Vec<f32>)> {
    let sizes = runs.iter().map(|run| {
        let gradient = columns(&step.gradient, &run.range).reshape([ALIGNMENT as i64, -1]);
        let sizes = match clip {
            Clip::Norm(_) => gradient.square(),
            // What is about to be clamped may be too large to square.
            Clip::Value(_) => gradient.abs(),
        };
        backend.sum_axis(backend.sum_axis(sizes, 1), 0)
    });
    let (names, losses): (Vec<_>, Vec<_>) = step.parts.iter().cloned().unzip();
    let numbers = losses
        .into_iter()
        .map(Matrix::without_autodiff)
        .chain(sizes);
    let mut losses = backend.read(backend.stack(numbers.collect()))?;
    let sizes = losses.split_off(names.len());
    let parts: Vec<_> = names.into_iter().zip(losses).collect();
    for (name, value) in &parts {
        ensure!(
            value.is_finite(),
            "the loss is not finite: `{name}` is {value}"
        );
    }
    let gradient_norm = match (clip, sizes.iter().sum::<f32>()) {
        (Clip::Norm(_), squares) => squares.sqrt(),
        (Clip::Value(_), magnitudes) => magnitudes,
    };
    ensure!(
        gradient_norm.is_finite(),
        "the gradient is not finite: its norm is {gradient_norm}"
    );
    Ok((
        Measured {
            parts,
            gradient_norm,
        },
        sizes,
    ))
}

/// Changes a range of the moments.
fn within(
    moments: Moments,
    range: &Range<usize>,
    change: impl FnOnce(Moments) -> Moments,
) -> Moments {
    if range.len() == moments.weights.dims()[1] {
        return change(moments);
    }
    // The product is a buffer of its own, which the kernel can write in place.
    let cut = |row| columns(row, range) * 1.0;
    let changed = change(Moments {
        weights: cut(&moments.weights),
        mean: cut(&moments.mean),
        square: cut(&moments.square),
        average: cut(&moments.average),
    });
    let put = |row: Matrix, part| row.slice_assign(s![.., range.clone()], part);
    Moments {
        weights: put(moments.weights, changed.weights),
        mean: put(moments.mean, changed.mean),
        square: put(moments.square, changed.square),
        average: put(moments.average, changed.average),
    }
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
            counts: Vec::new(),
            sum: None,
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

    /// Counts the optimiser's updates, and gives the runs that get them with their earlier counts.
    fn count(&mut self, optimiser: &Optimiser) -> Vec<Run> {
        let whole = [Part {
            range: 0..self.moments.weights.dims()[1],
            group: Some(0),
        }];
        let parts = match &optimiser.parts[..] {
            [] => &whole,
            parts => parts,
        };
        self.counts.resize(parts.len(), 0);
        let mut runs = Vec::<Run>::new();
        for (Part { range, group }, count) in parts.iter().zip(&mut self.counts) {
            let Some(group) = *group else { continue };
            match runs.last_mut() {
                Some(run)
                    if (run.range.end, run.group, run.count) == (range.start, group, *count) =>
                {
                    run.range.end = range.end;
                }
                _ => runs.push(Run {
                    range: range.clone(),
                    group,
                    count: *count,
                }),
            }
            *count += optimiser.updates as u64;
        }
        runs
    }

    /// Applies a step, unless its loss or gradient is not finite.
    pub fn update(
        mut self,
        backend: &Backend,
        optimiser: Optimiser,
        step: Step,
        lr: f64,
    ) -> Result<(Self, Measured)> {
        let runs = self.count(&optimiser);
        let (measured, squares) = measure(backend, &step, &runs, optimiser.clip)?;
        let mut sum = self.sum.into_iter().fold(step.gradient, Matrix::add);
        if let Clip::Value(limit) = optimiser.clip
            && limit > 0.0
        {
            sum = sum.clamp(-limit, limit);
        }
        let scale = |group: usize| match optimiser.clip {
            Clip::Norm(limit) if limit > 0.0 => {
                let own = runs
                    .iter()
                    .zip(&squares)
                    .filter(|(run, _)| run.group == group);
                let norm = own.map(|(_, squares)| squares).sum::<f32>().sqrt();
                (limit / (f64::from(norm) + 1e-6)).min(1.0)
            }
            _ => 1.0,
        };
        let mut moments = self.moments;
        for update in 1..=optimiser.updates as u64 {
            for run in &runs {
                let numbers = optimiser.numbers(run.count + update, lr, scale(run.group));
                moments = within(moments, &run.range, |moments| {
                    optimiser.update(backend, moments, columns(&sum, &run.range), numbers)
                });
            }
        }
        let next = Self {
            moments,
            statistics: step.statistics,
            counts: self.counts,
            sum: optimiser.keep_sum.then_some(sum),
        };
        Ok((next, measured))
    }
}
