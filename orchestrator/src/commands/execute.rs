//! What `sweep`, `resume` and `retry` have in common: running a plan, and printing its table.

use std::sync::Arc;

use diagnostic::Diagnostic;
use engine::coordinator::{self, SweepConfig, SweepOutcome};
use engine::scheduler::Halt;
use engine::search::{awaits_winner, finished_rounds};
use indexmap::IndexSet;
use store::{JobState, Store, Sweep};
use sweeps::{JobId, Plan, Workload};

use super::wandb::{BackgroundSync, program_envs};
use super::{detach, results};
use crate::exit::Exit;
use crate::live::BackgroundStderr;
use crate::names::short;
use crate::output::{Overview, TableFormat, say};
use crate::settings::{Flags, Folders, Settings};
use crate::{REPORTER, WORKLOADS};

/// The flags that say how to run a sweep.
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

/// The sweep that a command wants to run.
pub struct Target {
    pub sweep: Sweep,
    /// The plan, with every outcome of its searches.
    pub plan: Plan,
    /// Run only this job and the jobs that depend on it.
    pub only_job: Option<JobId>,
    pub settings: Settings,
    /// Downloads and locates the plan's inputs.
    pub planner: Box<dyn Workload + Send>,
}

/// Runs a sweep, in the foreground or detached, and prints how it has ended.
pub fn run(
    target: Target,
    options: &Options,
    store: &Store,
    folders: &Folders,
) -> anyhow::Result<Exit> {
    let Target {
        mut sweep,
        plan,
        only_job,
        settings,
        planner,
    } = target;
    sweep.flags.extend(options.flags.layer()?);
    let id = sweep.id;
    let settings = Arc::new(settings);
    let mut wandb = BackgroundSync::new(&settings, store, &sweep)?;
    let mut stderr = BackgroundStderr::start();
    let config = SweepConfig {
        store: store.clone(),
        sweep,
        plan,
        only_job,
        fail_fast: options.fail_fast,
        planner,
        workloads: WORKLOADS,
        reporter: REPORTER,
        program_envs: {
            let settings = settings.clone();
            Box::new(move |plan| program_envs(plan, &settings))
        },
        observer: stderr.observer(),
    };
    let prepared = coordinator::prepare(config, &settings)?;
    if options.detach && prepared.has_jobs() {
        drop(stderr);
        return detach::start(store, folders, id, only_job, options);
    }
    wandb.start();
    let SweepOutcome::Finished {
        plan,
        states,
        is_complete,
        halt,
    } = prepared.run()?
    else {
        say(&format!(
            "interrupted; the same command continues, and so does `orch resume {}`",
            short(id)
        ));
        stderr.interrupt();
        wandb.interrupt();
        return Ok(Exit::Interrupted);
    };
    // The sweep's messages and its live view must be gone before the table is printed.
    drop(stderr);

    let lacks_winner = only_job.is_none() && awaits_winner(&plan);
    if !is_complete {
        print_failures(&plan, &states, halt);
    } else if lacks_winner {
        say("error: a search has found no winner");
        if let Some(diagnostic) = unreported_metric(&plan, &states) {
            say(&format!(
                "{diagnostic}\nMending the recipe's `metric` runs no trial again."
            ));
        }
    }
    if let Some(warning) = ::results::unread_params::sweep_warning(store, &plan) {
        say(&format!("warning: {warning}"));
    }
    results::print(store, &plan, options.format)?;
    Ok(if is_complete && !lacks_winner {
        Exit::Done
    } else {
        Exit::Failed
    })
}

/// Lists the failed jobs, and says why the sweep ended early if it did.
fn print_failures(plan: &Plan, states: &[JobState], halt: Option<Halt>) {
    let overview = Overview::new(plan, states);
    say(&overview.failures());
    match halt {
        Some(Halt::FailFast) => say("stopped at the first failure, as --fail-fast asks"),
        Some(Halt::AllFailing) => {
            say("stopped early: every job that was tried has failed, all over the plan")
        }
        Some(Halt::Unschedulable) => {
            say("stopped early: the remaining jobs cannot start on the GPUs that are left")
        }
        _ => {}
    }
    say(&format!(
        "{}; the same command tries the rest again",
        overview.counts()
    ));
}

/// The error for a search whose metric no job has reported. Planning cannot check that, since a
/// program's metrics are known only once it has run.
fn unreported_metric(plan: &Plan, states: &[JobState]) -> Option<Diagnostic> {
    let successes = states.iter().filter_map(JobState::success);
    let reported: IndexSet<_> = successes
        .flat_map(|success| success.metrics.keys())
        .collect();
    let metric = &finished_rounds(plan)
        .find(|round| round.winner.is_none())?
        .metric;
    if reported.is_empty() || reported.contains(metric) {
        return None;
    }
    Some(Diagnostic::new(format!("no trial reports `{metric}`")).suggest(metric, reported))
}
