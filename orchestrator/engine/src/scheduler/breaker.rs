//! A circuit breaker, which detects a stage whose jobs all fail.
//!
//! The first jobs of a sweep are alike, so their failures say little about the others. Before it
//! gives up, the scheduler therefore tries a sample from all over the stage.

/// The sample is drawn after this many failures without a success.
const FAILURES_BEFORE_SAMPLE: usize = 4;
/// The number of jobs in the sample.
pub(super) const SAMPLE_SIZE: usize = 8;
/// A job counts as working once it has run this many times as long as the longest failure, plus
/// [`HEALTHY_SECONDS`].
const HEALTHY_FACTOR: f64 = 2.0;
const HEALTHY_SECONDS: f64 = 5.0;

/// The failures of one stage since the coordinator started.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Breaker {
    works: bool,
    failures: usize,
    longest_failure: f64,
}

impl Breaker {
    pub fn record_success(&mut self) {
        self.works = true;
    }

    /// Records a job that failed after `seconds`. Returns whether to draw the sample now.
    pub fn record_failure(&mut self, seconds: f64) -> bool {
        self.failures += 1;
        self.longest_failure = self.longest_failure.max(seconds);
        !self.works && self.failures == FAILURES_BEFORE_SAMPLE
    }

    /// Records that a job of the stage is still running after `seconds`.
    pub fn record_running(&mut self, seconds: f64) {
        let healthy = self.longest_failure * HEALTHY_FACTOR + HEALTHY_SECONDS;
        self.works |= self.is_tripped() && seconds > healthy;
    }

    /// Whether the first jobs and the sample have all failed.
    pub fn is_tripped(&self) -> bool {
        !self.works && self.failures >= FAILURES_BEFORE_SAMPLE + SAMPLE_SIZE
    }
}
