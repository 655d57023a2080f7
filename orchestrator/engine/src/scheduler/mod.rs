//! Decides what runs where and when.
//!
//! [`Scheduler::step`] is a synchronous function from an event to actions. It reads no clock and
//! touches no file or process, so whoever carries out the actions decides where jobs really run.
//! Jobs and cards are known by their positions in the lists that the scheduler was given.

mod breaker;
mod endings;
mod launches;
mod outlook;
mod pool;
mod queue;
mod state;
#[cfg(test)]
mod tests;

use launch::{Load, Share};
use store::Cause;

pub use outlook::{Outlook, Wait};
use pool::Demand;
pub use pool::Standing;
pub use state::Scheduler;

/// A job, as far as scheduling goes.
#[derive(Clone, Debug)]
pub struct Task {
    /// The jobs that must be done first. They come earlier in the list.
    pub needs: Vec<usize>,
    /// Numbers the stages from 0.
    pub stage: usize,
    /// Numbers from 0 the groups of jobs that differ only in their seed.
    pub kind: usize,
    /// A guess at its running time, relative to the others.
    pub cost: f64,
    pub gpus: u32,
    /// The cards that it cannot run on, such as those without bf16.
    pub excluded_cards: Vec<usize>,
    /// The cores that it keeps busy while it computes on a card.
    pub min_threads: usize,
    pub memory: Memory,
    pub retries: u32,
    pub before: Before,
}

impl Task {
    fn demand(&self) -> Demand {
        let memory = if let Memory::Declared(bytes) = self.memory {
            bytes
        } else {
            0
        };
        Demand {
            cards: self.gpus as usize,
            memory,
            excluded: self.excluded_cards.clone(),
        }
    }
}

/// What is known of the memory that a job takes on each of its cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    /// It takes what there is.
    Whole,
    Declared(u64),
    /// It has a card to itself until a job of its kind has been measured.
    Measured,
}

/// Where a job stood when the sweep started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Before {
    Untried,
    Failed,
    /// It has failed or was cancelled in an earlier round, and runs again only if that is asked for.
    GivenUp,
    Done(Measure),
    /// Another sweep runs it.
    Elsewhere,
    /// It outlived an earlier coordinator of this sweep, and is ours to count and to stop.
    Orphaned,
    /// It is not to run this time.
    Unwanted,
}

/// What a finished job took.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measure {
    pub seconds: f64,
    pub gpu_memory: Option<u64>,
}

/// How much may run at once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// `--jobs`, which replaces the limits that follow from the cores and cards.
    pub jobs: Option<usize>,
    pub cores: usize,
    pub fail_fast: bool,
}

/// Something that has happened.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Time has passed.
    Tick,
    /// A fresh reading of every card; `None` where there is none.
    Loads(Vec<Option<Load>>),
    /// A job that was launched, or that ran elsewhere, no longer runs.
    Ended(usize, End),
    Halt(Halt),
    Cancel(usize),
    /// Try this failed or cancelled job again; or all of them.
    Retry(Option<usize>),
    AddCard(usize),
    /// Launch no more on this card. With `evict`, its jobs stop and move.
    RemoveCard {
        card: usize,
        evict: bool,
    },
}

/// How a launch ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Succeeded(Measure),
    Failed(Cause),
    /// It stopped unfinished, through no fault of its own.
    Stopped,
    /// It had to make way, and is to continue.
    Suspended,
    /// Its runner died.
    Lost,
    /// It never started, because another process has claimed it.
    Taken,
    /// It never started, because its card had filled up.
    NoRoom,
}

/// Why no more jobs are launched. The order matters: a later reason overrides an earlier one, and
/// from `Interrupted` on running jobs are stopped too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Halt {
    FailFast,
    /// Every job that was tried has failed.
    Hopeless,
    /// The store cannot be written.
    Trouble,
    Interrupted,
    Killed,
}

/// Something to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Launch(Launch),
    Stop { job: usize, at_once: bool },
    Tell(Notice),
}

/// A job and what it is given.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub job: usize,
    pub cards: Vec<usize>,
    pub share: Share,
    pub threads: usize,
}

/// A decision that the user should hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Retrying(usize),
    RetryingAlone(usize),
    /// A job that failed on a suspect card goes to another.
    Moving(usize),
    SetAside(usize),
    Reinstated(usize),
}
