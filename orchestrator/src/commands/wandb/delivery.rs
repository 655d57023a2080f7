//! Passes over a sweep's runs, and what to do when the server does not take them.

use std::collections::HashSet;
use std::time::Duration;

use store::{Store, SweepId};
use wandb::{Account, Client, Project, Sent, Trouble, Uploader};

use super::snapshots::Snapshots;

/// The longest wait of our own choosing between two tries.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// After this many internal errors in a row, a pass takes the whole server to be down.
const MAX_INTERNAL_ERRORS: usize = 5;

/// The upload of one sweep.
pub struct Delivery {
    /// A run is settled once it has succeeded and is on the server, or has been rejected.
    snapshots: Snapshots,
    pub uploader: Uploader,
    /// The runs of which the server has got something.
    pub sent: HashSet<Vec<u8>>,
    /// Each run that the server has rejected, and why.
    pub rejected: Vec<String>,
    /// The runs that were left to another process in the last pass.
    pub busy: usize,
    /// The tries that have failed since something got through.
    pub failures: u32,
}

impl Delivery {
    /// Fails if there is no key. See [`Uploader::new`] for `verify`.
    pub fn new(
        store: &Store,
        sweep: SweepId,
        project: &Project,
        verify: bool,
    ) -> anyhow::Result<Self> {
        let account = Account::find(project).map_err(anyhow::Error::msg)?;
        Ok(Self {
            snapshots: Snapshots::new(store, sweep),
            uploader: Uploader::new(
                store.clone(),
                Client::new(project.clone(), account)?,
                verify,
            ),
            sent: HashSet::new(),
            rejected: Vec::new(),
            busy: 0,
            failures: 0,
        })
    }

    /// Sends what is new, up to the first trouble that is not one run's own. `progress` is told of
    /// each run that gets through.
    pub fn pass(&mut self, progress: &dyn Fn()) -> anyhow::Result<()> {
        self.busy = 0;
        let (mut postponed, mut errors_in_a_row) = (None, 0);
        self.snapshots.pass(|run| {
            let is_final = run
                .ending
                .as_ref()
                .is_some_and(|ending| ending.exit_code == 0);
            Ok(match self.uploader.send(run) {
                Ok(Sent::Busy) => {
                    self.busy += 1;
                    false
                }
                Ok(sent) => {
                    errors_in_a_row = 0;
                    if sent == Sent::News && self.sent.insert(run.key.clone()) || is_final {
                        self.failures = 0;
                        progress();
                    }
                    is_final
                }
                Err(Trouble::Rejected(why) | Trouble::Deleted(why) | Trouble::Conflict(why)) => {
                    self.rejected.push(format!("{}: {why}", run.name));
                    true
                }
                Err(error @ Trouble::Internal(_)) if errors_in_a_row < MAX_INTERNAL_ERRORS => {
                    errors_in_a_row += 1;
                    postponed = Some(error);
                    false
                }
                Err(other) => return Err(other.into()),
            })
        })?;
        if let Some(error) = postponed {
            return Err(error.into());
        }
        self.failures = 0;
        Ok(())
    }

    /// How long to wait before the next try; `None` if trying again is of no use.
    pub fn wait_after(&mut self, error: &anyhow::Error) -> Option<Duration> {
        self.failures += 1;
        let own = Duration::from_millis(250 << self.failures.min(10)).min(LONGEST_WAIT);
        match error.downcast_ref() {
            Some(Trouble::Passing(_, asked)) => Some(asked.unwrap_or_default().max(own)),
            Some(Trouble::Internal(_)) => Some(own),
            _ => None,
        }
    }
}
