//! The cuBLAS API.

use std::ffi::c_int;

use anyhow::{Context, Result, bail, ensure};

use super::{SUCCESS, c_functions, output, with_device};
use crate::counters::Work;
use crate::gemm::{DataType, Gemm, Matrices};
use crate::settings::SETTINGS;

const COMPUTE_32F: c_int = 68;
const COMPUTE_32F_FAST_TF32: c_int = 77;

struct Handle {
    stream: usize,
}

/// One operand, from its `cublasOperation_t`, `cudaDataType` and distances.
fn matrices(
    operation: c_int,
    address: u64,
    data_type: c_int,
    leading_dimension: c_int,
    batch_stride: i64,
) -> Result<Matrices> {
    ensure!(
        matches!(operation, 0 | 1),
        "the operation {operation} is not implemented"
    );
    Ok(Matrices {
        address,
        data_type: match data_type {
            0 => DataType::F32,
            14 => DataType::Bf16,
            other => bail!("the data type {other} is not implemented"),
        },
        transposed: operation == 1,
        leading_dimension: leading_dimension.try_into()?,
        batch_stride: batch_stride.try_into()?,
    })
}

c_functions! {
    fn cublasGetProperty(property: c_int, value: *mut u32) {
        let (major, minor) = SETTINGS.driver_version();
        output(value, [major, minor, 0][property as usize])
    }
    fn cublasCreate_v2(handle: *mut *mut Handle) {
        output(handle, Box::leak(Box::new(Handle { stream: 0 })))
    }
    fn cublasSetStream_v2(handle: &mut Handle, stream: usize) {
        handle.stream = stream;
        SUCCESS
    }
    fn cublasSetMathMode(_: &Handle, _: c_int) { SUCCESS }
    fn cublasGemmStridedBatchedEx(
        handle: &Handle,
        a_operation: c_int, b_operation: c_int,
        m: c_int, n: c_int, k: c_int,
        alpha: &f32,
        a: u64, a_type: c_int, lda: c_int, a_stride: i64,
        b: u64, b_type: c_int, ldb: c_int, b_stride: i64,
        beta: &f32,
        c: u64, c_type: c_int, ldc: c_int, c_stride: i64,
        batches: c_int,
        compute_type: c_int,
        _: c_int,
    ) {
        with_device(|device| {
            ensure!(
                matches!(compute_type, COMPUTE_32F | COMPUTE_32F_FAST_TF32),
                "cuBLAS: the compute type {compute_type} is not implemented"
            );
            let mut gemm = Gemm {
                m: m.try_into()?,
                n: n.try_into()?,
                k: k.try_into()?,
                batches: batches.try_into()?,
                alpha: *alpha,
                beta: *beta,
                a: matrices(a_operation, a, a_type, lda, a_stride)?,
                b: matrices(b_operation, b, b_type, ldb, b_stride)?,
                c: matrices(0, c, c_type, ldc, c_stride)?,
                tf32: compute_type == COMPUTE_32F_FAST_TF32,
            };
            device.launch_on(handle.stream)?;
            gemm.check(&mut device.memory).with_context(|| format!("cuBLAS: {gemm:?}"))?;
            if SETTINGS.is_faulty(&gemm.name()) {
                gemm.alpha *= 1.1;
            }
            if !SETTINGS.count_only {
                gemm.execute(&mut device.memory)?;
            }
            let work = Work { launches: 1, gemm_flops: gemm.flops(), ..Work::default() };
            device.counters.add(&gemm.name(), work);
            Ok(SUCCESS)
        })
    }
}
