//! A small neural-network library on burn: kernels, layers, a frozen decoder with LoRA, an
//! optimiser and a resumable training loop. `docs/architecture.md` explains the design.

pub mod autograd;
pub mod backbone;
mod backend;
pub mod context;
pub mod decoder;
pub mod expr;
pub mod kernels;
pub mod layers;
mod module;
pub mod operations;
pub mod parameters;
pub mod rng;
pub mod self_test;
pub mod tensor_file;
pub mod training;

pub use backend::{Backend, OutOfMemory};
pub use module::Module;
pub use parameters::StateDict;
