//! [`Kernels`] on a GPU: the launch of each operation.

use super::elementwise::{self, DeviceStepLaunch};
use super::{
    Gpu, argument, attention, device_mask, element, exclusive, narrowing, norm, primitive,
    vector_size,
};
use crate::kernels::{
    AdamStep, Attention, Group, Heads, Kernels, Mask, Matrix, Moments, Narrowing, Operand, RmsNorm,
    RowMix, Window, Write,
};
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use cubecl::{MemoryPoolKind, MemoryScope};

/// The buffers that one launch copies.
const MOST_PIECES: usize = 24;

/// The bytes left for what the driver and cuBLAS allocate at the first step.
const OUTSIDE_THE_POOL: u64 = 256 << 20;

// Each kernel below compares its position with the length of a buffer, and the other buffers'
// shapes follow from that one's. That is what makes the unchecked launches sound.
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

    fn product_into(&self, a: Operand, b: Operand, out: &mut Matrix, at: Window, write: Write) {
        at.assert_product(
            a.window,
            b.window,
            [a.matrix, b.matrix, out].map(|x| x.shape().num_elements()),
        );
        let out = out
            .clone()
            .try_into_primitive::<CubeBackend>()
            .expect("a GPU tensor without autodiff");
        assert!(out.is_contiguous(), "the result's rows must not be padded");
        let [a, b] = [a, b].map(|operand| (primitive(operand.matrix.clone()), operand.window));
        self.cublas.product([a, b, (out, at)], write);
    }

    fn add_norm(&self, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> (Matrix, Matrix) {
        let (sum, normed) = (self.empty_like(x), self.empty_like(x));
        let (count, dim, vector, spread) = self.row_grid(x);
        unsafe {
            norm::add_norm::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                argument(x),
                argument(delta),
                argument(&norm.scale),
                argument(&sum),
                argument(&normed),
                norm.epsilon,
                spread,
                element(x),
            );
        }
        (sum, normed)
    }

    fn norm_backward(
        &self,
        x: &Matrix,
        norm: &RmsNorm,
        gradient: &Matrix,
        residual: &Matrix,
    ) -> Matrix {
        let out = self.empty_like(x);
        let (count, dim, vector, spread) = self.row_grid(x);
        unsafe {
            norm::norm_backward::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                argument(x),
                argument(&norm.scale),
                argument(gradient),
                argument(residual),
                argument(&out),
                norm.epsilon,
                spread,
                element(x),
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
                argument(gate_up),
                argument(&out),
                width / 2 / vector,
                element(&out),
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
                argument(gate_up),
                argument(gradient),
                argument(&out),
                gradient.dims()[1] / vector,
                element(&out),
            );
        }
        out
    }

    fn dropout(&self, x: &Matrix, copies: usize, mask: Mask) -> Matrix {
        let [rows, width] = x.dims();
        let out = self.empty([copies * rows, width], x.dtype());
        let (count, dim, vector) = self.vector_grid(x);
        unsafe {
            elementwise::dropout::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                argument(x),
                argument(&out),
                device_mask(mask),
                copies,
                element(x),
            );
        }
        out
    }

    fn add_dropped(&self, copies: &Matrix, mask: Mask, sum: Matrix) -> Matrix {
        let sum = exclusive(sum);
        let (count, dim, vector) = self.vector_grid(&sum);
        unsafe {
            elementwise::add_dropped::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                argument(copies),
                argument(&sum),
                device_mask(mask),
                copies.dims()[0] / sum.dims()[0],
                element(&sum),
            );
        }
        sum
    }

    fn narrow(&self, adapters: Narrowing) -> Matrix {
        narrowing::forward(self, adapters)
    }

    fn narrow_backward(
        &self,
        adapters: Narrowing,
        gradient: &Matrix,
        below: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        narrowing::backward(self, adapters, gradient, below, out)
    }

    fn sum(&self, x: &Matrix, shape @ [outer, _, inner]: [usize; 3]) -> Matrix {
        let out = self.empty([outer, inner], DType::F32);
        self.sum_into(x, shape, &out, 0);
        out
    }

    fn place(&self, out: Matrix, pieces: &[(usize, Matrix)]) -> Matrix {
        let out = exclusive(out);
        let length = |matrix: &Matrix| matrix.shape().num_elements();
        for pieces in pieces.chunks(MOST_PIECES) {
            for (offset, piece) in pieces {
                assert!(piece.dtype() == DType::F32 && offset + length(piece) <= length(&out));
            }
            let longest = pieces.iter().map(|(_, piece)| length(piece)).max();
            let (count, dim) = self.grid(longest.expect("a piece"));
            unsafe {
                elementwise::place::launch_unchecked(
                    &self.client,
                    count,
                    dim,
                    pieces.iter().map(|(_, piece)| argument(piece)).collect(),
                    pieces.iter().map(|(offset, _)| *offset).collect(),
                    argument(&out),
                );
            }
        }
        out
    }

    fn mix_rows(&self, source: &Matrix, mix: &RowMix, dtype: DType) -> Matrix {
        let width = source.dims()[1];
        let out = self.empty([mix.rows(), width], dtype);
        let terms = mix
            .sources
            .iter()
            .zip(&mix.weights)
            .flat_map(|(&row, weight)| [row, weight.to_bits()]);
        let words = self.upload(mix.starts.iter().copied().chain(terms).collect());
        let vector = vector_size(width, DType::F32);
        let (count, dim) = self.grid(mix.rows() * width / vector);
        assert!(
            mix.sources
                .iter()
                .all(|&row| (row as usize) < source.dims()[0])
        );
        unsafe {
            elementwise::mix_rows::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                argument(source),
                words.argument(),
                argument(&out),
                width / vector,
                [element(source), element(&out)],
            );
        }
        out
    }

    fn attention(&self, heads: Heads, groups: &[Group], rotations: &Matrix) -> Box<dyn Attention> {
        Box::new(attention::Packed::new(self, heads, groups, rotations))
    }

    fn adamw(&self, moments: Moments, gradient: &Matrix, step: AdamStep) -> Moments {
        let [weights, mean, square, average] = [
            moments.weights,
            moments.mean,
            moments.square,
            moments.average,
        ]
        .map(exclusive);
        let (count, dim, vector) = self.vector_grid(gradient);
        let step = DeviceStepLaunch::new(
            step.gradient_scale,
            step.rates[0],
            step.rates[1],
            step.shrink,
            step.step,
            step.root_scale,
            step.epsilon,
            step.average_keep,
        );
        unsafe {
            elementwise::adamw::launch_unchecked(
                &self.client,
                count,
                dim,
                vector,
                argument(gradient),
                argument(&weights),
                argument(&mean),
                argument(&square),
                argument(&average),
                step,
            );
        }
        Moments {
            weights,
            mean,
            square,
            average,
        }
    }

    /// CubeCL's pool carves pages as large as the largest buffer so far. Pages that one buffer
    /// almost fills waste a third of the memory, and each new record leaves the old pages behind.
    fn expect_buffers(&self, bytes: usize) {
        let largest = self.client.properties().memory.max_page_size as usize;
        drop(self.client.empty((2 * bytes).min(largest)));
    }

    fn free_memory(&self) -> u64 {
        self.cublas.free_memory()
    }

    /// The pool takes whole pages, and has some room in those that it holds.
    fn room(&self, free: u64) -> u64 {
        let free = free.saturating_sub(OUTSIDE_THE_POOL);
        let report = self.client.memory_report(MemoryScope::Device);
        let mut pools = report
            .streams
            .iter()
            .flat_map(|stream| &stream.pools.dynamic);
        let room = pools.find_map(|pool| {
            let MemoryPoolKind::Adaptive { page_size, .. } = pool.kind else {
                return None;
            };
            let usage = &pool.usage;
            let spare = usage.bytes_reserved - usage.bytes_in_use - usage.bytes_padding;
            Some((free - free % page_size).saturating_add(spare))
        });
        room.unwrap_or(free)
    }

    fn check(&self) -> anyhow::Result<()> {
        self.cublas.check()
    }
}
