//! Group norm over time, followed by SiLU.

use crate::autograd::requires_grad;
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{HostSlice, modify};
use crate::kernels::cpu::math::{self, vectorised};
use crate::layers::NORM_EPSILON;

/// The arguments of a group norm, which standardises each sample over all its steps and over each
/// group of adjacent channels.
pub struct GroupNorm {
    pub samples: usize,
    pub groups: usize,
    /// Added to every step before the norm: `[samples, width]`, or `[1, width]` for all samples.
    pub offsets: Matrix,
    pub scale: Matrix,
    pub shift: Matrix,
}

/// Replaces each channel's sum over `steps` by the mean of its group.
#[inline(always)]
fn group_means(sums: &mut [f32], steps: usize, groups: usize) {
    let group_width = sums.len() / groups;
    for group in sums.chunks_exact_mut(group_width) {
        group.fill(group.iter().sum::<f32>() / (group_width * steps) as f32);
    }
}

vectorised! {
    /// The norm and SiLU of one sample, in place.
    fn normalise(x: &mut [f32], offset: &[f32], scale: &[f32], shift: &[f32], groups: usize) {
        let width = scale.len();
        let steps = x.len() / width;
        let mut means = vec![0.0; width];
        let mut gains = vec![0.0; width];
        for row in x.chunks_exact_mut(width) {
            for ((x, offset), sum) in row.iter_mut().zip(offset).zip(&mut means) {
                *x += offset;
                *sum += *x;
            }
        }
        group_means(&mut means, steps, groups);
        for row in x.chunks_exact_mut(width) {
            for ((x, mean), sum) in row.iter_mut().zip(&means).zip(&mut gains) {
                *x -= mean;
                *sum += *x * *x;
            }
        }
        group_means(&mut gains, steps, groups);
        for (gain, scale) in gains.iter_mut().zip(scale) {
            *gain = scale / (*gain + NORM_EPSILON).sqrt();
        }
        for row in x.chunks_exact_mut(width) {
            for ((x, gain), shift) in row.iter_mut().zip(&gains).zip(shift) {
                *x = *x * gain + shift;
            }
        }
        for x in x.iter_mut() {
            *x *= math::sigmoid(*x);
        }
    }
}

impl GroupNorm {
    /// SiLU of the norm of `x`. Only the forward pass has a CPU kernel, because a diffusion sampler
    /// calls this a hundred times for each call that needs a gradient.
    pub fn with_silu(&self, ctx: &ForwardCtx, x: Matrix) -> Matrix {
        let constants = [&self.offsets, &self.scale, &self.shift];
        if !ctx.on_cpu() || requires_grad(&x) || constants.into_iter().any(requires_grad) {
            return self.tensor_form(ctx, x);
        }
        let [offsets, scale, shift] = constants.map(HostSlice::new);
        let mut x = x.without_autodiff();
        modify(&mut x, |x| {
            let samples = x.chunks_mut(x.len() / self.samples);
            for (sample, offset) in samples.zip(offsets.chunks(scale.len()).cycle()) {
                normalise(sample, offset, &scale, &shift, self.groups);
            }
        });
        x
    }

    /// Computes the norm and SiLU with tensor operations, which run on any device.
    fn tensor_form(&self, ctx: &ForwardCtx, x: Matrix) -> Matrix {
        let [rows, width] = x.dims();
        let shape @ [_, _, groups, group_width] = [
            self.samples,
            rows / self.samples,
            self.groups,
            width / self.groups,
        ];
        let table = |x: &Matrix| x.clone().reshape([x.dims()[0], 1, groups, group_width]);
        let mean = |x: Expr<4>| Expr::new(x.mean(1).evaluate(ctx)).mean(3).evaluate(ctx);
        let x = Expr::new(x.reshape(shape)) + table(&self.offsets);
        let centred = Expr::new((&x - mean(x.clone())).evaluate(ctx));
        let standard = &centred / (Expr::new(mean(centred.square())) + NORM_EPSILON).sqrt();
        let normed = standard * table(&self.scale) + table(&self.shift);
        normed.silu().evaluate(ctx).reshape([rows, width])
    }
}
