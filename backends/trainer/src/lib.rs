//! Everything that knows burn: the frozen decoder, the fusion model around it, the baselines,
//! the unimodal experts and the training loop. `docs/architecture.md` explains the design.

pub mod backbone;
pub mod baselines;
pub mod bench;
mod custom;
pub mod decoder;
pub mod draws;
pub mod engine;
pub mod expert;
pub mod formula;
pub mod fusion;
pub mod kernels;
mod layers;
pub mod operations;
pub mod parameters;
pub mod pass;
pub mod self_test;
pub mod tensor_file;
pub mod training;

pub use engine::Engine;
