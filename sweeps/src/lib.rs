//! Turns a recipe into a [`Plan`]: a graph of jobs named by their content.

mod command;
mod digest;
mod error;
mod graph;
mod input;
mod paths;
mod plan;
mod value;
mod workload;

pub use command::COMMAND;
pub use digest::{Digest, JobId};
pub use error::{Fault, RecipeError};
pub use graph::{Graph, JobSpec};
pub use input::{Content, Host, Input, InputError};
pub use paths::written_path;
pub use plan::{InputId, Job, Missing, Plan, Report, Resources, Run};
pub use value::{Key, Params, Value, from_params};
pub use workload::{Reads, Workload};
