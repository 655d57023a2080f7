//! Notices a recipe that fails everywhere.
//!
//! The first jobs of a sweep are alike, so their failing says little about the others. Before it
//! gives up, the scheduler therefore tries a sample from all over the plan.

/// After this many failures without a success, the sample is drawn.
const SUSPICIOUS: usize = 4;
/// The size of the sample.
pub(super) const SAMPLE: usize = 8;
/// A job that has run this many times as long as any that failed, and [`HEALTHY_SECONDS`] more,
/// is taken to work.
const HEALTHY_FACTOR: f64 = 2.0;
const HEALTHY_SECONDS: f64 = 5.0;

/// The record of one stage since the sweep started.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Breaker {
    works: bool,
    failures: usize,
    longest_failure: f64,
}

impl Breaker {
    pub fn succeeded(&mut self) {
        self.works = true;
    }

    /// Returns whether it is time to draw the sample.
    pub fn failed(&mut self, seconds: f64) -> bool {
        self.failures += 1;
        self.longest_failure = self.longest_failure.max(seconds);
        !self.works && self.failures == SUSPICIOUS
    }

    /// One of the stage's jobs has been running for this long.
    pub fn survived(&mut self, seconds: f64) {
        let healthy = self.longest_failure * HEALTHY_FACTOR + HEALTHY_SECONDS;
        self.works |= self.is_tripped() && seconds > healthy;
    }

    pub fn is_tripped(&self) -> bool {
        !self.works && self.failures >= SUSPICIOUS + SAMPLE
    }
}
