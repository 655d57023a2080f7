//! Copying, repeating and averaging rows.

use crate::custom::{tracked, with_gradient};
use crate::kernels::{Matrix, RowMix};
use crate::pass::Pass;
use burn::tensor::DType;

/// Weighted sums of the rows of `x`. Unlike burn's `select`, its gradient repeats exactly on a GPU.
pub fn mix(pass: &Pass, x: Matrix, mix: RowMix) -> Matrix {
    let (backend, rows) = (pass.backend.clone(), x.dims()[0]);
    let output = backend.mix_rows(&x.clone().without_autodiff(), &mix, DType::F32);
    with_gradient([x], output, move |gradient| {
        [Some(backend.mix_rows(
            &gradient,
            &mix.transposed(rows),
            DType::F32,
        ))]
    })
}

/// Matrices of one width, one below the other.
pub fn stack<const N: usize>(pass: &Pass, parts: [Matrix; N]) -> Matrix {
    let values = parts.iter().cloned().map(Matrix::without_autodiff);
    let output = pass.backend.stack(values.collect());
    let blocks = parts.each_ref().map(|part| (part.dims()[0], tracked(part)));
    with_gradient(parts, output, move |gradient| {
        let mut end = 0;
        blocks.map(|(rows, wanted)| {
            end += rows;
            wanted.then(|| gradient.clone().narrow(0, end - rows, rows))
        })
    })
}

/// The given rows of `x`, in the given order.
pub fn gather(pass: &Pass, x: Matrix, rows: impl IntoIterator<Item = usize>) -> Matrix {
    mix(pass, x, RowMix::gather(rows))
}

/// For each group of rows their mean, or zeros if it is empty.
pub fn means<G: IntoIterator<Item = usize>>(
    pass: &Pass,
    x: Matrix,
    groups: impl IntoIterator<Item = G>,
) -> Matrix {
    let mut means = RowMix::default();
    groups.into_iter().for_each(|group| means.push_mean(group));
    mix(pass, x, means)
}

/// These sequences of `x`, which has `samples` of them. `None` gives a sequence of zeros.
pub fn select<I: Into<Option<usize>>>(
    pass: &Pass,
    x: Matrix,
    samples: usize,
    chosen: impl IntoIterator<Item = I>,
) -> Matrix {
    let [rows, width] = x.dims();
    let mut chosen_rows = RowMix::default();
    chosen
        .into_iter()
        .for_each(|sample| chosen_rows.push_mean(sample.into()));
    let steps = rows / samples;
    let shape = [chosen_rows.rows() * steps, width];
    mix(pass, x.reshape([samples, steps * width]), chosen_rows).reshape(shape)
}

/// The mean of each sequence: `[samples, width]`.
pub fn mean_over_steps(pass: &Pass, x: Matrix, samples: usize) -> Matrix {
    let steps = x.dims()[0] / samples;
    means(
        pass,
        x,
        (0..samples).map(|sample| sample * steps..(sample + 1) * steps),
    )
}
