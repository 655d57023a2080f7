//! Matrix products: the seam for a vendor's library, and a plain kernel for devices without one.

use super::Gpu;
use crate::kernels::{Window, Write};
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

/// The left factor, the right factor and the result.
pub type Product = [(CubeTensor, Window); 3];

/// What a runtime offers beyond CubeCL.
pub trait Library: Send + Sync {
    fn product(&self, gpu: &Gpu, product: Product, write: Write);

    fn free_memory(&self) -> u64;

    /// Whether to run the kernels that are slow without tensor cores even so, for their values.
    fn is_for_tests(&self) -> bool {
        false
    }

    /// The first failure of a queued product, if there was one.
    fn check(&self) -> anyhow::Result<()>;
}

/// One thread for each element of a product. It lets the other kernels be tested on any device.
pub struct Portable;

#[derive(CubeLaunch, CubeType)]
struct Strides {
    offset: usize,
    batch: usize,
    row: usize,
    column: usize,
}

#[cube]
impl Strides {
    fn at(&self, batch: usize, row: usize, column: usize) -> usize {
        self.offset + batch * self.batch + row * self.row + column * self.column
    }
}

#[derive(CubeLaunch, CubeType)]
struct Problem {
    left: Strides,
    right: Strides,
    out: Strides,
    batches: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    scale: f32,
}

#[cube(launch)]
fn multiply<I: Float, O: Float>(
    a: &[I],
    b: &[I],
    out: &mut [O],
    problem: &Problem,
    #[comptime] add: bool,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    let column = ABSOLUTE_POS % problem.columns;
    let row = ABSOLUTE_POS / problem.columns % problem.rows;
    let batch = ABSOLUTE_POS / problem.columns / problem.rows;
    if batch < problem.batches {
        let mut total = 0.0f32;
        for k in 0..problem.depth {
            total += f32::cast_from(a[problem.left.at(batch, row, k)])
                * f32::cast_from(b[problem.right.at(batch, k, column)]);
        }
        let at = problem.out.at(batch, row, column);
        total *= problem.scale;
        if add {
            total += f32::cast_from(out[at]);
        }
        out[at] = O::cast_from(total);
    }
}

impl Library for Portable {
    fn product(&self, gpu: &Gpu, [(a, left), (b, right), (out, at)]: Product, write: Write) {
        let strides = |window: Window| {
            StridesLaunch::new(
                window.offset,
                window.batch_stride,
                window.row_stride,
                window.column_stride,
            )
        };
        let problem = ProblemLaunch::new(
            strides(left),
            strides(right),
            strides(at),
            at.batches,
            at.rows,
            at.columns,
            left.columns,
            write.scale,
        );
        let (count, dim) = gpu.grid(at.batches * at.rows * at.columns);
        let dtypes = [a.dtype, out.dtype].map(dtype_to_storage_type);
        multiply::launch(
            &gpu.client,
            count,
            dim,
            a.into_buffer_arg(),
            b.into_buffer_arg(),
            out.into_buffer_arg(),
            problem,
            write.add,
            dtypes,
        );
    }

    fn is_for_tests(&self) -> bool {
        true
    }

    /// Unknown, so nothing is recomputed unless that is asked for.
    fn free_memory(&self) -> u64 {
        u64::MAX
    }

    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}
