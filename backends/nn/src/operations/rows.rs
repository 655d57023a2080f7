//! Differentiable gathering, stacking and averaging of rows.

use crate::autograd::{requires_grad, with_backward};
use crate::context::ForwardCtx;
use crate::kernels::{CsrMatrix, Matrix};
use burn::tensor::DType;

/// The product `sparse · x`. Unlike burn's `select`, it has a deterministic gradient on a GPU.
pub fn sparse_mm(ctx: &ForwardCtx, x: Matrix, sparse: CsrMatrix) -> Matrix {
    let backend = ctx.backend.clone();
    let rows = x.dims()[0];
    let output = backend.sparse_mm(&x.clone().without_autodiff(), &sparse, DType::F32);
    with_backward([x], output, move |gradient| {
        [Some(backend.sparse_mm(
            &gradient,
            &sparse.transposed(rows),
            DType::F32,
        ))]
    })
}

/// Concatenates the rows of matrices of equal width.
pub fn stack<const N: usize>(ctx: &ForwardCtx, parts: [Matrix; N]) -> Matrix {
    let values = parts.iter().cloned().map(Matrix::without_autodiff);
    let output = ctx.backend.stack(values.collect());
    let blocks = parts
        .each_ref()
        .map(|part| (part.dims()[0], requires_grad(part)));
    with_backward(parts, output, move |gradient| {
        let mut end = 0;
        blocks.map(|(rows, needs_grad)| {
            end += rows;
            needs_grad.then(|| gradient.clone().narrow(0, end - rows, rows))
        })
    })
}

/// The given rows of `x`, in the given order.
pub fn gather(ctx: &ForwardCtx, x: Matrix, rows: impl IntoIterator<Item = usize>) -> Matrix {
    sparse_mm(ctx, x, CsrMatrix::gather(rows))
}

/// One row for each group of row indices: the mean of those rows of `x`, or zeros for an empty
/// group.
pub fn mean_rows<G: IntoIterator<Item = usize>>(
    ctx: &ForwardCtx,
    x: Matrix,
    groups: impl IntoIterator<Item = G>,
) -> Matrix {
    let mut means = CsrMatrix::default();
    for group in groups {
        means.push_mean(group);
    }
    sparse_mm(ctx, x, means)
}

/// Gathers whole sequences from `x`, which holds `samples` of them. `None` gives a sequence of
/// zeros.
pub fn select_sequences<I: Into<Option<usize>>>(
    ctx: &ForwardCtx,
    x: Matrix,
    samples: usize,
    chosen: impl IntoIterator<Item = I>,
) -> Matrix {
    let [rows, width] = x.dims();
    let mut chosen_rows = CsrMatrix::default();
    for sample in chosen {
        chosen_rows.push_mean(sample.into());
    }
    let steps = rows / samples;
    let shape = [chosen_rows.rows() * steps, width];
    sparse_mm(ctx, x.reshape([samples, steps * width]), chosen_rows).reshape(shape)
}

/// The mean of each sequence: `[samples, width]`.
pub fn mean_over_steps(ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
    let steps = x.dims()[0] / samples;
    mean_rows(
        ctx,
        x,
        (0..samples).map(|sample| sample * steps..(sample + 1) * steps),
    )
}
