//! LoRA's down-projection, composed of dropout and matmuls. A GPU has fused kernels for common
//! shapes.

use super::{DropoutMask, Kernels, Matrix, Operand, StridedView, WriteMode};

/// The arguments of the down-projection of several adapters that read one input.
#[derive(Clone, Copy)]
pub struct LoraDown<'a> {
    /// `[rows, inputs]`
    pub input: &'a Matrix,
    /// The A matrices, as a batch of `[rank, inputs]`.
    pub down: Operand<'a>,
    /// The input's dropout. Each adapter uses a different range of the mask's indices.
    pub mask: DropoutMask,
}

impl LoraDown<'_> {
    /// Views `matrix` as a batch, with an equal block of rows for each adapter.
    fn blocks(&self, matrix: &Matrix) -> StridedView {
        StridedView::whole(matrix).split(self.down.view.batches)
    }

    /// Allocates the result, `[adapters · rows, rank]`.
    pub(super) fn empty_result(&self, kernels: &impl Kernels) -> Matrix {
        kernels.empty(
            [
                self.down.view.batches * self.input.dims()[0],
                self.down.view.rows,
            ],
            self.input.dtype(),
        )
    }

    /// The unfused [`Kernels::lora_down`].
    pub(super) fn forward(&self, kernels: &impl Kernels) -> Matrix {
        let dropped = (self.mask.threshold > 0)
            .then(|| kernels.dropout(self.input, self.down.view.batches, self.mask));
        let input = dropped
            .as_ref()
            .map_or(Operand::whole(self.input), |dropped| {
                Operand::new(dropped, self.blocks(dropped))
            });
        let mut out = self.empty_result(kernels);
        let at = self.blocks(&out);
        kernels.matmul_into(input, self.down.t(), &mut out, at, WriteMode::SET);
        out
    }

    /// The unfused [`Kernels::lora_down_backward`].
    pub(super) fn backward(
        &self,
        kernels: &impl Kernels,
        gradient: &Matrix,
        grad_input: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        let mut grad_dropped = kernels.empty(
            [gradient.dims()[0], self.input.dims()[1]],
            self.input.dtype(),
        );
        let gradient = Operand::new(gradient, self.blocks(gradient));
        let at = self.blocks(&grad_dropped);
        kernels.matmul_into(gradient, self.down, &mut grad_dropped, at, WriteMode::SET);
        let grad_input = kernels.dropout_backward(&grad_dropped, self.mask, grad_input);
        drop(grad_dropped);
        let dropped = kernels.dropout(self.input, at.batches, self.mask);
        kernels.matmul_into(
            gradient.t(),
            Operand::new(&dropped, at),
            out,
            self.down.view,
            WriteMode::SET,
        );
        grad_input
    }
}
