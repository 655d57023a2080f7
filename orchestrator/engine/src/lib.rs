//! Runs the jobs of a plan on local GPUs or on Slurm.
//!
//! The [`coordinator`] owns a sweep, asks the [`scheduler`] what to start, and hands each attempt to
//! an [`executor`], which starts a [`runner`] process for it. What a job computes is up to its
//! [`workload`]. The engine prints nothing itself: see [`coordinator::Observer`].

pub mod cancel;
pub mod coordinator;
pub mod executor;
pub mod exit;
pub mod machine;
pub mod names;
pub mod output;
pub mod runner;
pub mod scheduler;
pub mod search;
pub mod sessions;
pub mod settings;
pub mod status;
pub mod worker;
pub mod workload;
