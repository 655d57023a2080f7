//! Aggregation of runs over seeds, significance tests, tables and the HTML report.

mod compare;
mod condition;
pub mod report;
mod reporter;
mod summary;
mod table;
pub use compare::{Difference, compare};
pub use condition::Condition;
pub use reporter::{CommandReporter, JobResults, Reporter};
pub use summary::{
    Cell, LABEL, Member, Published, RunResult, Statistic, identity, pool, settings, summarise,
    value_of,
};
pub use table::{Entry, Metric, Plain, Table};
