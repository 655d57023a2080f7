//! A frozen linear layer with LoRA adapters, and its backward pass.

use crate::Backend;
use crate::kernels::{CsrMatrix, DropoutMask, LoraDown, Matrix, Operand, StridedView, WriteMode};
use crate::parameters::{Init, ParamSpec};
use std::ops::Range;

/// LoRA's scaling factor α / r.
const SCALE: f32 = 2.0;

/// One or more projections of the same input, stacked in one matrix. Each has its own adapter.
pub struct LoraLinear {
    /// `[outputs, inputs]`
    weight: Matrix,
    bias: Option<Matrix>,
    /// The output columns of each projection.
    parts: Vec<Range<usize>>,
    rank: usize,
    /// Where this layer's adapters start in the decoder's adapter buffer: every A, then every B.
    offset: usize,
}

/// The decoder's adapter buffer, and the dropout mask for one [`LoraLinear`].
#[derive(Clone, Copy)]
pub struct LoraWeights<'a> {
    pub values: &'a Matrix,
    pub mask: DropoutMask,
}

impl LoraLinear {
    /// `parts` gives each projection's name and number of outputs. Appends the adapters to `specs`.
    pub fn new(
        weight: Matrix,
        bias: Option<Matrix>,
        parts: &[(String, usize)],
        rank: usize,
        specs: &mut Vec<ParamSpec>,
    ) -> Self {
        let offset = specs.iter().map(ParamSpec::numel).sum();
        let inputs = weight.dims()[1];
        let spec = |part: &str, half: &str, shape: [usize; 2], init| {
            ParamSpec::new(
                format!("llm.base_model.model.{part}.lora_{half}.default.weight"),
                &shape,
                init,
            )
        };
        if rank > 0 {
            specs.extend(
                parts
                    .iter()
                    .map(|(part, _)| spec(part, "A", [rank, inputs], Init::fan_in(inputs))),
            );
            specs.extend(
                parts
                    .iter()
                    .map(|(part, outputs)| spec(part, "B", [*outputs, rank], Init::Constant(0.0))),
            );
        }
        let mut end = 0;
        let parts = parts.iter().map(|(_, outputs)| {
            end += outputs;
            end - outputs..end
        });
        Self {
            weight,
            bias,
            parts: parts.collect(),
            rank,
            offset,
        }
    }

    /// The arguments of the down-projection of `input`.
    fn lora_down_args<'a>(
        &self,
        input: &'a Matrix,
        LoraWeights { values, mask }: LoraWeights<'a>,
    ) -> LoraDown<'a> {
        let down = StridedView::row_major(
            self.offset,
            [self.parts.len() * self.rank, self.weight.dims()[1]],
        );
        LoraDown {
            input,
            down: Operand::new(values, down.split(self.parts.len())),
            mask,
        }
    }

    /// Where in the adapter buffer the B matrix of the projection with these outputs lies.
    fn up(&self, part: &Range<usize>) -> StridedView {
        let [outputs, inputs] = self.weight.dims();
        StridedView::row_major(
            self.offset + self.parts.len() * self.rank * inputs,
            [outputs, self.rank],
        )
        .rows(part.clone())
    }

    /// Returns the output and, with LoRA, the down-projections, which the backward pass needs.
    pub fn forward(
        &self,
        backend: &Backend,
        x: &Matrix,
        adapters: Option<LoraWeights>,
    ) -> (Matrix, Option<Matrix>) {
        let rows = x.dims()[0];
        let (mut out, mut write) = match &self.bias {
            Some(bias) => (
                backend.sparse_mm(bias, &CsrMatrix::gather(vec![0; rows]), x.dtype()),
                WriteMode::ADD,
            ),
            None => (
                backend.empty([rows, self.weight.dims()[0]], x.dtype()),
                WriteMode::SET,
            ),
        };
        let whole = StridedView::whole(&out);
        // The adapters go first, because the large matmul can then accumulate onto them at no cost.
        let down_projected = adapters.map(|adapters @ LoraWeights { values, .. }| {
            let down_projected = backend.lora_down(self.lora_down_args(x, adapters));
            let at = StridedView::whole(&down_projected).split(self.parts.len());
            for (index, part) in self.parts.iter().enumerate() {
                let left = Operand::new(&down_projected, at.batch(index));
                let right = Operand::new(values, self.up(part).t());
                backend.matmul_into(
                    left,
                    right,
                    &mut out,
                    whole.columns(part.clone()),
                    write.scaled(SCALE),
                );
            }
            write = WriteMode::ADD;
            down_projected
        });
        backend.matmul_into(
            Operand::whole(x),
            Operand::whole(&self.weight).t(),
            &mut out,
            whole,
            write,
        );
        (out, down_projected)
    }

    /// The gradient of the input through the frozen weight alone.
    pub fn backward(&self, backend: &Backend, gradient: &Matrix) -> Matrix {
        backend.matmul(Operand::whole(gradient), Operand::whole(&self.weight))
    }

    /// Writes the adapters' gradients to their ranges of `out`, and returns `grad_input` plus their
    /// contribution to it. `saved` is the input and the down-projections from [`Self::forward`].
    pub fn adapters_backward(
        &self,
        backend: &Backend,
        adapters: LoraWeights,
        saved: [&Matrix; 2],
        gradient: &Matrix,
        grad_input: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        let [x, down_projected] = saved;
        let values = adapters.values;
        let mut grad_down = backend.empty(down_projected.dims(), x.dtype());
        let blocks = StridedView::whole(down_projected).split(self.parts.len());
        let scaled = WriteMode::SET.scaled(SCALE);
        for (index, part) in self.parts.iter().enumerate() {
            let grad_output =
                Operand::new(gradient, StridedView::whole(gradient).columns(part.clone()));
            let block = blocks.batch(index);
            backend.matmul_into(
                grad_output.t(),
                Operand::new(down_projected, block),
                out,
                self.up(part),
                scaled,
            );
            backend.matmul_into(
                grad_output,
                Operand::new(values, self.up(part)),
                &mut grad_down,
                block,
                scaled,
            );
        }
        backend.lora_down_backward(
            self.lora_down_args(x, adapters),
            &grad_down,
            grad_input,
            out,
        )
    }
}
