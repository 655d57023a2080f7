//! Matrix products, by gemm or cuBLAS.

use crate::custom::{tracked, with_gradient};
use crate::engine::Engine;
use crate::kernels::{Matrix, Operand, Window, Write};
use crate::pass::Pass;
use burn::tensor::DType;

/// `x · weightᵀ + bias`, where `bias` is one row.
pub fn affine(pass: &Pass, x: Matrix, weight: Matrix, bias: Matrix) -> Matrix {
    let product = pass.linear(x, weight);
    pass.spread(bias, product.dims()) + product
}

/// A matrix of equal blocks of rows, and whether each is read transposed.
type Blocks<'a> = (&'a Matrix, bool);

fn by_blocks(engine: &Engine, a: Blocks, b: Blocks, batches: usize) -> Matrix {
    let [a, b] = [a, b].map(|(matrix, transposed)| {
        let window = Window::of(matrix).split(batches);
        Operand::new(matrix, if transposed { window.t() } else { window })
    });
    let mut out = engine.empty([batches * a.window.rows, b.window.columns], DType::F32);
    let at = Window::of(&out).split(batches);
    engine.product_into(a, b, &mut out, at, Write::SET);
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
    let (engine, wanted) = (pass.engine.clone(), [&a, &b].map(tracked));
    let [left, right] = [&a, &b].map(|matrix| matrix.clone().without_autodiff());
    let output = by_blocks(&engine, (&left, false), (&right, transposed), batches);
    with_gradient([a, b], output, move |gradient| {
        let product = |a, b| by_blocks(&engine, a, b, batches);
        [
            wanted[0].then(|| product((&gradient, false), (&right, !transposed))),
            wanted[1].then(|| match transposed {
                true => product((&gradient, true), (&left, false)),
                false => product((&left, true), (&gradient, false)),
            }),
        ]
    })
}
