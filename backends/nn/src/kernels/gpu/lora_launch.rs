//! Launches the fused LoRA kernels, or falls back to the unfused form for other shapes.

use super::lora::{self, LoraShape, WARPS};
use super::{Gpu, buffer_arg, device_mask, element_type, exclusive};
use crate::kernels::{Kernels, LoraDown, Matrix, StridedView};
use burn::tensor::DType;
use cubecl::prelude::*;

/// The target number of warps in the backward kernel: enough to keep a large GPU's memory busy.
/// More would only mean more partial gradients to add up.
const BACKWARD_WARPS: usize = 1536;

/// The shape to compile the fused kernels for, or `None` if they do not apply.
fn shape(gpu: &Gpu, adapters: LoraDown) -> Option<LoraShape> {
    let StridedView {
        rows: rank,
        columns,
        batches: parts,
        offset,
        ..
    } = adapters.down.view;
    // 16 bytes of bf16.
    let vector = 8;
    // Higher ranks do not fit the registers, and without dropout there is nothing to fuse.
    let fits = matches!(rank, 16 | 32)
        && columns.is_multiple_of(4 * WARPS * vector)
        && offset.is_multiple_of(vector);
    let worthwhile = adapters.mask.threshold > 0 && gpu.tensor_cores;
    (fits && worthwhile).then_some(LoraShape {
        parts,
        rank,
        vectors: columns / vector,
        vector,
    })
}

/// Implements [`Kernels::lora_down`].
pub fn forward(gpu: &Gpu, adapters: LoraDown) -> Matrix {
    let Some(shape) = shape(gpu, adapters) else {
        return adapters.forward(gpu);
    };
    let LoraDown { input, down, mask } = adapters;
    let out = adapters.empty_result(gpu);
    let count = CubeCount::new_1d(input.dims()[0].div_ceil(16) as u32);
    let dim = CubeDim::new_1d(32 * WARPS as u32);
    // SAFETY: rows are clamped to the input's, and `shape` has checked the columns.
    unsafe {
        lora::lora_down::launch_unchecked(
            &gpu.client,
            count,
            dim,
            shape.vector,
            buffer_arg(input),
            buffer_arg(down.matrix),
            buffer_arg(&out),
            down.view.offset / shape.vector,
            device_mask(mask),
            shape,
            element_type(input),
        );
    }
    out
}

/// Implements [`Kernels::lora_down_backward`].
pub fn backward(
    gpu: &Gpu,
    adapters: LoraDown,
    gradient: &Matrix,
    grad_input: Matrix,
    out: &mut Matrix,
) -> Matrix {
    let Some(shape) = shape(gpu, adapters) else {
        return adapters.backward(gpu, gradient, grad_input, out);
    };
    let LoraDown { input, down, mask } = adapters;
    let grad_input = exclusive(grad_input);
    let strips = shape.vectors / 4;
    let elements = shape.parts * shape.rank * input.dims()[1];
    let chunks = BACKWARD_WARPS
        .div_ceil(strips)
        .min(input.dims()[0].div_ceil(64));
    let partials = gpu.empty([chunks, elements], DType::F32);
    let count = CubeCount::new_2d((strips / WARPS) as u32, chunks as u32);
    let dim = CubeDim::new_1d(32 * WARPS as u32);
    // SAFETY: as in `forward`.
    unsafe {
        lora::lora_down_backward::launch_unchecked(
            &gpu.client,
            count,
            dim,
            shape.vector,
            buffer_arg(input),
            buffer_arg(down.matrix),
            buffer_arg(gradient),
            buffer_arg(&grad_input),
            buffer_arg(&partials),
            down.view.offset,
            device_mask(mask),
            shape,
            element_type(input),
        );
    }
    gpu.sum_into(&partials, [1, chunks, elements], out, down.view.offset);
    grad_input
}
