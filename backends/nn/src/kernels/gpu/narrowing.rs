//! Launches the fused LoRA kernels, for the shapes that they are made for.

use super::lora::{self, Shape, WARPS};
use super::{Gpu, argument, device_mask, element, exclusive};
use crate::kernels::{Kernels, Matrix, Narrowing, Window};
use burn::tensor::DType;
use cubecl::prelude::*;

/// The warps that the backward kernel aims at: enough to keep a large card's memory busy. More
/// would only mean more shares of the gradient to add up.
const BACKWARD_WARPS: usize = 1536;

fn shape(gpu: &Gpu, adapters: Narrowing) -> Option<Shape> {
    let Window {
        rows: rank,
        columns,
        batches: parts,
        offset,
        ..
    } = adapters.down.window;
    // 16 bytes of bf16.
    let vector = 8;
    // Higher ranks do not fit the registers, and without dropout there is nothing to fuse.
    let fits = matches!(rank, 16 | 32)
        && columns.is_multiple_of(4 * WARPS * vector)
        && offset.is_multiple_of(vector);
    let wanted = adapters.mask.threshold > 0 && gpu.tensor_cores;
    (fits && wanted).then_some(Shape {
        parts,
        rank,
        vectors: columns / vector,
        vector,
    })
}

pub fn forward(gpu: &Gpu, adapters: Narrowing) -> Matrix {
    let Some(shape) = shape(gpu, adapters) else {
        return adapters.forward(gpu);
    };
    let (Narrowing { input, down, mask }, out) = (adapters, adapters.result(gpu));
    let (count, dim) = (
        CubeCount::new_1d(input.dims()[0].div_ceil(16) as u32),
        CubeDim::new_1d(32 * WARPS as u32),
    );
    // SAFETY: rows are clamped to the input's, and `shape` has checked the columns.
    unsafe {
        lora::narrow::launch_unchecked(
            &gpu.client,
            count,
            dim,
            shape.vector,
            argument(input),
            argument(down.matrix),
            argument(&out),
            down.window.offset / shape.vector,
            device_mask(mask),
            shape,
            element(input),
        );
    }
    out
}

pub fn backward(
    gpu: &Gpu,
    adapters: Narrowing,
    gradient: &Matrix,
    below: Matrix,
    out: &mut Matrix,
) -> Matrix {
    let Some(shape) = shape(gpu, adapters) else {
        return adapters.backward(gpu, gradient, below, out);
    };
    let (Narrowing { input, down, mask }, below) = (adapters, exclusive(below));
    let (strips, elements) = (
        shape.vectors / 4,
        shape.parts * shape.rank * input.dims()[1],
    );
    let chunks = BACKWARD_WARPS
        .div_ceil(strips)
        .min(input.dims()[0].div_ceil(64));
    let shares = gpu.empty([chunks, elements], DType::F32);
    let (count, dim) = (
        CubeCount::new_2d((strips / WARPS) as u32, chunks as u32),
        CubeDim::new_1d(32 * WARPS as u32),
    );
    // SAFETY: as in `forward`.
    unsafe {
        lora::narrow_backward::launch_unchecked(
            &gpu.client,
            count,
            dim,
            shape.vector,
            argument(input),
            argument(down.matrix),
            argument(gradient),
            argument(&below),
            argument(&shares),
            down.window.offset,
            device_mask(mask),
            shape,
            element(input),
        );
    }
    gpu.sum_into(&shares, [1, chunks, elements], out, down.window.offset);
    below
}
