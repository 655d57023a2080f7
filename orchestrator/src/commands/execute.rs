//! What `sweep`, `resume` and `retry` have in common: running a plan to its table.

use runs::{JobState, Store, Sweep};
use sweeps::{Plan, Workload};

use super::overview::Overview;
use super::wandb::Wanted;
use super::{detach, results};
use crate::coordinator::{self, Mission, clear_abandoned};
use crate::exit::Exit;
use crate::names::short;
use crate::output::{TableFormat, counted, say};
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

/// A plan that is about to run.
pub struct Execution<'a> {
    pub store: &'a Store,
    pub folders: &'a Folders,
    pub sweep: Sweep,
    pub plan: &'a Plan,
    pub settings: &'a Settings,
    pub options: &'a Options,
    /// Run only this job and those that it held up.
    pub only_job: Option<usize>,
}

impl Execution<'_> {
    pub fn run(mut self, workload: &dyn Workload) -> anyhow::Result<Exit> {
        let (store, plan) = (self.store, self.plan);
        self.sweep.flags.extend(self.options.flags.layer()?);
        let wandb = Wanted::of(self.settings)?;
        let upload = || wandb?.start(store, self.sweep.id);
        let name = format!("sweep {} ({})", self.sweep.name, short(self.sweep.id));
        let states = store.index().states(plan)?;
        if states.iter().all(|state| state.success().is_some()) {
            store.save(&self.sweep, plan)?;
            let _upload = upload();
            say(&format!("{name}: nothing to run, every job is done"));
            results::print(store, plan, &states, self.options.format)?;
            return Ok(Exit::Done);
        }
        let mut mission = Mission::new(store, self.sweep.id, plan, states, self.settings)?;
        mission.limits.fail_fast = self.options.fail_fast;
        if let Some(job) = self.only_job {
            mission.narrow_to(job);
        }
        mission.equip(workload)?;
        store.save(&self.sweep, plan)?;
        store.check_room()?;
        if self.options.detach {
            return detach::start(&self);
        }
        let (runs, jobs) = (
            counted(plan.runs.len(), "run"),
            counted(mission.wanted().count(), "job"),
        );
        say(&format!(
            "{name}: {runs}, {jobs} to run, {} done before",
            mission.done_before()
        ));
        mission
            .wanted()
            .try_for_each(|job| clear_abandoned(&store.job(plan.jobs[job].id)))?;
        let _upload = upload();
        let halt = coordinator::run(&mission)?;
        if halt >= Some(Halt::Interrupted) {
            say(&format!(
                "interrupted; the same command continues, and so does `orch resume {}`",
                short(self.sweep.id)
            ));
            return Ok(Exit::Interrupted);
        }
        let states = store.index().states(plan)?;
        let complete = mission.wanted().all(|job| states[job].success().is_some());
        if !complete {
            self.explain(&states, halt);
        }
        results::print(store, plan, &states, self.options.format)?;
        Ok(if complete { Exit::Done } else { Exit::Failed })
    }

    fn explain(&self, states: &[JobState], halt: Option<Halt>) {
        let overview = Overview::new(self.plan, states);
        say(&overview.failures());
        match halt {
            Some(Halt::FailFast) => say("stopped at the first failure, as --fail-fast asks"),
            Some(Halt::Hopeless) => {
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
