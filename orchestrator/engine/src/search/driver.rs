//! Advances the searches of a running sweep.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use results::Reporter;
use store::{Store, Sweep};
use sweeps::{JobId, Plan};

use super::trials::{TrialScorer, killed_jobs};
use super::{finished_rounds, save_plan};
use crate::coordinator::{JobBatch, JobLoader, Observer};
use crate::names::short;
use crate::output::counted;

/// What the coordinator asks of its [`SearchDriver`] after jobs have ended.
pub struct SearchRequest {
    /// The jobs that the scheduler may still run or retry.
    pub unsettled: HashSet<JobId>,
    /// Whether the sweep takes more jobs. If not, the decisions are only stored.
    pub wants_jobs: bool,
}

/// The [`SearchDriver`]'s answer to a [`SearchRequest`].
pub struct SearchUpdate {
    /// The plan as now decided.
    pub plan: Arc<Plan>,
    /// The unsettled jobs that the plan no longer has, because a retried trial has reopened a round.
    pub dropped: Vec<JobId>,
    /// The jobs of the rounds that have just been reached.
    pub batch: JobBatch,
    /// The jobs of killed trials, to be run again.
    pub requeue: Vec<JobId>,
}

/// Decides each cell's round as soon as that cell's trials have ended, stores the grown plan, and
/// prepares the next jobs. Scoring and downloads are slow, so the driver runs on a thread of its own.
pub struct SearchDriver {
    store: Store,
    sweep: Sweep,
    /// The plan with every outcome of the searches.
    outcomes: Arc<Plan>,
    /// The decided plan, which is in the store together with the `dropped` jobs.
    plan: Arc<Plan>,
    /// See [`SearchUpdate::dropped`].
    dropped: Vec<JobId>,
    scorer: TrialScorer,
    loader: JobLoader,
    observer: Arc<dyn Observer>,
    /// The results of rounds that the user has been told.
    announced: HashSet<String>,
    /// The killed attempts, by job and number, for which a job was run again.
    retried: HashSet<(JobId, u32)>,
}

impl SearchDriver {
    /// A driver for a sweep whose stored `plan` has been loaded with `loader`.
    pub fn new(
        store: Store,
        sweep: Sweep,
        outcomes: Arc<Plan>,
        plan: Arc<Plan>,
        loader: JobLoader,
        reporter: &'static dyn Reporter,
        observer: Arc<dyn Observer>,
    ) -> Self {
        Self {
            scorer: TrialScorer::new(store.clone(), &outcomes, reporter),
            announced: finished_rounds(&plan).map(ToString::to_string).collect(),
            retried: HashSet::new(),
            dropped: Vec::new(),
            store,
            sweep,
            outcomes,
            plan,
            loader,
            observer,
        }
    }

    /// Decides what the stored results allow, and returns the jobs that follow from it.
    pub fn advance(&mut self, request: &SearchRequest) -> anyhow::Result<SearchUpdate> {
        let plan = self.scorer.decide(&self.outcomes, &request.unsettled)?;
        let dropped = dropped_jobs(&plan, &request.unsettled);
        if dropped != self.dropped || !finished_rounds(&plan).eq(finished_rounds(&self.plan)) {
            self.dropped = dropped;
            // The plan is stored before its new jobs start, so that `status` and `cancel` see them.
            save_plan(&self.store, &self.sweep, &self.with_dropped_jobs(&plan))?;
            for round in finished_rounds(&plan).map(ToString::to_string) {
                if self.announced.insert(round.clone()) {
                    tracing::debug!("decided {round}");
                    self.observer.message(&round);
                }
            }
            self.plan = Arc::new(plan);
        }
        let mut update = SearchUpdate {
            plan: self.plan.clone(),
            dropped: self.dropped.clone(),
            batch: JobBatch::default(),
            requeue: Vec::new(),
        };
        if request.wants_jobs {
            update.requeue = self.jobs_to_requeue(&request.unsettled)?;
            update.batch = self.load_new_jobs()?;
        }
        Ok(update)
    }

    /// Adds the dropped jobs, and the jobs that they need, to `plan`. Dropped jobs may be running,
    /// and `status` and `cancel` find only the jobs of the stored plan.
    fn with_dropped_jobs<'a>(&self, plan: &'a Plan) -> Cow<'a, Plan> {
        if self.dropped.is_empty() {
            return Cow::Borrowed(plan);
        }
        let mut kept: HashSet<_> = plan.graph.jobs.iter().map(|job| job.id).collect();
        kept.extend(&self.dropped);
        let mut jobs = Vec::new();
        for job in self.outcomes.graph.jobs.iter().rev() {
            if kept.contains(&job.id) {
                kept.extend(job.needs.values());
                jobs.push(job.clone());
            }
        }
        jobs.reverse();
        let mut plan = plan.clone();
        plan.graph.jobs = jobs;
        Cow::Owned(plan)
    }

    /// The loaded jobs of killed trials, each returned once for each kill.
    fn jobs_to_requeue(&mut self, unsettled: &HashSet<JobId>) -> anyhow::Result<Vec<JobId>> {
        let mut jobs = Vec::new();
        for (job, attempt) in killed_jobs(&self.store, &self.plan, unsettled)? {
            // A job that is not loaded yet is about to run anyway.
            if self.retried.insert((job, attempt)) && self.loader.is_loaded(job) {
                let id = short(job);
                self.observer
                    .message(&format!("job {id} of a trial was killed, and runs again"));
                jobs.push(job);
            }
        }
        Ok(jobs)
    }

    /// Loads the plan's jobs that the scheduler does not have yet.
    fn load_new_jobs(&mut self) -> anyhow::Result<JobBatch> {
        let mut jobs = Vec::new();
        for job in &self.plan.graph.jobs {
            if !self.loader.is_loaded(job.id) {
                jobs.push((job, self.store.job(job.id).state()?));
            }
        }
        if jobs.is_empty() {
            return Ok(JobBatch::default());
        }
        let batch = self.loader.load(&self.plan, jobs, |_| true)?;
        batch.clear_leftovers()?;
        if !batch.entries.is_empty() {
            let jobs = counted(batch.entries.len(), "more job");
            self.observer.message(&format!("{jobs} to run"));
        }
        Ok(batch)
    }
}

/// The `unsettled` jobs that are not in `plan`, sorted.
fn dropped_jobs(plan: &Plan, unsettled: &HashSet<JobId>) -> Vec<JobId> {
    let mut dropped = BTreeSet::from_iter(unsettled.iter().copied());
    for job in &plan.graph.jobs {
        dropped.remove(&job.id);
    }
    dropped.into_iter().collect()
}
