//! The CPU kernel of the LSTM, with its backward pass.

use super::LstmShape;
use crate::autograd::{requires_grad, with_backward};
use crate::kernels::cpu::host::{HostSlice, matrix, modify};
use crate::kernels::cpu::math::{SliceOperand, matmul, sigmoid, tanh, vectorised};
use crate::kernels::{Matrix, StridedView, WriteMode};
use std::ops::Range;

/// Splits one sample's gates into the input, forget, cell and output gate.
#[inline(always)]
fn quarters(gates: &mut [f32], width: usize) -> [&mut [f32]; 4] {
    let (first, second) = gates[..4 * width].split_at_mut(2 * width);
    let (input, forget) = first.split_at_mut(width);
    let (candidate, output) = second.split_at_mut(width);
    [input, forget, candidate, output]
}

vectorised! {
    /// One step of one sample: activates `gates`, updates `cell`, and writes `hidden`.
    fn cell_forward(gates: &mut [f32], bias: &[f32], cell: &mut [f32], hidden: &mut [f32]) {
        for (gate, bias) in gates.iter_mut().zip(bias) {
            *gate += bias;
        }
        let width = cell.len();
        let [input, forget, candidate, output] = quarters(gates, width);
        let hidden = &mut hidden[..width];
        for i in 0..width {
            (input[i], forget[i], output[i]) =
                (sigmoid(input[i]), sigmoid(forget[i]), sigmoid(output[i]));
            candidate[i] = tanh(candidate[i]);
            cell[i] = forget[i] * cell[i] + input[i] * candidate[i];
            hidden[i] = output[i] * tanh(cell[i]);
        }
    }

    /// The backward pass of [`cell_forward`]. Overwrites the activated `gates` with the gradient of
    /// their inputs, and moves `cell_gradient` back a step. `cells` are the cell before and after
    /// the step.
    fn cell_backward(
        gates: &mut [f32],
        cells: [&[f32]; 2],
        hidden_gradient: &[f32],
        cell_gradient: &mut [f32],
    ) {
        let width = cell_gradient.len();
        let [input, forget, candidate, output] = quarters(gates, width);
        let before = &cells[0][..width];
        let after = &cells[1][..width];
        let hidden_gradient = &hidden_gradient[..width];
        for i in 0..width {
            let squashed = tanh(after[i]);
            let cell =
                cell_gradient[i] + hidden_gradient[i] * output[i] * (1.0 - squashed * squashed);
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

impl LstmShape {
    /// One direction's columns of some frames, where each direction has `width` columns.
    fn part(self, direction: usize, frames: Range<usize>, width: usize) -> StridedView {
        StridedView::row_major(0, [self.frames * self.samples, self.directions * width])
            .rows(frames.start * self.samples..frames.end * self.samples)
            .columns(direction * width..(direction + 1) * width)
    }

    /// One direction's columns of the frame that it reads at its step `step`.
    fn step(self, direction: usize, step: usize, width: usize) -> StridedView {
        let frame = self.frame(direction, step);
        self.part(direction, frame..frame + 1, width)
    }

    /// One direction's recurrent weights.
    fn recurrent(self, direction: usize) -> StridedView {
        StridedView::row_major(0, [self.directions * 4 * self.hidden, self.hidden])
            .split(self.directions)
            .batch(direction)
    }
}

/// The range of one row of a view.
fn row(at: StridedView, index: usize) -> Range<usize> {
    let start = at.offset + index * at.row_stride;
    start..start + at.columns
}

/// `a · b` on all threads.
fn multiply(a: SliceOperand, b: SliceOperand) -> Vec<f32> {
    let shape = [a.1.rows, b.1.columns];
    let mut out = vec![0.0; shape[0] * shape[1]];
    let threads = rayon::current_num_threads();
    matmul(
        a,
        b,
        (&mut out, StridedView::row_major(0, shape)),
        WriteMode::SET,
        threads,
    );
    out
}

/// Runs one direction, and activates its `gates` in place. Returns its cell states before the first
/// step and after each step.
fn run(
    sizes: LstmShape,
    direction: usize,
    [bias, recurrent]: [&[f32]; 2],
    gates: &mut [f32],
    outputs: &mut [f32],
) -> Vec<f32> {
    let width = sizes.hidden;
    let block = sizes.samples * sizes.hidden;
    let mut cells = vec![0.0; (sizes.frames + 1) * block];
    // Transposed once here, the weights need no rearranging in each step's product.
    let mut weights = Vec::with_capacity(4 * width * width);
    for column in 0..width {
        let column_start = &recurrent[sizes.recurrent(direction).offset + column..];
        weights.extend(column_start.iter().step_by(width).take(4 * width));
    }
    for step in 0..sizes.frames {
        let [gates_at, outputs_at] = [4 * width, width].map(|n| sizes.step(direction, step, n));
        if step > 0 {
            matmul(
                (outputs, sizes.step(direction, step - 1, width)),
                (&weights, StridedView::row_major(0, [width, 4 * width])),
                (gates, gates_at),
                WriteMode::ADD,
                rayon::current_num_threads(),
            );
        }
        cells.copy_within(step * block..(step + 1) * block, (step + 1) * block);
        let now = cells[(step + 1) * block..][..block].chunks_mut(width);
        for (sample, cell) in now.enumerate() {
            cell_forward(
                &mut gates[row(gates_at, sample)],
                &bias[direction * 4 * width..],
                cell,
                &mut outputs[row(outputs_at, sample)],
            );
        }
    }
    cells
}

/// Overwrites one direction's `gates` with their gradient. `gradient` is that of the outputs, and
/// this direction's columns of it are used as scratch space.
fn run_backward(
    sizes: LstmShape,
    direction: usize,
    [cells, recurrent]: [&[f32]; 2],
    gates: &mut [f32],
    gradient: &mut [f32],
) {
    let width = sizes.hidden;
    let block = sizes.samples * sizes.hidden;
    let mut cell_gradient = vec![0.0; block];
    for step in (0..sizes.frames).rev() {
        let [gates_at, outputs_at] = [4 * width, width].map(|n| sizes.step(direction, step, n));
        for (sample, cell_gradient) in cell_gradient.chunks_mut(width).enumerate() {
            cell_backward(
                &mut gates[row(gates_at, sample)],
                [step, step + 1].map(|step| &cells[step * block + sample * width..]),
                &gradient[row(outputs_at, sample)],
                cell_gradient,
            );
        }
        if step > 0 {
            matmul(
                (gates, gates_at),
                (recurrent, sizes.recurrent(direction)),
                (gradient, sizes.step(direction, step - 1, width)),
                WriteMode::ADD,
                rayon::current_num_threads(),
            );
        }
    }
}

/// The gradient of the recurrent weights: each step's gradient of `gates` times the previous step's
/// output.
fn recurrent_gradient(sizes: LstmShape, gates: &[f32], outputs: &[f32]) -> Matrix {
    let shape = [sizes.directions * 4 * sizes.hidden, sizes.hidden];
    let mut out = vec![0.0; shape[0] * shape[1]];
    let frames = [1..sizes.frames, 0..sizes.frames - 1];
    if sizes.frames < 2 {
        return matrix(out, shape);
    }
    for direction in 0..sizes.directions {
        let [now, before] = [direction, 1 - direction].map(|index| frames[index].clone());
        matmul(
            (gates, sizes.part(direction, now, 4 * sizes.hidden).t()),
            (outputs, sizes.part(direction, before, sizes.hidden)),
            (&mut out, sizes.recurrent(direction)),
            WriteMode::SET,
            rayon::current_num_threads(),
        );
    }
    matrix(out, shape)
}

/// Runs the LSTM on `x`, with its backward pass.
pub fn lstm(sizes: LstmShape, x: Matrix, [input, bias, recurrent]: [Matrix; 3]) -> Matrix {
    let [rows, inputs] = x.dims();
    let [gate_width, _] = input.dims();
    let [x_at, input_at] = [&x, &input].map(StridedView::whole);
    let x_needs_grad = requires_grad(&x);
    let parents = [x, input, bias, recurrent];
    let [x, input, bias, recurrent] = parents.each_ref().map(HostSlice::new);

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

    with_backward(parents, outputs.clone(), move |mut gradient| {
        modify(&mut gradient, |gradient| {
            for (direction, cells) in cells.iter().enumerate() {
                run_backward(sizes, direction, [cells, &recurrent], &mut gates, gradient);
            }
        });
        let mut grad_bias = vec![0.0; gate_width];
        for row in gates.chunks(gate_width) {
            for (sum, gate) in grad_bias.iter_mut().zip(row) {
                *sum += gate;
            }
        }
        let at = StridedView::row_major(0, [rows, gate_width]);
        [
            x_needs_grad
                .then(|| matrix(multiply((&gates, at), (&input, input_at)), [rows, inputs])),
            Some(matrix(
                multiply((&gates, at.t()), (&x, x_at)),
                [gate_width, inputs],
            )),
            Some(matrix(grad_bias, [1, gate_width])),
            Some(recurrent_gradient(sizes, &gates, &HostSlice::new(&outputs))),
        ]
    })
}
