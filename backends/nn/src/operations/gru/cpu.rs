//! The GRU's recurrence on slices, with its backward pass written out.

use super::Sizes;
use crate::custom::with_gradient;
use crate::kernels::cpu::host::{Values, matrix};
use crate::kernels::cpu::math::{product, sigmoid, tanh, vectorised};
use crate::kernels::{Matrix, Window, Write};
use std::ops::Range;

/// What one direction keeps for its backward pass, step by step and then sample by sample.
struct Trace {
    /// The state before each step, and after the last.
    states: Vec<f32>,
    /// The three gates, activated.
    gates: Vec<f32>,
    /// The state's share of each gate's input.
    own: Vec<f32>,
}

vectorised! {
    /// One sample's step.
    fn advance(input: &[f32], own: &[f32], gates: &mut [f32], state: &mut [f32]) {
        let width = state.len();
        let (opened, new) = gates[..3 * width].split_at_mut(2 * width);
        for ((opened, input), own) in opened.iter_mut().zip(input).zip(own) {
            *opened = sigmoid(input + own);
        }
        let (input, own) = (&input[2 * width..][..width], &own[2 * width..][..width]);
        let (reset, update, new) = (&opened[..width], &opened[width..][..width], &mut new[..width]);
        for i in 0..width {
            new[i] = tanh(input[i] + reset[i] * own[i]);
            state[i] = new[i] + update[i] * (state[i] - new[i]);
        }
    }

    /// Turns `gates` and `own` into the gradients of the input and of `own`, and `carried`, the
    /// state's gradient, into the part that passes the gates by.
    fn retreat(gates: &mut [f32], own: &mut [f32], before: &[f32], output: &[f32], carried: &mut [f32]) {
        let width = carried.len();
        let (opened, new) = gates[..3 * width].split_at_mut(2 * width);
        let ((reset, update), (own_opened, own_new)) = (opened.split_at_mut(width), own.split_at_mut(2 * width));
        let (update, new, own_new) = (&mut update[..width], &mut new[..width], &mut own_new[..width]);
        let (before, output) = (&before[..width], &output[..width]);
        for i in 0..width {
            let state = carried[i] + output[i];
            let inside = state * (1.0 - update[i]) * (1.0 - new[i] * new[i]);
            carried[i] = state * update[i];
            update[i] = carried[i] * (before[i] - new[i]) * (1.0 - update[i]);
            (reset[i], own_new[i]) = (inside * own_new[i] * reset[i] * (1.0 - reset[i]), inside * reset[i]);
            new[i] = inside;
        }
        own_opened.copy_from_slice(opened);
    }
}

impl Sizes {
    /// Where a direction's `width` columns lie, in the row of the frame that it reads at a step.
    fn place(self, direction: usize, step: usize, sample: usize, width: usize) -> Range<usize> {
        let start = (2 * (sample * self.frames + self.frame(direction, step)) + direction) * width;
        start..start + width
    }

    /// The rows of some steps in a part of a [`Trace`] that has `gates` units' columns.
    fn steps(self, steps: Range<usize>, gates: usize) -> Window {
        let width = gates * self.hidden;
        Window::at(
            steps.start * self.samples * width,
            [steps.len() * self.samples, width],
        )
    }

    fn weight(self, direction: usize) -> Window {
        Window::at(0, [6 * self.hidden, self.hidden])
            .split(2)
            .batch(direction)
    }
}

fn run(
    sizes: Sizes,
    direction: usize,
    [inputs, weight, bias]: [&[f32]; 3],
    outputs: &mut [f32],
) -> Trace {
    let (width, block) = (sizes.hidden, sizes.samples * sizes.hidden);
    let mut states = vec![0.0; (sizes.frames + 1) * block];
    let mut own = bias[direction * 3 * width..][..3 * width].repeat(sizes.frames * sizes.samples);
    let mut gates = vec![0.0; own.len()];
    for step in 0..sizes.frames {
        let [state_at, own_at] = [1, 3].map(|gates| sizes.steps(step..step + 1, gates));
        product(
            (&states, state_at),
            (weight, sizes.weight(direction).t()),
            (&mut own, own_at),
            Write::ADD,
            1,
        );
        states.copy_within(step * block..(step + 1) * block, (step + 1) * block);
        for (sample, state) in states[(step + 1) * block..][..block]
            .chunks_mut(width)
            .enumerate()
        {
            let (input, at) = (
                sizes.place(direction, step, sample, 3 * width),
                own_at.offset + sample * 3 * width,
            );
            advance(&inputs[input], &own[at..], &mut gates[at..], state);
            outputs[sizes.place(direction, step, sample, width)].copy_from_slice(state);
        }
    }
    Trace { states, gates, own }
}

/// Writes one direction's part of the gradients of the inputs, the weight and the bias.
fn run_back(
    sizes: Sizes,
    direction: usize,
    trace: Trace,
    [weight, gradient]: [&[f32]; 2],
    [for_inputs, for_weight, for_bias]: &mut [Vec<f32>; 3],
) {
    let (
        Trace {
            states,
            mut gates,
            mut own,
        },
        width,
    ) = (trace, sizes.hidden);
    let mut carried = vec![0.0; sizes.samples * width];
    for step in (0..sizes.frames).rev() {
        for (sample, carried) in carried.chunks_mut(width).enumerate() {
            let at = (step * sizes.samples + sample) * width;
            let (gates, output) = (
                &mut gates[3 * at..][..3 * width],
                &gradient[sizes.place(direction, step, sample, width)],
            );
            retreat(gates, &mut own[3 * at..], &states[at..], output, carried);
            for_inputs[sizes.place(direction, step, sample, 3 * width)].copy_from_slice(gates);
        }
        let (own_at, weight_at) = (sizes.steps(step..step + 1, 3), sizes.weight(direction));
        product(
            (&own, own_at),
            (weight, weight_at),
            (&mut carried, sizes.steps(0..1, 1)),
            Write::ADD,
            1,
        );
    }
    let [state_at, own_at] = [1, 3].map(|gates| sizes.steps(0..sizes.frames, gates));
    product(
        (&own, own_at.t()),
        (&states, state_at),
        (for_weight, sizes.weight(direction)),
        Write::SET,
        1,
    );
    for row in own.chunks(3 * width) {
        let sums = for_bias[direction * 3 * width..].iter_mut();
        sums.zip(row).for_each(|(sum, value)| *sum += value);
    }
}

/// `parents` are the inputs' share of the gates, and the recurrent weight and bias.
pub fn recur(sizes: Sizes, parents: [Matrix; 3]) -> Matrix {
    let shapes = parents.each_ref().map(Matrix::dims);
    let [inputs, weight, bias] = parents.each_ref().map(Values::of);
    let mut outputs = vec![0.0; inputs.len() / 3];
    let traces =
        [0, 1].map(|direction| run(sizes, direction, [&inputs, &weight, &bias], &mut outputs));
    let outputs = matrix(outputs, [shapes[0][0], 2 * sizes.hidden]);
    with_gradient(parents, outputs, move |gradient| {
        let (gradient, mut below) = (
            Values::of(&gradient),
            shapes.map(|[rows, width]| vec![0.0; rows * width]),
        );
        for (direction, trace) in traces.into_iter().enumerate() {
            run_back(sizes, direction, trace, [&weight, &gradient], &mut below);
        }
        [0, 1, 2].map(|i| Some(matrix(std::mem::take(&mut below[i]), shapes[i])))
    })
}
