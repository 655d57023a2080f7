//! A convolution followed by max pooling over time.

use super::rows::gather;
use crate::autograd::with_backward;
use crate::context::ForwardCtx;
use crate::kernels::cpu::host::{HostSlice, matrix};
use crate::kernels::cpu::math::matmul;
use crate::kernels::{CsrMatrix, Matrix, StridedView, WriteMode};
use burn::tensor::DType;

/// For each sample and channel, the maximum over time of an unpadded convolution of `x`:
/// `[samples, channels]`. `weight` is `[channels, kernel · inputs]`. `x` gets no gradient, and in a
/// tie one position gets the whole gradient.
pub fn conv_max_pool(ctx: &ForwardCtx, x: Matrix, weight: Matrix, samples: usize) -> Matrix {
    if ctx.on_cpu() {
        cpu_kernel(ctx, x, weight, samples)
    } else {
        tensor_form(ctx, x, weight, samples)
    }
}

/// Computes the convolution and its maximum with tensor operations, which run on any device.
fn tensor_form(ctx: &ForwardCtx, x: Matrix, weight: Matrix, samples: usize) -> Matrix {
    let [rows, inputs] = x.dims();
    let [channels, span] = weight.dims();
    let steps = rows / samples;
    let kernel = span / inputs;
    let starts = (0..=steps - kernel).flat_map(|step| (step..rows).step_by(steps));
    let windows = gather(ctx, x, starts.flat_map(|start| start..start + kernel));
    let values = ctx.linear(windows.reshape([-1, span as i64]), weight);
    (values.reshape([-1, (samples * channels) as i64]).max_dim(0)).reshape([samples, channels])
}

/// The CPU kernel. Only the window at each maximum has a gradient, so the backward pass sums a few
/// rows.
fn cpu_kernel(ctx: &ForwardCtx, x: Matrix, weight: Matrix, samples: usize) -> Matrix {
    let [rows, inputs] = x.dims();
    let [channels, span] = weight.dims();
    let steps = rows / samples;
    let kernel = span / inputs;
    // The view's rows overlap. Those that reach into the next sample are computed and ignored.
    let windows = StridedView {
        row_stride: inputs,
        ..StridedView::row_major(0, [rows + 1 - kernel, span])
    };
    let mut values = vec![0.0; windows.rows * channels];
    matmul(
        (&HostSlice::new(&x), windows),
        (&HostSlice::new(&weight), StridedView::whole(&weight).t()),
        (
            &mut values,
            StridedView::row_major(0, [windows.rows, channels]),
        ),
        WriteMode::SET,
        rayon::current_num_threads(),
    );
    let (starts, maxima): (Vec<_>, Vec<_>) = (0..samples * channels)
        .map(|at| {
            let first = at / channels * steps;
            (first..=first + steps - kernel)
                .map(|start| (start, values[start * channels + at % channels]))
                .reduce(|best, next| if next.1 > best.1 { next } else { best })
                .expect("a sequence is as long as the kernel")
        })
        .unzip();

    let backend = ctx.backend.clone();
    with_backward(
        [weight],
        matrix(maxima, [samples, channels]),
        move |gradient| {
            let gradient = HostSlice::new(&gradient);
            let mut taps = CsrMatrix::default();
            for row in 0..channels * kernel {
                for at in (row / kernel..samples * channels).step_by(channels) {
                    taps.sources.push((starts[at] + row % kernel) as u32);
                    taps.weights.push(gradient[at]);
                }
                taps.row_offsets.push(taps.sources.len() as u32);
            }
            [Some(
                backend
                    .sparse_mm(&x, &taps, DType::F32)
                    .reshape([channels, span]),
            )]
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operations::assert_agree;

    #[test]
    fn the_two_forms_agree_in_values_and_gradients() {
        for (steps, kernel) in [(9, 3), (4, 4)] {
            assert_agree(
                [[3 * steps, 7], [5, kernel * 7]],
                |ctx, [x, weight]| cpu_kernel(ctx, x.without_autodiff(), weight, 3),
                |ctx, [x, weight]| tensor_form(ctx, x.without_autodiff(), weight, 3),
            );
        }
    }
}
