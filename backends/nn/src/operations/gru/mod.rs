//! One bidirectional GRU layer, from a zero state.
//!
//! Columns hold the forward direction and then the backward one, and within a direction PyTorch's
//! gates: reset, update, new.

mod cpu;

use super::rows::gather;
use super::{affine, bmm};
use crate::context::ForwardCtx;
use crate::kernels::Matrix;
use crate::parameters::{Init, ParamId, ParamLayout, ParamSpec};
use burn::tensor::activation::sigmoid;

/// One layer of PyTorch's bidirectional `nn.GRU`. Each field is a weight and a bias.
#[derive(Clone, Copy, Debug)]
pub struct Gru {
    input: [ParamId; 2],
    recurrent: [ParamId; 2],
}

/// The sizes of one GRU call: sequence length, batch size and hidden width.
#[derive(Clone, Copy)]
struct GruShape {
    frames: usize,
    samples: usize,
    hidden: usize,
}

impl GruShape {
    /// The frame that a direction reads at its step `step`. The mapping is its own inverse.
    fn frame(self, direction: usize, step: usize) -> usize {
        [step, self.frames - 1 - step][direction]
    }
}

impl Gru {
    /// Layer number `layer` of the module `name`, with `hidden` units in each direction.
    pub fn new(
        layout: &mut ParamLayout,
        name: &str,
        layer: usize,
        inputs: usize,
        hidden: usize,
    ) -> Self {
        let mut joined = |tensor: String, shape: &[usize], rows: usize| {
            let spec = |end| {
                ParamSpec::new(
                    format!("{name}.{tensor}_l{layer}{end}"),
                    shape,
                    Init::fan_in(hidden),
                )
            };
            layout.add_joined(["", "_reverse"].map(spec).into(), rows)
        };
        let [input, recurrent] = [("ih", inputs), ("hh", hidden)].map(|(kind, width)| {
            [
                joined(format!("weight_{kind}"), &[3 * hidden, width], 6 * hidden),
                joined(format!("bias_{kind}"), &[3 * hidden], 1),
            ]
        });
        Self { input, recurrent }
    }

    /// The output at every frame: `[samples · frames, 2 · hidden]`.
    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        let [weight, bias] = self.recurrent.map(|id| ctx.param(id));
        let sizes = GruShape {
            frames: x.dims()[0] / samples,
            samples,
            hidden: weight.dims()[1],
        };
        let inputs = affine(ctx, x, ctx.param(self.input[0]), ctx.param(self.input[1]));
        if ctx.on_cpu() {
            cpu::recurrence(sizes, [inputs, weight, bias])
        } else {
            tensor_form(ctx, sizes, [inputs, weight, bias])
        }
    }
}

/// The tensor form. Both directions take each step together, because launches dominate on a GPU.
fn tensor_form(ctx: &ForwardCtx, sizes: GruShape, [inputs, weight, bias]: [Matrix; 3]) -> Matrix {
    let GruShape {
        frames,
        samples,
        hidden,
    } = sizes;
    let rows = 2 * samples * frames;
    let block = 2 * samples;
    // Reorders the rows from (sample, frame, direction) to (step, direction, sample).
    let source = |row: usize| {
        let direction = row % block / samples;
        2 * (row % samples * frames + sizes.frame(direction, row / block)) + direction
    };
    let inputs = gather(
        ctx,
        inputs.reshape([rows, 3 * hidden]),
        (0..rows).map(source),
    );
    let bias = gather(
        ctx,
        bias.reshape([2, 3 * hidden]),
        (0..block).map(|row| row / samples),
    );
    let mut states = vec![Matrix::zeros([block, hidden], &ctx.backend.device)];
    for input in inputs.chunk(frames, 0) {
        let before = states[states.len() - 1].clone();
        let recurrent = bmm(ctx, before.clone(), weight.clone(), 2, true) + bias.clone();
        let third = |x: &Matrix, n: usize| x.clone().narrow(1, n * hidden, hidden);
        let activated = sigmoid(input.clone() + recurrent.clone());
        let new = (third(&input, 2) + third(&activated, 0) * third(&recurrent, 2)).tanh();
        states.push(new.clone() + third(&activated, 1) * (before - new));
    }
    let mut inverse = Vec::from_iter(0..rows);
    inverse.sort_by_key(|&row| source(row));
    gather(ctx, Matrix::cat(states.split_off(1), 0), inverse).reshape([rows / 2, 2 * hidden])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_forms_agree() {
        for (frames, hidden) in [(5, 3), (1, 19)] {
            let sizes = GruShape {
                frames,
                samples: 3,
                hidden,
            };
            crate::operations::assert_agree(
                [
                    [3 * frames, 6 * hidden],
                    [6 * hidden, hidden],
                    [1, 6 * hidden],
                ],
                |_, inputs| cpu::recurrence(sizes, inputs),
                |ctx, inputs| tensor_form(ctx, sizes, inputs),
            );
        }
    }
}
