//! The one training loop. A method supplies its batches, its losses and its validation.

mod checkpoint;
mod optimiser;

pub use optimiser::{AdamW, Learner, Measured};

use crate::engine::Engine;
use crate::kernels::Matrix;
use crate::parameters::Weights;
use anyhow::{Context, Result};
use checkpoint::{Record, Saver, State};
use serde_json::{Map, Value, json};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The longest that steps run without a checkpoint.
const LONGEST_UNSAVED: Duration = Duration::from_secs(240);

/// The result of a forward and a backward pass.
pub struct Step {
    pub gradient: Matrix,
    /// The statistics after the pass.
    pub statistics: Matrix,
    /// The parts of the loss by name, each `[1, 1]`. The last is what the gradient is of.
    pub parts: Vec<(&'static str, Matrix)>,
}

/// One step of an epoch, as far as it is known beforehand.
pub struct Lesson<T> {
    pub samples: Vec<usize>,
    pub lr: f64,
    pub detail: T,
}

/// What is to be trained. Everything must be a function of the seed, the epoch and the step.
pub trait Course {
    /// What else the method needs to know of a step.
    type Detail;

    /// The least time between two checkpoints at the ends of epochs.
    const SAVE_INTERVAL: Duration;

    fn engine(&self) -> &Engine;
    fn epochs(&self) -> usize;
    fn optimiser(&self) -> AdamW;
    fn initial(&self) -> Weights;
    fn lessons(&self, epoch: usize) -> Vec<Lesson<Self::Detail>>;
    fn step(&self, weights: &Weights, lesson: &Lesson<Self::Detail>) -> Step;

    /// The score, of which more is better, and the history's entry. `None` if it was interrupted.
    fn validate(&self, weights: &Weights, watcher: &Watcher) -> Result<Option<(f64, Value)>>;
}

/// Is told the steps done, the steps in all, and some figures by name.
pub type Report<'a> = &'a (dyn Fn(u64, u64, &[(&str, f64)]) + Sync);

/// A job's line to whoever runs it.
#[derive(Clone, Copy)]
pub struct Watcher<'a> {
    /// Once this is set, the job saves what it has and returns `None`.
    pub interrupt: &'a AtomicBool,
    pub report: Report<'a>,
}

impl Watcher<'_> {
    /// Never interrupts, and ignores progress.
    pub const NONE: Watcher<'static> = {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Watcher {
            interrupt: &NEVER,
            report: &|_, _, _| (),
        }
    };

    pub fn interrupted(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed)
    }
}

/// A finished training.
pub struct Outcome {
    /// The averaged weights of the first epoch with the highest score.
    pub best: Weights,
    /// An entry for each epoch, as in the authors' `history.json`.
    pub history: Vec<Value>,
    /// The last checkpoint is written while the weights are put to use.
    _saver: Saver,
}

impl Record {
    fn add_step(&mut self, measured: &Measured, samples: usize, time: Duration) {
        if self.sums.is_empty() {
            self.sums = measured
                .parts
                .iter()
                .map(|(name, _)| (name.to_string(), 0.0))
                .collect();
        }
        for ((_, sum), (_, value)) in self.sums.iter_mut().zip(&measured.parts) {
            *sum += f64::from(*value) * samples as f64;
        }
        self.step += 1;
        self.samples += samples;
        self.seconds += time.as_secs_f64();
    }

    fn end_epoch(&mut self, valid: Value) {
        let Self {
            samples,
            seconds,
            sums,
            mut history,
            best_score,
            ..
        } = std::mem::take(self);
        let train: Map<_, _> = sums
            .into_iter()
            .map(|(name, sum)| (name, json!(sum / samples as f64)))
            .collect();
        history.push(json!({ "epoch": history.len(), "train": train, "train_time": seconds, "valid": valid }));
        *self = Self {
            history,
            best_score,
            ..Self::default()
        };
    }
}

/// Trains to the end, from the file `checkpoint` if there is one. `None` if it was interrupted.
pub fn train<C: Course>(
    course: &C,
    checkpoint: &Path,
    watcher: &Watcher,
) -> Result<Option<Outcome>> {
    let (engine, initial) = (course.engine(), course.initial());
    let mut state = if checkpoint.try_exists()? {
        State::read(engine, checkpoint, &initial).with_context(|| {
            format!(
                "cannot continue from {}; delete it to start afresh",
                checkpoint.display()
            )
        })?
    } else {
        State::new(initial)
    };
    let mut saver = Saver::new(engine, checkpoint);
    for epoch in state.record.history.len()..course.epochs() {
        let lessons = course.lessons(epoch);
        for (index, lesson) in lessons.iter().enumerate().skip(state.record.step) {
            if watcher.interrupted() {
                return saver.save_now(state).map(|()| None);
            }
            let (start, step) = (Instant::now(), course.step(&state.learner.live(), lesson));
            let update = state
                .learner
                .update(engine, course.optimiser(), step, lesson.lr);
            let (learner, measured) =
                update.with_context(|| format!("at step {} of epoch {}", index + 1, epoch + 1))?;
            state.learner = learner;
            state
                .record
                .add_step(&measured, lesson.samples.len(), start.elapsed());
            saver.save_after(LONGEST_UNSAVED, &state)?;

            let loss = measured
                .parts
                .last()
                .map_or(f64::NAN, |(_, loss)| f64::from(*loss));
            let figures = [
                ("epoch", epoch as f64 + 1.0),
                ("loss", loss),
                ("best", state.record.best_score.unwrap_or(f64::NAN)),
            ];
            (watcher.report)(
                state.learner.updates,
                (course.epochs() * lessons.len()) as u64,
                &figures,
            );
        }

        let weights = state.learner.averaged();
        let validation = course
            .validate(&weights, watcher)
            .with_context(|| format!("validating epoch {}", epoch + 1))?;
        let Some((score, entry)) = validation else {
            return saver.save_now(state).map(|()| None);
        };
        if state.record.best_score.is_none_or(|best| score > best) {
            (state.best, state.record.best_score) = (weights, Some(score));
        }
        state.record.end_epoch(entry);
        saver.save_after(C::SAVE_INTERVAL, &state)?;
    }
    Ok(Some(Outcome {
        best: state.best,
        history: state.record.history,
        _saver: saver,
    }))
}
