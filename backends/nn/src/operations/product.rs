//! Matrix products, by gemm or cuBLAS.

use crate::Backend;
use crate::custom::{tracked, with_gradient};
use crate::formula::Term;
use crate::kernels::cpu::host::{Values, matrix};
use crate::kernels::{Matrix, Operand, Window, Write};
use crate::pass::Pass;
use burn::tensor::DType;

/// `x · weightᵀ + bias`, where `bias` is one row.
pub fn affine(pass: &Pass, x: Matrix, weight: Matrix, bias: Matrix) -> Matrix {
    if !pass.on_cpu() {
        return (Term::of(pass.linear(x, weight)) + bias).evaluate(pass);
    }
    let (backend, wanted) = (pass.backend.clone(), [&x, &weight, &bias].map(tracked));
    let [input, factor] = [&x, &weight].map(|matrix| matrix.clone().without_autodiff());
    let shape = [x.dims()[0], weight.dims()[0]];
    let mut output = matrix(Values::of(&bias).repeat(shape[0]), shape);
    let (a, b) = (Operand::of(&input), Operand::of(&factor).t());
    backend.product_into(a, b, &mut output, Window::at(0, shape), Write::ADD);
    with_gradient([x, weight, bias], output, move |gradient| {
        let above = Operand::of(&gradient);
        [
            wanted[0].then(|| backend.product(above, Operand::of(&factor))),
            wanted[1].then(|| backend.product(above.t(), Operand::of(&input))),
            wanted[2].then(|| backend.sum_axis(gradient.clone(), 0)),
        ]
    })
}

/// A matrix of equal blocks of rows, and whether each is read transposed.
type Blocks<'a> = (&'a Matrix, bool);

fn by_blocks(backend: &Backend, a: Blocks, b: Blocks, batches: usize) -> Matrix {
    let [a, b] = [a, b].map(|(matrix, transposed)| {
        let window = Window::of(matrix).split(batches);
        Operand::new(matrix, if transposed { window.t() } else { window })
    });
    let mut out = backend.empty([batches * a.window.rows, b.window.columns], DType::F32);
    let at = Window::of(&out).split(batches);
    backend.product_into(a, b, &mut out, at, Write::SET);
    out
}

/// Cuts the rows of `a` and of `b` into `batches` blocks, and stacks each pair's `a · b`, or
/// `a · bᵀ` if `transposed`.
pub fn batched_product(
    pass: &Pass,
    a: Matrix,
    b: Matrix,
    batches: usize,
    transposed: bool,
) -> Matrix {
    let (backend, wanted) = (pass.backend.clone(), [&a, &b].map(tracked));
    let [left, right] = [&a, &b].map(|matrix| matrix.clone().without_autodiff());
    let output = by_blocks(&backend, (&left, false), (&right, transposed), batches);
    with_gradient([a, b], output, move |gradient| {
        let product = |a, b| by_blocks(&backend, a, b, batches);
        [
            wanted[0].then(|| product((&gradient, false), (&right, !transposed))),
            wanted[1].then(|| match transposed {
                true => product((&gradient, true), (&left, false)),
                false => product((&left, true), (&gradient, false)),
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
            |pass, [x, weight, bias]| super::affine(pass, x, weight, bias),
            |_, [x, weight, bias]| x.matmul(weight.transpose()) + bias,
        );
        assert_agree(
            [[8, 5], [10, 3]],
            |pass, [a, b]| super::batched_product(pass, a, b, 2, false),
            |_, [a, b]| {
                a.reshape([2, 4, 5])
                    .matmul(b.reshape([2, 5, 3]))
                    .reshape([8, 3])
            },
        );
    }
}
