//! Layer norm.

use crate::autograd::with_backward;
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{HostSlice, matrix, modify};
use crate::kernels::cpu::math::{dot, sum, vectorised};
use crate::layers::NORM_EPSILON;

/// Standardises each row of `x`, multiplies it by `scale` and adds `shift`.
pub fn layer_norm(ctx: &ForwardCtx, x: Matrix, scale: Matrix, shift: Matrix) -> Matrix {
    if ctx.on_cpu() {
        cpu_kernel([x, scale, shift])
    } else {
        (standardised(Expr::new(x)) * scale + shift).evaluate(ctx)
    }
}

/// Subtracts the mean along the last axis, and divides by the biased standard deviation.
pub fn standardised<const D: usize>(x: Expr<D>) -> Expr<D> {
    let centred = &x - x.mean(D - 1);
    &centred / (centred.square().mean(D - 1) + NORM_EPSILON).sqrt()
}

vectorised! {
    /// Normalises the rows of `x` in place. Returns each row's mean and inverse standard deviation.
    fn forward(x: &mut [f32], scale: &[f32], shift: &[f32]) -> Vec<[f32; 2]> {
        let width = scale.len();
        let mut moments = Vec::with_capacity(x.len() / width);
        // Each loop runs over all rows, so that no row waits for the sum of the one before.
        for row in x.chunks_exact(width) {
            moments.push([sum(row) / width as f32, 0.0]);
        }
        for (row, [mean, _]) in x.chunks_exact_mut(width).zip(&moments) {
            for x in row.iter_mut() {
                *x -= mean;
            }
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

    /// Turns the result's `gradient` into that of `x`. Returns the gradients of the scale and the
    /// shift.
    fn backward(
        gradient: &mut [f32],
        x: &[f32],
        scale: &[f32],
        moments: &[[f32; 2]],
    ) -> [Vec<f32>; 2] {
        let width = scale.len();
        let [mut grad_scale, mut grad_shift, mut normed] =
            std::array::from_fn(|_| vec![0.0; width]);
        let rows = gradient.chunks_exact_mut(width).zip(x.chunks_exact(width));
        for ((gradient, x), [mean, inverse]) in rows.zip(moments) {
            let grad_scale = &mut grad_scale[..width];
            let grad_shift = &mut grad_shift[..width];
            let normed = &mut normed[..width];
            for i in 0..width {
                normed[i] = (x[i] - mean) * inverse;
                grad_scale[i] += gradient[i] * normed[i];
                grad_shift[i] += gradient[i];
                gradient[i] *= scale[i];
            }
            let [mean_gradient, projection] = [
                sum(gradient) / width as f32,
                dot(gradient, normed) / width as f32,
            ];
            for (gradient, normed) in gradient.iter_mut().zip(normed) {
                *gradient = (*gradient - mean_gradient - *normed * projection) * inverse;
            }
        }
        [grad_scale, grad_shift]
    }
}

/// Layer norm on the CPU, with its backward pass. `parents` are the input, scale and shift.
fn cpu_kernel(parents: [Matrix; 3]) -> Matrix {
    let shape = parents[0].dims();
    let [x, scale, shift] = parents.each_ref().map(HostSlice::new);
    let mut output = x.to_vec();
    let moments = forward(&mut output, &scale, &shift);
    with_backward(parents, matrix(output, shape), move |mut gradient| {
        let mut sums = Default::default();
        modify(&mut gradient, |gradient| {
            sums = backward(gradient, &x, &scale, &moments)
        });
        let [grad_scale, grad_shift] = sums.map(|sum| Some(matrix(sum, [1, shape[1]])));
        [Some(gradient), grad_scale, grad_shift]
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
                |_, inputs| super::cpu_kernel(inputs),
                |ctx, [x, scale, shift]| {
                    (super::standardised(super::Expr::new(x)) * scale + shift).evaluate(ctx)
                },
            );
        }
    }
}
