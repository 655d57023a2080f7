//! The JSON form of plans and jobs.
//!
//! The form is flat, as store format 1 defined it, and only ever gains optional fields. It has
//! structs of its own because `#[serde(flatten)]` would buffer a whole plan before reading it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use indexmap::IndexSet;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::migrate::{self, ExpandedCommand};
use crate::{
    Action, Digest, Input, InputId, Job, JobGraph, JobId, MissingInput, Name, Params, Plan,
    Preview, ReportSpec, Resources, RoundResult, Run, SearchState, SearchTree, TableSpec, Template,
    UserCommand,
};

/// A [`Plan`] as JSON. The fields are borrowed for writing and owned after reading.
#[derive(Serialize, Deserialize)]
struct StoredPlan<'a> {
    name: Cow<'a, str>,
    recipe: Cow<'a, Path>,
    own: bool,
    axes: Cow<'a, [Name]>,
    /// Each job names its template by a position in `templates`.
    jobs: Vec<StoredJob<'a, usize>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    templates: Vec<Template>,
    runs: Cow<'a, [Run]>,
    inputs: Cow<'a, [Input]>,
    report: Cow<'a, ReportSpec>,
    notes: Cow<'a, [String]>,
    missing: Cow<'a, [MissingInput]>,
    downloads: Cow<'a, [String]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    parts: Cow<'a, [Plan]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    searches: Cow<'a, [SearchTree]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    trials: Cow<'a, [Run]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    choices: Cow<'a, [RoundResult]>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pending: Cow<'a, BTreeMap<Name, usize>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    decided_from: Option<Digest>,
}

/// A [`Job`] as JSON. `T` is the job's [`Template`], or the template's position in a plan.
#[derive(Serialize, Deserialize)]
struct StoredJob<'a, T> {
    id: JobId,
    stage: Name,
    #[serde(default)]
    version: u32,
    params: Cow<'a, Params>,
    needs: Cow<'a, BTreeMap<Name, JobId>>,
    inputs: Cow<'a, BTreeMap<Name, InputId>>,
    /// The expanded command line. Empty for a built-in stage.
    command: Vec<String>,
    /// Absent for a built-in stage, and in files from releases that did not store templates.
    #[serde(skip_serializing_if = "Option::is_none")]
    template: Option<T>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    required: Cow<'a, [Name]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    unpassed: Cow<'a, [Name]>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    resumable: bool,
    resources: Resources,
    cost: f64,
    gpu: bool,
}

impl<'a, T> StoredJob<'a, T> {
    fn new(job: &'a Job, store_template: impl FnOnce(&'a Template) -> T) -> Self {
        let command = job.command();
        Self {
            id: job.id,
            stage: job.stage.clone(),
            version: job.version,
            params: Cow::Borrowed(&job.params),
            needs: Cow::Borrowed(&job.needs),
            inputs: Cow::Borrowed(&job.inputs),
            command: job.argv().unwrap_or_default(),
            template: command.map(|command| store_template(&command.template)),
            required: Cow::from(job.required_params()),
            unpassed: Cow::from(job.unpassed_params()),
            resumable: job.is_resumable(),
            resources: job.resources,
            cost: job.cost,
            gpu: job.gpu,
        }
    }

    /// The job's command line, if it was stored without its template.
    fn without_template(&self) -> Option<ExpandedCommand<'_>> {
        (self.template.is_none() && !self.command.is_empty()).then(|| ExpandedCommand {
            argv: &self.command,
            params: &self.params,
        })
    }

    /// The job, as a user's command if it has a `template`, and else as a built-in stage.
    fn into_job(self, template: Option<Template>) -> Job {
        let action = match template {
            None => Action::BuiltIn,
            Some(template) => Action::Command(UserCommand {
                template,
                resumable: self.resumable,
                required: self.required.into_owned(),
                unpassed: self.unpassed.into_owned(),
            }),
        };
        Job {
            id: self.id,
            stage: self.stage,
            version: self.version,
            params: self.params.into_owned(),
            needs: self.needs.into_owned(),
            inputs: self.inputs.into_owned(),
            action,
            resources: self.resources,
            cost: self.cost,
            gpu: self.gpu,
        }
    }
}

impl Serialize for Job {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        StoredJob::new(self, |template| template).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Job {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredJob::<Template>::deserialize(deserializer)?;
        let template = match stored.without_template() {
            Some(command) => Some(migrate::recover_template(command, [])),
            None => stored.template.clone(),
        };
        Ok(stored.into_job(template))
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut templates = IndexSet::new();
        let mut position_of = |template| {
            // Consecutive jobs mostly share a template, and comparing is quicker than hashing.
            if templates.last() == Some(&template) {
                return templates.len() - 1;
            }
            templates.insert_full(template).0
        };
        let store_job = |job| StoredJob::new(job, &mut position_of);
        let jobs = self.graph.jobs.iter().map(store_job).collect();
        let stored = StoredPlan {
            name: Cow::from(&self.name),
            recipe: Cow::from(&self.recipe),
            own: self.own,
            axes: Cow::from(&self.table.axes),
            jobs,
            templates: templates.into_iter().cloned().collect(),
            runs: Cow::from(&self.table.runs),
            inputs: Cow::from(&self.graph.inputs),
            report: Cow::Borrowed(&self.table.report),
            notes: Cow::from(&self.table.notes),
            missing: Cow::from(&self.preview.missing),
            downloads: Cow::from(&self.preview.downloads),
            parts: Cow::from(&self.parts),
            searches: Cow::from(&self.search.trees),
            trials: Cow::from(&self.search.trials),
            choices: Cow::from(&self.search.rounds),
            pending: Cow::Borrowed(&self.search.pending),
            decided_from: self.search.decided_from,
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Plan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredPlan::deserialize(deserializer)?;
        Ok(Self {
            name: stored.name.into_owned(),
            recipe: stored.recipe.into_owned(),
            own: stored.own,
            graph: JobGraph {
                jobs: load_jobs(stored.jobs, &stored.templates).map_err(D::Error::custom)?,
                inputs: stored.inputs.into_owned(),
            },
            table: TableSpec {
                axes: stored.axes.into_owned(),
                runs: stored.runs.into_owned(),
                report: stored.report.into_owned(),
                notes: stored.notes.into_owned(),
            },
            search: SearchState {
                trees: stored.searches.into_owned(),
                trials: stored.trials.into_owned(),
                rounds: stored.choices.into_owned(),
                pending: stored.pending.into_owned(),
                decided_from: stored.decided_from,
            },
            parts: stored.parts.into_owned(),
            preview: Preview {
                missing: stored.missing.into_owned(),
                downloads: stored.downloads.into_owned(),
                warnings: Vec::new(),
            },
        })
    }
}

/// Gives each job of a plan its template: the stored one, or else a recovered one.
fn load_jobs(jobs: Vec<StoredJob<usize>>, templates: &[Template]) -> Result<Vec<Job>, String> {
    let old_commands: Vec<_> = jobs
        .iter()
        .filter_map(StoredJob::without_template)
        .collect();
    let mut recovered = migrate::recover_templates(&old_commands).into_iter();
    let load = |job: StoredJob<usize>| {
        let template = match job.template {
            Some(position) => {
                let unknown = || format!("job {} has an unknown template", job.id);
                Some(templates.get(position).ok_or_else(unknown)?.clone())
            }
            None => job.without_template().and_then(|_| recovered.next()),
        };
        Ok(job.into_job(template))
    };
    jobs.into_iter().map(load).collect()
}
