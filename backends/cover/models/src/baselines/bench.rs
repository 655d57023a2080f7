//! Times a baseline's training steps and its validation on random features of MOSI's size.

use super::course::EVALUATION_BATCH;
use super::{Batch, Model};
use crate::bench::{BenchConfig, clocks};
use anyhow::Result;
use cover_protocol::corpus::SplitName;
use cover_protocol::metrics::quantile;
use cover_protocol::pattern::Key;
use nn::Module;
use nn::draws::Draws;
use nn::parameters::Init;
use nn::training::{Learner, Optimiser};
use serde::Serialize;

/// Step times are medians.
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

/// The patterns take turns, from one step to the next too.
fn batch(model: &Model, size: usize, step: usize, complete: bool) -> Batch {
    let (parts, draws) = (&model.parts, Draws::new(0).nth("batch", step));
    let random = |length, init: Init, draws| {
        let mut values = vec![0.0; length];
        init.fill(&mut values, draws);
        values
    };
    let features = |row| {
        parts.dims.map(|width| {
            random(
                parts.frames * width,
                Init::Normal(1.0),
                draws.nth("row", row).nth("width", width),
            )
        })
    };
    let key = |row| Key::PATTERNS[if complete { 0 } else { (step * size + row) % 7 }];
    Batch {
        frames: parts.frames,
        features: (0..size).map(features).collect(),
        keys: (0..size).map(key).collect(),
        labels: random(size, Init::Uniform(parts.label_limit), draws),
        splits: vec![SplitName::Valid; size],
        samples: (0..size).collect(),
        // TFR-Net's first epoch leaves its generator out.
        epoch: 1,
    }
}

/// A step is one batch of the last stage, from the features on the host to the end of an update.
/// Even a method that sums gradients makes that update at every step.
pub fn run(model: &Model, work: BenchConfig) -> Result<Timings> {
    let (backend, last) = (&model.backend, model.stages.len() - 1);
    let stage = &model.stages[last];
    let (mut learner, mut costs) = (Learner::new(model.initial_weights()), [vec![], vec![]]);
    let (mut last_loss, mut min_free_memory) = (f32::NAN, u64::MAX);
    for index in 0..work.warmup + work.steps {
        let batch = batch(model, stage.batch, index, work.complete);
        let before = clocks(backend)?;
        let step = model.step(
            &learner.live(),
            last,
            &batch,
            Draws::new(0).nth("step", index),
        );
        let optimiser = Optimiser {
            updates: 1,
            ..stage.optimiser(&model.parts.layout, batch.epoch, 0, 1)
        };
        let (next, measured) = learner.update(backend, optimiser, step, (stage.lr)(batch.epoch))?;
        let after = clocks(backend)?;
        (learner, last_loss) = (next, measured.parts.last().expect("the total").1);
        min_free_memory = min_free_memory.min(backend.free_memory());
        if index >= work.warmup {
            (0..2).for_each(|i| costs[i].push(after[i] - before[i]));
        }
    }

    let sizes = (0..work.valid_samples)
        .step_by(EVALUATION_BATCH)
        .map(|start| EVALUATION_BATCH.min(work.valid_samples - start));
    let batches: Vec<_> = sizes.map(|size| batch(model, size, 0, true)).collect();
    let before = clocks(backend)?;
    for batch in &batches {
        model.predict(&learner.averaged(), last, batch, &Key::PATTERNS)?;
    }
    let after = clocks(backend)?;
    let per_sample = |i: usize| {
        (!batches.is_empty()).then(|| (after[i] - before[i]) / work.valid_samples as f64)
    };
    Ok(Timings {
        batch: stage.batch,
        step_s: quantile(&costs[0], 0.5),
        step_cpu_s: quantile(&costs[1], 0.5),
        last_loss,
        valid_s_per_sample: per_sample(0),
        valid_cpu_s_per_sample: per_sample(1),
        min_free_memory: min_free_memory.min(backend.free_memory()),
    })
}
