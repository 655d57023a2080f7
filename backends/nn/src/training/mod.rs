//! The training loop, which resumes exactly from its checkpoint. A [`TrainTask`] supplies the
//! batches, the losses and the validation.

mod checkpoint;
mod optimiser;
mod progress;

pub use optimiser::{GradClip, Optimiser, ParamSegment, StepMetrics, TrainState, WeightDecay};
pub use progress::EpochRecord;

use crate::Backend;
use crate::kernels::Matrix;
use crate::parameters::Weights;
use anyhow::{Context, Result};
use checkpoint::{Checkpoint, CheckpointWriter};
use formats::files;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The longest time between two checkpoints within an epoch.
const MAX_SAVE_INTERVAL: Duration = Duration::from_secs(240);

/// The result of a forward and a backward pass.
pub struct StepOutput {
    /// The gradient, laid out like the parameter buffer.
    pub gradient: Matrix,
    /// The model's buffers after the forward pass.
    pub buffers: Matrix,
    /// The terms of the loss by name, each `[1, 1]`. The last is the total, which `gradient` is of.
    pub losses: Vec<(&'static str, Matrix)>,
}

/// The plan for one batch of an epoch.
pub struct BatchPlan<T> {
    /// The indices of the batch's samples.
    pub samples: Vec<usize>,
    pub lr: f64,
    /// Whatever else the task needs to run the batch.
    pub detail: T,
}

/// The state of early stopping and of a plateau schedule, given a stage's validations so far.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScheduleState {
    /// The stage's total number of epochs, unless a later epoch improves on the best.
    pub epochs: usize,
    /// Multiplies each batch's learning rate.
    pub lr_factor: f64,
}

/// One stage of a training. For exact resumption, every result must depend only on the seed, the
/// epoch and the step.
pub trait TrainTask {
    /// The type of [`BatchPlan::detail`].
    type Detail;

    /// The validation metrics that the history records for each epoch.
    type Validation: Clone + Send + Serialize + DeserializeOwned + 'static;

    /// The shortest time between two checkpoints at the ends of epochs.
    const MIN_SAVE_INTERVAL: Duration;

    fn backend(&self) -> &Backend;

    /// The maximum number of epochs.
    fn epochs(&self) -> usize;

    /// The optimiser's settings for one batch.
    fn optimiser(&self, plan: &BatchPlan<Self::Detail>) -> Optimiser;

    /// The weights before training.
    fn initial(&self) -> Weights;

    /// The batches of an epoch, counted from 0 within the stage.
    fn batches(&self, epoch: usize) -> Vec<BatchPlan<Self::Detail>>;

    /// The forward and backward pass of one batch.
    fn step(&self, weights: &Weights, plan: &BatchPlan<Self::Detail>) -> StepOutput;

    /// Returns the score that selects the best epoch (higher is better), and the metrics for the
    /// history.
    fn validate(&self, weights: &Weights, callbacks: &Callbacks)
    -> Result<(f64, Self::Validation)>;

    /// Applies early stopping and the plateau schedule to this stage's history.
    fn schedule_state(&self, _history: &[EpochRecord<Self::Validation>]) -> ScheduleState {
        ScheduleState {
            epochs: self.epochs(),
            lr_factor: 1.0,
        }
    }

    /// The state that this stage starts from, given the previous stage's last state and best
    /// weights.
    fn start_from_previous(&self, _last: TrainState, best: Weights) -> Result<TrainState> {
        Ok(TrainState::new(best))
    }
}

/// Receives the number of steps done, the expected total, and some metrics by name.
pub type ProgressFn<'a> = &'a (dyn Fn(u64, u64, &[(&str, f64)]) + Sync);

/// The error with which work stops once [`Callbacks::interrupt`] is set. This is not a failure: a
/// training has saved its checkpoint, and can be resumed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the job was interrupted")]
pub struct Interrupted;

/// How a caller observes and interrupts a long computation.
#[derive(Clone, Copy)]
pub struct Callbacks<'a> {
    /// Once this is set, the computation saves what it has and fails with [`Interrupted`].
    pub interrupt: &'a AtomicBool,
    /// Called after each step.
    pub report: ProgressFn<'a>,
    /// A file that the history is written to after each epoch.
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

    /// Fails if the computation has been asked to stop.
    pub fn check_interrupt(&self) -> Result<(), Interrupted> {
        if self.interrupted() {
            Err(Interrupted)
        } else {
            Ok(())
        }
    }
}

/// The result of a finished training.
pub struct TrainOutput<V> {
    /// The EMA weights of the last stage's best epoch. In a tie, the earliest epoch wins.
    pub best: Weights,
    /// A record of each epoch.
    pub history: Vec<EpochRecord<V>>,
    /// Lets the last checkpoint finish in the background while the caller uses the weights.
    _writer: CheckpointWriter,
}

/// Trains to the end, resuming from the file `checkpoint` if it exists.
pub fn train<T: TrainTask>(
    task: &T,
    checkpoint: &Path,
    callbacks: &Callbacks,
) -> Result<TrainOutput<T::Validation>> {
    train_stages(std::slice::from_ref(task), checkpoint, callbacks)
}

/// Like [`train`], for several stages in sequence.
pub fn train_stages<T: TrainTask>(
    stages: &[T],
    checkpoint: &Path,
    callbacks: &Callbacks,
) -> Result<TrainOutput<T::Validation>> {
    let backend = stages[0].backend();
    let mut state = if checkpoint.try_exists()? {
        let initial = stages[0].initial();
        Checkpoint::read(backend, checkpoint, &initial).with_context(|| {
            format!(
                "cannot continue from {}; delete it to start afresh",
                checkpoint.display()
            )
        })?
    } else {
        Checkpoint::new(stages[0].initial())
    };
    let mut writer = CheckpointWriter::new(backend, checkpoint);
    while let [task, later @ ..] = &stages[state.progress.stage..] {
        let history = state.progress.stage_history();
        let epoch = history.len();
        let schedule = task.schedule_state(history);
        if epoch >= schedule.epochs {
            let Some(next) = later.first() else { break };
            state.train_state = next.start_from_previous(state.train_state, state.best.clone())?;
            state.progress.start_next_stage();
            continue;
        }

        let later_epochs: usize = later
            .iter()
            .map(|stage| stage.schedule_state(&[]).epochs)
            .sum();
        let batches = task.batches(epoch);
        let number = state.progress.history.len() + 1;
        for (index, plan) in batches.iter().enumerate().skip(state.progress.step) {
            if callbacks.interrupted() {
                writer.save_now(state)?;
                return Err(Interrupted.into());
            }
            let start = Instant::now();
            let step = task.step(&state.train_state.weights(), plan);
            let (train_state, metrics) = state
                .train_state
                .update(
                    backend,
                    task.optimiser(plan),
                    step,
                    plan.lr * schedule.lr_factor,
                )
                .with_context(|| format!("at step {} of epoch {number}", index + 1))?;
            state.train_state = train_state;
            state
                .progress
                .add_step(&metrics, plan.samples.len(), start.elapsed());
            writer.save_after(MAX_SAVE_INTERVAL, &state)?;
            let epochs_left = schedule.epochs - epoch + later_epochs;
            state
                .progress
                .report(callbacks, &metrics, epochs_left, batches.len());
        }

        let weights = state.train_state.ema_weights();
        let (score, valid) = match task.validate(&weights, callbacks) {
            Err(error) if error.is::<Interrupted>() => {
                writer.save_now(state)?;
                return Err(error);
            }
            result => result.with_context(|| format!("validating epoch {number}"))?,
        };
        if state.progress.best_score.is_none_or(|best| score > best) {
            state.best = weights;
            state.progress.best_score = Some(score);
        }
        state.progress.end_epoch(valid, stages.len());
        if let Some(path) = callbacks.history {
            files::write(path, &serde_json::to_vec(&state.progress.history)?)?;
        }
        writer.save_after(T::MIN_SAVE_INTERVAL, &state)?;
    }
    Ok(TrainOutput {
        best: state.best,
        history: state.progress.history,
        _writer: writer,
    })
}
