//! The low-level kernels, implemented once for the CPU and once in CubeCL.
//!
//! Kernels take and return tensors without autodiff. They compute in f32, whatever the stored type.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod gpu;
mod lora_down;
mod rows;
mod view;

pub use lora_down::LoraDown;
pub use rows::{CsrMatrix, PrefixGroup};
pub use view::{Operand, StridedView};

use burn::tensor::{DType, Tensor};

/// A row-major matrix on the backend's device.
pub type Matrix = Tensor<2>;

/// How a matmul writes its result: BLAS's α and β.
#[derive(Clone, Copy, Debug)]
pub struct WriteMode {
    /// Multiplies the product.
    pub scale: f32,
    /// Whether to add to the output instead of overwriting it.
    pub accumulate: bool,
}

impl WriteMode {
    pub const SET: Self = Self {
        scale: 1.0,
        accumulate: false,
    };
    pub const ADD: Self = Self {
        scale: 1.0,
        accumulate: true,
    };

    pub fn scaled(self, scale: f32) -> Self {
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

/// A dropout mask. A hash of an element's index decides whether it is kept, so no mask is stored.
#[derive(Clone, Copy, Debug)]
pub struct DropoutMask {
    pub key: [u32; 2],
    /// An element is dropped if its 16 random bits are below this.
    pub threshold: u32,
}

impl DropoutMask {
    /// The multipliers of the hash, which the CPU and GPU kernels must share.
    pub const MULTIPLIERS: [u32; 2] = [0x7feb_352d, 0x846c_a68b];

    pub fn new(key: u64, rate: f64) -> Self {
        Self {
            key: [key as u32, (key >> 32) as u32],
            threshold: ((rate * 65536.0).round() as u32).min(65535),
        }
    }

    /// The factor for kept elements, 1 / (1 − rate).
    pub fn scale(&self) -> f32 {
        65536.0 / (65536 - self.threshold) as f32
    }
}

/// The sizes of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// The number of query heads.
    pub queries: usize,
    /// The number of key heads, which is also the number of value heads.
    pub keys: usize,
    /// The dimension of one head.
    pub width: usize,
}

impl Heads {
    /// The width of one token's q, k and v, concatenated.
    pub fn packed_width(&self) -> usize {
        (self.queries + 2 * self.keys) * self.width
    }

    /// The number of query heads that share one key head.
    pub fn queries_per_key(&self) -> usize {
        self.queries / self.keys
    }

    /// The factor of the attention scores, 1 / √width.
    pub fn score_scale(&self) -> f32 {
        (self.width as f32).powf(-0.5)
    }
}

/// The result of attention's forward pass, which the backward pass also reads.
#[derive(Clone, Debug)]
pub struct AttentionOutput {
    /// `[rows, query heads · width]`
    pub output: Matrix,
    /// The logarithm of each softmax's denominator: `[query heads, rows]`, f32.
    pub logsumexp: Matrix,
}

/// Causal attention over one packed batch, including the per-head norm and RoPE before it.
///
/// `qkv` is `[rows, packed width]`. The scale of `norm`, if the model has one, is that of the
/// queries followed by that of the keys.
pub trait PrefixAttention: Send + Sync {
    fn forward(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> AttentionOutput;

    /// The gradient of `qkv`, given `gradient` of the output.
    fn backward(
        &self,
        qkv: &Matrix,
        norm: Option<&RmsNorm>,
        attended: &AttentionOutput,
        gradient: &Matrix,
    ) -> Matrix;
}

/// The flat buffers that one optimiser step updates.
#[derive(Clone, Debug)]
pub struct AdamState {
    pub weights: Matrix,
    /// Adam's first moment.
    pub exp_avg: Matrix,
    /// Adam's second moment.
    pub exp_avg_sq: Matrix,
    /// The exponential moving average of `weights`.
    pub ema: Matrix,
}

/// The scalars of AdamW's step number n, including the bias corrections.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    /// The factor by which the gradient is clipped.
    pub gradient_scale: f32,
    /// 1 − β₁ and 1 − β₂.
    pub one_minus_betas: [f32; 2],
    /// 1 − lr · weight decay.
    pub decay_factor: f32,
    /// lr / (1 − β₁ⁿ).
    pub step_size: f32,
    /// 1 / √(1 − β₂ⁿ).
    pub denominator_scale: f32,
    pub epsilon: f32,
    /// The weight of the old value in the EMA.
    pub ema_decay: f32,
}

/// The operations that a backend must implement.
pub trait Kernels: Send + Sync {
    /// Allocates a matrix. The caller must write every element.
    fn empty(&self, shape: [usize; 2], dtype: DType) -> Matrix;

    /// Writes `a · b` to the view `at` of `out`, which has the operands' type or f32. `out` must
    /// come from [`Self::empty`] or another kernel, and have no clones.
    fn matmul_into(
        &self,
        a: Operand,
        b: Operand,
        out: &mut Matrix,
        at: StridedView,
        write: WriteMode,
    );

    /// Returns `x + delta` and the RMS norm of that sum.
    fn add_rms_norm(&self, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> (Matrix, Matrix);

    /// Returns `residual` plus the gradient of `x`, given `gradient` of its RMS norm.
    fn rms_norm_backward(
        &self,
        x: &Matrix,
        norm: &RmsNorm,
        gradient: &Matrix,
        residual: &Matrix,
    ) -> Matrix;

    /// `silu(gate) * up`, where each row of `gate_up` is the gate followed by the up projection.
    fn swiglu(&self, gate_up: &Matrix) -> Matrix;

    /// The gradient of `gate_up`, given `gradient` of [`Self::swiglu`]'s result.
    fn swiglu_backward(&self, gate_up: &Matrix, gradient: &Matrix) -> Matrix;

    /// Stacks `copies` copies of `x`, each with independent dropout: `[copies · rows, width]`.
    fn dropout(&self, x: &Matrix, copies: usize, mask: DropoutMask) -> Matrix;

    /// The backward pass of [`Self::dropout`]: applies the mask to the stacked `copies`, and adds
    /// each copy to `sum`.
    fn dropout_backward(&self, copies: &Matrix, mask: DropoutMask, sum: Matrix) -> Matrix;

    /// LoRA's down-projection `dropout(input) · Aᵀ` for each adapter: `[adapters · rows, rank]`.
    fn lora_down(&self, adapters: LoraDown) -> Matrix;

    /// Given `gradient` of [`Self::lora_down`]'s result, returns `grad_input` plus the input's
    /// gradient, and writes the gradients of the A matrices to their view of `out`.
    fn lora_down_backward(
        &self,
        adapters: LoraDown,
        gradient: &Matrix,
        grad_input: Matrix,
        out: &mut Matrix,
    ) -> Matrix;

    /// Reads an f32 matrix as `[outer, length, inner]` and sums over `length`: `[outer, inner]`.
    fn sum(&self, x: &Matrix, shape: [usize; 3]) -> Matrix;

    /// Copies the elements of each f32 piece into `out`, starting at the piece's flat offset.
    fn copy_slices(&self, out: Matrix, pieces: &[(usize, Matrix)]) -> Matrix;

    /// The product `sparse · source`, as a matrix of type `dtype`.
    fn sparse_mm(&self, source: &Matrix, sparse: &CsrMatrix, dtype: DType) -> Matrix;

    /// Prepares attention over these groups. `rope_table` has a row for each position: the cosines,
    /// then the sines.
    fn attention(
        &self,
        heads: Heads,
        groups: &[PrefixGroup],
        rope_table: &Matrix,
    ) -> Box<dyn PrefixAttention>;

    /// One AdamW step, followed by the update of the EMA.
    fn adamw(&self, adam: AdamState, gradient: &Matrix, step: AdamStep) -> AdamState;

    /// Tells the allocator the size of the largest buffer to come.
    fn reserve(&self, _bytes: usize) {}

    /// The bytes of device memory that this process can still allocate.
    fn free_memory(&self) -> u64;

    /// The bytes that new matrices can take if the device reports `free` bytes.
    fn usable_memory(&self, free: u64) -> u64 {
        free
    }

    /// Returns the error of an asynchronous operation that burn does not know of. Call this after
    /// reading a result.
    fn check(&self) -> anyhow::Result<()>;

    /// Concatenates the rows of f32 matrices of equal width.
    fn stack(&self, parts: Vec<Matrix>) -> Matrix {
        let width = parts[0].dims()[1];
        let mut rows = 0;
        let pieces = Vec::from_iter(parts.into_iter().map(|part| {
            let first = rows;
            assert_eq!(part.dims()[1], width);
            rows += part.dims()[0];
            (first * width, part)
        }));
        self.copy_slices(self.empty([rows, width], DType::F32), &pieces)
    }

    /// `a · b` as a new matrix of the operands' type.
    fn matmul(&self, a: Operand, b: Operand) -> Matrix {
        let mut out = self.empty([a.view.rows, b.view.columns], a.matrix.dtype());
        let at = StridedView::whole(&out);
        self.matmul_into(a, b, &mut out, at, WriteMode::SET);
        out
    }
}
