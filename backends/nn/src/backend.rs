//! Where the arithmetic runs.

use crate::kernels::cpu::Cpu;
use crate::kernels::{Kernels, Matrix};
use anyhow::{Result, anyhow};
use burn::tensor::{DType, Device, Element, Tensor, TensorData};

use std::ops::Deref;
use std::sync::Arc;

/// A device, its kernels, and the type that the decoder's weights and activations have on it.
#[derive(Clone)]
pub struct Backend {
    pub device: Device,
    pub dtype: DType,
    kernels: Arc<dyn Kernels>,
}

impl Deref for Backend {
    type Target = dyn Kernels;

    fn deref(&self) -> &Self::Target {
        &*self.kernels
    }
}

impl Backend {
    /// The CPU in f32, on rayon's threads.
    pub fn cpu() -> Self {
        keep_freed_memory();
        Self {
            device: Device::flex(),
            dtype: DType::F32,
            kernels: Arc::new(Cpu),
        }
    }

    /// The first visible CUDA GPU. `dtype` is `BF16` or `F32`.
    #[cfg(feature = "cuda")]
    pub fn cuda(dtype: DType) -> Result<Self> {
        keep_freed_memory();

        let (device, gpu) = crate::kernels::gpu::cuda::open(dtype == DType::BF16)?;
        Ok(Self {
            device,
            dtype,
            kernels: Arc::new(gpu),
        })
    }

    /// The first visible CUDA GPU. `dtype` is `BF16` or `F32`.
    #[cfg(not(feature = "cuda"))]
    pub fn cuda(_dtype: DType) -> Result<Self> {
        Err(anyhow!("this orch was built without the `cuda` feature"))
    }

    /// The card's name, or `cpu`.
    pub fn name(&self) -> String {
        #[cfg(feature = "cuda")]
        if let Some(identity) = self.device.identity() {
            return identity.name;
        }
        "cpu".into()
    }

    /// Row-major values as an f32 matrix.
    pub fn matrix<E: Element>(&self, values: Vec<E>, shape: [usize; 2]) -> Matrix {
        let length = values.len();
        self.upload(TensorData::new(values, [length]), shape)
            .cast(DType::F32)
    }

    /// Values as a matrix of one row.
    pub fn row(&self, values: Vec<f32>) -> Matrix {
        let length = values.len();
        self.matrix(values, [1, length])
    }

    /// Flat data as a matrix of its own type. It travels flat, or a GPU would pad its rows.
    pub(crate) fn upload(&self, data: TensorData, shape: [usize; 2]) -> Matrix {
        let dtype = data.dtype();
        Tensor::<1>::from_data(data, (&self.device, dtype)).reshape(shape)
    }

    /// The sums along an axis, without autodiff.
    pub fn sum_axis<const D: usize>(&self, x: Tensor<D>, axis: usize) -> Tensor<D> {
        let mut shape = x.dims();
        let [outer, inner]: [usize; 2] =
            [&shape[..axis], &shape[axis + 1..]].map(|axes| axes.iter().product());
        let length = std::mem::replace(&mut shape[axis], 1);
        self.sum(&x.reshape([outer, length * inner]), [outer, length, inner])
            .reshape(shape)
    }

    /// Sums along each axis that has a length of 1 in `shape`, without autodiff.
    pub fn sum_to<const D: usize>(&self, x: Tensor<D>, shape: [usize; D]) -> Tensor<D> {
        let own = x.dims();
        let repeated = (0..D).filter(|&axis| own[axis] != shape[axis]);
        repeated.fold(x, |sum, axis| self.sum_axis(sum, axis))
    }

    /// A tensor's values in row-major order. This waits for the device, and is where its errors
    /// appear.
    pub fn read<const D: usize>(&self, tensor: Tensor<D>) -> Result<Vec<f32>> {
        let data = tensor.without_autodiff().cast(DType::F32).try_into_data();
        self.check()?;
        let data = data.map_err(|error| device_error(&error.to_string()))?;
        data.try_into_vec().map_err(|error| anyhow!("{error:?}"))
    }
}

/// A failed allocation, in the words that the pool looks for.
#[derive(Debug)]
pub struct OutOfMemory;

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the device ran out of memory")
    }
}

/// Tells a failed allocation from a device's other errors.
pub(crate) fn device_error(text: &str) -> anyhow::Error {
    // CubeCL's words, the driver's and cuBLAS's.
    let signs = [
        "out of device memory",
        "can't allocate",
        "out of memory",
        "out_of_memory",
        "alloc_failed",
    ];
    let full = |line: &&str| signs.iter().any(|sign| line.to_lowercase().contains(sign));
    match text.lines().find(full) {
        Some(line) => anyhow!("{}", line.trim()).context(OutOfMemory),
        None => anyhow!("the device failed: {text}"),
    }
}

/// glibc hands large blocks back to the kernel, and every step would fault them in again.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets thresholds, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}
