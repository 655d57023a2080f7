//! The store: jobs, attempts and sweeps as files, and their index.
//!
//! Whatever must not be lost is a file, written with `fsync` and one rename. The sled [`Index`]
//! is derived from those files, and is thrown away at the first doubt.

mod attempt;
mod cancellation;
mod checked_json;
mod continuation;
mod deprecated;
mod error;
pub mod files;
mod garbage;
mod history;
mod index;
mod job;
mod lease;
mod metrics;
mod output;
mod params;
mod quoted_number;
mod session;
mod store;
mod submission;
mod text;

pub use self::store::{FORMAT, Store, Sweep, SweepId};
pub use attempt::{
    Attempt, AttemptEnd, ExitStatus, Failure, FailureCause, GpuInfo, Outcome, StartMode, Success,
    now,
};
pub use deprecated::*;
pub use error::{IoContext, StoreError};
pub use files::{modified_since, read_json, replace_json, save_new};
pub use garbage::{GcItem, GcOptions};
pub use history::{
    FinalMetrics, HistoryReader, MetricsRow, NewRows, X_AXIS_COUNTERS, average_ranks, parse_rows,
};
pub use index::Index;
pub use job::{AttemptFolder, JobFolder, JobLock, JobState};
pub use lease::{Lease, hostname};
pub use metrics::{Metrics, mean};
pub use params::{ParamsWatch, has_opened_params};
pub use session::{Session, SessionHandle};
pub use submission::{SLURM_LOG, Submission};
pub use text::grid;
