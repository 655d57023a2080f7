//! The GPU self-test, which compares each kernel and each layout of a cuBLAS matmul with the CPU.
//!
//! The emulated GPU of the test suite cannot reveal a fault in a real driver, in cuBLAS or in the
//! hardware. Comparing whole models would not either: in bf16 a correct gradient differs from f32
//! by 6% after 30 layers.

pub mod decoder;
mod matmul;
mod tensor_ops;

use crate::Backend;
use crate::kernels::{Heads, Matrix};
use crate::parameters::Init;
use crate::rng::RngKey;
use anyhow::{Context, Result, ensure};
use burn::tensor::DType;
use formats::backbone::DecoderConfig;

/// The rows of most inputs, chosen so that the last tile of every kernel is partial.
const ROWS: usize = 301;

const F32_TOLERANCE: f64 = 1e-4;
/// In bf16 a kernel makes a few roundings of 2⁻⁹ each, and f32 matmuls use TF32.
const BF16_TOLERANCE: f64 = 1e-2;

/// The error when a kernel ran but its result is wrong.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error(
        "its result differs from the CPU's by a relative {error:.1e}, where {tolerance:.0e} is allowed"
    )]
    WithCpu { error: f64, tolerance: f64 },
    #[error("two runs on the same input gave different results")]
    BetweenRuns,
}

/// The sizes that a decoder's kernels are compiled for.
#[derive(Clone, Copy, Debug)]
pub struct DecoderShape {
    hidden: usize,
    intermediate: usize,
    heads: Heads,
    qk_norm: bool,
    lora_rank: usize,
}

impl DecoderShape {
    pub fn new(config: &DecoderConfig, lora_rank: usize) -> Self {
        Self {
            hidden: config.hidden_size,
            intermediate: config.intermediate_size,
            heads: Heads {
                queries: config.heads,
                keys: config.kv_heads,
                width: config.head_dim,
            },
            qk_norm: config.qk_norm,
            lora_rank,
        }
    }
}

/// A computation that runs on any backend, from the same inputs on each.
struct Check {
    /// The kernel under test, as CubeCL names it. Any other kernel that the check runs was tested
    /// earlier.
    kernel: String,
    outputs: Box<Computation>,
}

type Computation = dyn Fn(&Backend) -> Vec<Matrix>;

impl Check {
    fn new(kernel: impl Into<String>, outputs: impl Fn(&Backend) -> Vec<Matrix> + 'static) -> Self {
        Self {
            kernel: kernel.into(),
            outputs: Box::new(outputs),
        }
    }

    fn values(&self, backend: &Backend) -> Result<Vec<Vec<f32>>> {
        let outputs = (self.outputs)(backend).into_iter();
        outputs.map(|output| backend.read(output)).collect()
    }

    /// Fails if the GPU's outputs differ from the CPU's, or between two runs.
    fn run(&self, gpu: &Backend, tolerance: f64) -> Result<()> {
        let actual = self.values(gpu)?;
        for (actual, expected) in actual.iter().zip(self.values(&Backend::cpu())?) {
            let error = relative_error(actual, &expected);
            ensure!(error <= tolerance, Mismatch::WithCpu { error, tolerance });
        }
        ensure!(self.values(gpu)? == actual, Mismatch::BetweenRuns);
        Ok(())
    }
}

/// Tests the kernels that every model uses and, given its shape, those of a decoder. Returns the
/// number of comparisons. The error names the first kernel that fails.
pub fn run(gpu: &Backend, decoder: Option<DecoderShape>) -> Result<usize> {
    let f32_checks = tensor_ops::checks();
    let mut mixed_precision_checks = matmul::checks(decoder);
    if let Some(shape) = decoder {
        mixed_precision_checks.extend(decoder::checks(shape));
    }
    let tolerance = if gpu.dtype == DType::BF16 {
        BF16_TOLERANCE
    } else {
        F32_TOLERANCE
    };
    for (checks, tolerance) in [
        (&f32_checks, F32_TOLERANCE),
        (&mixed_precision_checks, tolerance),
    ] {
        for check in checks {
            let failure = || format!("the GPU self-test failed in {}", check.kernel);
            check.run(gpu, tolerance).with_context(failure)?;
        }
    }
    Ok(f32_checks.len() + mixed_precision_checks.len())
}

/// The L2 norm of the difference, divided by the L2 norm of `expected`.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let square = |x: f32| f64::from(x).powi(2);
    let differences: f64 = actual
        .iter()
        .zip(expected)
        .map(|(a, b)| square(a - b))
        .sum();
    (differences / expected.iter().copied().map(square).sum::<f64>()).sqrt()
}

/// An f32 matrix of uniform values in ±`limit` that bf16 represents exactly. The values depend only
/// on `name`.
pub fn random(backend: &Backend, name: &str, shape: [usize; 2], limit: f32) -> Matrix {
    let mut values = Init::Uniform(limit).sample(shape[0] * shape[1], RngKey::new(0).fold_in(name));
    for value in &mut values {
        *value = half::bf16::from_f32(*value).to_f32();
    }
    backend.matrix(values, shape)
}

/// Like [`random`] with a limit of 1, in the type of the decoder's activations.
fn activations(backend: &Backend, name: &str, shape: [usize; 2]) -> Matrix {
    random(backend, name, shape, 1.0).cast(backend.dtype)
}
