//! The one training loop. A method supplies its batches, its losses and its validation.

mod checkpoint;

mod optimiser;

pub use optimiser::{Clip, Decay, Learner, Measured, Optimiser, Part};

use crate::Backend;
use crate::kernels::Matrix;
use crate::parameters::Weights;
use anyhow::{Context, Result};
use checkpoint::{Record, Saver, State};

use formats::files;
use serde_json::{Map, Value, json};
use std::mem::take;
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

/// What a stage's validations so far say of its future.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    /// The epochs that the stage has in all, unless a later one does better.
    pub epochs: usize,
    /// What the lessons' learning rates are multiplied by.
    pub factor: f64,
}

/// One stage of a training. Everything must be a function of the seed, the epoch and the step.
pub trait Course {
    /// What else the method needs to know of a step.
    type Detail;

    /// The least time between two checkpoints at the ends of epochs.
    const SAVE_INTERVAL: Duration;

    fn backend(&self) -> &Backend;
    fn epochs(&self) -> usize;
    fn optimiser(&self, lesson: &Lesson<Self::Detail>) -> Optimiser;
    fn initial(&self) -> Weights;
    fn lessons(&self, epoch: usize) -> Vec<Lesson<Self::Detail>>;
    fn step(&self, weights: &Weights, lesson: &Lesson<Self::Detail>) -> Step;

    /// The score, of which more is better, and the history's entry.
    fn validate(&self, weights: &Weights, callbacks: &Callbacks) -> Result<(f64, Value)>;

    /// The early stop and the plateau schedule, from this stage's entries of the history.
    fn pace(&self, _history: &[Value]) -> Pace {
        Pace {
            epochs: self.epochs(),
            factor: 1.0,
        }
    }

    /// What a later stage starts from, given how the one before it ended and its best weights.
    fn take_over(&self, _last: Learner, best: Weights) -> Result<Learner> {
        Ok(Learner::new(best))
    }
}

/// Is told the steps done, the steps in all, and some figures by name.
pub type Report<'a> = &'a (dyn Fn(u64, u64, &[(&str, f64)]) + Sync);

/// The error with which work stops once [`Callbacks::interrupt`] is set. It is no failure: a
/// training has saved its checkpoint, and can be resumed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the job was interrupted")]
pub struct Interrupted;

/// A job's line to whoever runs it.
#[derive(Clone, Copy)]
pub struct Callbacks<'a> {
    /// Once this is set, the job saves what it has and fails with [`Interrupted`].
    pub interrupt: &'a AtomicBool,
    pub report: Report<'a>,
    /// A file that gets the history after each epoch.
    pub history: Option<&'a Path>,
}

impl Callbacks<'_> {
    /// Never interrupts, and ignores progress.
    pub const NONE: Callbacks<'static> = {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Callbacks {
            interrupt: &NEVER,
            report: &|_, _, _| (),
            history: None,
        }
    };

    pub fn interrupted(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed)
    }

    /// Fails if the job has been asked to stop.
    pub fn check_interrupt(&self) -> Result<(), Interrupted> {
        if self.interrupted() {
            Err(Interrupted)
        } else {
            Ok(())
        }
    }
}

/// A finished training.
pub struct Outcome {
    /// The averaged weights of the last stage's first epoch with the highest score.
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
        self.steps_done += 1;
        self.samples += samples;
        self.seconds += time.as_secs_f64();
    }

    /// This stage's entries of the history.
    fn of_stage(&self) -> &[Value] {
        &self.history[self.earlier_epochs..]
    }

    /// Epochs are counted through all stages. An entry names its stage if there are several.
    fn end_epoch(&mut self, valid: Value, stages: usize) {
        let samples = take(&mut self.samples) as f64;
        let train: Map<_, _> = take(&mut self.sums)
            .into_iter()
            .map(|(name, sum)| (name, json!(sum / samples)))
            .collect();
        let (epoch, seconds) = (self.history.len(), take(&mut self.seconds));
        let mut entry =
            json!({ "epoch": epoch, "train": train, "train_time": seconds, "valid": valid });
        if stages > 1 {
            entry["stage"] = json!(self.stage + 1);
        }
        self.history.push(entry);
        self.step = 0;
    }

    /// Tells the callbacks of a step, with `epochs` of `steps` steps left, this one included.
    fn report(&self, callbacks: &Callbacks, measured: &Measured, epochs: usize, steps: usize) {
        let loss = measured.parts.last().map(|(_, loss)| f64::from(*loss));
        let figures = [
            ("epoch", Some(self.history.len() as f64 + 1.0)),
            ("loss", loss),
            ("best", self.best_score),
        ];
        let known = |(name, figure): (_, Option<f64>)| Some((name, figure?));
        let figures: Vec<_> = figures.into_iter().filter_map(known).collect();
        let left = (epochs * steps - self.step) as u64;
        (callbacks.report)(self.steps_done, self.steps_done + left, &figures);
    }
}

/// Trains to the end, from the file `checkpoint` if there is one.
pub fn train<C: Course>(course: &C, checkpoint: &Path, callbacks: &Callbacks) -> Result<Outcome> {
    train_stages(std::slice::from_ref(course), checkpoint, callbacks)
}

/// As [`train`], for stages that follow each other.
pub fn train_stages<C: Course>(
    stages: &[C],
    checkpoint: &Path,
    callbacks: &Callbacks,
) -> Result<Outcome> {
    let (backend, initial) = (stages[0].backend(), stages[0].initial());
    let mut state = if checkpoint.try_exists()? {
        State::read(backend, checkpoint, &{ initial }).with_context(|| {
            format!(
                "cannot continue from {}; delete it to start afresh",
                checkpoint.display()
            )
        })?
    } else {
        State::new(initial)
    };
    let mut saver = Saver::new(backend, checkpoint);
    while let [course, later @ ..] = &stages[state.record.stage..] {
        let history = state.record.of_stage();
        let (epoch, pace) = (history.len(), course.pace(history));
        if epoch >= pace.epochs {
            let Some(next) = later.first() else { break };
            state.learner = next.take_over(state.learner, state.best.clone())?;
            let record = &mut state.record;
            record.stage += 1;
            (record.earlier_epochs, record.best_score) = (record.history.len(), None);
            continue;
        }

        let later_epochs: usize = later.iter().map(|stage| stage.pace(&[]).epochs).sum();
        let (lessons, number) = (course.lessons(epoch), state.record.history.len() + 1);
        for (index, lesson) in lessons.iter().enumerate().skip(state.record.step) {
            if callbacks.interrupted() {
                saver.save_now(state)?;
                return Err(Interrupted.into());
            }
            let (start, step) = (Instant::now(), course.step(&state.learner.live(), lesson));
            let (learner, measured) = (state.learner)
                .update(
                    backend,
                    course.optimiser(lesson),
                    step,
                    lesson.lr * pace.factor,
                )
                .with_context(|| format!("at step {} of epoch {number}", index + 1))?;
            state.learner = learner;
            state
                .record
                .add_step(&measured, lesson.samples.len(), start.elapsed());
            saver.save_after(LONGEST_UNSAVED, &state)?;
            let epochs_left = pace.epochs - epoch + later_epochs;
            (state.record).report(callbacks, &measured, epochs_left, lessons.len());
        }

        let weights = state.learner.averaged();
        let (score, entry) = match course.validate(&weights, callbacks) {
            Err(error) if error.is::<Interrupted>() => {
                saver.save_now(state)?;
                return Err(error);
            }
            result => result.with_context(|| format!("validating epoch {number}"))?,
        };
        if state.record.best_score.is_none_or(|best| score > best) {
            (state.best, state.record.best_score) = (weights, Some(score));
        }
        state.record.end_epoch(entry, stages.len());
        if let Some(path) = callbacks.history {
            files::write(path, &serde_json::to_vec(&state.record.history)?)?;
        }
        saver.save_after(C::SAVE_INTERVAL, &state)?;
    }
    Ok(Outcome {
        best: state.best,
        history: state.record.history,
        _saver: saver,
    })
}
