//! Checks that a job's input files stay as the plan pinned them.

use std::mem;
use std::time::{Duration, Instant, SystemTime};

use sweeps::{InputError, PlanContext};

use super::AttemptSpec;
use crate::machine;

/// The pause after a check is this many times as long as the check took, which bounds the overhead.
const PAUSE_FACTOR: u32 = 200;
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Compares a job's inputs with the plan before, during and after an attempt.
pub struct InputChecker<'a> {
    spec: &'a AttemptSpec,
    context: PlanContext,
    last_unchanged: SystemTime,
    next_poll: Instant,
    /// Whether the previous poll found a change.
    changed_at_last_poll: bool,
}

impl<'a> InputChecker<'a> {
    pub fn new(spec: &'a AttemptSpec) -> Self {
        // A Slurm node writes only to its job's folder, so it must not update the digest cache.
        let read_only = spec.is_on_slurm();
        Self {
            spec,
            context: machine::planning_host(&spec.store, read_only),
            last_unchanged: SystemTime::now(),
            next_poll: Instant::now(),
            changed_at_last_poll: false,
        }
    }

    /// Fails if an input has changed or cannot be read.
    pub fn check(&mut self) -> Result<(), InputError> {
        let checked_at = SystemTime::now();
        let stopwatch = Instant::now();
        for (input, path) in self.spec.inputs.values() {
            input.check_at(path, &self.context)?;
        }
        self.last_unchanged = checked_at;
        self.next_poll = Instant::now() + (stopwatch.elapsed() * PAUSE_FACTOR).min(MAX_PAUSE);
        Ok(())
    }

    /// The latest time at which the inputs are known to have matched the plan.
    pub fn last_unchanged(&self) -> SystemTime {
        self.last_unchanged
    }

    /// Checks the inputs of a running job if a check is due, and returns a change that two polls in
    /// a row have found.
    ///
    /// Polling catches an edit that is undone before the job ends, as by switching branches and
    /// back. One poll is not enough, because an editor that saves by renaming removes a file briefly.
    pub fn poll(&mut self) -> Option<InputError> {
        if Instant::now() < self.next_poll {
            return None;
        }
        let change = match self.check() {
            Ok(()) | Err(InputError::Unreadable { .. }) => None,
            Err(change) => Some(change),
        };
        let is_confirmed = mem::replace(&mut self.changed_at_last_poll, change.is_some());
        change.filter(|_| is_confirmed)
    }
}
