//! LoRA's first half, out of dropout and products. A device may have one kernel for all of it.

use super::{Kernels, Mask, Matrix, Operand, Window, Write};

/// Adapters that read one input.
#[derive(Clone, Copy)]
pub struct Narrowing<'a> {
    pub input: &'a Matrix,
    /// Each adapter's A, as a batch.
    pub down: Operand<'a>,
    /// Each adapter has its own part of it.
    pub mask: Mask,
}

impl Narrowing<'_> {
    /// A matrix with a block of rows for each adapter, as a batch.
    fn blocks(&self, matrix: &Matrix) -> Window {
        Window::of(matrix).split(self.down.window.batches)
    }

    /// Room for the result: a block of rows for each adapter.
    pub(super) fn result(&self, kernels: &impl Kernels) -> Matrix {
        kernels.empty(
            [
                self.down.window.batches * self.input.dims()[0],
                self.down.window.rows,
            ],
            self.input.dtype(),
        )
    }

    pub(super) fn forward(&self, kernels: &impl Kernels) -> Matrix {
        let dropped = (self.mask.threshold > 0)
            .then(|| kernels.dropout(self.input, self.down.window.batches, self.mask));
        let input = dropped.as_ref().map_or(Operand::of(self.input), |dropped| {
            Operand::new(dropped, self.blocks(dropped))
        });
        let mut out = self.result(kernels);
        let at = self.blocks(&out);
        kernels.product_into(input, self.down.t(), &mut out, at, Write::SET);
        out
    }

    pub(super) fn backward(
        &self,
        kernels: &impl Kernels,
        gradient: &Matrix,
        below: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        let mut wide = kernels.empty(
            [gradient.dims()[0], self.input.dims()[1]],
            self.input.dtype(),
        );
        let (gradient, at) = (
            Operand::new(gradient, self.blocks(gradient)),
            self.blocks(&wide),
        );
        kernels.product_into(gradient, self.down, &mut wide, at, Write::SET);
        let below = kernels.add_dropped(&{ wide }, self.mask, below);
        let dropped = kernels.dropout(self.input, at.batches, self.mask);
        kernels.product_into(
            gradient.t(),
            Operand::new(&dropped, at),
            out,
            self.down.window,
            Write::SET,
        );
        below
    }
}
