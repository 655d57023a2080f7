//! Matrix products by cuBLAS, on CubeCL's own stream.

use crate::kernels::{Window, Write};
use anyhow::{Context, Result, anyhow, bail};
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cubecl::cuda::CudaRuntime;
use cubecl::device_handle::DeviceHandle;
use cubecl::server::{BufferBinding, ServerStorage};
use cubecl_environment::stream::StreamId;
use cudarc::cublas::{result as cublas, sys};
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

type Server = <CudaRuntime as cubecl_runtime::runtime::Runtime>::Server;

/// A cuBLAS handle. It is only ever used on the device's thread.
#[derive(Clone, Copy)]
struct Handle(sys::cublasHandle_t);

// SAFETY: see above.
unsafe impl Send for Handle {}
unsafe impl Sync for Handle {}

/// CubeCL keeps its stream private, and shows it only in its `Debug` output. That is one reason
/// for the exact version in Cargo.toml.
fn start_cublas(server: &mut Server) -> Result<Handle> {
    let description = format!("{server:?}");
    let streams: Vec<&str> = description.split("Stream { sys: 0x").skip(1).collect();
    let [stream] = streams[..] else {
        bail!("expected one CUDA stream, found {}", streams.len())
    };
    let address = usize::from_str_radix(stream.split(',').next().unwrap_or_default(), 16)?;
    let handle = cublas::create_handle()?;
    // SAFETY: the handle is new, and the stream lives as long as the process.
    unsafe {
        cublas::set_stream(handle, address as _)?;
        // Split sums would otherwise be rounded to bf16 between their parts.
        sys::cublasSetMathMode(
            handle,
            sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
        )
        .result()?;
    }
    Ok(Handle(handle))
}

pub struct Cublas {
    server: DeviceHandle<Server>,
    handle: Handle,
    /// Whether f32 products may round their inputs to TF32, which is still finer than bf16.
    reduced_f32: bool,
    /// A queued product has nobody to return an error to.
    failure: Arc<OnceLock<String>>,
}

/// A window as cuBLAS sees it. cuBLAS is column-major, so it computes outᵀ = bᵀ · aᵀ.
struct Side {
    buffer: BufferBinding,
    dtype: DType,
    window: Window,
}

impl Side {
    fn data_type(&self) -> sys::cudaDataType {
        if self.dtype == DType::BF16 {
            sys::cudaDataType::CUDA_R_16BF
        } else {
            sys::cudaDataType::CUDA_R_32F
        }
    }

    fn layout(&self) -> (sys::cublasOperation_t, i32) {
        let Window {
            columns,
            row_stride,
            column_stride,
            ..
        } = self.window;
        if column_stride == 1 && row_stride >= columns {
            (sys::cublasOperation_t::CUBLAS_OP_N, row_stride as i32)
        } else {
            (sys::cublasOperation_t::CUBLAS_OP_T, column_stride as i32)
        }
    }
}

fn multiply(
    server: &mut Server,
    handle: Handle,
    sides: [Side; 3],
    write: Write,
    compute: sys::cublasComputeType_t,
) -> Result<()> {
    // Holding the resources keeps the memory in place until the product is on the stream.
    let held = sides
        .iter()
        .map(|side| server.get_resource(side.buffer.clone(), StreamId::current()))
        .collect::<Result<Vec<_>, _>>()?;
    let pointer = |i: usize| {
        (held[i].resource().ptr + (sides[i].window.offset * sides[i].dtype.size()) as u64)
            as *mut c_void
    };
    let [a, b, out] = &sides;
    let keep = f32::from(write.add);
    // SAFETY: `Window::assert_product` has checked the shapes against the buffers.
    unsafe {
        cublas::gemm_strided_batched_ex(
            handle.0,
            b.layout().0,
            a.layout().0,
            out.window.columns as i32,
            out.window.rows as i32,
            a.window.columns as i32,
            (&raw const write.scale).cast(),
            pointer(1),
            b.data_type(),
            b.layout().1,
            b.window.batch_stride as i64,
            pointer(0),
            a.data_type(),
            a.layout().1,
            a.window.batch_stride as i64,
            (&raw const keep).cast(),
            pointer(2),
            out.data_type(),
            out.layout().1,
            out.window.batch_stride as i64,
            out.window.batches as i32,
            compute,
            sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )?;
    }
    Ok(())
}

impl Cublas {
    /// With `reduced_f32`, f32 products use the tensor cores.
    pub fn new(client: &Client, reduced_f32: bool) -> Result<Self> {
        let server = DeviceHandle::<Server>::new(client.service_id().device);
        let handle = server
            .submit_blocking(start_cublas)
            .map_err(|error| anyhow!("{error:?}"))?
            .context("cannot start cuBLAS")?;
        Ok(Self {
            server,
            handle,
            reduced_f32,
            failure: Arc::default(),
        })
    }

    /// Queues a product, given as its left factor, its right factor and its result.
    pub fn product(&self, product: [(CubeTensor, Window); 3], write: Write) {
        let sides = product.map(|(tensor, window)| Side {
            dtype: tensor.dtype,
            buffer: tensor.handle.binding(),
            window,
        });
        assert_eq!(sides[2].window.column_stride, 1, "results are row-major");
        let compute = if self.reduced_f32 && sides[0].dtype == DType::F32 {
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F
        };
        let (handle, failure) = (self.handle, self.failure.clone());
        self.server.submit(move |server| {
            if let Err(error) = multiply(server, handle, sides, write, compute) {
                failure.get_or_init(|| format!("{error:#}"));
            }
        });
    }

    /// The bytes that the driver has free.
    pub fn free_memory(&self) -> u64 {
        let free = self
            .server
            .submit_blocking(|_| cudarc::driver::result::mem_get_info());
        free.ok()
            .and_then(Result::ok)
            .map_or(0, |(free, _)| free as u64)
    }

    /// The first failure of a queued product, if there was one.
    pub fn check(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |error| Err(crate::backend::device_error(error)))
    }
}
