//! The paper's workload, tested through the real binary.

mod benchmarks;
mod best_epoch;
#[cfg(feature = "cuda")]
mod cuda;
mod damage;
mod demo;
mod eval;
mod export;
mod given;
mod own;
mod permanent;
mod published;
mod recipes;
// Public, so that the parts that only the pool's tests use are not dead code here.
#[path = "../pool/project/mod.rs"]
pub mod project;
mod support;
mod training;
mod versions;
