//! Sends a sweep's runs to Weights & Biases, or writes them as W&B's offline files.
//!
//! The store is the source of truth, and an upload only replays it. Row n of a run's history always
//! becomes line n on the server, so an upload can resume at the line count that the server reports.
//!
//! [`SweepRuns`] reads runs from the store. [`SweepUpload`] sends them through a [`Client`], and
//! [`export`] writes them to files. [`BackgroundThread`] does either one while a sweep runs.

mod account;
mod background;
mod client;
mod naming;
mod offline;
mod program_env;
mod record;
mod run_data;
mod settings;
mod sweep_runs;
mod sweep_upload;
mod upload;

pub use account::{ApiKey, Project};
pub use background::{BackgroundThread, Event};
pub use client::{Client, UploadError};
pub use offline::{ExportCounts, export};
pub use program_env::{ProgramEnv, program_envs};
pub use settings::{Mode, ModeSetting};
pub use sweep_runs::SweepRuns;
pub use sweep_upload::SweepUpload;

use run_data::{JsonFields, RunData, RunEnd};
use upload::SendStatus;
