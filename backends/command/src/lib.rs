//! Users' own programs as a workload: a recipe's `[command]` runs once for each set of parameters.

#[cfg(feature = "execution")]
mod execution;
mod planning;

#[cfg(feature = "execution")]
pub use execution::Commands;
pub use planning::{CommandPlanner, NoBuiltIn};
