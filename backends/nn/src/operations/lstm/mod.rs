//! One LSTM layer, in one direction or both, from a zero state.
//!
//! Rows are time-major: the first frame of every sample, then the second. Columns hold the forward
//! direction and then the backward one, and within a direction PyTorch's gates: input, forget,
//! cell, output.

mod cpu;

use super::affine;
use super::rows::{gather, mean_rows};
use crate::context::ForwardCtx;
use crate::kernels::Matrix;
use crate::parameters::{Init, ParamId, ParamLayout, ParamSpec};
use burn::tensor::activation::sigmoid;
use burn::tensor::s;

/// One layer of PyTorch's `nn.LSTM`.
#[derive(Clone, Copy, Debug)]
pub struct Lstm {
    input: ParamId,
    biases: [ParamId; 2],
    recurrent: ParamId,
}

impl Lstm {
    /// The suffixes of the tensor names of a bidirectional layer's two directions.
    pub const BIDIRECTIONAL: &[&str] = &["_l0", "_l0_reverse"];

    /// A layer with a direction for each of the `suffixes`, and `hidden` units in each.
    pub fn new(
        layout: &mut ParamLayout,
        name: &str,
        suffixes: &[&str],
        inputs: usize,
        hidden: usize,
    ) -> Self {
        let gates = suffixes.len() * 4 * hidden;
        let mut joined = |tensor: &str, shape: &[usize], rows: usize| {
            let spec =
                |end| ParamSpec::new(format!("{name}.{tensor}{end}"), shape, Init::fan_in(hidden));
            layout.add_joined(suffixes.iter().map(spec).collect(), rows)
        };
        Self {
            input: joined("weight_ih", &[4 * hidden, inputs], gates),
            recurrent: joined("weight_hh", &[4 * hidden, hidden], gates),
            biases: ["bias_ih", "bias_hh"].map(|tensor| joined(tensor, &[4 * hidden], 1)),
        }
    }

    /// The input weights, the sum of the two biases, and the recurrent weights.
    pub fn weights(&self, ctx: &ForwardCtx) -> [Matrix; 3] {
        [
            ctx.param(self.input),
            ctx.param(self.biases[0]) + ctx.param(self.biases[1]),
            ctx.param(self.recurrent),
        ]
    }

    /// The layer's output at every frame of the time-major sequences `x`.
    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        lstm(ctx, x, samples, self.weights(ctx))
    }
}

/// The sizes of one LSTM call: sequence length, batch size, hidden width and directions.
#[derive(Clone, Copy)]
struct LstmShape {
    frames: usize,
    samples: usize,
    hidden: usize,
    directions: usize,
}

impl LstmShape {
    /// The frame that a direction reads at its step `step`.
    fn frame(self, direction: usize, step: usize) -> usize {
        if direction == 0 {
            step
        } else {
            self.frames - 1 - step
        }
    }

    /// Reverses the backward direction's columns in time, which turns frame order into step order
    /// and back.
    fn reorder(self, ctx: &ForwardCtx, x: Matrix) -> Matrix {
        let [rows, width] = x.dims();
        let block = self.samples * self.directions;
        let order = (0..rows * self.directions)
            .map(|row| self.frame(row % self.directions, row / block) * block + row % block);
        let by_direction = x.reshape([rows * self.directions, width / self.directions]);
        gather(ctx, by_direction, order).reshape([rows, width])
    }
}

/// Reorders sequences from sample-major to time-major, the order that an LSTM reads.
pub fn time_major(ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
    let rows = x.dims()[0];
    let frames = rows / samples;
    gather(
        ctx,
        x,
        (0..frames).flat_map(|frame| (frame..rows).step_by(frames)),
    )
}

/// The output at every frame, `[frames · samples, directions · hidden]`, for weights like those
/// of [`Lstm::weights`].
pub fn lstm(ctx: &ForwardCtx, x: Matrix, samples: usize, weights: [Matrix; 3]) -> Matrix {
    let [gates, hidden] = weights[2].dims();
    let sizes = LstmShape {
        frames: x.dims()[0] / samples,
        samples,
        hidden,
        directions: gates / (4 * hidden),
    };
    if ctx.on_cpu() {
        cpu::lstm(sizes, x, weights)
    } else {
        tensor_form(ctx, sizes, x, weights)
    }
}

/// Computes the LSTM with tensor operations, which run on any device. Both directions take each
/// step together, because launches dominate on a GPU.
fn tensor_form(
    ctx: &ForwardCtx,
    sizes: LstmShape,
    x: Matrix,
    [input, bias, recurrent]: [Matrix; 3],
) -> Matrix {
    let LstmShape {
        frames,
        samples,
        hidden,
        directions,
    } = sizes;
    let inputs = sizes.reorder(ctx, affine(ctx, x, input, bias));
    // A block-diagonal matrix of the directions' recurrent weights.
    let diagonal = (0..directions * 4 * hidden * directions).map(|row| {
        (row % directions == row / (directions * 4 * hidden)).then_some(row / directions)
    });
    let recurrent =
        mean_rows(ctx, recurrent, diagonal).reshape([directions * 4 * hidden, directions * hidden]);

    let mut outputs = Vec::<Matrix>::new();
    let mut cell = None;
    for mut gates in inputs.chunk(frames, 0) {
        if let Some(previous) = outputs.last() {
            gates = gates + ctx.linear(previous.clone(), recurrent.clone());
        }
        let gates = gates.reshape([samples * directions, 4 * hidden]);
        let activated = sigmoid(gates.clone());
        let gate = |x: &Matrix, n: usize| x.clone().slice(s![.., n * hidden..(n + 1) * hidden]);
        let mut new_cell = gate(&activated, 0) * gate(&gates, 2).tanh();
        if let Some(previous) = cell.take() {
            new_cell = new_cell + gate(&activated, 1) * previous;
        }
        let output = gate(&activated, 3) * new_cell.clone().tanh();
        outputs.push(output.reshape([samples, directions * hidden]));
        cell = Some(new_cell);
    }
    sizes.reorder(ctx, Matrix::cat(outputs, 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operations::assert_agree;

    #[test]
    fn the_two_forms_agree_in_values_and_gradients() {
        let samples = 3;
        let hidden = 19;
        for (directions, frames) in [(1, 4), (2, 5), (2, 1)] {
            let sizes = LstmShape {
                frames,
                samples,
                hidden,
                directions,
            };
            let gates = directions * 4 * hidden;
            assert_agree(
                [
                    [frames * samples, 7],
                    [gates, 7],
                    [1, gates],
                    [gates, hidden],
                ],
                |ctx, [x, weights @ ..]| lstm(ctx, x, samples, weights),
                |ctx, [x, weights @ ..]| tensor_form(ctx, sizes, x, weights),
            );
        }
    }
}
