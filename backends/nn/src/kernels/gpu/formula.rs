//! One kernel for any list of steps on elements and sums along an axis. Each line of the domain
//! along that axis has a few threads, which go over it once for each sum and once to write.

use super::sum::{Lane, Lines, THREADS, combine};
use crate::formula::Operation;
use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::calculate_cube_count_elemwise;
use cubecl::prelude::*;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    pub operation: Operation,
    /// The places of earlier steps.
    pub operands: [usize; 2],
    /// Which of the inputs, the numbers or the sums is this step's.
    pub argument: usize,
}

/// Only the steps, the results and a few classes of shapes are compiled in.
pub struct Formula<const D: usize> {
    pub steps: Arc<[Step]>,
    /// The steps that are written, and whether for every position along the axis.
    pub results: Arc<[(usize, bool)]>,
    pub numbers: Vec<f32>,
    pub domain: [usize; D],
    pub axis: Option<usize>,
}

/// A tensor as a function of the domain.
#[derive(CubeLaunch, CubeType)]
struct Strided {
    values: Box<[f32]>,
    /// For the axes that tell the lines apart, the innermost first.
    across: Sequence<usize>,
    along: usize,
}

#[cube]
impl Strided {
    fn index(&self, line: &Sequence<usize>, position: usize) -> usize {
        let mut index = position * self.along;
        #[unroll]
        for axis in 0..line.len() {
            index += line[axis] * self.across[axis];
        }
        index
    }
}

/// What the steps read.
#[derive(CubeLaunch, CubeType)]
struct Arguments {
    inputs: Sequence<Strided>,
    numbers: Sequence<f32>,
}

#[cube]
fn unary(x: f32, numbers: &Sequence<f32>, #[comptime] step: Step) -> f32 {
    let number = comptime![step.argument];
    match comptime![step.operation] {
        Operation::Scale => x * numbers[number],
        Operation::Shift => x + numbers[number],
        Operation::Above => select(x > numbers[number], 1.0f32, 0.0f32),
        // Not `max`, which would hide a NaN.
        Operation::AtLeast => select(x < numbers[number], numbers[number], x),
        Operation::Relu => select(x < 0.0f32, 0.0f32, x),
        Operation::Abs => x.abs(),
        Operation::Square => x * x,
        Operation::Sqrt => x.sqrt(),
        Operation::Exp => x.exp(),
        Operation::Erf => Erf::erf(x),
        Operation::Sigmoid => 1.0f32 / (1.0f32 + (-x).exp()),
        _ => x,
    }
}

/// The values of the first `count` steps at one place. The compiler drops those that nothing reads.
#[cube]
fn evaluate(
    arguments: &Arguments,
    sums: &Sequence<f32>,
    line: &Sequence<usize>,
    position: usize,
    #[comptime] steps: Arc<[Step]>,
    #[comptime] count: usize,
) -> Sequence<f32> {
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for place in 0..count {
        let step = comptime![steps[place]];
        let (a, b) = (comptime![step.operands[0]], comptime![step.operands[1]]);
        let argument = comptime![step.argument];
        let value = match comptime![step.operation] {
            Operation::Read => {
                let input = &arguments.inputs[argument];
                input.values[input.index(line, position)]
            }
            Operation::Add => values[a] + values[b],
            Operation::Sub => values[a] - values[b],
            Operation::Mul => values[a] * values[b],
            Operation::Div => values[a] / values[b],
            Operation::Sum => sums[argument],
            Operation::Peak => select(sums[argument] == position as f32, 1.0f32, 0.0f32),
            _ => unary(values[a], &arguments.numbers, step),
        };
        values.push(value);
    }
    values
}

#[cube(launch_unchecked)]
fn formula(
    arguments: &Arguments,
    outputs: &mut Sequence<Strided>,
    sizes: &Sequence<usize>,
    length: usize,
    #[comptime] steps: Arc<[Step]>,
    #[comptime] results: Arc<[(usize, bool)]>,
    #[comptime] lines: Lines,
) {
    let lane = Lane::new(lines);
    // Threads past the end wrap round, since all must take part in a sum, and do not write.
    let (mut line, mut rest) = (Sequence::<usize>::new(), lane.line);
    #[unroll]
    for axis in 0..sizes.len() {
        line.push(rest % sizes[axis]);
        rest /= sizes[axis];
    }

    let mut partial = Shared::<[f32]>::new_slice(THREADS);
    let mut sums = Sequence::<f32>::new();
    #[unroll]
    for place in 0..comptime![steps.len()] {
        let step = comptime![steps[place]];
        let operand = comptime![step.operands[0]];
        let count = comptime![operand + 1];
        if comptime![step.operation == Operation::Sum] {
            let mut total = 0.0f32;
            for at in range_stepped(lane.slice, length, lines.slices) {
                let values = evaluate(arguments, &sums, &line, at, comptime![steps.clone()], count);
                total += values[operand];
            }
            sums.push(combine(&mut partial, total, lines, false));
        } else if comptime![step.operation == Operation::Peak] {
            let (mut greatest, mut first) = (f32::MIN.runtime(), 0.0f32.runtime());
            for at in range_stepped(lane.slice, length, lines.slices) {
                let values = evaluate(arguments, &sums, &line, at, comptime![steps.clone()], count);
                first = select(values[operand] > greatest, at as f32, first);
                greatest = select(values[operand] > greatest, values[operand], greatest);
            }
            let wins = greatest == combine(&mut partial, greatest, lines, true);
            sums.push(-combine(
                &mut partial,
                select(wins, -first, f32::MIN),
                lines,
                true,
            ));
        }
    }

    if rest == 0 {
        for at in range_stepped(lane.slice, length, lines.slices) {
            let count = comptime![steps.len()];
            let values = evaluate(arguments, &sums, &line, at, comptime![steps.clone()], count);
            #[unroll]
            for index in 0..comptime![results.len()] {
                let (place, varying) = (comptime![results[index].0], comptime![results[index].1]);
                let output = &mut outputs[index];
                let target = output.index(&line, at);
                if varying.runtime() || at == 0 {
                    output.values[target] = values[place];
                }
            }
        }
    }
}

impl<const D: usize> Formula<D> {
    /// The axes that tell the lines apart, the innermost first.
    fn across(&self) -> impl Iterator<Item = usize> {
        (0..D).rev().filter(|&axis| Some(axis) != self.axis)
    }

    fn strided(&self, tensor: CubeTensor) -> StridedLaunch {
        let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
        assert_eq!(tensor.dtype, DType::F32);
        assert!((0..D).all(|axis| [1, self.domain[axis]].contains(&shape[axis])));
        let stride = |axis: usize| if shape[axis] > 1 { strides[axis] } else { 0 };
        let (across, along) = (self.across().map(stride), self.axis.map_or(0, stride));
        let across = across.collect();
        StridedLaunch::new(tensor.into_buffer_arg(), across, along)
    }

    /// The results. The inputs have no autodiff, and are read where they lie, whatever their strides.
    pub fn launch(&self, inputs: Vec<Tensor<D>>) -> Vec<Tensor<D>> {
        let primitive = |input: Tensor<D>| input.try_into_primitive::<CubeBackend>();
        let inputs: Vec<_> = (inputs.into_iter().map(primitive))
            .collect::<Result<_, _>>()
            .expect("GPU tensors without autodiff");
        let (client, device) = (inputs[0].client.clone(), inputs[0].device.clone());
        let output = |&(_, varying): &(usize, bool)| {
            let summed = |axis| !varying && Some(axis) == self.axis;
            let shape: [_; D] = std::array::from_fn(|i| if summed(i) { 1 } else { self.domain[i] });
            empty_device_contiguous_dtype(client.clone(), device.clone(), shape.into(), DType::F32)
        };
        let outputs: Vec<_> = self.results.iter().map(output).collect();

        let (length, inner) = self.axis.map_or((1, 1), |axis| {
            (self.domain[axis], self.domain[axis + 1..].iter().product())
        });
        let sizes = || self.across().map(|axis| self.domain[axis]);
        let (lines, dim) = (Lines::new(length, inner), CubeDim::new_1d(THREADS as u32));
        let threads = sizes().product::<usize>() * lines.slices;
        let arguments = ArgumentsLaunch::new(
            inputs.into_iter().map(|x| self.strided(x)).collect(),
            self.numbers.iter().copied().collect(),
        );
        // SAFETY: `strided` has checked every shape against the domain, which no thread leaves.
        unsafe {
            formula::launch_unchecked(
                &client,
                calculate_cube_count_elemwise(&client, threads, dim),
                dim,
                arguments,
                outputs.iter().map(|x| self.strided(x.clone())).collect(),
                sizes().collect(),
                length,
                self.steps.clone(),
                self.results.clone(),
                lines,
            );
        }
        let tensor = Tensor::from_primitive::<CubeBackend>;
        outputs.into_iter().map(tensor).collect()
    }
}
