//! `orch status`.

use std::thread;
use std::time::Duration;

use engine::coordinator::SweepReport;
use engine::executor::slurm::{self, PendingReasons, SlurmJobStatus};
use engine::search::finished_rounds;
use engine::sessions::sessions_of;
use engine::status::{JobStatus, SweepState};
use results::columns::grid;
use serde::Serialize;
use serde_json::json;
use store::{Attempt, Store, Sweep, SweepId};
use sweeps::{JobId, Plan};

use super::overview::Overview;
use crate::live::{LiveView, summary};
use crate::names::{Found, find_sweep, short};
use crate::output::{Format, clean, date, duration, emit, emit_json, say};

const REDRAW: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep, and a list of all]
    sweep: Option<String>,
    /// List every job
    #[arg(long)]
    jobs: bool,
    /// Show each running job until the sweep ends
    #[arg(long, short)]
    watch: bool,
    /// How to print it
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let Found {
        sweep, mut plan, ..
    } = find_sweep(store, args.sweep.as_deref())?;
    if args.watch {
        watch(store, sweep.id)?;
        plan = store.plan(sweep.id)?;
    }
    // Asked first: a sweep that is said to have ended has then committed all its jobs.
    let session = sessions_of(store, sweep.id)?.into_iter().next();
    let report: Option<SweepReport> = session.as_ref().and_then(|session| session.report().ok()?);
    let holder = store.holder_elsewhere()?;
    let is_live = session.is_some() || holder.is_some() && sweep.host != store::host();
    let in_slurm = if session.is_some() {
        Vec::new()
    } else {
        ask_slurm(store, &plan)?
    };
    let reasons = report.as_ref().map_or_else(
        || slurm::pending_reasons(&in_slurm),
        |report| report.slurm.clone(),
    );
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let state = overview.state(is_live, !in_slurm.is_empty());
    let sweeps = store.sweeps()?;
    if args.format == Format::Json {
        return print_json(&sweep, state, &overview, report.as_ref(), &reasons, &sweeps);
    }
    let mut text = format!(
        "sweep {} ({}): {state}\n{}\n",
        sweep.name,
        short(sweep.id),
        overview.counts()
    );
    text += &report.as_ref().map(describe_report).unwrap_or_default();
    text += &slurm::describe_pending(&reasons);
    text += &overview.running(store);
    text += &overview.failures();
    text.extend(finished_rounds(&plan).map(|choice| format!("{choice}\n")));
    if let Some(holder) = holder {
        text += &format!("The store is in use by {holder}.\n");
    } else if session.is_none() && state != SweepState::Done {
        text += &format!(
            "No coordinator runs this sweep; `orch resume {}` continues it.\n",
            short(sweep.id)
        );
    }
    if args.jobs {
        let row = |(job, entry): (usize, &sweeps::Job)| {
            vec![
                short(entry.id),
                overview.word(job).to_owned(),
                overview.titles.of(entry),
            ]
        };
        text += &format!("\n{}", grid(plan.graph.jobs.iter().enumerate().map(row)));
    }
    if args.sweep.is_none() && sweeps.len() > 1 {
        text += &format!("\n{}", list(&sweeps));
    }
    Ok(emit(clean(&text))?)
}

/// The jobs that Slurm still has, for a sweep with no coordinator here to tell.
fn ask_slurm(store: &Store, plan: &Plan) -> anyhow::Result<Vec<SlurmJobStatus>> {
    let jobs = slurm::submitted_jobs(store, plan)?;
    // A coordinator must see for itself how a job ends, or it would take a cancelled one for lost.
    if store.holder_elsewhere()?.is_none() && store.sessions()?.is_empty() {
        match slurm::live_jobs(&jobs) {
            Ok(statuses) => return Ok(statuses),
            Err(error) => say(&format!("warning: {error:#}")),
        }
    }
    Ok(vec![SlurmJobStatus::Running; jobs.len()])
}

/// Returns when no coordinator is left. Without a terminal, it writes a line at each change.
fn watch(store: &Store, sweep: SweepId) -> anyhow::Result<()> {
    let (view, mut last) = (LiveView::open(), None);
    while let Some(session) = sessions_of(store, sweep)?.first() {
        while session.is_alive()? {
            match (session.report::<SweepReport>()?, &view) {
                (Some(report), Some(view)) => view.draw(&report),
                (Some(SweepReport { progress, .. }), None) => {
                    let counts = (progress.done, progress.running, progress.failed);
                    if last.replace(counts) != Some(counts) {
                        say(&summary(&progress));
                    }
                }
                (None, _) => {}
            }
            thread::sleep(REDRAW);
        }
    }
    Ok(())
}

fn describe_report(report: &SweepReport) -> String {
    let left = report
        .seconds_left()
        .map(|left| format!("about {} left\n", duration(left)));
    let gpus = report
        .gpus
        .iter()
        .map(|entry| format!("{} ({}): {}\n", entry.gpu, entry.gpu.name, entry.describe()));
    let waits = report
        .progress
        .waiting
        .iter()
        .map(|(wait, count)| format!("{count} waiting {}\n", wait.description()));
    left.into_iter().chain(gpus).chain(waits).collect()
}

fn list(sweeps: &[Sweep]) -> String {
    let header = ["sweep", "recipe", "runs", "last started", ""]
        .map(str::to_owned)
        .to_vec();
    let rows = sweeps.iter().map(|sweep| {
        let note = if sweep.own {
            ""
        } else {
            "with --set or --only"
        };
        vec![
            short(sweep.id),
            sweep.name.clone(),
            sweep.runs.to_string(),
            date(sweep.started),
            note.to_owned(),
        ]
    });
    grid([header].into_iter().chain(rows))
}

#[derive(Serialize)]
struct JobJson<'a> {
    id: JobId,
    stage: &'a str,
    title: String,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<&'a Attempt>,
}

fn print_json(
    sweep: &Sweep,
    state: SweepState,
    overview: &Overview<'_>,
    report: Option<&SweepReport>,
    reasons: &PendingReasons,
    sweeps: &[Sweep],
) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Whole<'a> {
        #[serde(flatten)]
        head: serde_json::Value,
        jobs: Vec<JobJson<'a>>,
    }
    let counts = JobStatus::ALL.map(|status| {
        (
            status.as_str().to_owned(),
            overview.with_status(status).count().into(),
        )
    });
    let waiting = report.iter().flat_map(|report| &report.progress.waiting);
    let listed = |sweep: &Sweep| json!({"id": sweep.id, "name": sweep.name, "runs": sweep.runs, "own": sweep.own, "started": sweep.started});
    let head = json!({
        "sweep": sweep.id,
        "name": sweep.name,
        "state": state,
        "counts": serde_json::Map::from_iter(counts),
        "choices": finished_rounds(overview.plan).collect::<Vec<_>>(),
        "seconds_left": report.and_then(SweepReport::seconds_left),
        "waiting": waiting.map(|(wait, count)| json!({"for": wait, "jobs": count})).collect::<Vec<_>>(),
        "slurm": reasons,
        "devices": report.map_or(&[][..], |report| &report.gpus),
        "sweeps": sweeps.iter().map(listed).collect::<Vec<_>>(),
    });
    let jobs = overview
        .plan
        .graph
        .jobs
        .iter()
        .enumerate()
        .map(|(position, job)| JobJson {
            id: job.id,
            stage: &job.stage,
            title: overview.titles.of(job),
            state: overview.word(position),
            attempt: overview.attempt(position),
        });
    Ok(emit_json(&Whole {
        head,
        jobs: jobs.collect(),
    })?)
}
