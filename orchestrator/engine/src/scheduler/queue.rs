//! The jobs that could start, in the order in which they should.
//!
//! Jobs of one kind take about as long as each other, so it is the kinds that are ranked. A new
//! measurement then moves one entry, however many seeds there are.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use super::{Before, Measure, Task};

/// How many kinds are looked at for one that fits, when the first does not.
const LOOKAHEAD: usize = 32;

/// Smaller goes first. The fields are in the order in which they count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// Last time's failures must not keep the untried jobs from ever running.
    failed_before: bool,
    nothing_waits_for_it: bool,
    /// One of each kind starts early, since any of them could turn out to be the long one.
    started: bool,
    measured: bool,
    /// Seconds if measured, else the guess. The bits of a positive float sort as it does.
    length: Reverse<u64>,
    kind: usize,
}

#[derive(Debug, Default)]
struct Kind {
    /// Each job, and whether it failed in an earlier sweep.
    ready: VecDeque<(usize, bool)>,
    rank: Option<Rank>,
    on_gpu: bool,
    cost: f64,
    has_dependants: bool,
    started: bool,
    finished: u32,
    seconds: f64,
    gpu_memory: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Queue {
    kinds: Vec<Kind>,
    /// The ranked kinds, those for the CPU apart: they must not wait behind jobs that need a card.
    lanes: [BTreeSet<Rank>; 2],
    /// Jobs that go before all ranks.
    urgent: VecDeque<usize>,
    len: usize,
}

impl Queue {
    pub fn new(tasks: &[Task]) -> Self {
        let count = tasks.iter().map(|task| task.kind + 1).max().unwrap_or(0);
        let mut kinds: Vec<Kind> = std::iter::repeat_with(Kind::default).take(count).collect();
        for task in tasks {
            kinds[task.kind].on_gpu = task.gpus > 0;
            kinds[task.kind].cost = task.cost;
            task.needs
                .iter()
                .for_each(|&need| kinds[tasks[need].kind].has_dependants = true);
        }
        Self {
            kinds,
            lanes: Default::default(),
            urgent: VecDeque::new(),
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, job: usize, task: &Task) {
        self.kinds[task.kind]
            .ready
            .push_back((job, task.before == Before::Failed));
        self.len += 1;
        self.rerank(task.kind);
    }

    pub fn push_urgent(&mut self, job: usize) {
        self.urgent.push_back(job);
        self.len += 1;
    }

    /// Takes out a job that is queued.
    pub fn remove(&mut self, job: usize, task: &Task) {
        let kind = &mut self.kinds[task.kind];
        if let Some(place) = self.urgent.iter().position(|&urgent| urgent == job) {
            self.urgent.remove(place);
        } else if let Some(place) = kind.ready.iter().position(|&(ready, _)| ready == job) {
            kind.ready.remove(place);
        }
        kind.started = true;
        self.len -= 1;
        self.rerank(task.kind);
    }

    /// The jobs that are worth trying to place, best first.
    pub fn candidates(&self) -> impl Iterator<Item = usize> {
        let ranked = self
            .lanes
            .iter()
            .rev()
            .flat_map(|lane| lane.iter().take(LOOKAHEAD));
        let heads = ranked.map(|rank| self.kinds[rank.kind].ready[0].0);
        self.urgent.iter().copied().chain(heads)
    }

    pub fn record(&mut self, kind: usize, measure: Measure) {
        let entry = &mut self.kinds[kind];
        entry.started = true;
        entry.finished += 1;
        entry.seconds += measure.seconds;
        entry.gpu_memory = entry.gpu_memory.max(measure.gpu_memory);
        self.rerank(kind);
    }

    /// The mean time of the kind's finished jobs.
    pub fn seconds(&self, kind: usize) -> Option<f64> {
        let Kind {
            finished, seconds, ..
        } = self.kinds[kind];
        (finished > 0).then(|| seconds / f64::from(finished))
    }

    /// The most memory that one of the kind's finished jobs held.
    pub fn gpu_memory(&self, kind: usize) -> Option<u64> {
        self.kinds[kind].gpu_memory
    }

    fn rerank(&mut self, index: usize) {
        let seconds = self.seconds(index);
        let kind = &mut self.kinds[index];
        let lane = &mut self.lanes[usize::from(kind.on_gpu)];
        if let Some(old) = kind.rank {
            lane.remove(&old);
        }
        kind.rank = kind.ready.front().map(|&(_, failed_before)| Rank {
            failed_before,
            nothing_waits_for_it: !kind.has_dependants,
            started: kind.started,
            measured: seconds.is_some(),
            length: Reverse(seconds.unwrap_or(kind.cost).to_bits()),
            kind: index,
        });
        lane.extend(kind.rank);
    }
}
