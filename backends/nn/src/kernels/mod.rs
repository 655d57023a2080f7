//! The handful of operations that the decoder is written over, once for the CPU and once in CubeCL.
//!
//! They take and return tensors without autodiff. Whatever the stored type, they compute in f32.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod gpu;
mod narrow;
mod rows;
mod window;

pub use narrow::Narrowing;
pub use rows::{Group, RowMix};
pub use window::{Operand, Window};

use burn::tensor::{DType, Tensor};

/// A row-major matrix on the backend's device.
pub type Matrix = Tensor<2>;

/// How a product is written to its place.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub scale: f32,
    /// Add to what is there instead of replacing it.
    pub add: bool,
}

impl Write {
    pub const SET: Self = Self {
        scale: 1.0,
        add: false,
    };
    pub const ADD: Self = Self {
        scale: 1.0,
        add: true,
    };

    pub fn times(self, scale: f32) -> Self {
        Self { scale, ..self }
    }
}

/// The scale and ε of an RMS norm.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// `[1, width]`
    pub scale: Matrix,
    pub epsilon: f32,
}

/// One dropout mask. It is a function of the element's index, so it is never stored.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    pub key: [u32; 2],
    /// An element is dropped if its 16 random bits are below this.
    pub threshold: u32,
}

impl Mask {
    /// The multipliers of the hash, which both kinds of kernel must share.
    pub const MULTIPLIERS: [u32; 2] = [0x7feb_352d, 0x846c_a68b];

    pub fn new(key: u64, rate: f64) -> Self {
        Self {
            key: [key as u32, (key >> 32) as u32],
            threshold: ((rate * 65536.0).round() as u32).min(65535),
        }
    }

    /// What the kept elements are multiplied by.
    pub fn scale(&self) -> f32 {
        65536.0 / (65536 - self.threshold) as f32
    }
}

/// The sizes of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
}

impl Heads {
    /// The width of q, k and v side by side.
    pub fn packed_width(&self) -> usize {
        (self.queries + 2 * self.keys) * self.width
    }

    /// Query heads for each key head.
    pub fn sharing(&self) -> usize {
        self.queries / self.keys
    }

    pub fn score_scale(&self) -> f32 {
        (self.width as f32).powf(-0.5)
    }
}

/// What the backward pass of attention needs besides its input.
#[derive(Clone, Debug)]
pub struct Attended {
    /// `[rows, query heads · width]`
    pub output: Matrix,
    /// The logarithm of each softmax's denominator: `[query heads, rows]`, f32.
    pub log_sums: Matrix,
}

/// Causal attention over one packing of rows, with the head norm and rotation in front of it.
///
/// `norm`, where the model has one, holds the scale of the queries and then that of the keys.
pub trait Attention: Send + Sync {
    fn forward(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> Attended;

    /// The gradient of `qkv`.
    fn backward(
        &self,
        qkv: &Matrix,
        norm: Option<&RmsNorm>,
        attended: &Attended,
        gradient: &Matrix,
    ) -> Matrix;
}

/// The flat buffers that one optimiser step rewrites.
#[derive(Clone, Debug)]
pub struct Moments {
    pub weights: Matrix,
    pub mean: Matrix,
    pub square: Matrix,
    /// The running average of the weights.
    pub average: Matrix,
}

/// The numbers of one AdamW step, with the bias corrections worked in.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    pub gradient_scale: f32,
    /// 1 − β₁ and 1 − β₂.
    pub rates: [f32; 2],
    /// 1 − lr · weight decay.
    pub shrink: f32,
    /// lr / (1 − β₁ⁿ).
    pub step: f32,
    /// 1 / √(1 − β₂ⁿ).
    pub root_scale: f32,
    pub epsilon: f32,
    /// The share of the old average that is kept.
    pub average_keep: f32,
}

pub trait Kernels: Send + Sync {
    /// A matrix whose every element is about to be written.
    fn empty(&self, shape: [usize; 2], dtype: DType) -> Matrix;

    /// Writes `a · b` to a window of `out`, which is of the operands' type or f32. It must come
    /// from [`Self::empty`] or another kernel, and have no clones.
    fn product_into(&self, a: Operand, b: Operand, out: &mut Matrix, at: Window, write: Write);

    /// `x + delta` and its norm.
    fn add_norm(&self, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> (Matrix, Matrix);

    /// `residual` plus the gradient of `x`, given that of its norm.
    fn norm_backward(
        &self,
        x: &Matrix,
        norm: &RmsNorm,
        gradient: &Matrix,
        residual: &Matrix,
    ) -> Matrix;

    /// `silu(gate) * up`, from the two side by side.
    fn swiglu(&self, gate_up: &Matrix) -> Matrix;

    fn swiglu_backward(&self, gate_up: &Matrix, gradient: &Matrix) -> Matrix;

    /// `copies` of `x` one below the other, each with its own part of the mask.
    fn dropout(&self, x: &Matrix, copies: usize, mask: Mask) -> Matrix;

    /// `sum` plus each of `copies` after its dropout: the backward pass of [`Self::dropout`].
    fn add_dropped(&self, copies: &Matrix, mask: Mask, sum: Matrix) -> Matrix;

    /// The input, after dropout, through each A: a block of rows for each.
    fn narrow(&self, adapters: Narrowing) -> Matrix;

    /// Given the gradient of [`Self::narrow`], returns `below` plus that of the input, and writes
    /// that of the A's to their window of `out`.
    fn narrow_backward(
        &self,
        adapters: Narrowing,
        gradient: &Matrix,
        below: Matrix,
        out: &mut Matrix,
    ) -> Matrix;

    /// The sums of an f32 matrix, read as `[outer, length, inner]`, over `length`.
    fn sum(&self, x: &Matrix, shape: [usize; 3]) -> Matrix;

    /// `out` with each f32 piece's elements in place of its own, from that piece's offset.
    fn place(&self, out: Matrix, pieces: &[(usize, Matrix)]) -> Matrix;

    fn mix_rows(&self, source: &Matrix, mix: &RowMix, dtype: DType) -> Matrix;

    /// `rotations` has a row for each position: the cosines, then the sines.
    fn attention(&self, heads: Heads, groups: &[Group], rotations: &Matrix) -> Box<dyn Attention>;

    fn adamw(&self, moments: Moments, gradient: &Matrix, step: AdamStep) -> Moments;

    /// Announces that no buffer will be larger than this.
    fn expect_buffers(&self, _bytes: usize) {}

    /// The bytes that this job may still take.
    fn free_memory(&self) -> u64;

    /// What new matrices can fill if the device has `free` bytes left.
    fn room(&self, free: u64) -> u64 {
        free
    }

    /// Reports a failure that the device did not report itself. Call it after reading a result.
    fn check(&self) -> anyhow::Result<()>;

    /// f32 matrices of one width, one below the other.
    fn stack(&self, parts: Vec<Matrix>) -> Matrix {
        let (width, mut rows) = (parts[0].dims()[1], 0);
        let pieces = Vec::from_iter(parts.into_iter().map(|part| {
            let first = rows;
            assert_eq!(part.dims()[1], width);
            rows += part.dims()[0];
            (first * width, part)
        }));
        self.place(self.empty([rows, width], DType::F32), &pieces)
    }

    /// `a · b` as a new matrix of the operands' type.
    fn product(&self, a: Operand, b: Operand) -> Matrix {
        let mut out = self.empty([a.window.rows, b.window.columns], a.matrix.dtype());
        let at = Window::of(&out);
        self.product_into(a, b, &mut out, at, Write::SET);
        out
    }
}
