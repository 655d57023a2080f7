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
    fn of(x: &Matrix, samples: usize, recurrent: &Matrix) -> Self {
        let [gates, hidden] = recurrent.dims();
        Self {
            frames: x.dims()[0] / samples,
            samples,
            hidden,
            directions: gates / (4 * hidden),
        }
    }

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
    let sizes = Sizes::of(&x, samples, &weights[2]);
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
    use crate::draws::Draws;
    use crate::engine::Engine;
    use crate::layers::total;

    #[test]
    fn the_two_forms_agree_in_values_and_gradients() {
        let (engine, draws, samples) = (Engine::cpu(), Draws::new(1), 3);
        for (directions, frames) in [(1, 4), (2, 5), (2, 1)] {
            let mut layout = Layout::default();
            let layer = Lstm::new(&mut layout, "", &Lstm::BOTH_WAYS[..directions], 7, 19);
            let x = layout.add("x", &[frames * samples, 7], Init::Normal(1.0));
            let flat = engine.row(layout.initial(draws));
            let [fused, plain] = [true, false].map(|fused| {
                let pass = Pass::training(&engine, &layout, &flat, draws);
                let (x, weights) = (pass.get(x), layer.weights(&pass));
                let output = if fused {
                    lstm(&pass, x, samples, weights)
                } else {
                    plain(&pass, Sizes::of(&x, samples, &weights[2]), x, weights)
                };
                let gradient = pass.gradient(total((output.clone() + 0.3).square()));
                [output, gradient].map(|x| engine.read(x).unwrap()).concat()
            });
            assert_eq!(fused.len(), plain.len());
            for (fused, plain) in fused.iter().zip(plain) {
                assert!((fused - plain).abs() < 1e-5, "{fused} and {plain}");
            }
        }
    }
}
