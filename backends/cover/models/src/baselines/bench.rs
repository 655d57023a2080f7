//! Times a baseline's training steps and its validation on random features of MOSI's size.

use super::{Batch, Model};
use crate::bench::{BenchConfig, clocks};
use crate::evaluation;
use anyhow::Result;
use cover_protocol::corpus::SplitName;
use cover_protocol::metrics::quantile;
use cover_protocol::modality::ModalityMask;
use nn::Module;
use nn::parameters::Init;
use nn::rng::RngKey;
use nn::training::{Optimiser, TrainState};
use serde::Serialize;

/// A benchmark's results. Step times are medians.
#[derive(Clone, Debug, Serialize)]
pub struct Timings {
    pub batch: usize,
    pub step_s: f64,
    pub step_cpu_s: f64,
    pub last_loss: f32,
    pub valid_s_per_sample: Option<f64>,
    pub valid_cpu_s_per_sample: Option<f64>,
    /// The least memory that the device had free after a step or the validation.
    #[serde(skip)]
    pub min_free_memory: u64,
}

/// A random batch. Unless `complete`, the rows cycle through the seven masks, across steps too.
fn batch(model: &Model, size: usize, step: usize, complete: bool) -> Batch {
    let spec = &model.spec;
    let rng = RngKey::new(0).fold_in_index("batch", step);
    let features = |row| {
        spec.dims.map(|width| {
            Init::Normal(1.0).sample(
                spec.frames * width,
                rng.fold_in_index("row", row).fold_in_index("width", width),
            )
        })
    };
    let mask = |row| ModalityMask::PATTERNS[if complete { 0 } else { (step * size + row) % 7 }];
    Batch {
        frames: spec.frames,
        features: (0..size).map(features).collect(),
        masks: (0..size).map(mask).collect(),
        labels: Init::Uniform(spec.label_limit).sample(size, rng),
        splits: vec![SplitName::Valid; size],
        samples: (0..size).collect(),
        // TFR-Net's first epoch leaves its generator out.
        epoch: 1,
    }
}

/// Runs the benchmark. A step is one batch of the last stage, from the features on the host to the
/// end of the optimiser step, which here follows every batch even if the method accumulates
/// gradients.
pub fn run(model: &Model, config: BenchConfig) -> Result<Timings> {
    let backend = &model.backend;
    let last = model.stages.len() - 1;
    let stage = &model.stages[last];
    let mut train_state = TrainState::new(model.initial_weights());
    let mut wall_seconds = Vec::new();
    let mut cpu_seconds = Vec::new();
    let mut last_loss = f32::NAN;
    let mut min_free_memory = u64::MAX;
    for index in 0..config.warmup + config.steps {
        let batch = batch(model, stage.batch, index, config.complete);
        let before = clocks(backend)?;
        let step = model.step(
            &train_state.weights(),
            last,
            &batch,
            RngKey::new(0).fold_in_index("step", index),
        );
        let optimiser = Optimiser {
            updates: 1,
            ..stage.optimiser(&model.spec.layout, batch.epoch, 0, 1)
        };
        let (next, metrics) =
            train_state.update(backend, optimiser, step, (stage.lr)(batch.epoch))?;
        let after = clocks(backend)?;
        train_state = next;
        last_loss = metrics.total_loss();
        min_free_memory = min_free_memory.min(backend.free_memory());
        if index >= config.warmup {
            wall_seconds.push(after[0] - before[0]);
            cpu_seconds.push(after[1] - before[1]);
        }
    }

    let sizes = evaluation::batches(config.valid_samples).map(|batch| batch.len());
    let batches: Vec<_> = sizes.map(|size| batch(model, size, 0, true)).collect();
    let before = clocks(backend)?;
    for batch in &batches {
        model.predict(
            &train_state.ema_weights(),
            last,
            batch,
            &ModalityMask::PATTERNS,
        )?;
    }
    let after = clocks(backend)?;
    let per_sample = |i: usize| {
        (!batches.is_empty()).then(|| (after[i] - before[i]) / config.valid_samples as f64)
    };
    Ok(Timings {
        batch: stage.batch,
        step_s: quantile(&wall_seconds, 0.5),
        step_cpu_s: quantile(&cpu_seconds, 0.5),
        last_loss,
        valid_s_per_sample: per_sample(0),
        valid_cpu_s_per_sample: per_sample(1),
        min_free_memory: min_free_memory.min(backend.free_memory()),
    })
}
