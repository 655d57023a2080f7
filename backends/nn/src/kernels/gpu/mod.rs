//! The GPU kernels, written in CubeCL. Token counts are run-time arguments, so a new batch never
//! causes a compilation.
//!
//! CubeCL calls a thread block a *cube*, a warp a *plane* and a thread a *unit*. A `Vector` is a
//! few adjacent elements that one thread loads at once.

mod attention;
mod cublas;
pub mod cuda;
mod elementwise;
pub mod expr;
mod flash;
mod launches;
mod lora;
mod lora_launch;
mod norm;
mod sum;
mod tile;
mod warp;

use super::{DropoutMask, Kernels, Matrix};
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Device};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use cubecl::bytes::Bytes;
use cubecl::calculate_cube_count_elemwise;
use cubecl::client::Client;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cublas::Cublas;
use elementwise::DeviceMaskLaunch;
use norm::RowSplit;
use std::sync::Arc;

/// The GPU's implementation of [`Kernels`].
#[derive(Clone)]
pub struct Gpu {
    client: Client,
    device: CubeDevice,
    cublas: Arc<Cublas>,
    /// Whether attention runs in bf16 on NVIDIA's tensor cores.
    tensor_cores: bool,
}

/// An array of `u32` on the device.
struct IndexBuffer {
    handle: Handle,
    length: usize,
}

impl IndexBuffer {
    fn buffer_arg(&self) -> BufferArg {
        // SAFETY: the buffer was made from `length` words.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.length) }
    }
}

/// The matrix as a contiguous CubeCL tensor. The kernels use flat indices, so rows must not be
/// padded.
fn primitive(matrix: Matrix) -> CubeTensor {
    into_contiguous(
        matrix
            .try_into_primitive::<CubeBackend>()
            .expect("a GPU tensor without autodiff"),
    )
}

/// The matrix in a buffer that nothing else refers to, so that a kernel can change it in place.
fn exclusive(matrix: Matrix) -> Matrix {
    let tensor = primitive(matrix);
    Matrix::from_primitive::<CubeBackend>(if tensor.can_mut() {
        tensor
    } else {
        into_contiguous(tensor.copy())
    })
}

/// The matrix as a kernel argument of exactly its length. CUDA pads even a single row, and the
/// kernels use their buffers' lengths as bounds.
fn buffer_arg(matrix: &Matrix) -> BufferArg {
    let mut tensor = primitive(matrix.clone());
    let bytes = matrix.shape().num_elements() * tensor.elem_size();
    let padding = tensor.handle.size_in_used() - bytes as u64;
    tensor.handle = tensor.handle.offset_end(padding);
    tensor.into_buffer_arg()
}

fn element_type(matrix: &Matrix) -> ElemType {
    dtype_to_storage_type(matrix.dtype())
}

/// The most elements, of at most 16 bytes together, that evenly divide a row of this width.
fn vector_size(width: usize, dtype: DType) -> usize {
    (16 / dtype.size()).min(1 << width.trailing_zeros())
}

fn device_mask(mask: DropoutMask) -> DeviceMaskLaunch {
    DeviceMaskLaunch::new(mask.key[0], mask.key[1], mask.threshold, mask.scale())
}

impl Gpu {
    fn new(device: &Device, tensor_cores: bool) -> anyhow::Result<Self> {
        let CubeTensor { client, device, .. } = primitive(Matrix::empty([1, 1], device));
        let cublas = Arc::new(Cublas::new(&client, tensor_cores)?);
        client.flush()?;
        Ok(Self {
            client,
            device,
            cublas,
            tensor_cores,
        })
    }

    /// The number of threads in a warp.
    fn plane(&self) -> usize {
        self.client.properties().hardware.plane_size_min as usize
    }

    /// A launch grid of at least this many threads.
    fn grid(&self, threads: usize) -> (CubeCount, CubeDim) {
        let dim = CubeDim::new_1d(256);
        (
            calculate_cube_count_elemwise(&self.client, threads, dim),
            dim,
        )
    }

    /// A launch grid with one thread for each vector of a matrix, and the vector size.
    fn vector_grid(&self, matrix: &Matrix) -> (CubeCount, CubeDim, usize) {
        let [rows, width] = matrix.dims();
        let vector = vector_size(width, matrix.dtype());
        let (count, dim) = self.grid(rows * width / vector);
        (count, dim, vector)
    }

    /// A launch grid with a few threads for each row of a matrix, the vector size, and how a row is
    /// split.
    fn row_grid(&self, matrix: &Matrix) -> (CubeCount, CubeDim, usize, RowSplit) {
        let [rows, width] = matrix.dims();
        let vector = vector_size(width, matrix.dtype());
        let split = RowSplit::new(width / vector, self.plane());
        let (count, dim) = self.grid(rows * split.lanes);
        (count, dim, vector, split)
    }

    fn upload(&self, values: Vec<u32>) -> IndexBuffer {
        IndexBuffer {
            length: values.len(),
            handle: self.client.create(Bytes::from_elems(values)),
        }
    }

    /// Like [`Kernels::sum`], but writes to `out` from the flat offset `offset`.
    fn sum_into(
        &self,
        x: &Matrix,
        [outer, length, inner]: [usize; 3],
        out: &Matrix,
        offset: usize,
    ) {
        assert_eq!(
            (x.dtype(), x.shape().num_elements()),
            (DType::F32, outer * length * inner)
        );
        assert!(offset + outer * inner <= out.shape().num_elements());
        let reduction = sum::Reduction::new(length, inner);
        let dim = CubeDim::new_1d(sum::THREADS as u32);
        let count = calculate_cube_count_elemwise(
            &self.client,
            outer * inner * reduction.threads_per_line,
            dim,
        );
        // SAFETY: both shapes were checked above.
        unsafe {
            sum::sum::launch_unchecked(
                &self.client,
                count,
                dim,
                buffer_arg(x),
                buffer_arg(out),
                offset,
                length,
                inner,
                reduction,
            );
        }
    }

    fn empty_like(&self, matrix: &Matrix) -> Matrix {
        self.empty(matrix.dims(), matrix.dtype())
    }
}
