//! What happened: the store's files, their index, and the tables made from them.
//!
//! Whatever must not be lost is a file, written with `fsync` and one rename. The sled [`Index`]
//! is derived from those files, and is thrown away at the first doubt.

mod attempt;
mod cancellation;
mod checked_json;
mod compare;
mod condition;
mod continuation;
mod error;
mod files;
mod garbage;
mod history;
mod index;
mod job;
mod lease;
mod metrics;
mod output;
mod params;
mod quoted_number;
pub mod report;
mod session;
mod store;
mod submission;
mod summary;
mod table;
mod text;
pub mod wandb;

pub use attempt::{Attempt, Cause, End, Failure, Outcome, Start, Success, UsedCard, now};
pub use compare::{Difference, compare};
pub use condition::Condition;
pub use error::{At, StoreError};
pub use files::{modified_since, read_json, replace_json, save_new};
pub use garbage::{Garbage, Wanted};
pub use history::{Journal, NewRows, Reading, Reported, average_ranks, rows};
pub use index::Index;
pub use job::{AttemptFolder, Claim, JobFolder, JobState};
pub use lease::{Holder, host};
pub use metrics::Metrics;
pub use params::{ParamsWatch, has_opened_params};
pub use session::{Session, SessionHandle};
pub use store::{FORMAT, Store, Sweep, SweepId};
pub use submission::{SLURM_LOG, Submission};
pub use summary::{
    Cell, LABEL, Member, Published, RunResult, Statistic, identity, pool, settings, summarise,
    value_of,
};
pub use table::{Entry, Metric, Plain, Table};
pub use text::{grid, printable, quoted_list};
