//! Compares each GPU kernel and each layout of a cuBLAS product with the CPU, one at a time.
//!
//! The emulated GPU of the tests cannot show a fault in a real driver, in cuBLAS or in a card. Whole
//! models would not show one either: in bf16 a correct gradient is 6% from f32 after 30 layers.

pub mod decoder;
mod matmul;
mod tensor_ops;

use crate::Backend;
use crate::draws::Draws;
use crate::kernels::{Heads, Matrix};
use crate::parameters::Init;
use anyhow::{Context, Result, ensure};
use burn::tensor::DType;
use formats::backbone::DecoderConfig;

/// The rows of most inputs. The number fills no tile exactly.
const ROWS: usize = 301;

const F32_TOLERANCE: f64 = 1e-4;
/// In bf16 a kernel makes a few roundings of 2⁻⁹ each, and f32 products use TF32.
const BF16_TOLERANCE: f64 = 1e-2;

/// A kernel ran, and its result is wrong.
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

/// A computation that every backend can do, from inputs that are the same on all.
struct Check {
    /// The kernel that it tests, as CubeCL names it. The other kernels that it runs were tested earlier.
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

    fn run(&self, gpu: &Backend, tolerance: f64) -> Result<()> {
        let found = self.values(gpu)?;
        for (found, expected) in found.iter().zip(self.values(&Backend::cpu())?) {
            let error = relative_error(found, &expected);
            ensure!(error <= tolerance, Mismatch::WithCpu { error, tolerance });
        }
        ensure!(self.values(gpu)? == found, Mismatch::BetweenRuns);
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

/// The L2 norm of the difference, over that of `expected`.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let square = |x: f32| f64::from(x).powi(2);
    let differences: f64 = found.iter().zip(expected).map(|(a, b)| square(a - b)).sum();
    (differences / expected.iter().copied().map(square).sum::<f64>()).sqrt()
}

/// An f32 matrix of uniform numbers that bf16 can hold, the same for a name on every device.
pub fn random(backend: &Backend, name: &str, shape: [usize; 2], limit: f32) -> Matrix {
    let mut values = vec![0.0; shape[0] * shape[1]];
    Init::Uniform(limit).fill(&mut values, Draws::new(0).of(name));
    for value in &mut values {
        *value = half::bf16::from_f32(*value).to_f32();
    }
    backend.matrix(values, shape)
}

/// Numbers from −1 to 1, in the type of the decoder's activations.
fn activations(backend: &Backend, name: &str, shape: [usize; 2]) -> Matrix {
    random(backend, name, shape, 1.0).cast(backend.dtype)
}
