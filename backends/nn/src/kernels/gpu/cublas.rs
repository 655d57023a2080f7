//! Matmuls by cuBLAS, on CubeCL's own stream.

use crate::kernels::{StridedView, WriteMode};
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

/// A cuBLAS handle.
#[derive(Clone, Copy)]
struct Handle(sys::cublasHandle_t);

// SAFETY: the handle is only ever used on CubeCL's device thread.
unsafe impl Send for Handle {}
unsafe impl Sync for Handle {}

/// Creates a cuBLAS handle on CubeCL's stream. CubeCL keeps the stream private and shows it only in
/// its `Debug` output, which is one reason why Cargo.toml pins the exact version.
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
        // Without this, the partial sums of a split reduction would be rounded to bf16.
        sys::cublasSetMathMode(
            handle,
            sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
        )
        .result()?;
    }
    Ok(Handle(handle))
}

/// Queues cuBLAS calls on CubeCL's device thread, in order with the kernels.
pub struct Cublas {
    server: DeviceHandle<Server>,
    handle: Handle,
    /// Whether f32 matmuls may round their inputs to TF32, which is still finer than bf16.
    allow_tf32: bool,
    /// The first error of a queued matmul, kept until [`Self::check`] is called.
    failure: Arc<OnceLock<String>>,
}

/// An input or the output of a matmul. cuBLAS is column-major, so it computes outᵀ = bᵀ · aᵀ.
struct GemmOperand {
    buffer: BufferBinding,
    dtype: DType,
    view: StridedView,
}

impl GemmOperand {
    /// The operand's element type, as cuBLAS names it.
    fn data_type(&self) -> sys::cudaDataType {
        if self.dtype == DType::BF16 {
            sys::cudaDataType::CUDA_R_16BF
        } else {
            sys::cudaDataType::CUDA_R_32F
        }
    }

    /// The transposition flag and the leading dimension.
    fn layout(&self) -> (sys::cublasOperation_t, i32) {
        let StridedView {
            columns,
            row_stride,
            column_stride,
            ..
        } = self.view;
        if column_stride == 1 && row_stride >= columns {
            (sys::cublasOperation_t::CUBLAS_OP_N, row_stride as i32)
        } else {
            (sys::cublasOperation_t::CUBLAS_OP_T, column_stride as i32)
        }
    }
}

/// Calls cuBLAS on the device thread, for the operands `[a, b, out]`.
fn run_gemm(
    server: &mut Server,
    handle: Handle,
    operands: [GemmOperand; 3],
    write: WriteMode,
    compute: sys::cublasComputeType_t,
) -> Result<()> {
    // Holding the resources keeps the memory in place until the matmul is on the stream.
    let held = operands
        .iter()
        .map(|operand| server.get_resource(operand.buffer.clone(), StreamId::current()))
        .collect::<Result<Vec<_>, _>>()?;
    let pointer = |i: usize| {
        (held[i].resource().ptr + (operands[i].view.offset * operands[i].dtype.size()) as u64)
            as *mut c_void
    };
    let [a, b, out] = &operands;
    let beta = f32::from(write.accumulate);
    // SAFETY: `StridedView::assert_matmul` has checked the shapes against the buffers.
    unsafe {
        cublas::gemm_strided_batched_ex(
            handle.0,
            b.layout().0,
            a.layout().0,
            out.view.columns as i32,
            out.view.rows as i32,
            a.view.columns as i32,
            (&raw const write.scale).cast(),
            pointer(1),
            b.data_type(),
            b.layout().1,
            b.view.batch_stride as i64,
            pointer(0),
            a.data_type(),
            a.layout().1,
            a.view.batch_stride as i64,
            (&raw const beta).cast(),
            pointer(2),
            out.data_type(),
            out.layout().1,
            out.view.batch_stride as i64,
            out.view.batches as i32,
            compute,
            sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )?;
    }
    Ok(())
}

impl Cublas {
    /// With `allow_tf32`, f32 matmuls use the tensor cores.
    pub fn new(client: &Client, allow_tf32: bool) -> Result<Self> {
        let server = DeviceHandle::<Server>::new(client.service_id().device);
        let handle = server
            .submit_blocking(start_cublas)
            .map_err(|error| anyhow!("{error:?}"))?
            .context("cannot start cuBLAS")?;
        Ok(Self {
            server,
            handle,
            allow_tf32,
            failure: Arc::default(),
        })
    }

    /// Queues `out = a · b`, for the operands `[a, b, out]`.
    pub fn matmul(&self, operands: [(CubeTensor, StridedView); 3], write: WriteMode) {
        let operands = operands.map(|(tensor, view)| GemmOperand {
            dtype: tensor.dtype,
            buffer: tensor.handle.binding(),
            view,
        });
        assert_eq!(operands[2].view.column_stride, 1, "results are row-major");
        let compute = if self.allow_tf32 && operands[0].dtype == DType::F32 {
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F
        };
        let handle = self.handle;
        let failure = self.failure.clone();
        self.server.submit(move |server| {
            if let Err(error) = run_gemm(server, handle, operands, write, compute) {
                failure.get_or_init(|| format!("{error:#}"));
            }
        });
    }

    /// The bytes that the driver reports as free.
    pub fn free_memory(&self) -> u64 {
        let free = self
            .server
            .submit_blocking(|_| cudarc::driver::result::mem_get_info());
        free.ok()
            .and_then(Result::ok)
            .map_or(0, |(free, _)| free as u64)
    }

    /// Fails if a queued matmul has failed.
    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(error) => Err(crate::backend::device_error(error)),
            None => Ok(()),
        }
    }
}
