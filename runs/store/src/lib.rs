//! The store: jobs, attempts and sweeps as files, and their index.
//!
//! Whatever must not be lost is a file, written with `fsync` and one rename. The sled [`Index`]
//! is derived from those files, and is thrown away at the first doubt.

mod attempt;
mod cancellation;
mod checked_json;
mod continuation;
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
pub use attempt::{Attempt, Cause, End, Failure, Outcome, Start, Success, UsedCard, now};
pub use error::{At, StoreError};
pub use files::{modified_since, read_json, replace_json, save_new};
pub use garbage::{Garbage, Wanted};
pub use history::{COUNTERS, Journal, NewRows, Reading, Reported, average_ranks, rows};
pub use index::Index;
pub use job::{AttemptFolder, Claim, JobFolder, JobState};
pub use lease::{Holder, host};
pub use metrics::{Metrics, mean};
pub use params::{ParamsWatch, has_opened_params};
pub use session::{Session, SessionHandle};
pub use submission::{SLURM_LOG, Submission};
pub use text::{grid, printable, quoted_list};
