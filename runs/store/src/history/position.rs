//! Where in a training a row was reported.

use std::cmp::Ordering;

use super::MetricsRow;

/// The names that count progress, from the slowest to the fastest. Plurals such as `epochs` are
/// left out, since they usually name a hyperparameter.
const LEVELS: [&str; 11] = [
    "fold",
    "round",
    "epoch",
    "episode",
    "global_step",
    "num_updates",
    "timestep",
    "step",
    "iteration",
    "iter",
    "batch_idx",
];
/// What loggers put before those names.
const PREFIXES: [&str; 6] = ["train/", "train.", "train_", "trainer/", "current_", "_"];

fn level(name: &str) -> Option<usize> {
    let bare = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix));
    let name = bare.unwrap_or(name);
    LEVELS
        .iter()
        .position(|level| level.eq_ignore_ascii_case(name))
}

pub(super) fn is_counter(name: &str) -> bool {
    level(name).is_some()
}

/// The bits of a row's counters, by level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Position([Option<u64>; LEVELS.len()]);

impl Position {
    pub fn of(row: &MetricsRow) -> Self {
        let mut position = Self::default();
        for (name, value) in row.iter() {
            if let Some(level) = level(name) {
                position.0[level] = value.map(f64::to_bits);
            }
        }
        position
    }

    /// Whether the row has any counter.
    pub fn is_known(&self) -> bool {
        *self != Self::default()
    }

    /// The order by the counters that both have. `None` if they have none in common.
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        let shared = (self.0.iter().zip(&other.0)).filter_map(|(own, others)| own.zip(*others));
        shared
            .map(|(own, others)| f64::from_bits(own).total_cmp(&f64::from_bits(others)))
            .reduce(Ordering::then)
    }
}
