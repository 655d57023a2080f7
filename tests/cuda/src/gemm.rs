//! cuBLAS's strided, batched matrix product: the checks on its arguments, and its arithmetic.

use anyhow::{Context, Result, ensure};
use half::bf16;

use crate::memory::GlobalMemory;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    Bf16,
    F32,
}

impl DataType {
    fn size(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }

    fn write(self, value: f32, bytes: &mut [u8]) {
        match self {
            Self::Bf16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Self::F32 => bytes.copy_from_slice(&value.to_le_bytes()),
        }
    }
}

/// A batch of column-major matrices. Distances are in elements.
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    pub address: u64,
    pub data_type: DataType,
    /// Whether the product uses the transpose of what is stored.
    pub transposed: bool,
    pub leading_dimension: usize,
    pub batch_stride: usize,
}

impl Matrices {
    /// The stored rows and columns of an operand that has `shape` in the product.
    fn stored_shape(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        if self.transposed {
            [columns, rows]
        } else {
            [rows, columns]
        }
    }

    /// The bytes of one stored column of the matrix at index `batch`.
    fn column<'a>(
        &self,
        memory: &'a mut GlobalMemory,
        batch: usize,
        column: usize,
        rows: usize,
    ) -> Result<&'a mut [u8]> {
        let size = self.data_type.size();
        let offset = batch * self.batch_stride + column * self.leading_dimension;
        memory.bytes(self.address + (offset * size) as u64, rows * size)
    }

    /// Checks the leading dimension and the alignment, and that the last column is allocated.
    fn check(&self, memory: &mut GlobalMemory, shape: [usize; 2], batches: usize) -> Result<()> {
        let [rows, columns] = self.stored_shape(shape);
        ensure!(
            self.leading_dimension >= rows,
            "the leading dimension {} is less than the {rows} rows",
            self.leading_dimension
        );
        ensure!(
            self.address.is_multiple_of(self.data_type.size() as u64),
            "misaligned access: the address is inside an element"
        );
        self.column(memory, batches - 1, columns - 1, rows)?;
        Ok(())
    }

    /// One matrix in f32, with its row and column strides in the product.
    fn load(
        &self,
        memory: &mut GlobalMemory,
        shape: [usize; 2],
        batch: usize,
    ) -> Result<(Vec<f32>, [isize; 2])> {
        let [rows, columns] = self.stored_shape(shape);
        let mut values = Vec::with_capacity(rows * columns);
        for column in 0..columns {
            let elements = self
                .column(memory, batch, column, rows)?
                .chunks_exact(self.data_type.size());
            values.extend(elements.map(|bytes| self.data_type.read(bytes)));
        }
        let stride = rows as isize;
        Ok((
            values,
            if self.transposed {
                [stride, 1]
            } else {
                [1, stride]
            },
        ))
    }
}

/// `c = alpha · a · b + beta · c`, where `a` is m×k and `b` is k×n.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batches: usize,
    pub alpha: f32,
    pub beta: f32,
    pub a: Matrices,
    pub b: Matrices,
    pub c: Matrices,
    /// Whether f32 inputs are rounded to TF32.
    pub tf32: bool,
}

/// Rounds to TF32's 10 bits of mantissa.
fn round_to_tf32(value: f32) -> f32 {
    if value.is_finite() {
        f32::from_bits((value.to_bits() + 0x1000) & !0x1fff)
    } else {
        value
    }
}

impl Gemm {
    /// The name in the profile, such as `cublas_gemm_tn`.
    pub fn name(&self) -> String {
        let letter = |operand: Matrices| if operand.transposed { 't' } else { 'n' };
        format!("cublas_gemm_{}{}", letter(self.a), letter(self.b))
    }

    pub fn flops(&self) -> u64 {
        (2 * self.m * self.n * self.k * self.batches) as u64
    }

    /// Fails where cuBLAS would refuse the call, or its result would be undefined.
    pub fn check(&self, memory: &mut GlobalMemory) -> Result<()> {
        let Self {
            m, n, k, a, b, c, ..
        } = *self;
        ensure!(self.flops() > 0, "an empty product is not implemented");
        ensure!(
            a.data_type == b.data_type
                && (c.data_type == a.data_type || c.data_type == DataType::F32),
            "cuBLAS has no product of {:?} and {:?} that gives {:?}",
            a.data_type,
            b.data_type,
            c.data_type
        );
        for (name, operand, shape) in [("A", a, [m, k]), ("B", b, [k, n]), ("C", c, [m, n])] {
            operand.check(memory, shape, self.batches).context(name)?;
        }
        let consecutive = c.batch_stride >= (n - 1) * c.leading_dimension + m;
        let interleaved =
            c.batch_stride >= m && (self.batches - 1) * c.batch_stride + m <= c.leading_dimension;
        ensure!(
            self.batches == 1 || consecutive || interleaved,
            "the results of the batch overlap"
        );
        Ok(())
    }

    /// Computes a product that has passed [`Self::check`].
    pub fn execute(&self, memory: &mut GlobalMemory) -> Result<()> {
        let Self { m, n, k, c, .. } = *self;
        let mut product = vec![0.0; m * n];
        for batch in 0..self.batches {
            let (mut a, a_strides) = self.a.load(memory, [m, k], batch)?;
            let (mut b, b_strides) = self.b.load(memory, [k, n], batch)?;
            if self.tf32 {
                for value in a.iter_mut().chain(&mut b) {
                    *value = round_to_tf32(*value);
                }
            }
            // SAFETY: the three vectors are dense matrices of these shapes and strides.
            unsafe {
                matrixmultiply::sgemm(
                    m,
                    k,
                    n,
                    self.alpha,
                    a.as_ptr(),
                    a_strides[0],
                    a_strides[1],
                    b.as_ptr(),
                    b_strides[0],
                    b_strides[1],
                    0.0,
                    product.as_mut_ptr(),
                    1,
                    m as isize,
                );
            }
            for (column, values) in product.chunks(m).enumerate() {
                let elements = c
                    .column(memory, batch, column, m)?
                    .chunks_exact_mut(c.data_type.size());
                for (bytes, &value) in elements.zip(values) {
                    // With a beta of 0, C is not read, and may hold NaNs.
                    let kept = if self.beta == 0.0 {
                        0.0
                    } else {
                        self.beta * c.data_type.read(bytes)
                    };
                    c.data_type.write(value + kept, bytes);
                }
            }
        }
        Ok(())
    }
}
