//! A bidirectional LSTM and the mean of its outputs, as one CPU operation.
//!
//! Rows are time-major. Columns hold the forward direction and then the backward one, and within
//! a direction PyTorch's gates: input, forget, cell, output.

use crate::custom::with_gradient;
use crate::kernels::cpu::host::{Values, matrix};
use crate::kernels::cpu::math::{product, sigmoid, vectorised};
use crate::kernels::{Matrix, Window, Write};

#[inline(always)]
fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

#[inline(always)]
fn quarters(gates: &mut [f32], width: usize) -> [&mut [f32]; 4] {
    let (first, second) = gates[..4 * width].split_at_mut(2 * width);
    let ((input, forget), (candidate, output)) =
        (first.split_at_mut(width), second.split_at_mut(width));
    [input, forget, candidate, output]
}

vectorised! {
    /// Activates one sample's `gates`, and moves its `cell` on by a step.
    fn advance(gates: &mut [f32], bias: &[f32], cell: &mut [f32], hidden: &mut [f32]) {
        gates.iter_mut().zip(bias).for_each(|(gate, bias)| *gate += bias);
        let width = cell.len();
        let ([input, forget, candidate, output], hidden) = (quarters(gates, width), &mut hidden[..width]);
        for i in 0..width {
            (input[i], forget[i], output[i]) = (sigmoid(input[i]), sigmoid(forget[i]), sigmoid(output[i]));
            candidate[i] = tanh(candidate[i]);
            cell[i] = forget[i] * cell[i] + input[i] * candidate[i];
            hidden[i] = output[i] * tanh(cell[i]);
        }
    }

    /// Turns the activated `gates` into the gradient of their inputs, and moves the cell's
    /// gradient back by a step. `cells` are the cell before and after.
    fn retreat(gates: &mut [f32], cells: [&[f32]; 2], hidden_gradient: &[f32], cell_gradient: &mut [f32]) {
        let width = cell_gradient.len();
        let [input, forget, candidate, output] = quarters(gates, width);
        let (before, after, hidden_gradient) = (&cells[0][..width], &cells[1][..width], &hidden_gradient[..width]);
        for i in 0..width {
            let squashed = tanh(after[i]);
            let cell = cell_gradient[i] + hidden_gradient[i] * output[i] * (1.0 - squashed * squashed);
            cell_gradient[i] = cell * forget[i];
            (input[i], candidate[i]) = (
                cell * candidate[i] * input[i] * (1.0 - input[i]),
                cell * input[i] * (1.0 - candidate[i] * candidate[i]),
            );
            forget[i] = cell * before[i] * forget[i] * (1.0 - forget[i]);
            output[i] = hidden_gradient[i] * squashed * output[i] * (1.0 - output[i]);
        }
    }
}

#[derive(Clone, Copy)]
struct Sizes {
    frames: usize,
    samples: usize,
    hidden: usize,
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

    /// One direction's gates at one step.
    fn gates(self, direction: usize, step: usize) -> Window {
        let offset = self.frame(direction, step) * self.samples * 8 * self.hidden;
        Window::at(offset, [self.samples, 8 * self.hidden])
            .columns(direction * 4 * self.hidden..(direction + 1) * 4 * self.hidden)
    }

    /// One direction's recurrent weights.
    fn recurrent(self, direction: usize) -> Window {
        Window::at(0, [8 * self.hidden, self.hidden])
            .split(2)
            .batch(direction)
    }

    fn state(self, step: usize) -> Window {
        Window::at(
            step * self.samples * self.hidden,
            [self.samples, self.hidden],
        )
    }
}

/// One direction's states before its first step and after each.
struct Trace {
    cells: Vec<f32>,
    hiddens: Vec<f32>,
}

fn run(
    sizes: Sizes,
    direction: usize,
    gates: &mut [f32],
    bias: &[f32],
    recurrent: &[f32],
) -> Trace {
    let (width, block) = (sizes.hidden, sizes.samples * sizes.hidden);
    let [mut cells, mut hiddens] = [(); 2].map(|_| vec![0.0; (sizes.frames + 1) * block]);
    // Transposed once here, the weights need no rearranging in each step's product.
    let at = sizes.recurrent(direction);
    let weights: Vec<f32> = (0..4 * width * width)
        .map(|i| recurrent[at.offset + i % (4 * width) * width + i / (4 * width)])
        .collect();
    for step in 0..sizes.frames {
        let at = sizes.gates(direction, step);
        product(
            (&hiddens, sizes.state(step)),
            (&weights, Window::at(0, [width, 4 * width])),
            (gates, at),
            Write::ADD,
            1,
        );
        cells.copy_within(step * block..(step + 1) * block, (step + 1) * block);
        for sample in 0..sizes.samples {
            let state =
                (step + 1) * block + sample * width..(step + 1) * block + (sample + 1) * width;
            let gates = &mut gates[at.offset + sample * at.row_stride..][..4 * width];
            advance(
                gates,
                &bias[direction * 4 * width..],
                &mut cells[state.clone()],
                &mut hiddens[state],
            );
        }
    }
    Trace { cells, hiddens }
}

/// Turns one direction's `gates` into their gradient, and writes its recurrent weights' to `out`.
/// `each_step` is the gradient that the mean gives to every output.
fn run_back(
    sizes: Sizes,
    direction: usize,
    gates: &mut [f32],
    trace: &Trace,
    each_step: &[f32],
    recurrent: &[f32],
    out: &mut [f32],
) {
    let (width, block) = (sizes.hidden, sizes.samples * sizes.hidden);
    let (mut hidden_gradient, mut cell_gradient) = (each_step.to_vec(), vec![0.0; block]);
    for step in (0..sizes.frames).rev() {
        let at = sizes.gates(direction, step);
        for sample in 0..sizes.samples {
            let cells = [step, step + 1].map(|step| &trace.cells[step * block + sample * width..]);
            let own = sample * width..(sample + 1) * width;
            retreat(
                &mut gates[at.offset + sample * at.row_stride..],
                cells,
                &hidden_gradient[own.clone()],
                &mut cell_gradient[own],
            );
        }
        hidden_gradient.copy_from_slice(each_step);
        product(
            (gates, at),
            (recurrent, sizes.recurrent(direction)),
            (&mut hidden_gradient, sizes.state(0)),
            Write::ADD,
            1,
        );
        product(
            (gates, at.t()),
            (&trace.hiddens, sizes.state(step)),
            (out, sizes.recurrent(direction)),
            Write::ADD,
            1,
        );
    }
}

/// The mean output over time, `[samples, 2 · hidden]`, for the constant input `x`. `weights` are
/// those of the input, the bias, and the recurrent ones.
pub fn mean_output(x: Vec<f32>, samples: usize, weights: [Matrix; 3]) -> Matrix {
    let ([gate_width, inputs], hidden) = (weights[0].dims(), weights[2].dims()[1]);
    let sizes = Sizes {
        frames: x.len() / inputs / samples,
        samples,
        hidden,
    };
    let [input, bias, recurrent] = weights
        .each_ref()
        .map(|weight| Values::of(&weight.clone().without_autodiff()));
    let rows = sizes.frames * samples;
    let [x_at, input_at, gates_at] = [[rows, inputs], [gate_width, inputs], [rows, gate_width]]
        .map(|shape| Window::at(0, shape));
    let threads = rayon::current_num_threads();
    let mut gates = vec![0.0; rows * gate_width];
    product(
        (&x, x_at),
        (&input, input_at.t()),
        (&mut gates, gates_at),
        Write::SET,
        threads,
    );

    let traces = [0, 1].map(|direction| run(sizes, direction, &mut gates, &bias, &recurrent));
    let mut mean = vec![0.0; samples * 2 * hidden];
    for (direction, trace) in traces.iter().enumerate() {
        for (row, state) in trace.hiddens.chunks(hidden).enumerate() {
            let sums = &mut mean[(row % samples * 2 + direction) * hidden..];
            sums.iter_mut()
                .zip(state)
                .for_each(|(sum, state)| *sum += state / sizes.frames as f32);
        }
    }

    with_gradient(
        weights,
        matrix(mean, [samples, 2 * hidden]),
        move |gradient| {
            let gradient = Values::of(&(gradient / sizes.frames as f32));
            let [mut for_input, mut for_bias, mut for_recurrent] =
                [inputs, 1, hidden].map(|width| vec![0.0; gate_width * width]);
            for (direction, trace) in traces.iter().enumerate() {
                let each_step: Vec<f32> = gradient
                    .chunks(hidden)
                    .skip(direction)
                    .step_by(2)
                    .flatten()
                    .copied()
                    .collect();
                run_back(
                    sizes,
                    direction,
                    &mut gates,
                    trace,
                    &each_step,
                    &recurrent,
                    &mut for_recurrent,
                );
            }
            product(
                (&gates, gates_at.t()),
                (&x, x_at),
                (&mut for_input, input_at),
                Write::SET,
                threads,
            );
            gates.chunks(gate_width).for_each(|row| {
                for_bias
                    .iter_mut()
                    .zip(row)
                    .for_each(|(sum, gate)| *sum += gate)
            });
            [
                matrix(for_input, [gate_width, inputs]),
                matrix(for_bias, [1, gate_width]),
                matrix(for_recurrent, [gate_width, hidden]),
            ]
            .map(Some)
        },
    )
}
