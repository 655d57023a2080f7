//! What a new user meets first, tested through the real binary.

mod built_in;
mod cuda;
mod doctor;
// Public, so that the parts that only the pool's tests use are not dead code here.
#[path = "../pool/project/mod.rs"]
pub mod project;
mod schema;
mod shell;
