//! A short training with the authors' batches: schedules, clipping, AdamW, averaging, validation.

use crate::support::*;
use anyhow::Result;
use cover_models::fusion::{Batch, Fusion};
use cover_protocol::corpus::LabelRange;
use cover_protocol::evaluate::Scorer;
use cover_protocol::pattern::{Key, Modality};
use nn::Backend;
use nn::Module;
use nn::draws::Draws;
use nn::kernels::Matrix;
use nn::parameters::{StateDict, Weights};
use nn::training::{Callbacks, Course, Learner, Lesson, Optimiser, Step, train};
use serde_json::Value;
use std::time::Duration;

const RANGE: LabelRange = LabelRange::symmetric(1.0);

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
                self.keys(split)
                    .is_none_or(|keys| keys[sample].has(modality))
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

    fn keys(&self, split: &str) -> Option<Vec<Key>> {
        self.data
            .get(&format!("{split}.mask"))
            .map(|(_, mask)| keys(mask))
    }
}

impl Course for Replay {
    /// The recorded step and our gate scale.
    type Detail = (Value, f64);
    const SAVE_INTERVAL: Duration = Duration::ZERO;

    fn backend(&self) -> &Backend {
        &self.model.backend
    }

    fn epochs(&self) -> usize {
        self.model.settings.epochs
    }

    fn optimiser(&self, _: &Lesson<Self::Detail>) -> Optimiser {
        self.model.optimiser()
    }

    fn initial(&self) -> Weights {
        self.initial.clone()
    }

    fn lessons(&self, epoch: usize) -> Vec<Lesson<Self::Detail>> {
        let schedule = self.model.schedule(self.data["train.y"].1.len());
        let steps = self.record["steps"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|step| step["epoch"] == epoch);
        let lesson = |(index, step): (usize, &Value)| Lesson {
            samples: serde_json::from_value(step["indices"].clone()).unwrap(),
            lr: schedule.lr(epoch, index),
            detail: (step.clone(), schedule.gate_scale(epoch, index)),
        };
        steps.enumerate().map(lesson).collect()
    }

    fn step(
        &self,
        weights: &Weights,
        Lesson {
            samples,
            detail: (step, gate_scale),
            ..
        }: &Lesson<Self::Detail>,
    ) -> Step {
        let labels = |name: &str| {
            samples
                .iter()
                .map(|&sample| RANGE.to_unit(self.data[name].1[sample]))
                .collect::<Vec<_>>()
        };
        let batch = Batch {
            features: self.features("train", samples),
            keys: keys(&numbers(&step["masks"])),
            labels: labels("train.y"),
            unimodal: ["train.y_t", "train.y_a", "train.y_v"].map(labels).concat(),
            weights: vec![1.0; samples.len()],
        };
        self.model.step(weights, &batch, *gate_scale, Draws::new(0))
    }

    fn validate(&self, weights: &Weights, _: &Callbacks) -> Result<(f64, Value)> {
        let labels = &self.data["valid.y"].1;
        let features = self.features("valid", &Vec::from_iter(0..labels.len()));
        let predictions = self.model.predict(weights, [features].into_iter(), None)?;
        let scores = Scorer::new(RANGE, labels).validation(
            &predictions,
            self.model.settings.tau,
            self.keys("valid").as_deref(),
        )?;
        Ok((scores.average.corr, serde_json::to_value(scores)?))
    }
}

/// Leaves out what Adam moves by rounding noise alone.
fn assert_weights(model: &Fusion, found: &Weights, wanted: &StateDict) {
    for (name, (_, mut values)) in model.state_dict(found).unwrap() {
        let mut wanted = wanted[&name].1.clone();
        if name.ends_with("in_proj_bias") {
            let third = values.len() / 3;
            values.drain(third..2 * third);
            wanted.drain(third..2 * third);
        }
        if !(name.starts_with("proj.")
            && [".0.bias", ".4.bias", "running_mean"]
                .iter()
                .any(|end| name.ends_with(end)))
        {
            assert_close(&name, &values, &wanted, 2e-5);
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
    let (model, history) = (&replay.model, replay.record["history"].as_array().unwrap());

    let (mut learner, mut after_epoch) = (Learner::new(replay.initial()), Vec::new());
    for epoch in 0..replay.epochs() {
        for lesson in replay.lessons(epoch) {
            let (wanted, gate_scale) = &lesson.detail;
            assert!((lesson.lr - number(&wanted["lr"])).abs() <= 1e-12);
            // The authors record a scale of 1 for a method that has no gate to scale.
            let gate_scale = model.settings.tau.map_or(1.0, |_| *gate_scale);
            assert!((gate_scale - number(&wanted["gate_scale"])).abs() <= 1e-12);
            let (step, measured);
            step = replay.step(&learner.live(), &lesson);
            (learner, measured) = learner
                .update(backend, replay.optimiser(&lesson), step, lesson.lr)
                .unwrap();
            for (part, found) in measured.parts {
                assert_close(part, &[found], &numbers(&wanted["loss"][part]), 3e-4);
            }
            assert_close(
                "gradient norm",
                &[measured.gradient_norm / number(&wanted["grad_norm"]) as f32],
                &[1.0],
                5e-4,
            );
        }
        after_epoch.push(model.state_dict(&learner.averaged()).unwrap());
    }
    assert_eq!(
        learner.counts[0] as usize,
        replay.record["steps"].as_array().unwrap().len()
    );
    let evaluated = stored(if model.settings.ema > 0.0 {
        "final_ema"
    } else {
        "final_live"
    });
    assert_weights(model, &learner.live(), &stored("final_live"));
    assert_weights(model, &learner.averaged(), &evaluated);

    let (_, last) = replay
        .validate(&model.load_state_dict(evaluated).unwrap(), &Callbacks::NONE)
        .unwrap();
    for (pattern, metrics) in history.last().unwrap()["valid"].as_object().unwrap() {
        for (metric, wanted) in metrics.as_object().unwrap() {
            assert_close(
                &format!("{pattern}.{metric}"),
                &numbers(&last[pattern][metric]),
                &numbers(wanted),
                1e-5,
            );
        }
    }

    // The same steps through the loop that jobs use.
    let scratch = tempfile::tempdir().unwrap();
    let outcome = train(
        &replay,
        &scratch.path().join("checkpoint"),
        &Callbacks::NONE,
    )
    .unwrap();
    assert_eq!(outcome.history.len(), history.len());
    for (found, wanted) in outcome.history.iter().zip(history) {
        assert_eq!(found["epoch"], wanted["epoch"]);
        assert_close(
            "score",
            &numbers(&found["valid"]["Avg"]["Corr"]),
            &numbers(&wanted["valid"]["Avg"]["Corr"]),
            5e-3,
        );
        for (part, wanted) in wanted["train"].as_object().unwrap() {
            assert_close(
                part,
                &numbers(&found["train"][part]),
                &numbers(wanted),
                3e-4,
            );
        }
    }
    assert_weights(
        model,
        &outcome.best,
        &after_epoch[number(&replay.record["best_epoch"]) as usize],
    );
}
