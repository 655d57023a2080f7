//! A convolution's maximum over time.

use super::rows::gather;
use crate::custom::with_gradient;
use crate::kernels::cpu::host::{Values, matrix};
use crate::kernels::cpu::math::product;
use crate::kernels::{Matrix, RowMix, Window, Write};
use crate::pass::Pass;
use burn::tensor::DType;

/// For each sample and channel the largest value of an unpadded convolution of the constant `x`:
/// `[samples, channels]`. A row of `weight` is one channel's taps, end to end. Of equal values,
/// one gets the whole gradient.
pub fn peak(pass: &Pass, x: Matrix, weight: Matrix, samples: usize) -> Matrix {
    match pass.on_cpu() {
        true => sparse(pass, x, weight, samples),
        false => plain(pass, x, weight, samples),
    }
}

fn plain(pass: &Pass, x: Matrix, weight: Matrix, samples: usize) -> Matrix {
    let ([rows, inputs], [channels, span]) = (x.dims(), weight.dims());
    let (steps, kernel) = (rows / samples, span / inputs);
    let starts = (0..=steps - kernel).flat_map(|step| (step..rows).step_by(steps));
    let windows = gather(pass, x, starts.flat_map(|start| start..start + kernel));
    let values = pass.linear(windows.reshape([-1, span as i64]), weight);
    (values.reshape([-1, (samples * channels) as i64]).max_dim(0)).reshape([samples, channels])
}

/// Only the window of each peak has a gradient, so the backward pass is a sum of a few rows.
fn sparse(pass: &Pass, x: Matrix, weight: Matrix, samples: usize) -> Matrix {
    let ([rows, inputs], [channels, span]) = (x.dims(), weight.dims());
    let (steps, kernel) = (rows / samples, span / inputs);
    // Each row of this overlaps the next. Those that reach into the next sample are not looked at.
    let windows = Window {
        row_stride: inputs,
        ..Window::at(0, [rows + 1 - kernel, span])
    };
    let mut values = vec![0.0; windows.rows * channels];
    product(
        (&Values::of(&x), windows),
        (
            &Values::of(&weight.clone().without_autodiff()),
            Window::of(&weight).t(),
        ),
        (&mut values, Window::at(0, [windows.rows, channels])),
        Write::SET,
        rayon::current_num_threads(),
    );
    let (starts, peaks): (Vec<_>, Vec<_>) = (0..samples * channels)
        .map(|at| {
            let first = at / channels * steps;
            (first..=first + steps - kernel)
                .map(|start| (start, values[start * channels + at % channels]))
                .reduce(|best, next| if next.1 > best.1 { next } else { best })
                .expect("a sequence is as long as the kernel")
        })
        .unzip();

    let backend = pass.backend.clone();
    with_gradient(
        [weight],
        matrix(peaks, [samples, channels]),
        move |gradient| {
            let (gradient, mut taps) = (Values::of(&gradient), RowMix::default());
            for row in 0..channels * kernel {
                for at in (row / kernel..samples * channels).step_by(channels) {
                    taps.sources.push((starts[at] + row % kernel) as u32);
                    taps.weights.push(gradient[at]);
                }
                taps.starts.push(taps.sources.len() as u32);
            }
            [Some(
                backend
                    .mix_rows(&x, &taps, DType::F32)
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
                |pass, [x, weight]| sparse(pass, x.without_autodiff(), weight, 3),
                |pass, [x, weight]| plain(pass, x.without_autodiff(), weight, 3),
            );
        }
    }
}
