//! What `sweep`, `resume` and `retry` have in common: running a plan to its table.

use std::collections::HashSet;

use indexmap::IndexSet;
use store::{JobState, Store, Sweep};
use sweeps::{Diagnostic, JobId, Plan, Workload};

use super::overview::{Overview, awaits_choice, choices};
use super::wandb::BackgroundSync;
use super::{detach, lost_trials, results, rounds};
use crate::cluster;
use crate::coordinator::{Mission, Shift};
use crate::exit::Exit;
use crate::names::short;
use crate::output::{TableFormat, counted, say};
use crate::runner::clear_abandoned;
use crate::scheduler::Halt;
use crate::settings::{Flags, Folders, Settings};

/// How a plan is run.
#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub flags: Flags,
    /// Run in the background, where closing the terminal does not stop it
    #[arg(long)]
    pub detach: bool,
    /// Start no more jobs once one has failed
    #[arg(long)]
    pub fail_fast: bool,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    pub format: TableFormat,
}

impl Options {
    /// The first of these flags that was given, if any was.
    pub fn first_given(&self) -> Option<&'static str> {
        let flags = [
            ("--devices", self.flags.devices.is_some()),
            ("--jobs", self.flags.jobs.is_some()),
            ("--on", self.flags.on.is_some()),
            ("--wandb", self.flags.wandb.is_some()),
            ("--fail-fast", self.fail_fast),
            ("--format", self.format != TableFormat::Table),
        ];
        flags
            .into_iter()
            .find(|(_, given)| *given)
            .map(|(flag, _)| flag)
    }
}

/// A plan that is about to run.
pub struct Execution<'a> {
    pub store: &'a Store,
    pub folders: &'a Folders,
    pub sweep: Sweep,
    /// With every outcome of its searches, if it has any.
    pub plan: &'a Plan,
    pub settings: &'a Settings,
    pub options: &'a Options,
    /// Run only this job and those that it held up.
    pub only_job: Option<JobId>,
}

impl Execution<'_> {
    /// Runs one round after another: what has no result yet, then what its results have chosen.
    pub fn run(mut self, workload: &dyn Workload) -> anyhow::Result<Exit> {
        let store = self.store;
        store.check_host()?;
        // What has failed in Slurm since the last command is tried again, like any earlier failure.
        cluster::reconcile(cluster::submitted(store, self.plan)?)?;
        self.sweep.flags.extend(self.options.flags.layer()?);
        let mut wandb = BackgroundSync::new(self.settings, store, &self.sweep)?;
        let (mut shift, mut halt) = (None, None);
        let (mut tried, mut told) = (HashSet::new(), HashSet::new());
        let mut kills_seen = HashSet::new();
        loop {
            let plan = &*rounds::decide(store, self.plan)?;
            let (states, is_first) = (store.index().states(plan)?, shift.is_none());
            let undone = || {
                let jobs = plan.graph.jobs.iter().zip(&states);
                jobs.filter_map(|(job, state)| state.success().is_none().then_some(job.id))
            };
            let ends_early = halt.is_some() || self.only_job.is_some() && !is_first;
            if !ends_early {
                for (job, attempt) in lost_trials::killed(store, plan, &states)? {
                    if kills_seen.insert((job, attempt)) && tried.remove(&job) {
                        say(&format!(
                            "job {} of a trial was killed, and runs again",
                            short(job)
                        ));
                    }
                }
            }
            if ends_early || undone().all(|job| tried.contains(&job)) {
                self.save(plan, is_first)?;
                wandb.start();
                drop(shift);
                if is_first {
                    say(&format!(
                        "{}: nothing to run, every job is done",
                        self.name()
                    ));
                }
                let complete = !undone().any(|job| tried.contains(&job));
                return self.finish(plan, &states, complete, halt);
            }
            let mut mission = self.mission(plan, states, workload)?;
            self.save(plan, is_first)?;
            store.check_room()?;
            if self.options.detach {
                return detach::start(&self);
            }
            mission.tried = tried.clone();
            tried.extend(mission.wanted().map(|job| plan.graph.jobs[job].id));
            for &job in tried.difference(&mission.tried) {
                store.job(job).clear_cancellation()?;
            }
            self.announce(&mission, tried.len() - mission.tried.len(), &mut told);
            mission
                .wanted()
                .try_for_each(|job| clear_abandoned(&store.job(plan.graph.jobs[job].id)))?;
            wandb.start();
            halt = match &mut shift {
                Some(shift) => shift,
                None => shift.insert(Shift::begin(store, self.sweep.id)?),
            }
            .run(&mut mission)?;
            if halt >= Some(Halt::Interrupted) {
                wandb.interrupt();
                drop(shift);
                say(&format!(
                    "interrupted; the same command continues, and so does `orch resume {}`",
                    short(self.sweep.id)
                ));
                return Ok(Exit::Interrupted);
            }
        }
    }

    fn name(&self) -> String {
        format!("sweep {} ({})", self.sweep.name, short(self.sweep.id))
    }

    fn mission<'b>(
        &'b self,
        plan: &'b Plan,
        states: Vec<JobState>,
        workload: &dyn Workload,
    ) -> anyhow::Result<Mission<'b>> {
        let mut mission = Mission::new(
            self.store,
            self.sweep.id,
            plan,
            states,
            self.settings,
            crate::WORKLOADS,
        )?;
        mission.wandb = super::wandb::program_envs(plan, self.settings)?;
        mission.limits.fail_fast = self.options.fail_fast;
        if let Some(&job) = self.only_job.and_then(|job| mission.positions.get(&job)) {
            mission.narrow_to(job);
        }
        mission.equip(workload)?;
        Ok(mission)
    }

    fn save(&self, plan: &Plan, is_first: bool) -> anyhow::Result<()> {
        if is_first {
            rounds::save_outcomes(self.store, self.sweep.id, self.plan)?;
        }
        if is_first || self.plan.has_searches() {
            rounds::save(self.store, &self.sweep, plan)?;
        }
        Ok(())
    }

    /// Says what has been chosen, unless that was `told`, and how many jobs come next.
    fn announce(&self, mission: &Mission<'_>, jobs: usize, told: &mut HashSet<String>) {
        let chosen = choices(mission.plan).map(ToString::to_string);
        chosen
            .filter(|choice| told.insert(choice.clone()))
            .for_each(|choice| say(&choice));
        let runs = counted(mission.plan.table_runs().count(), "run");
        let (jobs, done) = (counted(jobs, "job"), mission.done_before());
        say(&format!(
            "{}: {runs}, {jobs} to run, {done} done before",
            self.name()
        ));
    }

    /// Prints the table. `complete` says that every job that was tried is done.
    fn finish(
        &self,
        plan: &Plan,
        states: &[JobState],
        complete: bool,
        halt: Option<Halt>,
    ) -> anyhow::Result<Exit> {
        if !complete {
            Self::explain(plan, states, halt);
        }
        let undecided = self.only_job.is_none() && awaits_choice(plan);
        if undecided && complete {
            say("error: a search has found no winner");
            if let Some(fault) = unreported_metric(plan, states) {
                say(&format!(
                    "{fault}\nMending the recipe's `metric` runs no trial again."
                ));
            }
        }
        if let Some(warning) = ::results::unread_params::sweep_warning(self.store, plan) {
            say(&format!("warning: {warning}"));
        }
        results::print(self.store, plan, self.options.format)?;
        Ok(if complete && !undecided {
            Exit::Done
        } else {
            Exit::Failed
        })
    }

    fn explain(plan: &Plan, states: &[JobState], halt: Option<Halt>) {
        let overview = Overview::new(plan, states);
        say(&overview.failures());
        match halt {
            Some(Halt::FailFast) => say("stopped at the first failure, as --fail-fast asks"),
            Some(Halt::AllFailing) => {
                say("stopped early: every job that was tried has failed, all over the plan")
            }
            _ => {}
        }
        say(&format!(
            "{}; the same command tries the rest again",
            overview.counts()
        ));
    }
}

/// A search's metric that no job has reported. What a program reports is known only once it has run.
fn unreported_metric(plan: &Plan, states: &[JobState]) -> Option<Diagnostic> {
    let successes = states.iter().filter_map(JobState::success);
    let known: IndexSet<_> = successes
        .flat_map(|success| success.metrics.keys())
        .collect();
    let metric = &choices(plan).find(|choice| choice.winner.is_none())?.metric;
    (!known.is_empty() && !known.contains(metric))
        .then(|| Diagnostic::new(format!("no trial reports `{metric}`")).suggest(metric, known))
}
