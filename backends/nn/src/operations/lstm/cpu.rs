//! The LSTM on slices, with its backward pass written out.

use super::Sizes;
use crate::custom::{tracked, with_gradient};
use crate::kernels::cpu::host::{Values, matrix, modify};
use crate::kernels::cpu::math::{Factor, product, sigmoid, tanh, vectorised};
use crate::kernels::{Matrix, Window, Write};
use std::ops::Range;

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

impl Sizes {
    /// One direction's part of some frames, where each direction has `width` columns.
    fn part(self, direction: usize, frames: Range<usize>, width: usize) -> Window {
        Window::at(0, [self.frames * self.samples, self.directions * width])
            .rows(frames.start * self.samples..frames.end * self.samples)
            .columns(direction * width..(direction + 1) * width)
    }

    /// One direction's part of the frame that it reads at its nth step.
    fn step(self, direction: usize, step: usize, width: usize) -> Window {
        let frame = self.frame(direction, step);
        self.part(direction, frame..frame + 1, width)
    }

    /// One direction's recurrent weights.
    fn recurrent(self, direction: usize) -> Window {
        Window::at(0, [self.directions * 4 * self.hidden, self.hidden])
            .split(self.directions)
            .batch(direction)
    }
}

/// Where a window's row lies.
fn row(at: Window, index: usize) -> Range<usize> {
    let start = at.offset + index * at.row_stride;
    start..start + at.columns
}

/// `a · b` on all threads.
fn multiply(a: Factor, b: Factor) -> Vec<f32> {
    let shape = [a.1.rows, b.1.columns];
    let mut out = vec![0.0; shape[0] * shape[1]];
    let threads = rayon::current_num_threads();
    product(a, b, (&mut out, Window::at(0, shape)), Write::SET, threads);
    out
}

/// Runs one direction, which activates its `gates`. Returns its cells before the first step and
/// after each.
fn run(
    sizes: Sizes,
    direction: usize,
    [bias, recurrent]: [&[f32]; 2],
    gates: &mut [f32],
    outputs: &mut [f32],
) -> Vec<f32> {
    let (width, block) = (sizes.hidden, sizes.samples * sizes.hidden);
    let mut cells = vec![0.0; (sizes.frames + 1) * block];
    // Transposed once here, the weights need no rearranging in each step's product.
    let mut weights = Vec::with_capacity(4 * width * width);
    for column in 0..width {
        let below = &recurrent[sizes.recurrent(direction).offset + column..];
        weights.extend(below.iter().step_by(width).take(4 * width));
    }
    for step in 0..sizes.frames {
        let [gates_at, outputs_at] = [4 * width, width].map(|n| sizes.step(direction, step, n));
        if step > 0 {
            product(
                (outputs, sizes.step(direction, step - 1, width)),
                (&weights, Window::at(0, [width, 4 * width])),
                (gates, gates_at),
                Write::ADD,
                rayon::current_num_threads(),
            );
        }
        cells.copy_within(step * block..(step + 1) * block, (step + 1) * block);
        let now = cells[(step + 1) * block..][..block].chunks_mut(width);
        for (sample, cell) in now.enumerate() {
            advance(
                &mut gates[row(gates_at, sample)],
                &bias[direction * 4 * width..],
                cell,
                &mut outputs[row(outputs_at, sample)],
            );
        }
    }
    cells
}

/// Turns one direction's `gates` into their gradient. Its part of `gradient`, which is that of the
/// outputs, is used up.
fn run_back(
    sizes: Sizes,
    direction: usize,
    [cells, recurrent]: [&[f32]; 2],
    gates: &mut [f32],
    gradient: &mut [f32],
) {
    let (width, block) = (sizes.hidden, sizes.samples * sizes.hidden);
    let mut cell_gradient = vec![0.0; block];
    for step in (0..sizes.frames).rev() {
        let [gates_at, outputs_at] = [4 * width, width].map(|n| sizes.step(direction, step, n));
        for (sample, cell_gradient) in cell_gradient.chunks_mut(width).enumerate() {
            retreat(
                &mut gates[row(gates_at, sample)],
                [step, step + 1].map(|step| &cells[step * block + sample * width..]),
                &gradient[row(outputs_at, sample)],
                cell_gradient,
            );
        }
        if step > 0 {
            product(
                (gates, gates_at),
                (recurrent, sizes.recurrent(direction)),
                (gradient, sizes.step(direction, step - 1, width)),
                Write::ADD,
                rayon::current_num_threads(),
            );
        }
    }
}

/// The recurrent weights' gradient, from that of the `gates`: each frame's meets the output of the
/// step before.
fn recurrent_gradient(sizes: Sizes, gates: &[f32], outputs: &[f32]) -> Matrix {
    let shape = [sizes.directions * 4 * sizes.hidden, sizes.hidden];
    let mut out = vec![0.0; shape[0] * shape[1]];
    let frames = [1..sizes.frames, 0..sizes.frames - 1];
    for direction in (0..sizes.directions).filter(|_| sizes.frames > 1) {
        let [now, before] = [direction, 1 - direction].map(|index| frames[index].clone());
        product(
            (gates, sizes.part(direction, now, 4 * sizes.hidden).t()),
            (outputs, sizes.part(direction, before, sizes.hidden)),
            (&mut out, sizes.recurrent(direction)),
            Write::SET,
            rayon::current_num_threads(),
        );
    }
    matrix(out, shape)
}

pub fn lstm(sizes: Sizes, x: Matrix, [input, bias, recurrent]: [Matrix; 3]) -> Matrix {
    let ([rows, inputs], [gate_width, _]) = (x.dims(), input.dims());
    let [x_at, input_at] = [&x, &input].map(Window::of);
    let (x_wanted, parents) = (tracked(&x), [x, input, bias, recurrent]);
    let [x, input, bias, recurrent] = parents
        .each_ref()
        .map(|parent| Values::of(&parent.clone().without_autodiff()));

    let mut gates = multiply((&x, x_at), (&input, input_at.t()));
    let mut outputs = vec![0.0; rows * gate_width / 4];
    let cells: Vec<_> = (0..sizes.directions)
        .map(|direction| {
            run(
                sizes,
                direction,
                [&bias, &recurrent],
                &mut gates,
                &mut outputs,
            )
        })
        .collect();
    let outputs = matrix(outputs, [rows, gate_width / 4]);

    with_gradient(parents, outputs.clone(), move |mut gradient| {
        modify(&mut gradient, |gradient| {
            for (direction, cells) in cells.iter().enumerate() {
                run_back(sizes, direction, [cells, &recurrent], &mut gates, gradient);
            }
        });
        let mut for_bias = vec![0.0; gate_width];
        for row in gates.chunks(gate_width) {
            for_bias
                .iter_mut()
                .zip(row)
                .for_each(|(sum, gate)| *sum += gate);
        }
        let at = Window::at(0, [rows, gate_width]);
        [
            x_wanted.then(|| matrix(multiply((&gates, at), (&input, input_at)), [rows, inputs])),
            Some(matrix(
                multiply((&gates, at.t()), (&x, x_at)),
                [gate_width, inputs],
            )),
            Some(matrix(for_bias, [1, gate_width])),
            Some(recurrent_gradient(sizes, &gates, &Values::of(&outputs))),
        ]
    })
}
