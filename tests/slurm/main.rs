//! `--on slurm`, tested through the real binary against the one-node cluster of `tests/slurm/cluster`.

mod faults;
mod hanging;
mod missing;
// Public, so that the parts that only other tests use are not dead code here.
#[path = "../pool/project/mod.rs"]
pub mod project;
mod saving;
mod site;
mod submitting;
mod sweeping;
#[cfg(feature = "paper")]
mod training;
#[path = "../pool/wandb_server.rs"]
pub mod wandb_server;
