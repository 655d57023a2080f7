//! The implementation of [`Kernels`] for a GPU: each method allocates its result and launches a
//! kernel.

use super::elementwise::{self, DeviceAdamStepLaunch};
use super::{
    Gpu, attention, buffer_arg, device_mask, element_type, exclusive, lora_launch, norm, primitive,
    vector_size,
};
use crate::kernels::{
    AdamState, AdamStep, CsrMatrix, DropoutMask, Heads, Kernels, LoraDown, Matrix, Operand,
    PrefixAttention, PrefixGroup, RmsNorm, StridedView, WriteMode,
};
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use cubecl::{MemoryPoolKind, MemoryScope};

/// The most buffers that one launch of `copy_slices` copies.
const MAX_PIECES: usize = 24;

/// The bytes set aside for what the driver and cuBLAS allocate during the first step.
const NON_POOL_BYTES: u64 = 256 << 20;

// SAFETY of the unchecked launches: each kernel compares its position with the length of one
// buffer, and the shapes of the other buffers follow from that one's.
impl Kernels for Gpu {
    fn empty(&self, shape: [usize; 2], dtype: DType) -> Matrix {
        let tensor = empty_device_contiguous_dtype(
            self.client.clone(),
            self.device.clone(),
            shape.into(),
            dtype,
        );
        Matrix::from_primitive::<CubeBackend>(tensor)
    }

    fn matmul_into(
        &self,
        a: Operand,
        b: Operand,
        out: &mut Matrix,
        at: StridedView,
        write: WriteMode,
    ) {
        at.assert_matmul(
            a.view,
            b.view,
            [a.matrix, b.matrix, out].map(|x| x.shape().num_elements()),
        );
        let out = out
            .clone()
            .try_into_primitive::<CubeBackend>()
            .expect("a GPU tensor without autodiff");
        assert!(out.is_contiguous(), "the result's rows must not be padded");
        let [a, b] = [a, b].map(|operand| (primitive(operand.matrix.clone()), operand.view));
        self.cublas.matmul([a, b, (out, at)], write);
    }

    fn add_rms_norm(&self, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> (Matrix, Matrix) {
        let sum = self.empty_like(x);
        let normed = self.empty_like(x);
        let (count, dim, vector, split) = self.row_grid(x);
        unsafe {
            norm::add_rms_norm::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(x),
                buffer_arg(delta),
                buffer_arg(&norm.scale),
                buffer_arg(&sum),
                buffer_arg(&normed),
                norm.epsilon,
                split,
                element_type(x),
            );
        }
        (sum, normed)
    }

    fn rms_norm_backward(
        &self,
        x: &Matrix,
        norm: &RmsNorm,
        gradient: &Matrix,
        residual: &Matrix,
    ) -> Matrix {
        let out = self.empty_like(x);
        let (count, dim, vector, split) = self.row_grid(x);
        unsafe {
            norm::rms_norm_backward::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(x),
                buffer_arg(&norm.scale),
                buffer_arg(gradient),
                buffer_arg(residual),
                buffer_arg(&out),
                norm.epsilon,
                split,
                element_type(x),
            );
        }
        out
    }

    fn swiglu(&self, gate_up: &Matrix) -> Matrix {
        let [rows, width] = gate_up.dims();
        let out = self.empty([rows, width / 2], gate_up.dtype());
        let (count, dim, vector) = self.vector_grid(&out);
        unsafe {
            elementwise::swiglu::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(gate_up),
                buffer_arg(&out),
                width / 2 / vector,
                element_type(&out),
            );
        }
        out
    }

    fn swiglu_backward(&self, gate_up: &Matrix, gradient: &Matrix) -> Matrix {
        let out = self.empty_like(gate_up);
        let (count, dim, vector) = self.vector_grid(gradient);
        unsafe {
            elementwise::swiglu_backward::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(gate_up),
                buffer_arg(gradient),
                buffer_arg(&out),
                gradient.dims()[1] / vector,
                element_type(&out),
            );
        }
        out
    }

    fn dropout(&self, x: &Matrix, copies: usize, mask: DropoutMask) -> Matrix {
        let [rows, width] = x.dims();
        let out = self.empty([copies * rows, width], x.dtype());
        let (count, dim, vector) = self.vector_grid(x);
        unsafe {
            elementwise::dropout::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(x),
                buffer_arg(&out),
                device_mask(mask),
                copies,
                element_type(x),
            );
        }
        out
    }

    fn dropout_backward(&self, copies: &Matrix, mask: DropoutMask, sum: Matrix) -> Matrix {
        let sum = exclusive(sum);
        let (count, dim, vector) = self.vector_grid(&sum);
        unsafe {
            elementwise::dropout_backward::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(copies),
                buffer_arg(&sum),
                device_mask(mask),
                copies.dims()[0] / sum.dims()[0],
                element_type(&sum),
            );
        }
        sum
    }

    fn lora_down(&self, adapters: LoraDown) -> Matrix {
        lora_launch::forward(self, adapters)
    }

    fn lora_down_backward(
        &self,
        adapters: LoraDown,
        gradient: &Matrix,
        grad_input: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        lora_launch::backward(self, adapters, gradient, grad_input, out)
    }

    fn sum(&self, x: &Matrix, shape @ [outer, _, inner]: [usize; 3]) -> Matrix {
        let out = self.empty([outer, inner], DType::F32);
        self.sum_into(x, shape, &out, 0);
        out
    }

    fn copy_slices(&self, out: Matrix, pieces: &[(usize, Matrix)]) -> Matrix {
        let out = exclusive(out);
        let length = |matrix: &Matrix| matrix.shape().num_elements();
        for pieces in pieces.chunks(MAX_PIECES) {
            for (offset, piece) in pieces {
                assert!(piece.dtype() == DType::F32 && offset + length(piece) <= length(&out));
            }
            let longest = pieces.iter().map(|(_, piece)| length(piece)).max();
            let (count, dim) = self.grid(longest.expect("a piece"));
            unsafe {
                elementwise::copy_slices::launch_unchecked(
                    &self.client,
                    count,
                    dim,
                    pieces.iter().map(|(_, piece)| buffer_arg(piece)).collect(),
                    pieces.iter().map(|(offset, _)| *offset).collect(),
                    buffer_arg(&out),
                );
            }
        }
        out
    }

    fn sparse_mm(&self, source: &Matrix, sparse: &CsrMatrix, dtype: DType) -> Matrix {
        let width = source.dims()[1];
        let out = self.empty([sparse.rows(), width], dtype);
        let entries = sparse
            .sources
            .iter()
            .zip(&sparse.weights)
            .flat_map(|(&row, weight)| [row, weight.to_bits()]);
        let encoded = self.upload(sparse.row_offsets.iter().copied().chain(entries).collect());
        let vector = vector_size(width, DType::F32);
        let (count, dim) = self.grid(sparse.rows() * width / vector);
        assert!(
            sparse
                .sources
                .iter()
                .all(|&row| (row as usize) < source.dims()[0])
        );
        unsafe {
            elementwise::sparse_mm::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(source),
                encoded.buffer_arg(),
                buffer_arg(&out),
                width / vector,
                [element_type(source), element_type(&out)],
            );
        }
        out
    }

    fn attention(
        &self,
        heads: Heads,
        groups: &[PrefixGroup],
        rope_table: &Matrix,
    ) -> Box<dyn PrefixAttention> {
        Box::new(attention::GpuAttention::new(
            self, heads, groups, rope_table,
        ))
    }

    fn adamw(&self, adam: AdamState, gradient: &Matrix, step: AdamStep) -> AdamState {
        let [weights, exp_avg, exp_avg_sq, ema] =
            [adam.weights, adam.exp_avg, adam.exp_avg_sq, adam.ema].map(exclusive);
        let (count, dim, vector) = self.vector_grid(gradient);
        let step = DeviceAdamStepLaunch::new(
            step.gradient_scale,
            step.one_minus_betas[0],
            step.one_minus_betas[1],
            step.decay_factor,
            step.step_size,
            step.denominator_scale,
            step.epsilon,
            step.ema_decay,
        );
        unsafe {
            elementwise::adamw::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                buffer_arg(gradient),
                buffer_arg(&weights),
                buffer_arg(&exp_avg),
                buffer_arg(&exp_avg_sq),
                buffer_arg(&ema),
                step,
            );
        }
        AdamState {
            weights,
            exp_avg,
            exp_avg_sq,
            ema,
        }
    }

    /// CubeCL's pool sizes its pages for the largest buffer so far. Pages that one buffer almost
    /// fills waste a third of the memory, and each larger buffer strands the old pages. So this
    /// allocates and frees one buffer of twice the size.
    fn reserve(&self, bytes: usize) {
        let largest = self.client.properties().memory.max_page_size as usize;
        drop(self.client.empty((2 * bytes).min(largest)));
    }

    fn free_memory(&self) -> u64 {
        self.cublas.free_memory()
    }

    /// The pool allocates whole pages, and can also use the unused part of the pages that it holds.
    fn usable_memory(&self, free: u64) -> u64 {
        let free = free.saturating_sub(NON_POOL_BYTES);
        let report = self.client.memory_report(MemoryScope::Device);
        let mut pools = report
            .streams
            .iter()
            .flat_map(|stream| &stream.pools.dynamic);
        let usable_memory = pools.find_map(|pool| {
            let MemoryPoolKind::Adaptive { page_size, .. } = pool.kind else {
                return None;
            };
            let usage = &pool.usage;
            let spare = usage.bytes_reserved - usage.bytes_in_use - usage.bytes_padding;
            Some((free - free % page_size).saturating_add(spare))
        });
        usable_memory.unwrap_or(free)
    }

    fn check(&self) -> anyhow::Result<()> {
        self.cublas.check()
    }
}
