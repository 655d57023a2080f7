//! The plan that a recipe expands to: a job graph, the description of a table, and a search.

mod migrate;
mod stored;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::digest::Encoder;
use crate::{Digest, Input, Job, JobGraph, JobId, Name, Params, SearchState, Value};

/// Everything that is needed to run a sweep and print its table, without the recipe. Its JSON form
/// is defined in `stored.rs`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The recipe's name: its file's stem.
    pub name: String,
    /// The recipe's absolute path.
    pub recipe: PathBuf,
    /// Whether the command line left the recipe as written: no `--only`, and no `--set` but `+=`.
    pub own: bool,
    pub graph: JobGraph,
    pub table: TableSpec,
    pub search: SearchState,
    /// The plans of the included recipes. A plan with parts has all their jobs, and an empty table.
    pub parts: Vec<Plan>,
    pub preview: Preview,
}

/// What a sweep's table of results shows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableSpec {
    /// The parameters that distinguish cells, in the recipe's order, without `seed`.
    pub axes: Vec<Name>,
    /// The runs, in the table's order.
    pub runs: Vec<Run>,
    pub report: ReportSpec,
    /// What a reader of the table must be told, such as that its data is synthetic.
    pub notes: Vec<String>,
}

/// What the user is told before anything runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preview {
    /// Files that the user must supply. A plan with any has placeholder ids: never store or run it.
    pub missing: Vec<MissingInput>,
    /// What a real run would download. Empty unless this is a dry run or files are missing.
    pub downloads: Vec<String>,
    /// Likely mistakes in the recipe. Warnings are not stored.
    pub warnings: Vec<String>,
}

/// One seed of one cell of the table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The label of the run's variant, or the recipe's name if it has no variants.
    pub label: Name,
    /// Every parameter that the run reads, with defaults filled in.
    pub params: Params,
    pub seed: Option<Value>,
    /// The run's values on the axes other than `seed`. Runs of one label and cell are averaged.
    pub cell: Params,
    /// The jobs that the result is read from, by role. Empty while the run waits for a search.
    pub jobs: BTreeMap<Name, JobId>,
    /// The parameters that only say how to score the jobs' outputs.
    pub evaluation: Params,
}

/// The recipe's `[report]`. An empty list leaves the choice to the table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportSpec {
    /// The parameters whose values become groups of columns.
    pub columns: Vec<String>,
    pub metrics: Vec<String>,
    /// The directions that the recipe's searches state with `minimize`, by metric.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub higher_is_better: BTreeMap<String, bool>,
}

/// A file that the user must supply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingInput {
    /// Where the file was expected.
    pub path: PathBuf,
    /// What the file is and where to get it.
    pub source: String,
}

impl Plan {
    /// The sweep's id: a digest of the recipe's path, runs, jobs, resources and report.
    pub fn id(&self) -> Digest {
        if let Some(id) = self.search.decided_from {
            return id;
        }
        let mut encoder = Encoder::new("plan");
        for part in &self.parts {
            encoder.digest(part.id());
        }
        for tree in &self.search.trees {
            tree.root.encode(&mut encoder);
        }
        encoder.text(&self.recipe.to_string_lossy());
        encoder.number(u64::from(self.own));
        for names in [&self.table.report.columns, &self.table.report.metrics] {
            let names = names.iter().map(|name| name.as_str().into());
            encoder.value(&Value::List(names.collect()));
        }
        for run in self.runs_without_parts() {
            encoder
                .text(&run.label)
                .params(&run.params)
                .params(&run.cell);
        }
        for job in &self.graph.jobs {
            encoder.digest(job.id.0);
            job.resources.encode(&mut encoder);
        }
        encoder.finish()
    }

    /// The plans that each have a table: the included ones, or else this one.
    pub fn tables(&self) -> &[Self] {
        if self.parts.is_empty() {
            std::slice::from_ref(self)
        } else {
            &self.parts
        }
    }

    /// The runs of all the tables.
    pub fn table_runs(&self) -> impl Iterator<Item = &Run> {
        self.tables().iter().flat_map(|plan| &plan.table.runs)
    }

    /// The runs of all the tables and all the searches.
    pub fn all_runs(&self) -> impl DoubleEndedIterator<Item = &Run> {
        self.tables().iter().flat_map(Self::runs_without_parts)
    }

    /// This plan's table runs, trials and possible search outcomes, but not those of its parts.
    fn runs_without_parts(&self) -> impl DoubleEndedIterator<Item = &Run> {
        let outcomes = self
            .search
            .trees
            .iter()
            .flat_map(|tree| tree.root.all_runs());
        let runs = self.table.runs.iter();
        runs.chain(&self.search.trials).chain(outcomes)
    }

    /// A job's inputs, by role.
    pub fn inputs_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (&'a str, &'a Input)> {
        let inputs = job.inputs.iter();
        inputs.map(|(role, id)| (role.as_ref(), &self.graph.inputs[id.0]))
    }
}
