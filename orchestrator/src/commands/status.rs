//! `orch status`.

use std::thread;
use std::time::Duration;

use results::columns::grid;
use serde::Serialize;
use serde_json::json;
use store::{Attempt, Store, Sweep, SweepId};
use sweeps::{JobId, Plan};

use super::overview::{Overview, Phase, choices};
use super::sessions_of;
use crate::cluster::{self, Fate, Reasons};
use crate::coordinator::board::{Board, summary};
use crate::coordinator::{Report, describe_wait};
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
    let report: Option<Report> = session.as_ref().and_then(|session| session.report().ok()?);
    let holder = store.holder_elsewhere()?;
    let is_live = session.is_some() || holder.is_some() && sweep.host != store::host();
    let in_slurm = if session.is_some() {
        Vec::new()
    } else {
        ask_slurm(store, &plan)?
    };
    let reasons = report.as_ref().map_or_else(
        || cluster::reasons(&in_slurm),
        |report| report.slurm.clone(),
    );
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let state = match overview.state(is_live) {
        "stopped" | "failed" if !in_slurm.is_empty() => "finishing",
        state => state,
    };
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
    text += &cluster::describe(&reasons);
    text += &overview.running(store);
    text += &overview.failures();
    text.extend(choices(&plan).map(|choice| format!("{choice}\n")));
    if let Some(holder) = holder {
        text += &format!("The store is in use by {holder}.\n");
    } else if session.is_none() && state != "done" {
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
fn ask_slurm(store: &Store, plan: &Plan) -> anyhow::Result<Vec<Fate>> {
    let jobs = cluster::submitted(store, plan)?;
    // A coordinator must see for itself how a job ends, or it would take a cancelled one for lost.
    if store.holder_elsewhere()?.is_none() && store.sessions()?.is_empty() {
        match cluster::review(&jobs, |_| false) {
            Ok(fates) => return Ok(fates.into_iter().filter(|fate| !fate.is_over()).collect()),
            Err(error) => say(&format!("warning: {error:#}")),
        }
    }
    Ok(vec![Fate::Running; jobs.len()])
}

/// Returns when no coordinator is left. Without a terminal, it writes a line at each change.
fn watch(store: &Store, sweep: SweepId) -> anyhow::Result<()> {
    let (board, mut last) = (Board::open(), None);
    while let Some(session) = sessions_of(store, sweep)?.first() {
        while session.is_alive()? {
            match (session.report::<Report>()?, &board) {
                (Some(report), Some(board)) => board.draw(&report),
                (Some(Report { outlook, .. }), None) => {
                    let counts = (outlook.done, outlook.running, outlook.failed);
                    if last.replace(counts) != Some(counts) {
                        say(&summary(&outlook));
                    }
                }
                (None, _) => {}
            }
            thread::sleep(REDRAW);
        }
    }
    Ok(())
}

fn describe_report(report: &Report) -> String {
    let left = report
        .seconds_left()
        .map(|left| format!("about {} left\n", duration(left)));
    let cards = report.cards.iter().map(|entry| {
        format!(
            "{} ({}): {}\n",
            entry.card,
            entry.card.name,
            entry.describe()
        )
    });
    let waits = report
        .outlook
        .waiting
        .iter()
        .map(|(wait, count)| format!("{count} waiting {}\n", describe_wait(*wait)));
    left.into_iter().chain(cards).chain(waits).collect()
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
    state: &str,
    overview: &Overview<'_>,
    report: Option<&Report>,
    reasons: &Reasons,
    sweeps: &[Sweep],
) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Whole<'a> {
        #[serde(flatten)]
        head: serde_json::Value,
        jobs: Vec<JobJson<'a>>,
    }
    let counts = Phase::ALL.map(|phase| {
        (
            phase.word().to_owned(),
            overview.in_phase(phase).count().into(),
        )
    });
    let waiting = report.iter().flat_map(|report| &report.outlook.waiting);
    let listed = |sweep: &Sweep| json!({"id": sweep.id, "name": sweep.name, "runs": sweep.runs, "own": sweep.own, "started": sweep.started});
    let head = json!({
        "sweep": sweep.id,
        "name": sweep.name,
        "state": state,
        "counts": serde_json::Map::from_iter(counts),
        "choices": choices(overview.plan).collect::<Vec<_>>(),
        "seconds_left": report.and_then(Report::seconds_left),
        "waiting": waiting.map(|(wait, count)| json!({"for": wait, "jobs": count})).collect::<Vec<_>>(),
        "slurm": reasons,
        "devices": report.map_or(&[][..], |report| &report.cards),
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
