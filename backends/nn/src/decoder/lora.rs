//! A frozen linear map with LoRA adapters on its parts, and its backward pass.

use crate::Backend;
use crate::kernels::{Mask, Matrix, Narrowing, Operand, RowMix, Window, Write};
use crate::parameters::{Init, Spec};
use std::ops::Range;

/// α / r, which the authors fix.
const SCALE: f32 = 2.0;

/// Projections that read the same input, one below the other in one matrix.
pub struct Adapted {
    /// `[outputs, inputs]`
    weight: Matrix,
    bias: Option<Matrix>,
    /// The outputs of each projection.
    parts: Vec<Range<usize>>,
    rank: usize,
    /// Where its adapters start in the decoder's buffer: every A, then every B.
    offset: usize,
}

/// The decoder's adapters, and this map's dropout mask.
#[derive(Clone, Copy)]
pub struct Adapters<'a> {
    pub values: &'a Matrix,
    pub mask: Mask,
}

impl Adapted {
    /// Appends the adapters of `parts`, each a name and its outputs, to the decoder's `specs`.
    pub fn new(
        weight: Matrix,
        bias: Option<Matrix>,
        parts: &[(String, usize)],
        rank: usize,
        specs: &mut Vec<Spec>,
    ) -> Self {
        let (offset, inputs) = (specs.iter().map(Spec::elements).sum(), weight.dims()[1]);
        let spec = |part: &str, half: &str, shape: [usize; 2], init| {
            Spec::new(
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

    fn narrowing<'a>(
        &self,
        input: &'a Matrix,
        Adapters { values, mask }: Adapters<'a>,
    ) -> Narrowing<'a> {
        let down = Window::at(
            self.offset,
            [self.parts.len() * self.rank, self.weight.dims()[1]],
        );
        Narrowing {
            input,
            down: Operand::new(values, down.split(self.parts.len())),
            mask,
        }
    }

    /// The B of the part with these outputs.
    fn up(&self, part: &Range<usize>) -> Window {
        let [outputs, inputs] = self.weight.dims();
        Window::at(
            self.offset + self.parts.len() * self.rank * inputs,
            [outputs, self.rank],
        )
        .rows(part.clone())
    }

    /// The output and, with adapters, the input through each A: all that they keep for the
    /// backward pass.
    pub fn forward(
        &self,
        backend: &Backend,
        x: &Matrix,
        adapters: Option<Adapters>,
    ) -> (Matrix, Option<Matrix>) {
        let rows = x.dims()[0];
        let (mut out, mut write) = match &self.bias {
            Some(bias) => (
                backend.mix_rows(bias, &RowMix::gather(vec![0; rows]), x.dtype()),
                Write::ADD,
            ),
            None => (
                backend.empty([rows, self.weight.dims()[0]], x.dtype()),
                Write::SET,
            ),
        };
        let whole = Window::of(&out);
        // The adapters go first, since the large product can then add to them at no cost.
        let narrow = adapters.map(|adapters @ Adapters { values, .. }| {
            let narrow = backend.narrow(self.narrowing(x, adapters));
            let at = Window::of(&narrow).split(self.parts.len());
            for (index, part) in self.parts.iter().enumerate() {
                let (left, right) = (
                    Operand::new(&narrow, at.batch(index)),
                    Operand::new(values, self.up(part).t()),
                );
                backend.product_into(
                    left,
                    right,
                    &mut out,
                    whole.columns(part.clone()),
                    write.times(SCALE),
                );
            }
            write = Write::ADD;
            narrow
        });
        backend.product_into(
            Operand::of(x),
            Operand::of(&self.weight).t(),
            &mut out,
            whole,
            write,
        );
        (out, narrow)
    }

    /// The gradient of the input through the frozen weight alone.
    pub fn backward(&self, backend: &Backend, gradient: &Matrix) -> Matrix {
        backend.product(Operand::of(gradient), Operand::of(&self.weight))
    }

    /// Writes the adapters' gradients to their place in `out`, and returns `below` plus their
    /// share of the input's gradient. `saved` is the input and what [`Self::forward`] kept.
    pub fn adapters_backward(
        &self,
        backend: &Backend,
        adapters: Adapters,
        saved: [&Matrix; 2],
        gradient: &Matrix,
        below: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        let ([x, narrow], values) = (saved, adapters.values);
        let mut narrow_gradient = backend.empty(narrow.dims(), x.dtype());
        let (blocks, scaled) = (
            Window::of(narrow).split(self.parts.len()),
            Write::SET.times(SCALE),
        );
        for (index, part) in self.parts.iter().enumerate() {
            let (above, block) = (
                Operand::new(gradient, Window::of(gradient).columns(part.clone())),
                blocks.batch(index),
            );
            backend.product_into(
                above.t(),
                Operand::new(narrow, block),
                out,
                self.up(part),
                scaled,
            );
            backend.product_into(
                above,
                Operand::new(values, self.up(part)),
                &mut narrow_gradient,
                block,
                scaled,
            );
        }
        backend.narrow_backward(self.narrowing(x, adapters), &narrow_gradient, below, out)
    }
}
