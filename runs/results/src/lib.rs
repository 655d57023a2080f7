//! Turns the results of a sweep's jobs into tables, significance tests and an HTML report.
//!
//! [`run_results`] finds each run's metrics. A [`Query`] aggregates the runs over their seeds into
//! a [`Table`] of [`Cell`]s, which can be rendered as text, Markdown, LaTeX or CSV, or put in a
//! [`report::Report`]. A built-in workload takes part in each step through its [`Reporter`].

mod aggregate;
mod anonymize;
pub mod columns;
mod compare;
mod condition;
#[cfg(test)]
mod fixtures;
pub mod history;
mod merge;
mod notes;
mod query;
pub mod report;
mod reporter;
mod run_result;
mod table;
pub mod trials;
pub mod units;
pub mod unread_params;

pub use aggregate::{Cell, CellRun, LABEL, Published, Statistic, aggregate, config_key, hash_key};
pub use anonymize::{Anonymizer, user_names};
pub use compare::Difference;
pub use condition::Condition;
pub use merge::{SweepResults, merge_sweeps};
pub use query::Query;
pub use reporter::{CommandReporter, JobResults, Reporter, reporter_for};
pub use run_result::{RunResult, run_key, run_metrics, run_results};
pub use table::{Metric, SimpleTable, Table, TableValue};
