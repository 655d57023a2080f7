//! Composes a chain of a normalising flow's affine couplings into one scale and one shift. This
//! works when no coupling's parameters depend on an earlier coupling's result.

use super::bmm;
use crate::autograd::with_backward;
use crate::context::ForwardCtx;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{HostSlice, matrix};
use crate::kernels::cpu::math::{sigmoid, vectorised};
use burn::tensor::activation::log_sigmoid;

/// Added to each logit, so that an untrained coupling shrinks only a little.
const OFFSET: f32 = 2.0;

/// The left and the right half of the columns.
pub fn halves(x: Matrix) -> [Matrix; 2] {
    let half = x.dims()[1] / 2;
    [0, half].map(|start| x.clone().narrow(1, start, half))
}

/// Composes `count` couplings. `couplings` has a block of rows for each, and each row holds logits
/// followed by as many shifts. A coupling maps x to `(x + shift) · sigmoid(logit + 2)`. Each row of
/// the result holds the logarithms of the composed scales, followed by the composed shifts.
pub fn compose(ctx: &ForwardCtx, couplings: Matrix, count: usize) -> Matrix {
    if !ctx.on_cpu() {
        return tensor_form(ctx, couplings, count);
    }
    let all @ [rows, width] = couplings.dims();
    let mut trace = HostSlice::new(&couplings).to_vec();
    let output = matrix(forward(&mut trace, count, width / 2), [rows / count, width]);
    with_backward([couplings], output, move |gradient| {
        backward(&mut trace, HostSlice::new(&gradient).to_vec(), width / 2);
        [Some(matrix(trace, all))]
    })
}

vectorised! {
    /// Overwrites `trace` with each coupling's scales and the composed shifts up to and including
    /// it.
    fn forward(trace: &mut [f32], count: usize, half: usize) -> Vec<f32> {
        let size = trace.len() / count;
        // The product is kept in f64, where it does not underflow, to avoid a logarithm per
        // coupling.
        let mut products = vec![1.0f64; size / 2];
        let mut output = vec![0.0; size];
        for block in trace.chunks_exact_mut(size) {
            let rows = block
                .chunks_exact_mut(2 * half)
                .zip(output.chunks_exact_mut(2 * half));
            for ((coupling, whole), products) in rows.zip(products.chunks_exact_mut(half)) {
                let (scales, shifts) = coupling.split_at_mut(half);
                let so_far = products.iter_mut().zip(&mut whole[half..]);
                for ((scale, shift), (product, total)) in scales.iter_mut().zip(shifts).zip(so_far)
                {
                    *scale = sigmoid(*scale + OFFSET);
                    *shift = (*total + *shift) * *scale;
                    (*product, *total) = (*product * f64::from(*scale), *shift);
                }
            }
        }
        for (row, products) in output
            .chunks_exact_mut(2 * half)
            .zip(products.chunks_exact(half))
        {
            for (log, product) in row.iter_mut().zip(products) {
                *log = product.ln() as f32;
            }
        }
        output
    }

    /// Turns `trace` into the gradient of the couplings, given that of the result.
    fn backward(trace: &mut [f32], mut gradient: Vec<f32>, half: usize) {
        for block in trace.chunks_exact_mut(gradient.len()).rev() {
            for (coupling, grad_output) in block
                .chunks_exact_mut(2 * half)
                .zip(gradient.chunks_exact_mut(2 * half))
            {
                let (scales, shifts) = coupling.split_at_mut(half);
                let (grad_logs, grad_shifts) = grad_output.split_at_mut(half);
                let grad_output = grad_logs.iter().zip(grad_shifts);
                for ((scale, shift), (grad_log, grad_shift)) in
                    scales.iter_mut().zip(shifts).zip(grad_output)
                {
                    let grad_logit = (grad_log + *grad_shift * *shift) * (1.0 - *scale);
                    *grad_shift *= *scale;
                    (*scale, *shift) = (grad_logit, *grad_shift);
                }
            }
        }
    }
}

/// Composes the `count` couplings with tensor operations, which run on any device.
fn tensor_form(ctx: &ForwardCtx, couplings: Matrix, count: usize) -> Matrix {
    let [rows, width] = couplings.dims();
    let [logits, shifts] = halves(couplings).map(|x| x.reshape([count as i64, -1]));
    // A coupling's shift is scaled by itself and by every coupling after it.
    let later = (0..count * count).map(|at| f32::from(at % count >= at / count));
    let later = ctx.backend.matrix(later.collect(), [count, count]);
    let log_scales = bmm(ctx, later, log_sigmoid(logits + OFFSET), 1, false);
    let shift = ctx.sum(shifts * log_scales.clone().exp(), 0);
    let whole = [log_scales.narrow(0, 0, 1), shift].map(|x| x.reshape([rows / count, width / 2]));
    Matrix::cat(whole.into(), 1)
}

#[cfg(test)]
mod tests {
    use crate::operations::assert_agree;

    #[test]
    fn the_two_forms_agree() {
        assert_agree(
            [[5 * 7, 38]],
            |ctx, [x]| super::compose(ctx, x * 2.0, 5),
            |ctx, [x]| super::tensor_form(ctx, x * 2.0, 5),
        );
    }
}
