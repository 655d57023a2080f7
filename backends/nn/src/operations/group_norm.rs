//! Group norm over time, followed by a swish.

use crate::custom::tracked;
use crate::formula::Term;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{Values, modify};
use crate::kernels::cpu::math::{self, vectorised};
use crate::layers::NORM_EPSILON;
use crate::pass::Pass;

/// Standardises each sample over all its steps and the neighbouring channels of a group.
pub struct GroupNorm {
    pub samples: usize,
    pub groups: usize,
    /// Added to every step beforehand: a row for each sample, or one for all.
    pub offsets: Matrix,
    pub scale: Matrix,
    pub shift: Matrix,
}

/// Replaces each channel's sum over `steps` by the mean of its group.
#[inline(always)]
fn group_means(sums: &mut [f32], steps: usize, groups: usize) {
    let own = sums.len() / groups;
    for group in sums.chunks_exact_mut(own) {
        group.fill(group.iter().sum::<f32>() / (own * steps) as f32);
    }
}

vectorised! {
    /// One sample, in place.
    fn normalise(x: &mut [f32], offset: &[f32], scale: &[f32], shift: &[f32], groups: usize) {
        let width = scale.len();
        let (steps, mut means, mut gains) = (x.len() / width, vec![0.0; width], vec![0.0; width]);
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
        gains.iter_mut().zip(scale).for_each(|(gain, scale)| *gain = scale / (*gain + NORM_EPSILON).sqrt());
        for row in x.chunks_exact_mut(width) {
            row.iter_mut().zip(&gains).zip(shift).for_each(|((x, gain), shift)| *x = *x * gain + shift);
        }
        x.iter_mut().for_each(|x| *x *= math::sigmoid(*x));
    }
}

impl GroupNorm {
    /// The swish of the norm of `x`. A sampler calls this a hundred times for each call that needs
    /// a gradient, so only the forward pass has a form on slices.
    pub fn with_swish(&self, pass: &Pass, x: Matrix) -> Matrix {
        let constants = [&self.offsets, &self.scale, &self.shift];
        if !pass.on_cpu() || tracked(&x) || constants.into_iter().any(tracked) {
            return self.plain(pass, x);
        }
        let [offsets, scale, shift] = constants.map(|x| Values::of(&x.clone().without_autodiff()));
        let mut x = x.without_autodiff();
        modify(&mut x, |x| {
            let samples = x.chunks_mut(x.len() / self.samples);
            for (sample, offset) in samples.zip(offsets.chunks(scale.len()).cycle()) {
                normalise(sample, offset, &scale, &shift, self.groups);
            }
        });
        x
    }

    fn plain(&self, pass: &Pass, x: Matrix) -> Matrix {
        let [rows, width] = x.dims();
        let shape @ [_, _, groups, own] = [
            self.samples,
            rows / self.samples,
            self.groups,
            width / self.groups,
        ];
        let table = |x: &Matrix| x.clone().reshape([x.dims()[0], 1, groups, own]);
        let mean = |x: Term<4>| Term::of(x.mean(1).evaluate(pass)).mean(3).evaluate(pass);
        let x = Term::of(x.reshape(shape)) + table(&self.offsets);
        let centred = Term::of((&x - mean(x.clone())).evaluate(pass));
        let standard = &centred / (Term::of(mean(centred.square())) + NORM_EPSILON).sqrt();
        let normed = standard * table(&self.scale) + table(&self.shift);
        normed.swish().evaluate(pass).reshape([rows, width])
    }
}
