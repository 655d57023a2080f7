//! The checks that the paper adds to `orch doctor`.

mod cuda;
mod data;

pub use cuda::check_gpu_libraries;
pub use data::{check_default_inputs, check_plan_inputs};
