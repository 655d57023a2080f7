//! What a recipe expands to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::digest::Encoder;
use crate::{Choice, Digest, Input, JobId, Key, Params, Search, Value};

/// Everything that is needed to run a sweep and print its table, without the recipe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The recipe's name: its file's stem.
    pub name: String,
    /// The recipe's absolute path.
    pub recipe: PathBuf,
    /// Whether this is the recipe's own plan: made without `--only`, and no `--set` but `+=`.
    pub own: bool,
    /// The keys that cells are made of, in the recipe's order, without `seed`.
    pub axes: Vec<Key>,
    /// Every job once, each after the jobs that it needs.
    pub jobs: Vec<Job>,
    /// The runs, in the table's order.
    pub runs: Vec<Run>,
    /// The files that jobs read.
    pub inputs: Vec<Input>,
    pub report: Report,
    /// What a reader of the table must be told, such as that its data is synthetic.
    pub notes: Vec<String>,
    /// What the recipe's author should hear before anything runs. It is not stored.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// Files that the user must supply. A plan with any has stand-in ids: never store or run it.
    pub missing: Vec<Missing>,
    /// What a real run would download. Empty unless this is a dry run or files are missing.
    pub downloads: Vec<String>,
    /// The plans of the recipes that it includes. It then has their jobs, and no runs of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Plan>,
    /// One for each cell, in place of the runs, until [`Plan::decide`] has been applied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub searches: Vec<Search>,
    /// The runs of the candidates in the rounds that have been reached. They are in no table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Run>,
    /// The rounds that have ended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub choices: Vec<Choice>,
    /// By stage, how many more jobs there will be if each round's first candidate wins.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pending: BTreeMap<Key, usize>,
    /// The id of the plan with searches that it was made from, which it keeps as it grows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decided_from: Option<Digest>,
}

impl Plan {
    /// Names the plan by its recipe, rows, jobs, resources and report.
    pub fn id(&self) -> Digest {
        if let Some(id) = self.decided_from {
            return id;
        }
        let mut encoder = Encoder::new("plan");
        self.parts
            .iter()
            .map(Self::id)
            .fold(&mut encoder, Encoder::digest);
        self.searches
            .iter()
            .for_each(|search| search.first.encode(&mut encoder));
        encoder.text(&self.recipe.to_string_lossy());
        encoder.number(u64::from(self.own));
        for names in [&self.report.columns, &self.report.metrics] {
            encoder.value(&Value::List(
                names.iter().map(|n| n.as_str().into()).collect(),
            ));
        }
        for run in self.own_runs() {
            encoder
                .text(&run.label)
                .params(&run.params)
                .params(&run.cell);
        }
        for job in &self.jobs {
            let Resources {
                gpus,
                gpu_memory,
                retries,
                timeout,
            } = job.resources;
            encoder.digest(job.id.0);
            let timeout = timeout.map(|limit| limit.as_millis() as u64);
            for limit in [
                gpus.map(u64::from),
                gpu_memory,
                retries.map(u64::from),
                timeout,
            ] {
                encoder.number(limit.unwrap_or(u64::MAX));
            }
        }
        encoder.finish()
    }

    /// The plans that each have a table: those that it includes, or else itself.
    pub fn tables(&self) -> &[Self] {
        match self.parts.is_empty() {
            true => std::slice::from_ref(self),
            false => &self.parts,
        }
    }

    /// The runs of all its tables.
    pub fn table_runs(&self) -> impl Iterator<Item = &Run> {
        self.tables().iter().flat_map(|table| &table.runs)
    }

    /// Those, and the runs of its searches.
    pub fn all_runs(&self) -> impl DoubleEndedIterator<Item = &Run> {
        self.tables().iter().flat_map(Self::own_runs)
    }

    fn own_runs(&self) -> impl DoubleEndedIterator<Item = &Run> {
        let outcomes = self.searches.iter().flat_map(|search| search.first.runs());
        self.runs.iter().chain(&self.trials).chain(outcomes)
    }

    /// A job's inputs, by role.
    pub fn inputs_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (&'a str, &'a Input)> {
        (job.inputs.iter()).map(|(role, id)| (&**role, &self.inputs[id.0]))
    }
}

/// A plan's jobs by id.
pub(crate) struct JobIndex<'a> {
    jobs: &'a [Job],
    places: HashMap<JobId, usize>,
}

impl<'a> JobIndex<'a> {
    pub fn of(jobs: &'a [Job]) -> Self {
        let places = jobs.iter().map(|job| job.id).zip(0..).collect();
        Self { jobs, places }
    }

    /// Those that the runs read or need, in their order.
    pub fn behind<'r>(&self, runs: impl Iterator<Item = &'r Run>) -> Vec<Job> {
        let mut wanted: Vec<JobId> = runs.flat_map(|run| run.jobs.values().copied()).collect();
        let mut found = BTreeSet::new();
        while let Some(id) = wanted.pop() {
            if let Some(&place) = self.places.get(&id).filter(|&&place| found.insert(place)) {
                wanted.extend(self.jobs[place].needs.values());
            }
        }
        found
            .iter()
            .map(|&place| self.jobs[place].clone())
            .collect()
    }
}

/// An index into [`Plan::inputs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InputId(pub usize);

/// One process's work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub stage: Key,
    /// The version of the stage's arithmetic.
    #[serde(default)]
    pub version: u32,
    /// The parameters that this stage reads, with defaults filled in.
    pub params: Params,
    /// The jobs whose outputs it reads, by role.
    pub needs: BTreeMap<Key, JobId>,
    /// The files that it reads, by role.
    pub inputs: BTreeMap<Key, InputId>,
    /// A user's program and its arguments; empty for a workload's own stages.
    /// It runs in the folder that its input [`crate::COMMAND`] resolves to.
    pub command: Vec<String>,
    /// The parameters that must reach a user's program although no argument passes them: those of
    /// `--set`, and those that alone tell this job from another. The job fails unless the program
    /// opens `ORCH_PARAMS`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required: Vec<Key>,
    /// The other parameters that only `ORCH_PARAMS` carries.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpassed: Vec<Key>,
    /// Whether its program continues from what an earlier attempt left in its output folder, even
    /// without checkpoints. It is in no id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resumable: bool,
    pub resources: Resources,
    /// A guess at its running time, good only for comparing jobs of one plan.
    pub cost: f64,
    /// Whether it can use a GPU at all.
    pub gpu: bool,
}

/// One seed of one row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub label: Key,
    /// Every parameter that the run reads, with defaults filled in.
    pub params: Params,
    pub seed: Option<Value>,
    /// Its values on the axes other than `seed`. Runs of one label and cell are averaged.
    pub cell: Params,
    /// The jobs that its result is read from, by role. None while it waits for a search.
    pub jobs: BTreeMap<Key, JobId>,
    /// The parameters that only say how to score those jobs' outputs.
    pub evaluation: Params,
}

/// What a job may use. `None` leaves the choice to the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub gpus: Option<u32>,
    /// In bytes.
    pub gpu_memory: Option<u64>,
    pub retries: Option<u32>,
    pub timeout: Option<Duration>,
}

impl Resources {
    /// These, with whatever `later` states in their place.
    pub(crate) fn overridden_by(self, later: Self) -> Self {
        Self {
            gpus: later.gpus.or(self.gpus),
            gpu_memory: later.gpu_memory.or(self.gpu_memory),
            retries: later.retries.or(self.retries),
            timeout: later.timeout.or(self.timeout),
        }
    }

    /// What a job that two runs share may use, so that neither run's figures limit the other.
    pub(crate) fn largest(self, other: Self) -> Self {
        Self {
            gpus: match (self.gpus, other.gpus) {
                // A run that states nothing gets a GPU if the pool has one.
                (Some(0), None) | (None, Some(0)) => None,
                (own, others) => own.max(others),
            },
            gpu_memory: self.gpu_memory.max(other.gpu_memory),
            retries: self.retries.max(other.retries),
            // A run without a timeout has no limit.
            timeout: self.timeout.zip(other.timeout).map(|(a, b)| a.max(b)),
        }
    }
}

/// The recipe's `[report]`. An empty list leaves the choice to the table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The parameters whose values become groups of columns.
    pub columns: Vec<String>,
    pub metrics: Vec<String>,
    /// The directions that the recipe's searches state with `minimize`, by metric.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub higher_is_better: BTreeMap<String, bool>,
}

/// A file that the user must supply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missing {
    /// Where it was expected.
    pub path: PathBuf,
    /// What it is and where to get it.
    pub source: String,
}
