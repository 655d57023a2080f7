//! Times the fusion model's training steps and validation on random features of MOSI's size, as the
//! PyTorch implementation in `benches/` does.

use crate::evaluation;
use crate::fusion::{Batch, Fusion};
use anyhow::Result;
use cover_protocol::metrics::{mean, quantile};
use cover_protocol::modality::ModalityMask;
use nn::Backend;
use nn::Module;
use nn::kernels::Matrix;
use nn::parameters::Init;
use nn::rng::RngKey;
use nn::training::TrainState;
use serde::Serialize;
use std::sync::LazyLock;
use std::time::Instant;

/// The number of frames of a CMU-MOSI sample.
pub const FRAMES: usize = 50;
/// The widths of CMU-MOSI's text, audio and visual features.
pub const DIMS: [usize; 3] = [768, 5, 20];

/// What a benchmark runs.
#[derive(Clone, Copy, Debug)]
pub struct BenchConfig {
    /// The number of timed steps.
    pub steps: usize,
    /// The number of untimed steps before them.
    pub warmup: usize,
    /// The number of samples to validate; 0 for none.
    pub valid_samples: usize,
    /// Whether to measure the worst case for memory: every sample has all three modalities, and a
    /// checkpoint is being written.
    pub complete: bool,
}

/// A benchmark's results, under the JSON keys of `benches/torch_peer.py`. Step times are medians.
#[derive(Clone, Debug, Serialize)]
pub struct Timings {
    pub step_s: f64,
    pub step_cpu_s: f64,
    pub tokens_per_step: f64,
    /// The floating-point operations in the decoder's frozen matmuls, without attention and LoRA.
    pub operations_per_step: f64,
    pub last_loss: f32,
    /// The least memory that the device had free after a step or a validation.
    #[serde(skip)]
    pub min_free_memory: u64,
    #[serde(flatten)]
    pub validation: Option<Validation>,
}

/// The cost of validation, per sample.
#[derive(Clone, Debug, Serialize)]
pub struct Validation {
    pub valid_s_per_sample: f64,
    pub valid_cpu_s_per_sample: f64,
    pub valid_tokens_per_sample: f64,
}

/// The CPU time and memory that this process has used so far.
pub fn usage() -> libc::rusage {
    // SAFETY: `rusage` is plain numbers, which `getrusage` fills in.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    }
}

/// Waits for the device, and returns the wall-clock seconds and the CPU seconds so far.
pub(crate) fn clocks(backend: &Backend) -> Result<[f64; 2]> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    backend.device.sync()?;
    let libc::rusage {
        ru_utime, ru_stime, ..
    } = usage();
    let cpu = [ru_utime, ru_stime].map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6);
    Ok([START.elapsed().as_secs_f64(), cpu[0] + cpu[1]])
}

/// Runs `operation` until the device has finished it. Returns its result and its cost: wall-clock
/// seconds, CPU seconds, forward tokens and backward tokens.
fn measure<T>(model: &Fusion, operation: impl FnOnce() -> Result<T>) -> Result<(T, [f64; 4])> {
    let meters = || -> Result<[f64; 4]> {
        let [time, cpu] = clocks(&model.backend)?;
        let [forwards, backwards] = model.decoder.token_counts().map(|count| count as f64);
        Ok([time, cpu, forwards, backwards])
    };
    let before = meters()?;
    let result = operation()?;
    let after = meters()?;
    Ok((result, std::array::from_fn(|i| after[i] - before[i])))
}

/// Random features of each modality, on the model's device.
fn random_features(model: &Fusion, samples: usize, rng: RngKey) -> [Matrix; 3] {
    DIMS.map(|width| {
        model.backend.matrix(
            Init::Normal(1.0).sample(
                samples * FRAMES * width,
                rng.fold_in_index("features", width),
            ),
            [samples * FRAMES, width],
        )
    })
}

/// A random batch. Sample i of step s has the mask 1 + (s · B + i) mod 7, and warm-up steps have s
/// < 0.
fn batch(model: &Fusion, step: i64, complete: bool, rng: RngKey) -> Batch {
    let size = model.settings.batch;
    let mask = |i: usize| {
        if complete {
            ModalityMask::TAV
        } else {
            ModalityMask::ALL[1 + (step * size as i64 + i as i64).rem_euclid(7) as usize]
        }
    };
    let labels = |count, purpose| {
        Init::Uniform(0.5)
            .sample(count, rng.fold_in(purpose))
            .iter()
            .map(|label| label + 0.5)
            .collect()
    };
    Batch {
        features: random_features(model, size, rng),
        masks: (0..size).map(mask).collect(),
        labels: labels(size, "labels"),
        unimodal: labels(3 * size, "unimodal"),
        weights: vec![1.0; size],
    }
}

/// Runs the benchmark. A step is the forward pass, the loss, the backward pass, clipping, AdamW and
/// the EMA. Its features are already on the device, dropout is on, and the learning rate and the
/// gate scale are constant.
pub fn run(model: &Fusion, config: BenchConfig) -> Result<Timings> {
    let mut train_state = TrainState::new(model.initial_weights());
    let mut costs = Vec::new();
    let mut last_loss = f32::NAN;
    let mut min_free_memory = u64::MAX;
    // A real training also holds its best weights and, during a checkpoint, Adam's old buffers.
    let copies = if config.complete { 5 } else { 0 };
    let _held = Vec::from_iter((0..copies).map(|_| train_state.adam.weights.zeros_like()));
    for index in 0..config.warmup + config.steps {
        let rng = RngKey::new(0).fold_in_index("step", index);
        let batch = batch(
            model,
            index as i64 - config.warmup as i64,
            config.complete,
            rng,
        );
        let ((next, metrics), cost) = measure(model, || {
            let step = model.step(&train_state.weights(), &batch, 1.0, rng);
            train_state.update(&model.backend, model.optimiser(), step, model.settings.lr)
        })?;
        train_state = next;
        last_loss = metrics.total_loss();
        min_free_memory = min_free_memory.min(model.backend.free_memory());
        if index >= config.warmup {
            costs.push(cost);
        }
    }

    let validate = |sizes: &[usize]| {
        let batches: Vec<_> = sizes
            .iter()
            .map(|&size| random_features(model, size, RngKey::new(1)))
            .collect();
        measure(model, || {
            model.predict(&train_state.ema_weights(), batches.into_iter(), None)
        })
    };
    let samples = config.valid_samples;
    let sizes: Vec<_> = evaluation::batches(samples)
        .map(|batch| batch.len())
        .collect();
    let mut validation = None;
    if let (Some(&first), Some(&last)) = (sizes.first(), sizes.last()) {
        if config.warmup > 0 {
            validate(if first == last {
                &sizes[..1]
            } else {
                &sizes[sizes.len() - 2..]
            })?;
        }
        let [time, cpu, tokens, _] = validate(&sizes)?.1.map(|cost| cost / samples as f64);
        validation = Some(Validation {
            valid_s_per_sample: time,
            valid_cpu_s_per_sample: cpu,
            valid_tokens_per_sample: tokens,
        });
    }
    let column = |i: usize| costs.iter().map(|cost| cost[i]).collect::<Vec<_>>();
    Ok(Timings {
        step_s: quantile(&column(0), 0.5),
        step_cpu_s: quantile(&column(1), 0.5),
        tokens_per_step: mean(column(2)),
        operations_per_step: (mean(column(2)) + mean(column(3)))
            * model.decoder.flops_per_token() as f64,
        last_loss,
        min_free_memory: min_free_memory.min(model.backend.free_memory()),
        validation,
    })
}
