//! Where a job runs: the pool of GPUs, local processes that leave nothing behind, and [`slurm`].
//!
//! A coordinator hands each job to one of its [`Runners`]. The runner takes a [`Reservation`] on
//! the job's cards, starts the job under a [`Supervisor`], and outlives the coordinator if it has
//! to. Every process of a job carries the job's [`Mark`], by which it is found even when both the
//! coordinator and the runner were killed.

mod cards;
mod mark;
mod process;
mod reservation;
mod runners;
pub mod slurm;
mod supervisor;

pub use cards::{Card, CardError, cuda_ordinals, find_cards, visible_cards};
pub use mark::{Mark, PATIENCE};
pub use reservation::{Exclusive, Ledger, Load, Reservation, Share};
pub use runners::{Heard, RunnerId, Runners, own_program, restore_name};
pub use supervisor::{Supervised, Supervisor, Wake};
