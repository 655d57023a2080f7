//! One LSTM layer, in one direction or both, from a zero state.
//!
//! Rows are time-major: the first frame of every sample, then the second. Columns hold the forward
//! direction and then the backward one, and within a direction PyTorch's gates: input, forget,
//! cell, output.

mod cpu;

use super::affine;
use super::rows::{gather, means};
use crate::kernels::Matrix;
use crate::parameters::{Init, Layout, Slot, Spec};
use crate::pass::Pass;
use burn::tensor::activation::sigmoid;
use burn::tensor::s;

/// An LSTM's tensors, as PyTorch names and starts them.
#[derive(Clone, Copy, Debug)]
pub struct Lstm {
    input: Slot,
    biases: [Slot; 2],
    recurrent: Slot,
}

impl Lstm {
    /// What follows a tensor's name in each direction of a bidirectional layer.
    pub const BOTH_WAYS: &[&str] = &["_l0", "_l0_reverse"];

    /// A layer with a direction for each of the `suffixes`, and `hidden` units in each.
    pub fn new(
        layout: &mut Layout,
        name: &str,
        suffixes: &[&str],
        inputs: usize,
        hidden: usize,
    ) -> Self {
        let gates = suffixes.len() * 4 * hidden;
        let mut joined = |tensor: &str, shape: &[usize], rows: usize| {
            let spec =
                |end| Spec::new(format!("{name}.{tensor}{end}"), shape, Init::fan_in(hidden));
            layout.add_joined(suffixes.iter().map(spec).collect(), rows)
        };
        Self {
            input: joined("weight_ih", &[4 * hidden, inputs], gates),
            recurrent: joined("weight_hh", &[4 * hidden, hidden], gates),
            biases: ["bias_ih", "bias_hh"].map(|tensor| joined(tensor, &[4 * hidden], 1)),
        }
    }

    /// The input weights, the sum of the two biases, and the recurrent weights.
    pub fn weights(&self, pass: &Pass) -> [Matrix; 3] {
        [
            pass.get(self.input),
            pass.get(self.biases[0]) + pass.get(self.biases[1]),
            pass.get(self.recurrent),
        ]
    }

    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        lstm(pass, x, samples, self.weights(pass))
    }
}

#[derive(Clone, Copy)]
struct Sizes {
    frames: usize,
    samples: usize,
    hidden: usize,
    directions: usize,
}

impl Sizes {
    /// The frame that a direction reads at its nth step.
    fn frame(self, direction: usize, step: usize) -> usize {
        if direction == 0 {
            step
        } else {
            self.frames - 1 - step
        }
    }

    /// Exchanges frames for steps, or steps for frames, in the rows of `x`.
    fn reorder(self, pass: &Pass, x: Matrix) -> Matrix {
        let ([rows, width], block) = (x.dims(), self.samples * self.directions);
        let order = (0..rows * self.directions)
            .map(|row| self.frame(row % self.directions, row / block) * block + row % block);
        let by_direction = x.reshape([rows * self.directions, width / self.directions]);
        gather(pass, by_direction, order).reshape([rows, width])
    }
}

/// Sequences that lie sample after sample, in the order that an LSTM reads.
pub fn by_frame(pass: &Pass, x: Matrix, samples: usize) -> Matrix {
    let rows = x.dims()[0];
    let frames = rows / samples;
    gather(
        pass,
        x,
        (0..frames).flat_map(|frame| (frame..rows).step_by(frames)),
    )
}

/// The output at every frame, `[frames · samples, directions · hidden]`, for weights like those
/// of [`Lstm::weights`].
pub fn lstm(pass: &Pass, x: Matrix, samples: usize, weights: [Matrix; 3]) -> Matrix {
    let [gates, hidden] = weights[2].dims();
    let sizes = Sizes {
        frames: x.dims()[0] / samples,
        samples,
        hidden,
        directions: gates / (4 * hidden),
    };
    if pass.on_cpu() {
        cpu::lstm(sizes, x, weights)
    } else {
        plain(pass, sizes, x, weights)
    }
}

/// Both directions take each step together, since launches are what costs on a GPU.
fn plain(pass: &Pass, sizes: Sizes, x: Matrix, [input, bias, recurrent]: [Matrix; 3]) -> Matrix {
    let Sizes {
        frames,
        samples,
        hidden,
        directions,
    } = sizes;
    let inputs = sizes.reorder(pass, affine(pass, x, input, bias));
    // Each direction's weights, with zeros where they would meet the other's state.
    let diagonal = (0..directions * 4 * hidden * directions).map(|row| {
        (row % directions == row / (directions * 4 * hidden)).then_some(row / directions)
    });
    let recurrent =
        means(pass, recurrent, diagonal).reshape([directions * 4 * hidden, directions * hidden]);

    let (mut outputs, mut cell) = (Vec::<Matrix>::new(), None);
    for mut gates in inputs.chunk(frames, 0) {
        if let Some(before) = outputs.last() {
            gates = gates + pass.linear(before.clone(), recurrent.clone());
        }
        let gates = gates.reshape([samples * directions, 4 * hidden]);
        let opened = sigmoid(gates.clone());
        let quarter = |x: &Matrix, n: usize| x.clone().slice(s![.., n * hidden..(n + 1) * hidden]);
        let mut now = quarter(&opened, 0) * quarter(&gates, 2).tanh();
        if let Some(before) = cell.take() {
            now = now + quarter(&opened, 1) * before;
        }
        let output = quarter(&opened, 3) * now.clone().tanh();
        outputs.push(output.reshape([samples, directions * hidden]));
        cell = Some(now);
    }
    sizes.reorder(pass, Matrix::cat(outputs, 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operations::assert_agree;

    #[test]
    fn the_two_forms_agree_in_values_and_gradients() {
        let (samples, hidden) = (3, 19);
        for (directions, frames) in [(1, 4), (2, 5), (2, 1)] {
            let (sizes, gates) = (
                Sizes {
                    frames,
                    samples,
                    hidden,
                    directions,
                },
                directions * 4 * hidden,
            );
            assert_agree(
                [
                    [frames * samples, 7],
                    [gates, 7],
                    [1, gates],
                    [gates, hidden],
                ],
                |pass, [x, weights @ ..]| lstm(pass, x, samples, weights),
                |pass, [x, weights @ ..]| plain(pass, sizes, x, weights),
            );
        }
    }
}
