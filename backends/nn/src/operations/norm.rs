//! Layer norm.

use crate::custom::with_gradient;
use crate::formula::Term;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{Values, matrix, modify};
use crate::kernels::cpu::math::{dot, sum, vectorised};
use crate::layers::NORM_EPSILON;
use crate::pass::Pass;

/// Each row less its mean, over its biased deviation, times `scale`, plus `shift`.
pub fn layer_norm(pass: &Pass, x: Matrix, scale: Matrix, shift: Matrix) -> Matrix {
    match pass.on_cpu() {
        true => on_slices([x, scale, shift]),
        false => (standardised(Term::of(x)) * scale + shift).evaluate(pass),
    }
}

/// Less its mean along the last axis, over its biased deviation.
pub fn standardised<const D: usize>(x: Term<D>) -> Term<D> {
    let centred = &x - x.mean(D - 1);
    &centred / (centred.square().mean(D - 1) + NORM_EPSILON).sqrt()
}

vectorised! {
    /// Normalises the rows of `x` in place. Returns each one's mean and inverse deviation.
    fn forward(x: &mut [f32], scale: &[f32], shift: &[f32]) -> Vec<[f32; 2]> {
        let width = scale.len();
        let mut moments = Vec::with_capacity(x.len() / width);
        // Each loop runs over all rows, so that no row waits for the sum of the one before.
        for row in x.chunks_exact(width) {
            moments.push([sum(row) / width as f32, 0.0]);
        }
        for (row, [mean, _]) in x.chunks_exact_mut(width).zip(&moments) {
            row.iter_mut().for_each(|x| *x -= mean);
        }
        for (row, [_, inverse]) in x.chunks_exact(width).zip(&mut moments) {
            *inverse = 1.0 / (dot(row, row) / width as f32 + NORM_EPSILON).sqrt();
        }
        for (row, [_, inverse]) in x.chunks_exact_mut(width).zip(&moments) {
            for ((x, scale), shift) in row.iter_mut().zip(scale).zip(shift) {
                *x = *x * inverse * scale + shift;
            }
        }
        moments
    }

    /// Turns the result's `gradient` into that of `x`. Returns those of the scale and the shift.
    fn backward(gradient: &mut [f32], x: &[f32], scale: &[f32], moments: &[[f32; 2]]) -> [Vec<f32>; 2] {
        let width = scale.len();
        let [mut for_scale, mut for_shift, mut normed] = std::array::from_fn(|_| vec![0.0; width]);
        let rows = gradient.chunks_exact_mut(width).zip(x.chunks_exact(width));
        for ((gradient, x), [mean, inverse]) in rows.zip(moments) {
            let (for_scale, for_shift, normed) = (&mut for_scale[..width], &mut for_shift[..width], &mut normed[..width]);
            for i in 0..width {
                normed[i] = (x[i] - mean) * inverse;
                for_scale[i] += gradient[i] * normed[i];
                for_shift[i] += gradient[i];
                gradient[i] *= scale[i];
            }
            let [level, along] = [sum(gradient) / width as f32, dot(gradient, normed) / width as f32];
            for (gradient, normed) in gradient.iter_mut().zip(normed) {
                *gradient = (*gradient - level - *normed * along) * inverse;
            }
        }
        [for_scale, for_shift]
    }
}

fn on_slices(parents: [Matrix; 3]) -> Matrix {
    let shape = parents[0].dims();
    let [x, scale, shift] = parents.each_ref().map(Values::of);
    let mut output = x.to_vec();
    let moments = forward(&mut output, &scale, &shift);
    with_gradient(parents, matrix(output, shape), move |mut gradient| {
        let mut sums = Default::default();
        modify(&mut gradient, |gradient| {
            sums = backward(gradient, &x, &scale, &moments)
        });
        let [for_scale, for_shift] = sums.map(|sum| Some(matrix(sum, [1, shape[1]])));
        [Some(gradient), for_scale, for_shift]
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_two_forms_agree() {
        for width in [5, 50] {
            let shapes = [[7, width], [1, width], [1, width]];
            crate::operations::assert_agree(
                shapes,
                |_, inputs| super::on_slices(inputs),
                |pass, [x, scale, shift]| {
                    (super::standardised(super::Term::of(x)) * scale + shift).evaluate(pass)
                },
            );
        }
    }
}
