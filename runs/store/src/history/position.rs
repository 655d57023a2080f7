//! The position of a row in a training run, as given by counters such as `epoch` and `step`.

use std::cmp::Ordering;

use super::MetricsRow;

/// The counters, which are the metrics that count progress, from the slowest to the fastest. The
/// number is a counter's index in [`X_AXIS_COUNTERS`]. Plurals such as `epochs` are left out, since
/// they usually name a hyperparameter.
const COUNTERS: [(&str, Option<usize>); 11] = [
    ("fold", None),
    ("round", None),
    ("epoch", Some(4)),
    ("episode", None),
    ("global_step", Some(1)),
    ("num_updates", None),
    ("timestep", None),
    ("step", Some(0)),
    ("iteration", Some(2)),
    ("iter", Some(3)),
    ("batch_idx", None),
];

/// The counters that can be the x axis of a curve, the most preferred first.
pub const X_AXIS_COUNTERS: [&str; 5] = {
    let mut names = [""; 5];
    let mut level = 0;
    while level < COUNTERS.len() {
        if let (name, Some(preference)) = COUNTERS[level] {
            names[preference] = name;
        }
        level += 1;
    }
    names
};

/// The prefixes that loggers put before the names of counters.
const PREFIXES: [&str; 6] = ["train/", "train.", "train_", "trainer/", "current_", "_"];

/// The index in [`COUNTERS`] of the counter called `name`, ignoring case and [`PREFIXES`].
fn level(name: &str) -> Option<usize> {
    let bare = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix));
    let name = bare.unwrap_or(name);
    COUNTERS
        .iter()
        .position(|(counter, _)| counter.eq_ignore_ascii_case(name))
}

pub(super) fn is_counter(name: &str) -> bool {
    level(name).is_some()
}

/// The values of a row's counters, in the order of [`COUNTERS`]. The floats are held as bits, so
/// that a position can be hashed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Position([Option<u64>; COUNTERS.len()]);

impl Position {
    /// The position that the counters in `row` give.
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

    /// Compares two positions by the counters that both have. Returns `None` if they share no
    /// counter.
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        let shared = (self.0.iter().zip(&other.0)).filter_map(|(ours, theirs)| ours.zip(*theirs));
        shared
            .map(|(ours, theirs)| f64::from_bits(ours).total_cmp(&f64::from_bits(theirs)))
            .reduce(Ordering::then)
    }
}
