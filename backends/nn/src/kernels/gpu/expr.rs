//! The kernel that evaluates a fused expression: element-wise instructions and reductions along one
//! axis.
//!
//! The *domain* is the shape that all tensors broadcast to, and a *line* is a run of it along the
//! reduced axis. A few threads share each line. They traverse it once for each reduction, and once
//! more to write the results.

use super::sum::{Reduction, ReductionThread, THREADS, combine};
use crate::expr::Operation;
use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::calculate_cube_count_elemwise;
use cubecl::prelude::*;
use std::sync::Arc;

/// One node of an expression, as the kernel evaluates it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    pub operation: Operation,
    /// The indices of earlier instructions.
    pub operands: [usize; 2],
    /// The index of this instruction's input tensor, scalar or reduction.
    pub argument: usize,
}

/// An expression that is ready to launch. Only the instructions, the results and the [`Reduction`]
/// are compiled in; scalars and sizes are arguments.
pub struct FusedKernel<const D: usize> {
    pub instructions: Arc<[Instruction]>,
    /// Each instruction whose value is an output, and whether that output spans the reduced axis.
    pub results: Arc<[(usize, bool)]>,
    pub scalars: Vec<f32>,
    pub domain: [usize; D],
    pub axis: Option<usize>,
}

/// A tensor with a stride for each axis of the domain, which is 0 where it is broadcast.
#[derive(CubeLaunch, CubeType)]
struct StridedTensor {
    values: Box<[f32]>,
    /// The strides of the axes that are not reduced, the innermost first.
    across: Sequence<usize>,
    /// The stride of the reduced axis.
    along: usize,
}

#[cube]
impl StridedTensor {
    /// The index in `values` of the element at `position` along the line with coordinates `line`.
    fn index(&self, line: &Sequence<usize>, position: usize) -> usize {
        let mut index = position * self.along;
        #[unroll]
        for axis in 0..line.len() {
            index += line[axis] * self.across[axis];
        }
        index
    }
}

/// The tensors and scalars that the instructions read.
#[derive(CubeLaunch, CubeType)]
struct Arguments {
    inputs: Sequence<StridedTensor>,
    scalars: Sequence<f32>,
}

/// Applies an instruction that has one tensor operand.
#[cube]
fn unary(x: f32, scalars: &Sequence<f32>, #[comptime] instruction: Instruction) -> f32 {
    let scalar = comptime![instruction.argument];
    match comptime![instruction.operation] {
        Operation::Scale => x * scalars[scalar],
        Operation::Shift => x + scalars[scalar],
        Operation::Greater => select(x > scalars[scalar], 1.0f32, 0.0f32),
        // Not `max`, which would hide a NaN.
        Operation::ClampMin => select(x < scalars[scalar], scalars[scalar], x),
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

/// The values of the first `count` instructions at one position of a line. The compiler removes
/// those that are not used.
#[cube]
fn evaluate(
    arguments: &Arguments,
    sums: &Sequence<f32>,
    line: &Sequence<usize>,
    position: usize,
    #[comptime] instructions: Arc<[Instruction]>,
    #[comptime] count: usize,
) -> Sequence<f32> {
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for node in 0..count {
        let instruction = comptime![instructions[node]];
        let (a, b) = (
            comptime![instruction.operands[0]],
            comptime![instruction.operands[1]],
        );
        let argument = comptime![instruction.argument];
        let value = match comptime![instruction.operation] {
            Operation::Input => {
                let input = &arguments.inputs[argument];
                input.values[input.index(line, position)]
            }
            Operation::Add => values[a] + values[b],
            Operation::Sub => values[a] - values[b],
            Operation::Mul => values[a] * values[b],
            Operation::Div => values[a] / values[b],
            Operation::Sum => sums[argument],
            Operation::ArgMaxMask => select(sums[argument] == position as f32, 1.0f32, 0.0f32),
            _ => unary(values[a], &arguments.scalars, instruction),
        };
        values.push(value);
    }
    values
}

/// Evaluates `instructions` on each line along the reduced axis: reductions first, then results.
#[cube(launch_unchecked)]
fn fused_expr(
    arguments: &Arguments,
    outputs: &mut Sequence<StridedTensor>,
    sizes: &Sequence<usize>,
    length: usize,
    #[comptime] instructions: Arc<[Instruction]>,
    #[comptime] results: Arc<[(usize, bool)]>,
    #[comptime] reduction: Reduction,
) {
    let lane = ReductionThread::new(reduction);
    // All threads must take part in a reduction, so those past the end wrap round and do not write.
    let (mut line, mut rest) = (Sequence::<usize>::new(), lane.line);
    #[unroll]
    for axis in 0..sizes.len() {
        line.push(rest % sizes[axis]);
        rest /= sizes[axis];
    }

    let mut partial = Shared::<[f32]>::new_slice(THREADS);
    let mut sums = Sequence::<f32>::new();
    #[unroll]
    for node in 0..comptime![instructions.len()] {
        let instruction = comptime![instructions[node]];
        let operand = comptime![instruction.operands[0]];
        let count = comptime![operand + 1];
        if comptime![instruction.operation == Operation::Sum] {
            let mut total = 0.0f32;
            for at in range_stepped(lane.thread, length, reduction.threads_per_line) {
                let values = evaluate(
                    arguments,
                    &sums,
                    &line,
                    at,
                    comptime![instructions.clone()],
                    count,
                );
                total += values[operand];
            }
            sums.push(combine(&mut partial, total, reduction, false));
        } else if comptime![instruction.operation == Operation::ArgMaxMask] {
            let (mut greatest, mut first) = (f32::MIN.runtime(), 0.0f32.runtime());
            for at in range_stepped(lane.thread, length, reduction.threads_per_line) {
                let values = evaluate(
                    arguments,
                    &sums,
                    &line,
                    at,
                    comptime![instructions.clone()],
                    count,
                );
                first = select(values[operand] > greatest, at as f32, first);
                greatest = select(values[operand] > greatest, values[operand], greatest);
            }
            let wins = greatest == combine(&mut partial, greatest, reduction, true);
            sums.push(-combine(
                &mut partial,
                select(wins, -first, f32::MIN),
                reduction,
                true,
            ));
        }
    }

    if rest == 0 {
        for at in range_stepped(lane.thread, length, reduction.threads_per_line) {
            let count = comptime![instructions.len()];
            let values = evaluate(
                arguments,
                &sums,
                &line,
                at,
                comptime![instructions.clone()],
                count,
            );
            #[unroll]
            for index in 0..comptime![results.len()] {
                let (node, varying) = (comptime![results[index].0], comptime![results[index].1]);
                let output = &mut outputs[index];
                let target = output.index(&line, at);
                if varying.runtime() || at == 0 {
                    output.values[target] = values[node];
                }
            }
        }
    }
}

impl<const D: usize> FusedKernel<D> {
    /// The axes that are not reduced, the innermost first.
    fn across(&self) -> impl Iterator<Item = usize> {
        (0..D).rev().filter(|&axis| Some(axis) != self.axis)
    }

    /// The tensor as a kernel argument, with a stride of 0 along each axis that is broadcast.
    fn strided(&self, tensor: CubeTensor) -> StridedTensorLaunch {
        let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
        assert_eq!(tensor.dtype, DType::F32);
        assert!((0..D).all(|axis| [1, self.domain[axis]].contains(&shape[axis])));
        let stride = |axis: usize| if shape[axis] > 1 { strides[axis] } else { 0 };
        let across = self.across().map(stride);
        let along = self.axis.map_or(0, stride);
        let across = across.collect();
        StridedTensorLaunch::new(tensor.into_buffer_arg(), across, along)
    }

    /// Computes the results. The inputs must have no autodiff, and are read in place whatever their
    /// strides.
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
        let reduction = Reduction::new(length, inner);
        let dim = CubeDim::new_1d(THREADS as u32);
        let threads = sizes().product::<usize>() * reduction.threads_per_line;
        let arguments = ArgumentsLaunch::new(
            inputs.into_iter().map(|x| self.strided(x)).collect(),
            self.scalars.iter().copied().collect(),
        );
        // SAFETY: `strided` has checked every shape against the domain, which no thread leaves.
        unsafe {
            fused_expr::launch_unchecked(
                &client,
                calculate_cube_count_elemwise(&client, threads, dim),
                dim,
                arguments,
                outputs.iter().map(|x| self.strided(x.clone())).collect(),
                sizes().collect(),
                length,
                self.instructions.clone(),
                self.results.clone(),
                reduction,
            );
        }
        let tensor = Tensor::from_primitive::<CubeBackend>;
        outputs.into_iter().map(tensor).collect()
    }
}
