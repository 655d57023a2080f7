//! Times training steps and a validation on random features of MOSI's size, as the PyTorch peer in
//! `benches/` does.

use crate::fusion::{Batch, EVALUATION_BATCH, Fusion};
use anyhow::Result;
use cover_protocol::metrics::{mean, quantile};
use cover_protocol::pattern::Key;
use nn::Backend;
use nn::Module;
use nn::draws::Draws;
use nn::kernels::Matrix;
use nn::parameters::Init;
use nn::training::Learner;
use serde::Serialize;
use std::sync::LazyLock;
use std::time::Instant;

/// The frames and feature widths of CMU-MOSI.
pub const FRAMES: usize = 50;
pub const DIMS: [usize; 3] = [768, 5, 20];

/// How much to time.
#[derive(Clone, Copy, Debug)]
pub struct BenchConfig {
    pub steps: usize,
    /// Untimed steps before them.
    pub warmup: usize,
    pub valid_samples: usize,
    /// CoVeR's worst case for memory: every sample has all three modalities, and a checkpoint is
    /// being written.
    pub complete: bool,
}

/// Step times are medians. The names are the peer's.
#[derive(Clone, Debug, Serialize)]
pub struct Timings {
    pub step_s: f64,
    pub step_cpu_s: f64,
    pub tokens_per_step: f64,
    /// In the decoder's frozen matrices; attention and LoRA come on top.
    pub operations_per_step: f64,
    pub last_loss: f32,
    /// The least memory that the device had free after a step or a validation.
    #[serde(skip)]
    pub min_free_memory: u64,
    #[serde(flatten)]
    pub validation: Option<Validation>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Validation {
    pub valid_s_per_sample: f64,
    pub valid_cpu_s_per_sample: f64,
    pub valid_tokens_per_sample: f64,
}

/// What this process has used so far.
pub fn usage() -> libc::rusage {
    // SAFETY: `rusage` is plain numbers, which `getrusage` fills in.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    }
}

/// The seconds on the clock and on the CPU, once the device has done its work.
pub(crate) fn clocks(backend: &Backend) -> Result<[f64; 2]> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    backend.device.sync()?;
    let libc::rusage {
        ru_utime, ru_stime, ..
    } = usage();
    let cpu = [ru_utime, ru_stime].map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6);
    Ok([START.elapsed().as_secs_f64(), cpu[0] + cpu[1]])
}

/// Runs `work` to its end on the device. Returns its result, seconds, CPU seconds, and the tokens
/// that went forwards and backwards.
fn measure<T>(model: &Fusion, work: impl FnOnce() -> Result<T>) -> Result<(T, [f64; 4])> {
    let meters = || -> Result<[f64; 4]> {
        let [time, cpu] = clocks(&model.backend)?;
        let [forwards, backwards] = model.decoder.tokens().map(|count| count as f64);
        Ok([time, cpu, forwards, backwards])
    };
    let (before, result, after) = (meters()?, work()?, meters()?);
    Ok((result, std::array::from_fn(|i| after[i] - before[i])))
}

fn random(length: usize, init: Init, draws: Draws) -> Vec<f32> {
    let mut values = vec![0.0; length];
    init.fill(&mut values, draws);
    values
}

fn features(model: &Fusion, samples: usize, draws: Draws) -> [Matrix; 3] {
    DIMS.map(|width| {
        model.backend.matrix(
            random(
                samples * FRAMES * width,
                Init::Normal(1.0),
                draws.nth("features", width),
            ),
            [samples * FRAMES, width],
        )
    })
}

/// Sample i of step s has the key 1 + (s · B + i) mod 7. Warm-up steps have s < 0.
fn batch(model: &Fusion, step: i64, complete: bool, draws: Draws) -> Batch {
    let size = model.settings.batch;
    let key = |i: usize| {
        if complete {
            Key::TAV
        } else {
            Key::ALL[1 + (step * size as i64 + i as i64).rem_euclid(7) as usize]
        }
    };
    let labels = |count, purpose| {
        random(count, Init::Uniform(0.5), draws.of(purpose))
            .iter()
            .map(|label| label + 0.5)
            .collect()
    };
    Batch {
        features: features(model, size, draws),
        keys: (0..size).map(key).collect(),
        labels: labels(size, "labels"),
        unimodal: labels(3 * size, "unimodal"),
        weights: vec![1.0; size],
    }
}

/// A step is forward, loss, backward, clipping, AdamW and averaging, on features that are already
/// on the device, with dropout, a constant learning rate and gate scale 1.
pub fn run(model: &Fusion, work: BenchConfig) -> Result<Timings> {
    let (mut learner, mut costs, mut last_loss) =
        (Learner::new(model.initial_weights()), Vec::new(), f32::NAN);
    let mut min_free_memory = u64::MAX;
    // A training also holds its best weights and, while it writes a checkpoint, the old moments.
    let copies = if work.complete { 5 } else { 0 };
    let _held = Vec::from_iter((0..copies).map(|_| learner.moments.weights.zeros_like()));
    for index in 0..work.warmup + work.steps {
        let draws = Draws::new(0).nth("step", index);
        let batch = batch(
            model,
            index as i64 - work.warmup as i64,
            work.complete,
            draws,
        );
        let ((next, measured), cost) = measure(model, || {
            let step = model.step(&learner.live(), &batch, 1.0, draws);
            learner.update(&model.backend, model.optimiser(), step, model.settings.lr)
        })?;
        (learner, last_loss) = (next, measured.parts.last().expect("the total").1);
        min_free_memory = min_free_memory.min(model.backend.free_memory());
        costs.extend((index >= work.warmup).then_some(cost));
    }

    let validate = |sizes: &[usize]| {
        let batches: Vec<_> = sizes
            .iter()
            .map(|&size| features(model, size, Draws::new(1)))
            .collect();
        measure(model, || {
            model.predict(&learner.averaged(), batches.into_iter(), None)
        })
    };
    let samples = work.valid_samples;
    let sizes: Vec<_> = (0..samples)
        .step_by(EVALUATION_BATCH)
        .map(|start| EVALUATION_BATCH.min(samples - start))
        .collect();
    let mut validation = None;
    if let (Some(&first), Some(&last)) = (sizes.first(), sizes.last()) {
        if work.warmup > 0 {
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
            * model.decoder.operations_per_token() as f64,
        last_loss,
        min_free_memory: min_free_memory.min(model.backend.free_memory()),
        validation,
    })
}
