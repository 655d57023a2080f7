//! The CubeCL kernels, launched directly: a token count is an argument, never a reason to compile.

mod attention;
mod cublas;
pub mod cuda;
mod elementwise;
mod flash;
pub mod formula;
mod launches;
mod lora;
mod narrowing;
mod norm;
mod sum;
mod tile;
mod warp;

use super::{Kernels, Mask, Matrix};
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
use norm::Spread;
use std::sync::Arc;

#[derive(Clone)]
pub struct Gpu {
    client: Client,
    device: CubeDevice,
    cublas: Arc<Cublas>,
    /// Whether attention runs in bf16 on NVIDIA's tensor cores.
    tensor_cores: bool,
}

/// Indices on the device.
struct Words {
    handle: Handle,
    length: usize,
}

impl Words {
    fn argument(&self) -> BufferArg {
        // SAFETY: the buffer was made from `length` words.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.length) }
    }
}

/// The kernels index flatly, so rows must not be padded.
fn primitive(matrix: Matrix) -> CubeTensor {
    into_contiguous(
        matrix
            .try_into_primitive::<CubeBackend>()
            .expect("a GPU tensor without autodiff"),
    )
}

/// The matrix in a buffer that nothing else refers to, to be changed in place.
fn exclusive(matrix: Matrix) -> Matrix {
    let tensor = primitive(matrix);
    Matrix::from_primitive::<CubeBackend>(if tensor.can_mut() {
        tensor
    } else {
        into_contiguous(tensor.copy())
    })
}

/// A buffer whose length is the matrix's. CUDA pads even a single row, and the kernels take the
/// lengths of their buffers for their bounds.
fn argument(matrix: &Matrix) -> BufferArg {
    let mut tensor = primitive(matrix.clone());
    let bytes = matrix.shape().num_elements() * tensor.elem_size();
    let padding = tensor.handle.size_in_used() - bytes as u64;
    tensor.handle = tensor.handle.offset_end(padding);
    tensor.into_buffer_arg()
}

fn element(matrix: &Matrix) -> ElemType {
    dtype_to_storage_type(matrix.dtype())
}

/// The widest load of at most 16 bytes that divides a row.
fn vector_size(width: usize, dtype: DType) -> usize {
    (16 / dtype.size()).min(1 << width.trailing_zeros())
}

fn device_mask(mask: Mask) -> DeviceMaskLaunch {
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

    fn plane(&self) -> usize {
        self.client.properties().hardware.plane_size_min as usize
    }

    fn grid(&self, threads: usize) -> (CubeCount, CubeDim) {
        let dim = CubeDim::new_1d(256);
        (
            calculate_cube_count_elemwise(&self.client, threads, dim),
            dim,
        )
    }

    /// One thread for each vector of a matrix, and the size of those vectors.
    fn vector_grid(&self, matrix: &Matrix) -> (CubeCount, CubeDim, usize) {
        let [rows, width] = matrix.dims();
        let vector = vector_size(width, matrix.dtype());
        let (count, dim) = self.grid(rows * width / vector);
        (count, dim, vector)
    }

    /// A few lanes for each row of a matrix.
    fn row_grid(&self, matrix: &Matrix) -> (CubeCount, CubeDim, usize, Spread) {
        let [rows, width] = matrix.dims();
        let vector = vector_size(width, matrix.dtype());
        let spread = Spread::new(width / vector, self.plane());
        let (count, dim) = self.grid(rows * spread.lanes);
        (count, dim, vector, spread)
    }

    fn upload(&self, words: Vec<u32>) -> Words {
        Words {
            length: words.len(),
            handle: self.client.create(Bytes::from_elems(words)),
        }
    }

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
        let lines = sum::Lines::new(length, inner);
        let dim = CubeDim::new_1d(sum::THREADS as u32);
        let count = calculate_cube_count_elemwise(&self.client, outer * inner * lines.slices, dim);
        // SAFETY: both shapes were checked above.
        unsafe {
            sum::sum::launch_unchecked(
                &self.client,
                count,
                dim,
                argument(x),
                argument(out),
                offset,
                length,
                inner,
                lines,
            );
        }
    }

    fn empty_like(&self, matrix: &Matrix) -> Matrix {
        self.empty(matrix.dims(), matrix.dtype())
    }
}
