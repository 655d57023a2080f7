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
mod job;
mod layer;
mod library;
mod limits;
mod literal;
mod loader;
mod migrate;
mod overrides;
mod paths;
mod patterns;
mod plan;
mod planner;
mod programs;
mod recipe;
mod rounds;
mod row;
mod rules;
mod schema;
mod search;
mod sections;
mod stored;
mod syntax;
mod table;
mod template;
mod twins;
mod unpassed;
mod value;
mod workload;

pub use command::COMMAND;
pub use diagnostic::Diagnostic;
pub use digest::{Digest, JobId};
pub use direction::higher_is_better;
pub use error::RecipeError;
pub use graph::{GraphBuilder, JobSpec};
pub use input::{Fingerprint, Input, InputError, PlanContext};
pub use job::{Action, Job, Resources, UserCommand};
pub use library::BuiltInRecipes;
pub use literal::Literal;
pub use overrides::{Overrides, parse_setting};
pub use paths::written_path;
pub use plan::{InputId, JobGraph, MissingInput, Plan, Preview, ReportSpec, Run, TableSpec};
pub use planner::plan;
pub use recipe::Recipe;
pub use schema::{WorkloadSchema, json_schema};
pub use search::{CandidateScore, RoundResult, SearchState, SearchTree};
pub use template::{Argument, Template};
pub use value::{Name, Params, SEED, Value, differing_keys, from_params};
pub use workload::{RunOutputs, ScoringSetup, Workload};

#[deprecated(note = "use Name")]
pub type Key = Name;
#[deprecated(note = "use RunOutputs")]
pub type Reads = RunOutputs;
#[deprecated(note = "use ScoringSetup")]
pub type Scoring = ScoringSetup;
#[deprecated(note = "use RoundResult")]
pub type Choice = RoundResult;
#[deprecated(note = "use GraphBuilder")]
pub type Graph<'a> = GraphBuilder<'a>;
#[deprecated(note = "use PlanContext")]
pub type Host = PlanContext;
#[deprecated(note = "use WorkloadSchema")]
pub type Vocabulary = WorkloadSchema;
#[deprecated(note = "use MissingInput")]
pub type Missing = MissingInput;
#[deprecated(note = "use ReportSpec")]
pub type Report = ReportSpec;
#[deprecated(note = "use Fingerprint")]
pub type Content = Fingerprint;
