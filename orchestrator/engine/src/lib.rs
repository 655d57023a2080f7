//! Runs the jobs of a plan on local GPUs or on Slurm.
//!
//! The [`coordinator`] owns a sweep, asks the [`scheduler`] what to start, and hands each attempt to
//! a [`runner`] process. What a job computes is up to its [`workload`].

pub mod cluster;
pub mod coordinator;
pub mod exit;
pub mod machine;
pub mod names;
pub mod output;
pub mod runner;
pub mod scheduler;
pub mod settings;
pub mod worker;
pub mod workload;
