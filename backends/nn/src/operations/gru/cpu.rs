//! The CPU kernel of the GRU's recurrence, with its backward pass.

use super::GruShape;
use crate::autograd::with_backward;
use crate::kernels::cpu::host::{HostSlice, matrix};
use crate::kernels::cpu::math::{matmul, sigmoid, tanh, vectorised};
use crate::kernels::{Matrix, StridedView, WriteMode};
use std::ops::Range;

/// What one direction saves for its backward pass. Rows are ordered by step, then by sample.
struct Saved {
    /// The state before each step, and after the last.
    states: Vec<f32>,
    /// The three gates, activated.
    gates: Vec<f32>,
    /// The recurrent part of each gate's input, `W_hh · h + b_hh`.
    recurrent: Vec<f32>,
}

vectorised! {
    /// One step of one sample: writes the activated `gates`, and updates `state`.
    fn cell_forward(input: &[f32], recurrent: &[f32], gates: &mut [f32], state: &mut [f32]) {
        let width = state.len();
        let (activated, new) = gates[..3 * width].split_at_mut(2 * width);
        for ((activated, input), recurrent) in activated.iter_mut().zip(input).zip(recurrent) {
            *activated = sigmoid(input + recurrent);
        }
        let input = &input[2 * width..][..width];
        let recurrent = &recurrent[2 * width..][..width];
        let reset = &activated[..width];
        let update = &activated[width..][..width];
        let new = &mut new[..width];
        for i in 0..width {
            new[i] = tanh(input[i] + reset[i] * recurrent[i]);
            state[i] = new[i] + update[i] * (state[i] - new[i]);
        }
    }

    /// The backward pass of [`cell_forward`]. Overwrites `gates` with the gradient of the input,
    /// and `recurrent` with its own gradient. `carried`, the state's gradient, becomes the part
    /// that bypasses the gates.
    fn cell_backward(
        gates: &mut [f32],
        recurrent: &mut [f32],
        before: &[f32],
        output: &[f32],
        carried: &mut [f32],
    ) {
        let width = carried.len();
        let (activated, new) = gates[..3 * width].split_at_mut(2 * width);
        let (reset, update) = activated.split_at_mut(width);
        let (recurrent_activated, recurrent_new) = recurrent.split_at_mut(2 * width);
        let update = &mut update[..width];
        let new = &mut new[..width];
        let recurrent_new = &mut recurrent_new[..width];
        let before = &before[..width];
        let output = &output[..width];
        for i in 0..width {
            let state = carried[i] + output[i];
            let grad_new = state * (1.0 - update[i]) * (1.0 - new[i] * new[i]);
            carried[i] = state * update[i];
            update[i] = carried[i] * (before[i] - new[i]) * (1.0 - update[i]);
            (reset[i], recurrent_new[i]) = (
                grad_new * recurrent_new[i] * reset[i] * (1.0 - reset[i]),
                grad_new * reset[i],
            );
            new[i] = grad_new;
        }
        recurrent_activated.copy_from_slice(activated);
    }
}

impl GruShape {
    /// The range of a direction's `width` columns, in the row of the frame that it reads at a step.
    fn columns(self, direction: usize, step: usize, sample: usize, width: usize) -> Range<usize> {
        let start = (2 * (sample * self.frames + self.frame(direction, step)) + direction) * width;
        start..start + width
    }

    /// The rows of some steps in a field of [`Saved`] that is `gates · hidden` wide.
    fn steps(self, steps: Range<usize>, gates: usize) -> StridedView {
        let width = gates * self.hidden;
        StridedView::row_major(
            steps.start * self.samples * width,
            [steps.len() * self.samples, width],
        )
    }

    /// One direction's recurrent weight.
    fn weight(self, direction: usize) -> StridedView {
        StridedView::row_major(0, [6 * self.hidden, self.hidden])
            .split(2)
            .batch(direction)
    }
}

/// Runs one direction, and writes its columns of `outputs`.
fn run(
    sizes: GruShape,
    direction: usize,
    [inputs, weight, bias]: [&[f32]; 3],
    outputs: &mut [f32],
) -> Saved {
    let width = sizes.hidden;
    let block = sizes.samples * sizes.hidden;
    let mut states = vec![0.0; (sizes.frames + 1) * block];
    let mut recurrent =
        bias[direction * 3 * width..][..3 * width].repeat(sizes.frames * sizes.samples);
    let mut gates = vec![0.0; recurrent.len()];
    for step in 0..sizes.frames {
        let [state_at, recurrent_at] = [1, 3].map(|gates| sizes.steps(step..step + 1, gates));
        matmul(
            (&states, state_at),
            (weight, sizes.weight(direction).t()),
            (&mut recurrent, recurrent_at),
            WriteMode::ADD,
            1,
        );
        states.copy_within(step * block..(step + 1) * block, (step + 1) * block);
        for (sample, state) in states[(step + 1) * block..][..block]
            .chunks_mut(width)
            .enumerate()
        {
            let input = sizes.columns(direction, step, sample, 3 * width);
            let at = recurrent_at.offset + sample * 3 * width;
            cell_forward(&inputs[input], &recurrent[at..], &mut gates[at..], state);
            outputs[sizes.columns(direction, step, sample, width)].copy_from_slice(state);
        }
    }
    Saved {
        states,
        gates,
        recurrent,
    }
}

/// Writes one direction's part of the gradients of the inputs, the weight and the bias.
fn run_backward(
    sizes: GruShape,
    direction: usize,
    saved: Saved,
    [weight, gradient]: [&[f32]; 2],
    [grad_inputs, grad_weight, grad_bias]: &mut [Vec<f32>; 3],
) {
    let Saved {
        states,
        mut gates,
        mut recurrent,
    } = saved;
    let width = sizes.hidden;
    let mut carried = vec![0.0; sizes.samples * width];
    for step in (0..sizes.frames).rev() {
        for (sample, carried) in carried.chunks_mut(width).enumerate() {
            let at = (step * sizes.samples + sample) * width;
            let gates = &mut gates[3 * at..][..3 * width];
            let output = &gradient[sizes.columns(direction, step, sample, width)];
            cell_backward(
                gates,
                &mut recurrent[3 * at..],
                &states[at..],
                output,
                carried,
            );
            grad_inputs[sizes.columns(direction, step, sample, 3 * width)].copy_from_slice(gates);
        }
        let recurrent_at = sizes.steps(step..step + 1, 3);
        let weight_at = sizes.weight(direction);
        matmul(
            (&recurrent, recurrent_at),
            (weight, weight_at),
            (&mut carried, sizes.steps(0..1, 1)),
            WriteMode::ADD,
            1,
        );
    }
    let [state_at, recurrent_at] = [1, 3].map(|gates| sizes.steps(0..sizes.frames, gates));
    matmul(
        (&recurrent, recurrent_at.t()),
        (&states, state_at),
        (grad_weight, sizes.weight(direction)),
        WriteMode::SET,
        1,
    );
    for row in recurrent.chunks(3 * width) {
        let sums = grad_bias[direction * 3 * width..].iter_mut();
        for (sum, value) in sums.zip(row) {
            *sum += value;
        }
    }
}

/// Runs the recurrence. `parents` are the input part of the gates, the recurrent weight and its
/// bias.
pub fn recurrence(sizes: GruShape, parents: [Matrix; 3]) -> Matrix {
    let shapes = parents.each_ref().map(Matrix::dims);
    let [inputs, weight, bias] = parents.each_ref().map(HostSlice::new);
    let mut outputs = vec![0.0; inputs.len() / 3];
    let traces =
        [0, 1].map(|direction| run(sizes, direction, [&inputs, &weight, &bias], &mut outputs));
    let outputs = matrix(outputs, [shapes[0][0], 2 * sizes.hidden]);
    with_backward(parents, outputs, move |gradient| {
        let gradient = HostSlice::new(&gradient);
        let mut grads = shapes.map(|[rows, width]| vec![0.0; rows * width]);
        for (direction, saved) in traces.into_iter().enumerate() {
            run_backward(sizes, direction, saved, [&weight, &gradient], &mut grads);
        }
        [0, 1, 2].map(|i| Some(matrix(std::mem::take(&mut grads[i]), shapes[i])))
    })
}
