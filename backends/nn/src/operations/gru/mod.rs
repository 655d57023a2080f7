//! One bidirectional GRU layer, from a zero state.
//!
//! Columns hold the forward direction and then the backward one, and within a direction PyTorch's
//! gates: reset, update, new.

mod cpu;

use super::rows::gather;
use super::{affine, batched_product};
use crate::kernels::Matrix;
use crate::parameters::{Init, Layout, Slot, Spec};
use crate::pass::Pass;
use burn::tensor::activation::sigmoid;

/// A layer's tensors, as PyTorch names and starts them.
#[derive(Clone, Copy, Debug)]
pub struct Gru {
    input: [Slot; 2],
    recurrent: [Slot; 2],
}

#[derive(Clone, Copy)]
struct Sizes {
    frames: usize,
    samples: usize,
    hidden: usize,
}

impl Sizes {
    /// The frame that a direction reads at its nth step, and the reverse.
    fn frame(self, direction: usize, step: usize) -> usize {
        [step, self.frames - 1 - step][direction]
    }
}

impl Gru {
    /// Layer number `layer` of the module `name`, with `hidden` units in each direction.
    pub fn new(
        layout: &mut Layout,
        name: &str,
        layer: usize,
        inputs: usize,
        hidden: usize,
    ) -> Self {
        let mut joined = |tensor: String, shape: &[usize], rows: usize| {
            let spec = |end| {
                Spec::new(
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
    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        let [weight, bias] = self.recurrent.map(|slot| pass.get(slot));
        let sizes = Sizes {
            frames: x.dims()[0] / samples,
            samples,
            hidden: weight.dims()[1],
        };
        let inputs = affine(pass, x, pass.get(self.input[0]), pass.get(self.input[1]));
        match pass.on_cpu() {
            true => cpu::recur(sizes, [inputs, weight, bias]),
            false => plain(pass, sizes, [inputs, weight, bias]),
        }
    }
}

/// Both directions take each step together, since launches are what costs on a GPU.
fn plain(pass: &Pass, sizes: Sizes, [inputs, weight, bias]: [Matrix; 3]) -> Matrix {
    let Sizes {
        frames,
        samples,
        hidden,
    } = sizes;
    let (rows, block) = (2 * samples * frames, 2 * samples);
    // From rows by sample, frame and direction to rows by step, direction and sample.
    let source = |row: usize| {
        let direction = row % block / samples;
        2 * (row % samples * frames + sizes.frame(direction, row / block)) + direction
    };
    let inputs = gather(
        pass,
        inputs.reshape([rows, 3 * hidden]),
        (0..rows).map(source),
    );
    let bias = gather(
        pass,
        bias.reshape([2, 3 * hidden]),
        (0..block).map(|row| row / samples),
    );
    let mut states = vec![Matrix::zeros([block, hidden], &pass.backend.device)];
    for input in inputs.chunk(frames, 0) {
        let before = states[states.len() - 1].clone();
        let own = batched_product(pass, before.clone(), weight.clone(), 2, true) + bias.clone();
        let third = |x: &Matrix, n: usize| x.clone().narrow(1, n * hidden, hidden);
        let opened = sigmoid(input.clone() + own.clone());
        let new = (third(&input, 2) + third(&opened, 0) * third(&own, 2)).tanh();
        states.push(new.clone() + third(&opened, 1) * (before - new));
    }
    let mut places = Vec::from_iter(0..rows);
    places.sort_by_key(|&row| source(row));
    gather(pass, Matrix::cat(states.split_off(1), 0), places).reshape([rows / 2, 2 * hidden])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_forms_agree() {
        for (frames, hidden) in [(5, 3), (1, 19)] {
            let sizes = Sizes {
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
                |_, inputs| cpu::recur(sizes, inputs),
                |pass, inputs| plain(pass, sizes, inputs),
            );
        }
    }
}
