//! Turns a recipe into a [`Plan`]: a graph of jobs whose ids are digests of their content.
//!
//! [`Recipe::load`] reads a recipe file and the files that it extends, and [`plan()`] expands the
//! recipe. A [`Workload`] says which parameters exist and which jobs a run needs.
//!
//! | Folder | Purpose |
//! |---|---|
//! | `recipe/` | Reads recipe files and `--set` flags, and reports errors with their location |
//! | `expand/` | Expands a recipe's variants, matrix and rules into runs |
//! | `graph/` | Jobs, their dependencies and their input files |
//! | `search/` | Chooses the winners of a hyperparameter search from finished runs |
//! | `plan/` | The result, and its stored form |

mod digest;
mod expand;
mod graph;
mod limits;
mod paths;
mod plan;
mod recipe;
mod search;
mod value;
mod workload;

pub use diagnostic::Diagnostic;
pub use digest::{Digest, JobId};
pub use expand::plan;
pub use graph::builder::{GraphBuilder, JobSpec};
pub use graph::context::PlanContext;
pub use graph::input::{CommandFolder, Fingerprint, Input, InputError};
pub use graph::job::{Action, COMMAND, Job, Resources, UserCommand};
pub use graph::patterns::check_pattern;
pub use graph::template::{Argument, Template};
pub use graph::{InputId, JobGraph};
pub use paths::written_path;
pub use plan::{MissingInput, Plan, Preview, ReportSpec, Run, TableSpec};
pub use recipe::Recipe;
pub use recipe::built_in::BuiltInRecipes;
pub use recipe::error::{RecipeError, Span, WithSpan};
pub use recipe::literal::Literal;
pub use recipe::node::Node;
pub use recipe::overrides::{KeyValue, Overrides, parse_setting};
pub use recipe::schema::{WorkloadSchema, command_keys, json_schema};
pub use recipe::sections::Variant;
pub use search::direction::higher_is_better;
pub use search::{CandidateScore, RoundResult, SearchState, SearchTree};
pub use value::{Name, Params, SEED, Value, differing_keys, from_params};
pub use workload::{RunOutputs, ScoringSetup, Workload};
