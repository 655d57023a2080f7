//! A strided array of numbers in borrowed bytes, as NumPy and PyTorch both store them.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};

/// The maximum number of axes, as in NumPy 1.
pub(crate) const MAX_AXES: usize = 32;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dtype {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

impl Dtype {
    /// The size in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }
}

/// How an array's elements are laid out in its bytes. Strides count elements, not bytes.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub dtype: Dtype,
    pub big_endian: bool,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

/// The number of elements in a shape. Fails if the product of any of its axes would overflow.
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    // Counting empty axes as 1 bounds the product of every subset of the axes.
    let bound = shape
        .iter()
        .try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)));
    bound
        .map(|_| shape.iter().product())
        .with_context(|| format!("the shape {shape:?} is too large"))
}

/// The strides of C order, in which the last axis changes fastest.
pub(crate) fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len())
        .map(|next| shape[next..].iter().product())
        .collect()
}

/// A strided array that is read as float32. Construction checks that every element is within the
/// bytes.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    layout: Layout,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Array<'a> {
    pub(crate) fn new(layout: Layout, bytes: Cow<'a, [u8]>) -> Result<Self> {
        let Layout { shape, strides, .. } = &layout;
        ensure!(
            shape.len() == strides.len(),
            "the shape {shape:?} does not fit the strides {strides:?}"
        );
        let stored = bytes.len() / layout.dtype.size();
        let count = element_count(shape)?;
        let last = || {
            let mut axes = shape.iter().zip(strides);
            axes.try_fold(0_usize, |last, (size, &stride)| {
                last.checked_add((size - 1).checked_mul(stride)?)
            })
        };
        // The count is checked too: with a stride of 0, a few bytes could claim any size.
        ensure!(
            count == 0 || (count <= stored && last().is_some_and(|last| last < stored)),
            "the shape {shape:?} needs more than the {stored} stored numbers"
        );
        Ok(Self { layout, bytes })
    }

    /// An array that owns its values, which are in C order.
    pub fn from_values(shape: Vec<usize>, values: &[f32]) -> Result<Self> {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes());
        Self::from_float_bytes(shape, bytes.collect())
    }

    /// An array that owns its values, which are little-endian float32 in C order.
    pub(crate) fn from_float_bytes(shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        element_count(&shape)?;
        let layout = Layout {
            dtype: Dtype::F32,
            big_endian: false,
            strides: row_major_strides(&shape),
            shape,
        };
        Self::new(layout, bytes.into())
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// All elements in C order.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape().iter().product()];
        self.fill(0, 0, &mut values);
        values
    }

    /// Copies the start of `array[index]` into `out`, in C order.
    pub fn read_entry(&self, index: usize, out: &mut [f32]) {
        self.fill(1, index * self.layout.strides[0], out);
    }

    /// Copies the sub-array that starts at element `offset` and has the axes from `axis` on.
    fn fill(&self, axis: usize, offset: usize, out: &mut [f32]) {
        let Layout { shape, strides, .. } = &self.layout;
        if out.is_empty() {
            return;
        }
        if out.len() == 1 || axis + 1 == shape.len() {
            return self.read_strided(offset, strides.get(axis).copied().unwrap_or(1), out);
        }
        let inner = shape[axis + 1..].iter().product();
        for (index, part) in out.chunks_mut(inner).enumerate() {
            self.fill(axis + 1, offset + index * strides[axis], part);
        }
    }

    /// Fills `out` with every `stride`-th element from the element at `offset`, as `f32`.
    fn read_strided(&self, offset: usize, stride: usize, out: &mut [f32]) {
        let bytes = &self.bytes[offset * self.layout.dtype.size()..];
        let read = StridedRead {
            bytes,
            stride,
            big_endian: self.layout.big_endian,
            out,
        };
        match self.layout.dtype {
            Dtype::F16 => read.decode(|raw| f16::from_le_bytes(raw).to_f32_const()),
            Dtype::Bf16 => read.decode(|raw| bf16::from_le_bytes(raw).to_f32()),
            Dtype::F32 => read.decode(f32::from_le_bytes),
            Dtype::F64 => read.decode(|raw| f64::from_le_bytes(raw) as f32),
            Dtype::I8 => read.decode(|raw| i8::from_le_bytes(raw).into()),
            Dtype::I16 => read.decode(|raw| i16::from_le_bytes(raw).into()),
            Dtype::I32 => read.decode(|raw| i32::from_le_bytes(raw) as f32),
            Dtype::I64 => read.decode(|raw| i64::from_le_bytes(raw) as f32),
            Dtype::U8 => read.decode(|raw| u8::from_le_bytes(raw).into()),
            Dtype::U16 => read.decode(|raw| u16::from_le_bytes(raw).into()),
            Dtype::U32 => read.decode(|raw| u32::from_le_bytes(raw) as f32),
            Dtype::U64 => read.decode(|raw| u64::from_le_bytes(raw) as f32),
        }
    }
}

/// A conversion of evenly spaced elements to float32.
struct StridedRead<'a> {
    bytes: &'a [u8],
    stride: usize,
    big_endian: bool,
    out: &'a mut [f32],
}

impl StridedRead<'_> {
    /// Fills `out`, converting each element's little-endian bytes with `little_endian`.
    fn decode<const SIZE: usize>(self, little_endian: impl Fn([u8; SIZE]) -> f32) {
        let (elements, _) = self.bytes.as_chunks::<SIZE>();
        if self.stride == 1 && !self.big_endian {
            // Contiguous little-endian data has its own loop, which the compiler vectorises.
            for (value, &raw) in self.out.iter_mut().zip(elements) {
                *value = little_endian(raw);
            }
            return;
        }
        for (index, value) in self.out.iter_mut().enumerate() {
            let mut raw = elements[index * self.stride];
            if self.big_endian {
                raw.reverse();
            }
            *value = little_endian(raw);
        }
    }
}
