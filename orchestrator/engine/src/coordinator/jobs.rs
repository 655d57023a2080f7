//! Prepares a plan's jobs for the scheduler and the executor.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::bail;
use diagnostic::UsageError;
use results::Reporter;
use store::{JobFolder, JobState, Store, SweepId};
use sweeps::{Digest, Input, InputId, Job, JobId, Name, Params, Plan};
use tracing::Span;
use wandb::ProgramEnv;

use super::Observer;
use crate::machine::{self, Gpus};
use crate::names::{JobTitles, short};
use crate::output::counted;
use crate::runner::clear_abandoned;
use crate::scheduler::{InitialState, JobIndex, JobResources, JobSpec, JobStats};

/// Gives the `WANDB_*` variables of each of a plan's jobs.
pub type ProgramEnvs = Box<dyn Fn(&Plan) -> anyhow::Result<HashMap<JobId, ProgramEnv>> + Send>;

/// A job that the sweep is to run, with everything that an attempt at it needs.
pub struct JobEntry {
    pub index: JobIndex,
    pub job: Job,
    pub folder: JobFolder,
    /// The job's short id and title, for messages.
    pub title: String,
    /// The title for a narrow column.
    pub brief_title: String,
    /// Each input as it was pinned, and its path on this host, by role.
    pub inputs: BTreeMap<Name, Arc<(Input, PathBuf)>>,
    /// The parameters of each job that this job needs, by role.
    pub needs: BTreeMap<Name, Params>,
    pub wandb: ProgramEnv,
    pub gpu_count: u32,
    /// The latest attempt whose failure was known at loading, and so is to be retried.
    pub known_attempt: u32,
    /// Whether Slurm had the job at loading.
    pub was_submitted: bool,
    /// Whether a runner of another coordinator had the job at loading.
    pub was_running: bool,
    pub span: Span,
}

/// Jobs that are added to a sweep together.
#[derive(Default)]
pub struct JobBatch {
    /// Every job for the scheduler, including those that are done or not selected.
    pub specs: Vec<JobSpec>,
    /// The jobs that are to run.
    pub entries: Vec<JobEntry>,
}

impl JobBatch {
    /// How many of the jobs already have a result.
    pub fn done(&self) -> usize {
        let is_done = |spec: &&JobSpec| matches!(spec.initial, InitialState::Done(_));
        self.specs.iter().filter(is_done).count()
    }

    /// Removes what earlier sweeps have left of the jobs that are to run: records of cancellation,
    /// and the processes of killed runners.
    pub fn clear_leftovers(&self) -> anyhow::Result<()> {
        for entry in &self.entries {
            entry.folder.clear_cancellation()?;
            clear_abandoned(&entry.folder)?;
        }
        Ok(())
    }
}

/// What all jobs of a sweep are loaded with.
pub struct LoaderConfig {
    pub store: Store,
    pub sweep: SweepId,
    pub gpus: Gpus,
    pub on_slurm: bool,
    /// Whether no other coordinator ran the sweep when this one started.
    pub is_only_coordinator: bool,
    /// The built-in workload's reporter, for the jobs' titles.
    pub reporter: &'static dyn Reporter,
    /// Downloads and locates the jobs' inputs.
    pub workload: Box<dyn sweeps::Workload + Send>,
    pub program_envs: ProgramEnvs,
    pub observer: Arc<dyn Observer>,
}

/// What jobs that differ only in their seed have in common. They share estimates of time and memory.
#[derive(PartialEq, Eq, Hash)]
struct GroupKey {
    job: Digest,
    needed_groups: Vec<usize>,
    inputs: BTreeMap<Name, InputId>,
    resources: JobResources,
}

/// Turns jobs into [`JobBatch`]es, and numbers them in the order in which the scheduler gets them.
pub struct JobLoader {
    config: LoaderConfig,
    /// The index and group of each loaded job.
    loaded: HashMap<JobId, (JobIndex, usize)>,
    stages: HashMap<Name, usize>,
    groups: HashMap<GroupKey, usize>,
    inputs: HashMap<InputId, Arc<(Input, PathBuf)>>,
    /// The notes and warnings that the user has been shown.
    notes: HashSet<String>,
}

impl JobLoader {
    pub fn new(config: LoaderConfig) -> Self {
        Self {
            config,
            loaded: HashMap::new(),
            stages: HashMap::new(),
            groups: HashMap::new(),
            inputs: HashMap::new(),
            notes: HashSet::new(),
        }
    }

    pub fn is_loaded(&self, job: JobId) -> bool {
        self.loaded.contains_key(&job)
    }

    /// Loads new jobs of `plan`, given with their states and in the plan's order. Those that are
    /// selected and have no result are to run. Whatever would make them fail later is refused first,
    /// and then their inputs are downloaded and located.
    pub fn load(
        &mut self,
        plan: &Plan,
        jobs: Vec<(&Job, JobState)>,
        is_selected: impl Fn(JobId) -> bool,
    ) -> anyhow::Result<JobBatch> {
        let mut batch = JobBatch::default();
        let mut to_run = Vec::new();
        for (job, state) in &jobs {
            let initial = if let JobState::Done(success) = state {
                InitialState::Done(JobStats {
                    seconds: success.seconds,
                    gpu_memory: success.gpu_memory,
                })
            } else if is_selected(job.id) {
                let submission = self.config.store.job(job.id).submission()?;
                let initial = self.initial_state(state, submission.is_some());
                to_run.push((*job, state, submission));
                initial
            } else {
                InitialState::Skipped
            };
            batch.specs.push(self.register(job, initial));
        }
        let submitted = to_run
            .iter()
            .filter(|(_, _, submission)| submission.is_some())
            .count();
        if submitted > 0 && !self.config.on_slurm {
            let message = format!("Slurm has {} of this sweep", counted(submitted, "job"));
            bail!(
                UsageError::new(message)
                    .hint("`--on slurm` adopts them, and `orch cancel` takes them back")
            );
        }
        for (job, ..) in &to_run {
            self.check(job)?;
        }
        let titles = JobTitles::new(plan, self.config.reporter);
        let params: HashMap<_, _> = plan
            .graph
            .jobs
            .iter()
            .map(|job| (job.id, &job.params))
            .collect();
        let mut envs = (self.config.program_envs)(plan)?;
        for (job, state, submission) in to_run {
            let mut inputs = BTreeMap::new();
            for (role, &input) in &job.inputs {
                inputs.insert(role.clone(), self.resolve_input(plan, input)?);
            }
            batch.entries.push(JobEntry {
                index: self.loaded[&job.id].0,
                job: job.clone(),
                folder: self.config.store.job(job.id),
                title: titles.with_id(job),
                brief_title: titles.brief(job),
                inputs,
                needs: job
                    .needs
                    .iter()
                    .map(|(role, id)| (role.clone(), params[id].clone()))
                    .collect(),
                wandb: envs.remove(&job.id).unwrap_or_default(),
                gpu_count: self.config.gpus.count_for(job),
                known_attempt: match (&submission, state) {
                    (Some(submission), _) => submission.previous_attempt,
                    (None, JobState::Failed(attempt)) => attempt.number,
                    (None, _) => 0,
                },
                was_submitted: submission.is_some(),
                was_running: submission.is_none() && matches!(state, JobState::Running(_)),
                span: tracing::debug_span!("job", id = %short(job.id)),
            });
        }
        Ok(batch)
    }

    /// The scheduler's state for a selected job without a result.
    fn initial_state(&self, state: &JobState, is_submitted: bool) -> InitialState {
        let config = &self.config;
        match state {
            _ if is_submitted => InitialState::Orphaned,
            JobState::Running(attempt)
                if config.is_only_coordinator && attempt.sweep == config.sweep =>
            {
                InitialState::Orphaned
            }
            JobState::Running(_) => InitialState::External,
            JobState::Failed(_) => InitialState::FailedBefore,
            JobState::Pending | JobState::Done(_) => InitialState::Pending,
        }
    }

    /// Gives a job the next index, and describes it to the scheduler.
    fn register(&mut self, job: &Job, initial: InitialState) -> JobSpec {
        let (needs, needed_groups) = job.needs.values().map(|need| self.loaded[need]).unzip();
        // On a cluster a job only takes a place in the queue, and Slurm finds its resources.
        let resources = if self.config.on_slurm {
            JobResources::default()
        } else {
            self.config.gpus.resources_for(job)
        };
        let key = GroupKey {
            job: job.seedless_digest(),
            needed_groups,
            inputs: job.inputs.clone(),
            resources: resources.clone(),
        };
        let group = intern(&mut self.groups, key);
        self.loaded
            .insert(job.id, (JobIndex(self.loaded.len()), group));
        JobSpec {
            needs,
            stage: intern(&mut self.stages, job.stage.clone()),
            group,
            cost: job.cost,
            resources,
            retries: job.resources.retries.unwrap_or(0),
            initial,
        }
    }

    /// Refuses a job that could never start, and tells the user what will not apply to it.
    fn check(&mut self, job: &Job) -> anyhow::Result<()> {
        self.config.gpus.check(job)?;
        if self.config.on_slurm && job.resources.gpu_memory.is_some() {
            self.note(
                "warning: Slurm gives a job whole GPUs, so `gpu_memory` does not apply".to_owned(),
            );
        }
        for exclusion in self.config.gpus.exclusions(job) {
            self.note(format!("note: for some jobs, {exclusion}"));
        }
        Ok(())
    }

    fn note(&mut self, text: String) {
        if !self.notes.contains(&text) {
            self.config.observer.message(&text);
            self.notes.insert(text);
        }
    }

    /// Downloads an input if needed and finds its path on this host, once for each input.
    fn resolve_input(
        &mut self,
        plan: &Plan,
        id: InputId,
    ) -> Result<Arc<(Input, PathBuf)>, UsageError> {
        if let Some(resolved) = self.inputs.get(&id) {
            return Ok(resolved.clone());
        }
        let LoaderConfig {
            store,
            workload,
            observer,
            ..
        } = &self.config;
        let input = &plan.graph.inputs[id.0];
        workload.fetch(input, &mut |line| observer.message(line))?;
        let path = input
            .resolve(workload.as_ref(), &machine::planning_host(store, false))
            .map_err(|error| {
                UsageError::new(error.to_string())
                    .hint("put it back to continue this sweep, or plan anew with `orch sweep`")
            })?;
        let resolved = Arc::new((input.clone(), path));
        self.inputs.insert(id, resolved.clone());
        Ok(resolved)
    }
}

/// The number of `key`, counting distinct keys from 0.
fn intern<K: Eq + Hash>(numbers: &mut HashMap<K, usize>, key: K) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}
