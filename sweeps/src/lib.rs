//! Turns a recipe into a [`Plan`]: a graph of jobs named by their content.
//!
//! [`Recipe::load`] reads the file and those that it extends, and [`plan`] expands it. A
//! [`Workload`] says which parameters exist and which jobs a run needs.

mod command;
mod digest;
mod direction;
mod error;
mod graph;
mod grid;
mod include;
mod input;
mod layer;
mod library;
mod limits;
mod literal;
mod loader;
mod overrides;
mod paths;
mod patterns;
mod plan;
mod planner;
mod programs;
mod python_json;
mod recipe;
mod rounds;
mod row;
mod rules;
mod schema;
mod search;
mod sections;
mod syntax;
mod table;
mod twins;
mod unpassed;
mod value;
mod workload;

pub use command::COMMAND;
pub use diagnostic::Diagnostic;
pub use digest::{Digest, JobId};
pub use direction::higher_is_better;
pub use error::RecipeError;
pub use graph::{Graph, JobSpec};
pub use input::{Content, Host, Input, InputError};
pub use library::Library;
pub use literal::Literal;
pub use overrides::{Overrides, parse_setting};
pub use paths::written_path;
pub use plan::{InputId, Job, Missing, Plan, Report, Resources, Run};
pub use planner::plan;
pub use python_json::from_python_json;
pub use recipe::Recipe;
pub use schema::{Vocabulary, json_schema};
pub use search::{Choice, Search, Standing};
pub use value::{Key, Params, Value, differing_keys, from_params};
pub use workload::{Reads, Scoring, Workload};
