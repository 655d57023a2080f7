//! A small neural-network library on burn: kernels, layers, a frozen decoder with LoRA, an optimiser
//! and a resumable training loop. `docs/architecture.md` explains the design.

pub mod backbone;
mod backend;
pub mod custom;
pub mod decoder;
pub mod draws;
pub mod formula;
pub mod kernels;
pub mod layers;
mod module;
pub mod operations;
pub mod parameters;
pub mod pass;
pub mod self_test;
pub mod tensor_file;
pub mod training;

pub use backend::{Backend, OutOfMemory};
pub use module::Module;
pub use parameters::StateDict;
