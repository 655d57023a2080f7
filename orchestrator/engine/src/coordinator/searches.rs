//! Decides when the coordinator consults its search driver.

use std::collections::HashSet;
use std::future;
use std::time::{Duration, Instant};

use sweeps::JobId;

use super::background::BackgroundWorker;
use crate::search::{SearchDriver, SearchRequest, SearchUpdate};

/// While jobs run, the driver rests this many times as long as it last worked, up to [`MAX_PAUSE`].
/// Deciding a large plan after every short job would otherwise take a whole core.
const PAUSE_FACTOR: u32 = 4;
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// The coordinator's handle on the [`SearchDriver`]'s thread.
pub struct Searches {
    /// `None` if the sweep has no search, or the driver has failed.
    driver: Option<BackgroundWorker<SearchRequest, anyhow::Result<SearchUpdate>>>,
    /// Whether a job may have settled since the last request.
    is_stale: bool,
    requested_at: Instant,
    paused_until: Instant,
}

impl Searches {
    /// Moves the driver, if there is one, to a thread of its own.
    pub fn start(driver: Option<SearchDriver>) -> Self {
        let spawn = |mut driver: SearchDriver| {
            BackgroundWorker::spawn(move |request| driver.advance(&request))
        };
        Self {
            driver: driver.map(spawn),
            is_stale: false,
            requested_at: Instant::now(),
            paused_until: Instant::now(),
        }
    }

    /// Notes that a job may have settled.
    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Whether the driver has seen every settled job, and its answer has been received.
    pub fn is_up_to_date(&self) -> bool {
        self.driver
            .as_ref()
            .is_none_or(|driver| !driver.is_busy() && !self.is_stale)
    }

    /// Asks the driver to decide, if anything has changed and the driver is free. An idle scheduler
    /// has nothing else to wait for, so it cuts the driver's pause short.
    pub fn request_if_due(
        &mut self,
        is_idle: bool,
        wants_jobs: bool,
        unsettled: impl FnOnce() -> HashSet<JobId>,
    ) {
        if let Some(driver) = &mut self.driver
            && self.is_stale
            && !driver.is_busy()
            && (is_idle || Instant::now() >= self.paused_until)
        {
            let unsettled = if is_idle { HashSet::new() } else { unsettled() };
            driver.send(SearchRequest {
                unsettled,
                wants_jobs,
            });
            self.is_stale = false;
            self.requested_at = Instant::now();
        }
    }

    /// Waits for the driver's answer. Cancel-safe.
    pub async fn recv(&mut self) -> anyhow::Result<SearchUpdate> {
        let Some(driver) = &mut self.driver else {
            return future::pending().await;
        };
        let update = driver.recv().await.and_then(|update| update);
        self.paused_until =
            Instant::now() + (self.requested_at.elapsed() * PAUSE_FACTOR).min(MAX_PAUSE);
        if update.is_err() {
            self.driver = None;
        }
        update
    }
}
