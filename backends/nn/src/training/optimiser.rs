//! The optimiser: gradient clipping and accumulation, Adam or AdamW, and an EMA of the weights.

use super::StepOutput;
use crate::Backend;
use crate::kernels::{AdamState, AdamStep, Matrix};
use crate::parameters::{ALIGNMENT, Weights};
use anyhow::{Result, ensure};
use burn::tensor::s;
use std::ops::Range;

const BETA2: f64 = 0.999;
const EPSILON: f32 = 1e-8;

/// Gradient clipping. A limit of 0 disables it.
#[derive(Clone, Copy, Debug)]
pub enum GradClip {
    /// Limits the norm of each parameter group, like `clip_grad_norm_`.
    Norm(f64),
    /// Limits each element of the accumulated gradient after every batch, like `clip_grad_value_`.
    Value(f64),
}

/// Weight decay, with its coefficient.
#[derive(Clone, Copy, Debug)]
pub enum WeightDecay {
    /// As in AdamW: the weights shrink by the coefficient times the learning rate.
    Decoupled(f64),
    /// As in Adam: the coefficient times the weights is added to the clipped gradient.
    Coupled(f64),
}

/// An aligned range of the parameter buffer, and its parameter group.
#[derive(Clone, Debug)]
pub struct ParamSegment {
    pub range: Range<usize>,
    /// The group by whose norm the segment is clipped. `None` freezes the segment: no update, no
    /// decay and no step count.
    pub group: Option<usize>,
}

/// The optimiser's settings for one batch.
#[derive(Clone, Debug)]
pub struct Optimiser {
    pub beta1: f64,
    pub decay: WeightDecay,
    pub clip: GradClip,
    /// The decay of the EMA of the weights; 0 disables the EMA.
    pub ema: f64,
    /// A partition of the parameter buffer, with the same ranges at every step. Empty means that
    /// all parameters form one group.
    pub segments: Vec<ParamSegment>,
    /// The number of Adam steps to take with the gradient accumulated so far.
    pub updates: usize,
    /// Whether the next batch adds to the accumulated gradient. Needs [`GradClip::Value`].
    pub accumulate: bool,
}

impl Optimiser {
    /// One AdamW step on all parameters at every batch, clipped by their global norm.
    pub fn adamw(weight_decay: f64, clip: f64, ema: f64) -> Self {
        Self {
            beta1: 0.9,
            decay: WeightDecay::Decoupled(weight_decay),
            clip: GradClip::Norm(clip),
            ema,
            segments: Vec::new(),
            updates: 1,
            accumulate: false,
        }
    }

    /// The scalars of Adam's step number `count`, counted from 1.
    fn adam_step(&self, count: u64, lr: f64, gradient_scale: f64) -> AdamStep {
        let count = count as f64;
        AdamStep {
            gradient_scale: gradient_scale as f32,
            one_minus_betas: [self.beta1, BETA2].map(|beta| (1.0 - beta) as f32),
            decay_factor: match self.decay {
                WeightDecay::Decoupled(decay) => (1.0 - lr * decay) as f32,
                WeightDecay::Coupled(_) => 1.0,
            },
            step_size: (lr / (1.0 - self.beta1.powf(count))) as f32,
            denominator_scale: (1.0 - BETA2.powf(count)).sqrt().recip() as f32,
            epsilon: EPSILON,
            ema_decay: self.ema.min((1.0 + count) / (10.0 + count)) as f32,
        }
    }

    /// Takes one Adam step, with either kind of weight decay.
    fn update(
        &self,
        backend: &Backend,
        adam: AdamState,
        gradient: Matrix,
        step: AdamStep,
    ) -> AdamState {
        let WeightDecay::Coupled(decay) = self.decay else {
            return backend.adamw(adam, &gradient, step);
        };
        let gradient = gradient * step.gradient_scale + adam.weights.clone() * decay;
        let step = AdamStep {
            gradient_scale: 1.0,
            ..step
        };
        backend.adamw(adam, &gradient, step)
    }
}

/// The weights and the optimiser's state: all that one training step passes to the next.
#[derive(Clone)]
pub struct TrainState {
    pub adam: AdamState,
    /// The model's state that has no gradient, such as a batch norm's running statistics.
    pub buffers: Matrix,
    /// The Adam steps that each of [`Optimiser::segments`] has taken.
    pub step_counts: Vec<u64>,
    /// The accumulated gradient, if the next batch adds to it.
    pub accumulated: Option<Matrix>,
}

/// The losses and the gradient norm of one step.
#[derive(Clone, Debug)]
pub struct StepMetrics {
    /// The terms of the loss by name. The last is the total.
    pub losses: Vec<(&'static str, f32)>,
    /// The norm before clipping: L2, or L1 under [`GradClip::Value`].
    pub gradient_norm: f32,
}

impl StepMetrics {
    /// The loss that was minimised.
    pub fn total_loss(&self) -> f32 {
        self.losses.last().expect("a step has a loss").1
    }
}

/// Adjacent segments with the same group and step count, which one kernel call updates.
struct UpdateSpan {
    range: Range<usize>,
    group: usize,
    /// The Adam steps taken before this batch.
    count: u64,
}

/// A range of a flat buffer, which is a matrix of one row.
fn columns(row: &Matrix, range: &Range<usize>) -> Matrix {
    row.clone().slice(s![.., range.clone()])
}

/// Reads the losses and each span's gradient size (the sum of squares, or of magnitudes under
/// [`GradClip::Value`]), and fails if any is not finite. This is the only time that a step waits
/// for the device.
fn read_step_metrics(
    backend: &Backend,
    step: &StepOutput,
    spans: &[UpdateSpan],
    clip: GradClip,
) -> Result<(StepMetrics, Vec<f32>)> {
    let sizes = spans.iter().map(|span| {
        let gradient = columns(&step.gradient, &span.range).reshape([ALIGNMENT as i64, -1]);
        let sizes = match clip {
            GradClip::Norm(_) => gradient.square(),
            // Elements that are about to be clamped may be too large to square.
            GradClip::Value(_) => gradient.abs(),
        };
        backend.sum_axis(backend.sum_axis(sizes, 1), 0)
    });
    let (names, losses): (Vec<_>, Vec<_>) = step.losses.iter().cloned().unzip();
    let scalars = losses
        .into_iter()
        .map(Matrix::without_autodiff)
        .chain(sizes);
    let mut losses = backend.read(backend.stack(scalars.collect()))?;
    let sizes = losses.split_off(names.len());
    let losses: Vec<_> = names.into_iter().zip(losses).collect();
    for (name, value) in &losses {
        ensure!(
            value.is_finite(),
            "the loss is not finite: `{name}` is {value}"
        );
    }
    let gradient_norm = match clip {
        GradClip::Norm(_) => sizes.iter().sum::<f32>().sqrt(),
        GradClip::Value(_) => sizes.iter().sum::<f32>(),
    };
    ensure!(
        gradient_norm.is_finite(),
        "the gradient is not finite: its norm is {gradient_norm}"
    );
    Ok((
        StepMetrics {
            losses,
            gradient_norm,
        },
        sizes,
    ))
}

/// Applies `change` to a range of Adam's buffers.
fn update_range(
    adam: AdamState,
    range: &Range<usize>,
    change: impl FnOnce(AdamState) -> AdamState,
) -> AdamState {
    if range.len() == adam.weights.dims()[1] {
        return change(adam);
    }
    // Multiplying by 1 copies the range to a buffer of its own, which the kernel can write in
    // place.
    let cut = |row| columns(row, range) * 1.0;
    let changed = change(AdamState {
        weights: cut(&adam.weights),
        exp_avg: cut(&adam.exp_avg),
        exp_avg_sq: cut(&adam.exp_avg_sq),
        ema: cut(&adam.ema),
    });
    let put = |row: Matrix, values| row.slice_assign(s![.., range.clone()], values);
    AdamState {
        weights: put(adam.weights, changed.weights),
        exp_avg: put(adam.exp_avg, changed.exp_avg),
        exp_avg_sq: put(adam.exp_avg_sq, changed.exp_avg_sq),
        ema: put(adam.ema, changed.ema),
    }
}

impl TrainState {
    /// The state before the first step.
    pub fn new(weights: Weights) -> Self {
        let Weights {
            parameters,
            buffers,
        } = weights;
        let adam = AdamState {
            exp_avg: parameters.zeros_like(),
            exp_avg_sq: parameters.zeros_like(),
            ema: parameters.clone(),
            weights: parameters,
        };
        Self {
            adam,
            buffers,
            step_counts: Vec::new(),
            accumulated: None,
        }
    }

    /// The current weights, which training continues from.
    pub fn weights(&self) -> Weights {
        Weights {
            parameters: self.adam.weights.clone(),
            buffers: self.buffers.clone(),
        }
    }

    /// The EMA of the parameters, for evaluation. The buffers are not averaged.
    pub fn ema_weights(&self) -> Weights {
        Weights {
            parameters: self.adam.ema.clone(),
            buffers: self.buffers.clone(),
        }
    }

    /// Advances the step counts, and returns the spans to update.
    fn advance_step_counts(&mut self, optimiser: &Optimiser) -> Vec<UpdateSpan> {
        let whole = [ParamSegment {
            range: 0..self.adam.weights.dims()[1],
            group: Some(0),
        }];
        let segments = match &optimiser.segments[..] {
            [] => &whole,
            segments => segments,
        };
        self.step_counts.resize(segments.len(), 0);
        let mut spans = Vec::<UpdateSpan>::new();
        for (ParamSegment { range, group }, count) in segments.iter().zip(&mut self.step_counts) {
            let Some(group) = *group else { continue };
            match spans.last_mut() {
                Some(span)
                    if (span.range.end, span.group, span.count) == (range.start, group, *count) =>
                {
                    span.range.end = range.end;
                }
                _ => spans.push(UpdateSpan {
                    range: range.clone(),
                    group,
                    count: *count,
                }),
            }
            *count += optimiser.updates as u64;
        }
        spans
    }

    /// Applies one batch's gradient. Fails if the loss or the gradient is not finite.
    pub fn update(
        mut self,
        backend: &Backend,
        optimiser: Optimiser,
        step: StepOutput,
        lr: f64,
    ) -> Result<(Self, StepMetrics)> {
        let spans = self.advance_step_counts(&optimiser);
        let (metrics, squares) = read_step_metrics(backend, &step, &spans, optimiser.clip)?;
        let mut accumulated = match self.accumulated {
            Some(earlier) => step.gradient + earlier,
            None => step.gradient,
        };
        if let GradClip::Value(limit) = optimiser.clip
            && limit > 0.0
        {
            accumulated = accumulated.clamp(-limit, limit);
        }
        let scale = |group: usize| match optimiser.clip {
            GradClip::Norm(limit) if limit > 0.0 => {
                let in_group = spans
                    .iter()
                    .zip(&squares)
                    .filter(|(span, _)| span.group == group);
                let norm = in_group.map(|(_, squares)| squares).sum::<f32>().sqrt();
                (limit / (f64::from(norm) + 1e-6)).min(1.0)
            }
            _ => 1.0,
        };
        let mut adam = self.adam;
        for update in 1..=optimiser.updates as u64 {
            for span in &spans {
                let scalars = optimiser.adam_step(span.count + update, lr, scale(span.group));
                adam = update_range(adam, &span.range, |adam| {
                    optimiser.update(backend, adam, columns(&accumulated, &span.range), scalars)
                });
            }
        }
        let next = Self {
            adam,
            buffers: step.buffers,
            step_counts: self.step_counts,
            accumulated: optimiser.accumulate.then_some(accumulated),
        };
        Ok((next, metrics))
    }
}
