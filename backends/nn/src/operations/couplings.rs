//! A chain of affine couplings that are all known beforehand, as one scale and one shift.

use super::batched_product;
use crate::custom::with_gradient;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{Values, matrix};
use crate::kernels::cpu::math::{sigmoid, vectorised};
use crate::pass::Pass;
use burn::tensor::activation::log_sigmoid;

/// Added to each logit, so that an untrained coupling shrinks only a little.
const OFFSET: f32 = 2.0;

/// The left and the right half of the columns.
pub fn halves(x: Matrix) -> [Matrix; 2] {
    let half = x.dims()[1] / 2;
    [0, half].map(|start| x.clone().narrow(1, start, half))
}

/// `couplings` has `count` blocks of rows, each row logits and then as many shifts. Block after
/// block, a value gets the shift added and is scaled by the sigmoid of its logit plus 2. Each row of
/// the result has the logarithms of the whole chain's scales, and then its shifts.
pub fn chain(pass: &Pass, couplings: Matrix, count: usize) -> Matrix {
    if !pass.on_cpu() {
        return plain(pass, couplings, count);
    }
    let all @ [rows, width] = couplings.dims();
    let mut trace = Values::of(&couplings).to_vec();
    let output = matrix(forward(&mut trace, count, width / 2), [rows / count, width]);
    with_gradient([couplings], output, move |gradient| {
        backward(&mut trace, Values::of(&gradient).to_vec(), width / 2);
        [Some(matrix(trace, all))]
    })
}

vectorised! {
    /// Leaves in `trace` each coupling's scales, and the chain's shifts up to and with it.
    fn forward(trace: &mut [f32], count: usize, half: usize) -> Vec<f32> {
        let size = trace.len() / count;
        // In f64 the product cannot underflow where a sum of f32 logarithms would be of use.
        let (mut products, mut output) = (vec![1.0f64; size / 2], vec![0.0; size]);
        for block in trace.chunks_exact_mut(size) {
            let rows = block.chunks_exact_mut(2 * half).zip(output.chunks_exact_mut(2 * half));
            for ((own, whole), products) in rows.zip(products.chunks_exact_mut(half)) {
                let (scales, shifts) = own.split_at_mut(half);
                let so_far = products.iter_mut().zip(&mut whole[half..]);
                for ((scale, shift), (product, total)) in scales.iter_mut().zip(shifts).zip(so_far) {
                    *scale = sigmoid(*scale + OFFSET);
                    *shift = (*total + *shift) * *scale;
                    (*product, *total) = (*product * f64::from(*scale), *shift);
                }
            }
        }
        for (row, products) in output.chunks_exact_mut(2 * half).zip(products.chunks_exact(half)) {
            row.iter_mut().zip(products).for_each(|(log, product)| *log = product.ln() as f32);
        }
        output
    }

    /// Turns `trace` into the gradient of the couplings, given that of the result.
    fn backward(trace: &mut [f32], mut gradient: Vec<f32>, half: usize) {
        for block in trace.chunks_exact_mut(gradient.len()).rev() {
            for (own, above) in block.chunks_exact_mut(2 * half).zip(gradient.chunks_exact_mut(2 * half)) {
                let ((scales, shifts), (of_logs, of_shifts)) = (own.split_at_mut(half), above.split_at_mut(half));
                let above = of_logs.iter().zip(of_shifts);
                for ((scale, shift), (of_log, of_shift)) in scales.iter_mut().zip(shifts).zip(above) {
                    let of_logit = (of_log + *of_shift * *shift) * (1.0 - *scale);
                    *of_shift *= *scale;
                    (*scale, *shift) = (of_logit, *of_shift);
                }
            }
        }
    }
}

fn plain(pass: &Pass, couplings: Matrix, count: usize) -> Matrix {
    let [rows, width] = couplings.dims();
    let [logits, shifts] = halves(couplings).map(|x| x.reshape([count as i64, -1]));
    // A coupling's shift is scaled by itself and by every coupling after it.
    let later = (0..count * count).map(|at| f32::from(at % count >= at / count));
    let later = pass.backend.matrix(later.collect(), [count, count]);
    let log_scales = batched_product(pass, later, log_sigmoid(logits + OFFSET), 1, false);
    let shift = pass.sum(shifts * log_scales.clone().exp(), 0);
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
            |pass, [x]| super::chain(pass, x * 2.0, 5),
            |pass, [x]| super::plain(pass, x * 2.0, 5),
        );
    }
}
