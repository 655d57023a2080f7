//! Differentiable matmuls.

use crate::Backend;
use crate::autograd::{requires_grad, with_backward};
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::cpu::host::{HostSlice, matrix};
use crate::kernels::{Matrix, Operand, StridedView, WriteMode};
use burn::tensor::DType;

/// `x · weightᵀ + bias`, where `bias` is one row.
pub fn affine(ctx: &ForwardCtx, x: Matrix, weight: Matrix, bias: Matrix) -> Matrix {
    if !ctx.on_cpu() {
        return (Expr::new(ctx.linear(x, weight)) + bias).evaluate(ctx);
    }
    let backend = ctx.backend.clone();
    let needs_grad = [&x, &weight, &bias].map(requires_grad);
    let [input, factor] = [&x, &weight].map(|matrix| matrix.clone().without_autodiff());
    let shape = [x.dims()[0], weight.dims()[0]];
    let mut output = matrix(HostSlice::new(&bias).repeat(shape[0]), shape);
    let a = Operand::whole(&input);
    let b = Operand::whole(&factor).t();
    backend.matmul_into(
        a,
        b,
        &mut output,
        StridedView::row_major(0, shape),
        WriteMode::ADD,
    );
    with_backward([x, weight, bias], output, move |gradient| {
        let grad_output = Operand::whole(&gradient);
        [
            needs_grad[0].then(|| backend.matmul(grad_output, Operand::whole(&factor))),
            needs_grad[1].then(|| backend.matmul(grad_output.t(), Operand::whole(&input))),
            needs_grad[2].then(|| backend.sum_axis(gradient.clone(), 0)),
        ]
    })
}

/// A matrix read as a batch of equal blocks of rows, and whether each block is transposed.
type Blocks<'a> = (&'a Matrix, bool);

/// Multiplies each block of `a` by the same block of `b`, without gradients.
fn by_blocks(backend: &Backend, a: Blocks, b: Blocks, batches: usize) -> Matrix {
    let [a, b] = [a, b].map(|(matrix, transposed)| {
        let view = StridedView::whole(matrix).split(batches);
        Operand::new(matrix, if transposed { view.t() } else { view })
    });
    let mut out = backend.empty([batches * a.view.rows, b.view.columns], DType::F32);
    let at = StridedView::whole(&out).split(batches);
    backend.matmul_into(a, b, &mut out, at, WriteMode::SET);
    out
}

/// A batched matmul, like `torch.bmm`. Splits the rows of `a` and of `b` into `batches` blocks, and
/// stacks each pair's `a · b`, or `a · bᵀ` if `transposed`.
pub fn bmm(ctx: &ForwardCtx, a: Matrix, b: Matrix, batches: usize, transposed: bool) -> Matrix {
    let backend = ctx.backend.clone();
    let needs_grad = [&a, &b].map(requires_grad);
    let [left, right] = [&a, &b].map(|matrix| matrix.clone().without_autodiff());
    let output = by_blocks(&backend, (&left, false), (&right, transposed), batches);
    with_backward([a, b], output, move |gradient| {
        let matmul = |a, b| by_blocks(&backend, a, b, batches);
        [
            needs_grad[0].then(|| matmul((&gradient, false), (&right, !transposed))),
            needs_grad[1].then(|| {
                if transposed {
                    matmul((&gradient, true), (&left, false))
                } else {
                    matmul((&left, true), (&gradient, false))
                }
            }),
        ]
    })
}

#[cfg(test)]
mod tests {
    use crate::operations::assert_agree;

    #[test]
    fn products_agree_with_burns() {
        assert_agree(
            [[7, 5], [3, 5], [1, 3]],
            |ctx, [x, weight, bias]| super::affine(ctx, x, weight, bias),
            |_, [x, weight, bias]| x.matmul(weight.transpose()) + bias,
        );
        assert_agree(
            [[8, 5], [10, 3]],
            |ctx, [a, b]| super::bmm(ctx, a, b, 2, false),
            |_, [a, b]| {
                a.reshape([2, 4, 5])
                    .matmul(b.reshape([2, 5, 3]))
                    .reshape([8, 3])
            },
        );
    }
}
