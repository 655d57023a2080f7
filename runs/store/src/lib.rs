//! The store: the folder that holds orch's sweeps, jobs and results as plain files.
//!
//! - [`Store`] is the root folder, with each sweep's plan and [`Sweep`] record.
//! - [`JobFolder`] holds one job's [`Attempt`]s, checkpoints and result. Writing to it requires the
//!   [`JobLock`].
//! - [`HistoryReader`] turns the metrics that a user's program reports into a history and a result.
//! - [`Session`] lets other processes see and control a running sweep.
//! - [`Index`] is a sled cache of values derived from the files. It is rebuilt whenever in doubt.
//!
//! Every file that must not be lost is written atomically and synced to disk.

mod checked_json;
mod error;
mod files;
mod gc;
mod history;
mod index;
mod job;
mod session;
mod store;
mod sweep;

pub use self::store::{FORMAT, Store};
pub use error::{IoContext, StoreError};
pub use files::{
    modified_since, read_json, replace_json, save, save_json, save_new, sync, try_lock_folder,
};
pub use gc::{GcItem, GcOptions};
pub use history::{
    FinalMetrics, HistoryReader, Metrics, MetricsRow, NewRows, X_AXIS_COUNTERS, average_ranks,
    mean, parse_rows,
};
pub use index::Index;
pub use job::{
    Attempt, AttemptEnd, AttemptFolder, ExitStatus, Failure, FailureCause, GpuInfo, JobFolder,
    JobLock, JobState, Outcome, ParamsWatch, SLURM_LOG, StartMode, Submission, Success,
    has_opened_params, now,
};
pub use session::{Lease, Session, SessionHandle, hostname};
pub use sweep::{Sweep, SweepId};
