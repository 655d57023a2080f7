//! Users' own programs as a workload.

#[cfg(feature = "execution")]
mod execution;

#[cfg(feature = "execution")]
pub use execution::Commands;
