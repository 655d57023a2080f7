//! The compute backend: a device together with the kernels that run on it.

use crate::kernels::cpu::Cpu;
use crate::kernels::{Kernels, Matrix};
use anyhow::{Result, anyhow};
use burn::tensor::{DType, Device, Element, Tensor, TensorData};
use std::ops::Deref;
use std::sync::Arc;

/// A device and its [`Kernels`], to which it dereferences.
#[derive(Clone)]
pub struct Backend {
    pub device: Device,
    /// The type of the decoder's weights and activations. All other tensors are f32.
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
    /// The CPU backend, which computes in f32 on rayon's threads.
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

    /// Always fails, because this build has no CUDA support.
    #[cfg(not(feature = "cuda"))]
    pub fn cuda(_dtype: DType) -> Result<Self> {
        Err(anyhow!("this orch was built without the `cuda` feature"))
    }

    /// The GPU's name, or `cpu`.
    pub fn name(&self) -> String {
        #[cfg(feature = "cuda")]
        if let Some(identity) = self.device.identity() {
            return identity.name;
        }
        "cpu".into()
    }

    /// Uploads row-major values as an f32 matrix.
    pub fn matrix<E: Element>(&self, values: Vec<E>, shape: [usize; 2]) -> Matrix {
        let length = values.len();
        self.upload(TensorData::new(values, [length]), shape)
            .cast(DType::F32)
    }

    /// Uploads values as a matrix of one row.
    pub fn row(&self, values: Vec<f32>) -> Matrix {
        let length = values.len();
        self.matrix(values, [1, length])
    }

    /// Uploads flat data without changing its type. The data is reshaped only on the device,
    /// because a GPU would pad the rows of a two-dimensional upload.
    pub(crate) fn upload(&self, data: TensorData, shape: [usize; 2]) -> Matrix {
        let dtype = data.dtype();
        Tensor::<1>::from_data(data, (&self.device, dtype)).reshape(shape)
    }

    /// Sums along `axis`, which keeps a length of 1. Does not track gradients.
    pub fn sum_axis<const D: usize>(&self, x: Tensor<D>, axis: usize) -> Tensor<D> {
        let mut shape = x.dims();
        let [outer, inner]: [usize; 2] =
            [&shape[..axis], &shape[axis + 1..]].map(|axes| axes.iter().product());
        let length = std::mem::replace(&mut shape[axis], 1);
        self.sum(&x.reshape([outer, length * inner]), [outer, length, inner])
            .reshape(shape)
    }

    /// Sums along each axis that has a length of 1 in `shape`: the backward pass of a broadcast.
    pub fn sum_to<const D: usize>(&self, x: Tensor<D>, shape: [usize; D]) -> Tensor<D> {
        let own = x.dims();
        let repeated = (0..D).filter(|&axis| own[axis] != shape[axis]);
        repeated.fold(x, |sum, axis| self.sum_axis(sum, axis))
    }

    /// Downloads a tensor's values in row-major order. This waits for the device, so errors of
    /// earlier kernels are reported here.
    pub fn read<const D: usize>(&self, tensor: Tensor<D>) -> Result<Vec<f32>> {
        let data = tensor.without_autodiff().cast(DType::F32).try_into_data();
        self.check()?;
        let data = data.map_err(|error| device_error(&error.to_string()))?;
        data.try_into_vec().map_err(|error| anyhow!("{error:?}"))
    }
}

/// The context attached to the error of a failed device allocation. Callers match its text in logs,
/// so the wording must not change.
#[derive(Debug)]
pub struct OutOfMemory;

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the device ran out of memory")
    }
}

/// Turns a device's error text into an error, marked [`OutOfMemory`] if an allocation failed.
pub(crate) fn device_error(text: &str) -> anyhow::Error {
    // The wording of CubeCL, the CUDA driver and cuBLAS.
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

/// Stops glibc from returning large freed blocks to the operating system. Every training step would
/// otherwise pay the page faults for them again.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets thresholds, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}
