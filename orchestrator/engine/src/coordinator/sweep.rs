//! Prepares a sweep, and starts its coordinator.

use std::borrow::Cow;
use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use diagnostic::UsageError;
use launch::slurm::Client;
use results::Reporter;
use store::{JobState, Store, Sweep};
use sweeps::{JobId, Plan};
use tokio::sync::mpsc::UnboundedReceiver;

use super::Observer;
use super::event_loop::{Context, Coordinator};
use super::jobs::{JobBatch, JobLoader, LoaderConfig, ProgramEnvs};
use super::signals::{SignalHandlers, StopSignal};
use crate::executor::Executor;
use crate::executor::local::LocalExecutor;
use crate::executor::slurm::{self, Cluster, SlurmExecutor};
use crate::machine::{self, Gpus};
use crate::names::short;
use crate::output::counted;
use crate::scheduler::{Halt, Limits, Scheduler};
use crate::search::{self, SearchDriver, finished_rounds};
use crate::settings::{Devices, ExecutorKind, Settings};
use crate::workload::Workloads;

/// How often a running sweep polls for requests, other sweeps' jobs and the GPUs.
const TICK: Duration = Duration::from_millis(500);

/// A sweep to run, and what to run it with.
pub struct SweepConfig {
    pub store: Store,
    pub sweep: Sweep,
    /// The plan, with every outcome of its searches.
    pub plan: Plan,
    /// Run only this job, the jobs that depend on it, and what those need.
    pub only_job: Option<JobId>,
    /// Start no more jobs once one has failed.
    pub fail_fast: bool,
    /// Downloads and locates the jobs' inputs.
    pub planner: Box<dyn sweeps::Workload + Send>,
    /// Says what the jobs need of the machine.
    pub workloads: Workloads,
    /// Scores the trials of searches.
    pub reporter: &'static dyn Reporter,
    pub program_envs: ProgramEnvs,
    pub observer: Arc<dyn Observer>,
}

/// How a sweep has ended.
pub enum SweepOutcome {
    /// A signal or `orch cancel` has stopped the sweep.
    Interrupted,
    /// Nothing more could run.
    Finished {
        /// The plan as far as its searches are decided.
        plan: Arc<Plan>,
        /// The states of the plan's jobs.
        states: Vec<JobState>,
        /// Whether every job that was to run has a result.
        is_complete: bool,
        /// Why the sweep ended early, if it did.
        halt: Option<Halt>,
    },
}

/// A sweep that has been checked and stored, and of which nothing has started.
pub struct PreparedSweep {
    plan: Arc<Plan>,
    work: Work,
}

/// What is left to do for a sweep.
enum Work {
    /// Every job has a result, with these states.
    Nothing(Vec<JobState>),
    Jobs(Box<JobsToRun>),
}

/// What a [`Coordinator`] starts with.
struct JobsToRun {
    /// The sweep's name and id, for messages.
    name: String,
    context: Context,
    scheduler: Scheduler,
    batch: JobBatch,
    driver: Option<SearchDriver>,
    /// `None` if jobs run on this host.
    cluster: Option<Cluster>,
}

/// Checks that a sweep can run, fetches the inputs of its first jobs, and stores its plan.
pub fn prepare(config: SweepConfig, settings: &Settings) -> anyhow::Result<PreparedSweep> {
    let SweepConfig {
        store,
        sweep,
        observer,
        ..
    } = config;
    store.check_no_remote_lease()?;
    // What has failed in Slurm since the last command is then tried again, like any earlier failure.
    slurm::reconcile(slurm::submitted_jobs(&store, &config.plan)?, &|text| {
        observer.message(text)
    })?;
    let outcomes = Arc::new(config.plan);
    let plan = match search::decide(&store, &outcomes, config.reporter)? {
        Cow::Borrowed(_) => outcomes.clone(),
        Cow::Owned(decided) => Arc::new(decided),
    };
    let save = || {
        search::save_outcomes(&store, sweep.id, &outcomes)?;
        search::save_plan(&store, &sweep, &plan)
    };
    let name = format!("sweep {} ({})", sweep.name, short(sweep.id));
    let states = store.index().states(&plan)?;
    if states.iter().all(|state| state.success().is_some()) {
        save()?;
        observer.message(&format!("{name}: nothing to run, every job is done"));
        return Ok(PreparedSweep {
            plan,
            work: Work::Nothing(states),
        });
    }

    let (gpus, cluster) = find_resources(settings, config.workloads, &*observer)?;
    let scheduler = Scheduler::new(
        &gpus.states,
        limits(settings, cluster.as_ref(), config.fail_fast),
    );
    let context = Context {
        store: store.clone(),
        sweep: sweep.id,
        git_commit: machine::git_commit(&plan.recipe),
        gpus: gpus.devices.clone(),
        observer: observer.clone(),
        tick: TICK,
        runs_later_rounds: config.only_job.is_none(),
    };
    let mut loader = JobLoader::new(LoaderConfig {
        store: store.clone(),
        sweep: sweep.id,
        gpus,
        on_slurm: cluster.is_some(),
        reporter: config.reporter,
        is_only_coordinator: store
            .sessions()?
            .iter()
            .all(|session| session.sweep != sweep.id),
        workload: config.planner,
        program_envs: config.program_envs,
        observer: observer.clone(),
    });
    let selection = config.only_job.and_then(|job| related_jobs(&plan, job));
    let is_selected = |job| selection.as_ref().is_none_or(|jobs| jobs.contains(&job));
    let batch = loader.load(
        &plan,
        plan.graph.jobs.iter().zip(states).collect(),
        is_selected,
    )?;
    save()?;
    store.check_free_space()?;
    let driver = outcomes.has_searches().then(|| {
        SearchDriver::new(
            store,
            sweep,
            outcomes,
            plan.clone(),
            loader,
            config.reporter,
            observer,
        )
    });
    let jobs = JobsToRun {
        name,
        context,
        scheduler,
        batch,
        driver,
        cluster,
    };
    Ok(PreparedSweep {
        plan,
        work: Work::Jobs(jobs.into()),
    })
}

/// Finds this host's GPUs, or the Slurm cluster if jobs are to run there.
fn find_resources(
    settings: &Settings,
    workloads: Workloads,
    observer: &dyn Observer,
) -> anyhow::Result<(Gpus, Option<Cluster>)> {
    if settings.on == ExecutorKind::Local {
        return Ok((Gpus::find(&settings.devices, workloads)?, None));
    }
    let config = Client::default().config().map_err(UsageError::from_error)?;
    if matches!(settings.devices, Devices::Named(_)) {
        observer
            .message("warning: Slurm chooses the GPUs, so those that `devices` names do not apply");
    }
    let gpus = Gpus::of_cluster(&settings.devices, config.has_gpus, workloads);
    Ok((
        gpus,
        Some(Cluster {
            settings: settings.slurm.clone(),
            config,
        }),
    ))
}

/// The scheduler's limits, from the settings, this host, and the size of the cluster's queue.
fn limits(settings: &Settings, cluster: Option<&Cluster>, fail_fast: bool) -> Limits {
    let mut jobs = settings.jobs.map(NonZeroUsize::get);
    if let Some(cluster) = cluster {
        // Half of the controller's capacity is left to other users.
        let window = cluster
            .settings
            .max_queued()
            .min(cluster.config.max_job_count.div_ceil(2));
        jobs = Some(jobs.map_or(window, |jobs| jobs.min(window)));
    }
    Limits {
        jobs,
        cores: machine::cores(),
        memory: machine::memory(),
        fail_fast,
    }
}

/// `root`, the jobs that depend on it, and all that those need. `None` if the plan lacks `root`.
fn related_jobs(plan: &Plan, root: JobId) -> Option<HashSet<JobId>> {
    let jobs = &plan.graph.jobs;
    let mut related = HashSet::new();
    for job in jobs {
        if job.id == root || job.needs.values().any(|need| related.contains(need)) {
            related.insert(job.id);
        }
    }
    for job in jobs.iter().rev() {
        if related.contains(&job.id) {
            related.extend(job.needs.values());
        }
    }
    (!related.is_empty()).then_some(related)
}

impl PreparedSweep {
    /// Whether any job lacks a result.
    pub fn has_jobs(&self) -> bool {
        matches!(self.work, Work::Jobs(_))
    }

    /// Runs the sweep to its end. SIGINT, SIGTERM and SIGHUP interrupt it.
    pub fn run(self) -> anyhow::Result<SweepOutcome> {
        let Self { plan, work } = self;
        let mut jobs = match work {
            Work::Nothing(states) => {
                return Ok(SweepOutcome::Finished {
                    plan,
                    states,
                    is_complete: true,
                    halt: None,
                });
            }
            Work::Jobs(jobs) => jobs,
        };
        jobs.batch.clear_leftovers()?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async {
            let (handlers, signals) = SignalHandlers::install()?;
            let outcome = match jobs.cluster.take() {
                Some(cluster) => {
                    let executor = SlurmExecutor::start(
                        cluster,
                        jobs.context.store.clone(),
                        jobs.context.sweep,
                    );
                    jobs.run(plan, executor, signals).await
                }
                None => jobs.run(plan, LocalExecutor::new(), signals).await,
            };
            // After an interruption, a repeated signal must not replace the exit status.
            if !matches!(outcome, Ok(SweepOutcome::Interrupted)) {
                handlers.restore_defaults();
            }
            outcome
        })
    }

    /// Runs the sweep with a given executor, signals and tick.
    #[cfg(test)]
    pub(super) async fn run_with(
        self,
        executor: impl Executor,
        signals: UnboundedReceiver<StopSignal>,
        tick: Duration,
    ) -> anyhow::Result<SweepOutcome> {
        let Work::Jobs(mut jobs) = self.work else {
            anyhow::bail!("nothing to run");
        };
        jobs.batch.clear_leftovers()?;
        jobs.context.tick = tick;
        jobs.run(self.plan, executor, signals).await
    }
}

impl JobsToRun {
    /// Opens the sweep's session, runs a coordinator to its end, and reads the outcome.
    async fn run(
        self,
        plan: Arc<Plan>,
        executor: impl Executor,
        signals: UnboundedReceiver<StopSignal>,
    ) -> anyhow::Result<SweepOutcome> {
        let store = self.context.store.clone();
        let runs_whole_plan = self.context.runs_later_rounds;
        let session = store.begin_session(self.context.sweep)?;
        for round in finished_rounds(&plan) {
            self.context.observer.message(&round.to_string());
        }
        self.context.observer.message(&format!(
            "{}: {}, {} to run, {} done before",
            self.name,
            counted(plan.table_runs().count(), "run"),
            counted(self.batch.entries.len(), "job"),
            self.batch.done()
        ));
        let mut coordinator = Coordinator::new(
            self.context,
            session,
            self.scheduler,
            executor,
            plan,
            self.driver,
        );
        coordinator.add_jobs(self.batch);
        let finished = coordinator.run(signals).await;
        if let Some(error) = finished.search_error {
            return Err(error);
        }
        if finished.halt >= Some(Halt::Interrupted) {
            return Ok(SweepOutcome::Interrupted);
        }
        let states = store.index().states(&finished.plan)?;
        let mut jobs = finished.plan.graph.jobs.iter().zip(&states);
        // A halted sweep stores a round's winner without loading its jobs, which still count.
        let was_to_run = |job| runs_whole_plan || finished.jobs.contains(&job);
        let is_complete = jobs.all(|(job, state)| state.success().is_some() || !was_to_run(job.id));
        Ok(SweepOutcome::Finished {
            plan: finished.plan,
            states,
            is_complete,
            halt: finished.halt,
        })
    }
}
