//! A short training with the authors' batches: schedules, clipping, AdamW, averaging, validation.

use crate::support::*;
use anyhow::Result;
use cover_models::fusion::{Batch, Fusion};
use cover_models::history::ValidationScores;
use cover_protocol::corpus::LabelRange;
use cover_protocol::evaluate::Scorer;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::Backend;
use nn::Module;
use nn::kernels::Matrix;
use nn::parameters::{StateDict, Weights};
use nn::rng::RngKey;
use nn::training::{BatchPlan, Callbacks, Optimiser, StepOutput, TrainState, TrainTask, train};
use serde_json::Value;
use std::time::Duration;

const RANGE: LabelRange = LabelRange::symmetric(1.0);

/// A training task that replays the batches and masks that the authors' code recorded.
struct Replay {
    model: Fusion,
    record: Value,
    data: StateDict,
    initial: Weights,
}

impl Replay {
    /// Under permanent missingness, what a sample lacks is zero.
    fn features(&self, split: &str, samples: &[usize]) -> [Matrix; 3] {
        Modality::ALL.map(|modality| {
            let (shape, values) = &self.data[&format!("{split}.{}", modality.letter())];
            let visible = |sample: usize| {
                self.stored_masks(split)
                    .is_none_or(|masks| masks[sample].has(modality))
            };
            let size = shape[1] * shape[2];
            let rows = samples.iter().flat_map(|&sample| {
                if visible(sample) {
                    values[sample * size..][..size].to_vec()
                } else {
                    vec![0.0; size]
                }
            });
            self.model
                .backend
                .matrix(rows.collect(), [samples.len() * shape[1], shape[2]])
        })
    }

    fn stored_masks(&self, split: &str) -> Option<Vec<ModalityMask>> {
        self.data
            .get(&format!("{split}.mask"))
            .map(|(_, mask)| to_masks(mask))
    }
}

impl TrainTask for Replay {
    /// The recorded step and our gate scale.
    type Detail = (Value, f64);
    type Validation = ValidationScores;
    const MIN_SAVE_INTERVAL: Duration = Duration::ZERO;

    fn backend(&self) -> &Backend {
        &self.model.backend
    }

    fn epochs(&self) -> usize {
        self.model.settings.epochs
    }

    fn optimiser(&self, _: &BatchPlan<Self::Detail>) -> Optimiser {
        self.model.optimiser()
    }

    fn initial(&self) -> Weights {
        self.initial.clone()
    }

    fn batches(&self, epoch: usize) -> Vec<BatchPlan<Self::Detail>> {
        let schedule = self.model.schedule(self.data["train.y"].1.len());
        let steps = self.record["steps"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|step| step["epoch"] == epoch);
        let plan = |(index, step): (usize, &Value)| BatchPlan {
            samples: serde_json::from_value(step["indices"].clone()).unwrap(),
            lr: schedule.lr(epoch, index),
            detail: (step.clone(), schedule.gate_scale(epoch, index)),
        };
        steps.enumerate().map(plan).collect()
    }

    fn step(&self, weights: &Weights, plan: &BatchPlan<Self::Detail>) -> StepOutput {
        let samples = &plan.samples;
        let (step, gate_scale) = &plan.detail;
        let labels = |name: &str| {
            samples
                .iter()
                .map(|&sample| RANGE.to_unit(self.data[name].1[sample]))
                .collect::<Vec<_>>()
        };
        let batch = Batch {
            features: self.features("train", samples),
            masks: to_masks(&numbers(&step["masks"])),
            labels: labels("train.y"),
            unimodal: ["train.y_t", "train.y_a", "train.y_v"].map(labels).concat(),
            weights: vec![1.0; samples.len()],
        };
        self.model
            .step(weights, &batch, *gate_scale, RngKey::new(0))
    }

    fn validate(&self, weights: &Weights, _: &Callbacks) -> Result<(f64, ValidationScores)> {
        let labels = &self.data["valid.y"].1;
        let features = self.features("valid", &Vec::from_iter(0..labels.len()));
        let predictions = self.model.predict(weights, [features].into_iter(), None)?;
        let scores = Scorer::new(RANGE, labels).validation(
            &predictions,
            self.model.settings.tau,
            self.stored_masks("valid").as_deref(),
        )?;
        Ok((scores.average.corr, scores.into()))
    }
}

/// Compares the weights, except those whose true gradient is zero, which Adam moves by rounding
/// noise alone.
fn assert_weights(model: &Fusion, actual: &Weights, expected: &StateDict) {
    for (name, (_, mut values)) in model.state_dict(actual).unwrap() {
        let mut expected = expected[&name].1.clone();
        if name.ends_with("in_proj_bias") {
            let third = values.len() / 3;
            values.drain(third..2 * third);
            expected.drain(third..2 * third);
        }
        if !(name.starts_with("proj.")
            && [".0.bias", ".4.bias", "running_mean"]
                .iter()
                .any(|end| name.ends_with(end)))
        {
            assert_close(&name, &values, &expected, 2e-5);
        }
    }
}

pub fn replay(backend: &Backend, name: &str) {
    let folder = golden("trajectory").join(name);
    let stored = |name: &str| tensors(&folder.join(format!("{name}.safetensors")));
    let record = json(&folder.join("trajectory.json"));
    let model = model(backend, &record["model"], &[&record["config"]]);
    let replay = Replay {
        initial: model.load_state_dict(stored("initial")).unwrap(),
        data: stored("data"),
        model,
        record,
    };
    let model = &replay.model;
    let history = replay.record["history"].as_array().unwrap();

    let mut train_state = TrainState::new(replay.initial());
    let mut after_epoch = Vec::new();
    for epoch in 0..replay.epochs() {
        for plan in replay.batches(epoch) {
            let (expected, gate_scale) = &plan.detail;
            assert!((plan.lr - number(&expected["lr"])).abs() <= 1e-12);
            // The authors record a scale of 1 for a method that has no gate to scale.
            let gate_scale = model.settings.tau.map_or(1.0, |_| *gate_scale);
            assert!((gate_scale - number(&expected["gate_scale"])).abs() <= 1e-12);
            let step = replay.step(&train_state.weights(), &plan);
            let metrics;
            (train_state, metrics) = train_state
                .update(backend, replay.optimiser(&plan), step, plan.lr)
                .unwrap();
            for (part, actual) in metrics.losses {
                assert_close(part, &[actual], &numbers(&expected["loss"][part]), 3e-4);
            }
            assert_close(
                "gradient norm",
                &[metrics.gradient_norm / number(&expected["grad_norm"]) as f32],
                &[1.0],
                5e-4,
            );
        }
        after_epoch.push(model.state_dict(&train_state.ema_weights()).unwrap());
    }
    assert_eq!(
        train_state.step_counts[0] as usize,
        replay.record["steps"].as_array().unwrap().len()
    );
    let evaluated = stored(if model.settings.ema > 0.0 {
        "final_ema"
    } else {
        "final_live"
    });
    assert_weights(model, &train_state.weights(), &stored("final_live"));
    assert_weights(model, &train_state.ema_weights(), &evaluated);

    let (_, last) = replay
        .validate(&model.load_state_dict(evaluated).unwrap(), &Callbacks::NONE)
        .unwrap();
    let last = serde_json::to_value(last).unwrap();
    for (pattern, metrics) in history.last().unwrap()["valid"].as_object().unwrap() {
        for (metric, expected) in metrics.as_object().unwrap() {
            assert_close(
                &format!("{pattern}.{metric}"),
                &numbers(&last[pattern][metric]),
                &numbers(expected),
                1e-5,
            );
        }
    }

    // The same steps through the loop that jobs use.
    let scratch = tempfile::tempdir().unwrap();
    let output = train(
        &replay,
        &scratch.path().join("checkpoint"),
        &Callbacks::NONE,
    )
    .unwrap();
    assert_eq!(output.history.len(), history.len());
    for (actual, expected) in output.history.iter().zip(history) {
        let actual = serde_json::to_value(actual).unwrap();
        assert_eq!(actual["epoch"], expected["epoch"]);
        assert_close(
            "score",
            &numbers(&actual["valid"]["Avg"]["Corr"]),
            &numbers(&expected["valid"]["Avg"]["Corr"]),
            5e-3,
        );
        for (part, expected) in expected["train"].as_object().unwrap() {
            assert_close(
                part,
                &numbers(&actual["train"][part]),
                &numbers(expected),
                3e-4,
            );
        }
    }
    assert_weights(
        model,
        &output.best,
        &after_epoch[number(&replay.record["best_epoch"]) as usize],
    );
}
