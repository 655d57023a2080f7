//! End-to-end tests of what a new user meets first: built-in recipes, `orch doctor`, CUDA's
//! libraries, the schema, logging and the shell.

#[cfg(feature = "paper")]
mod built_in;
#[cfg(feature = "paper")]
mod cuda;
mod doctor;
mod logging;
#[cfg(not(feature = "paper"))]
mod no_paper;
// Public, so that the helpers which only the pool's tests use do not count as dead code.
#[path = "../pool/project/mod.rs"]
pub mod project;
#[cfg(feature = "paper")]
mod schema;
mod shell;
