//! `orch status`: prints the state of a sweep, its jobs and its GPUs.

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
use store::{Attempt, Lease, Store, Sweep, SweepId};
use sweeps::{JobId, Plan};

use crate::live::{LiveView, summary};
use crate::names::{Found, find_sweep, short};
use crate::output::{Format, JobOverview, Overview, clean, date, duration, emit, emit_json, say};

/// How often `--watch` reads the coordinator's report.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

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
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// Everything that is printed about one sweep.
struct Status<'a> {
    sweep: &'a Sweep,
    plan: &'a Plan,
    state: SweepState,
    overview: Overview<'a>,
    /// The latest report of the coordinator that runs the sweep on this host.
    report: Option<SweepReport>,
    slurm_reasons: PendingReasons,
    /// The lease of a coordinator on another host, if one is using the store.
    remote_lease: Option<Lease>,
}

/// Prints the sweep's status. With `--watch`, first follows the sweep until it ends.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let Found {
        sweep, mut plan, ..
    } = find_sweep(store, args.sweep.as_deref())?;
    if args.watch {
        watch(store, sweep.id)?;
        // A search may have added jobs meanwhile.
        plan = store.plan(sweep.id)?;
    }
    // The session is read before the jobs' states, so a sweep shown as ended has all its results.
    let session = sessions_of(store, sweep.id)?.into_iter().next();
    let report: Option<SweepReport> = session.as_ref().and_then(|session| session.report().ok()?);
    let remote_lease = store.remote_lease()?;
    let runs_elsewhere = remote_lease.is_some() && sweep.host != store::hostname();
    let in_slurm = match session {
        Some(_) => Vec::new(),
        None => jobs_in_slurm(store, &plan)?,
    };
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let status = Status {
        sweep: &sweep,
        plan: &plan,
        state: overview.sweep_state(session.is_some() || runs_elsewhere, !in_slurm.is_empty()),
        overview,
        slurm_reasons: match &report {
            Some(report) => report.slurm.clone(),
            None => slurm::pending_reasons(&in_slurm),
        },
        report,
        remote_lease,
    };
    let sweeps = store.sweeps()?;
    if args.format == Format::Json {
        return Ok(emit_json(&status.to_json(&sweeps))?);
    }
    let mut text = status.to_text(store);
    if args.jobs {
        text += &format!("\n{}", list_jobs(&status.overview));
    }
    if args.sweep.is_none() && sweeps.len() > 1 {
        text += &format!("\n{}", list_sweeps(&sweeps));
    }
    Ok(emit(clean(&text))?)
}

/// The status of each job that Slurm still has, for a sweep without a coordinator on this host.
fn jobs_in_slurm(store: &Store, plan: &Plan) -> anyhow::Result<Vec<SlurmJobStatus>> {
    let jobs = slurm::submitted_jobs(store, plan)?;
    // Asking Slurm also records the jobs that have ended. While any coordinator runs, that is left
    // to the coordinator, which would otherwise mistake a cancelled job for a lost one.
    if store.remote_lease()?.is_none() && store.sessions()?.is_empty() {
        match slurm::live_jobs(&jobs) {
            Ok(statuses) => return Ok(statuses),
            Err(error) => say(&format!("warning: {error:#}")),
        }
    }
    Ok(vec![SlurmJobStatus::Running; jobs.len()])
}

/// Shows the live view until no coordinator runs the sweep. Without a terminal, prints a line
/// whenever the counts of jobs change.
fn watch(store: &Store, sweep: SweepId) -> anyhow::Result<()> {
    let view = LiveView::open();
    let mut last_counts = None;
    while let Some(session) = sessions_of(store, sweep)?.first() {
        while session.is_alive()? {
            if let Some(report) = session.report::<SweepReport>()? {
                let progress = &report.progress;
                let counts = Some((progress.done, progress.running, progress.failed));
                if let Some(view) = &view {
                    view.draw(&report);
                } else if counts != last_counts {
                    say(&summary(progress));
                }
                last_counts = counts;
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(())
}

/// The output of `--format json`. The jobs are typed, because a `Value` for each would be slow.
#[derive(Serialize)]
struct StatusJson<'a> {
    #[serde(flatten)]
    sweep: serde_json::Value,
    jobs: Vec<JobJson<'a>>,
}

/// One job in the output of `--format json`.
#[derive(Serialize)]
struct JobJson<'a> {
    id: JobId,
    stage: &'a str,
    title: String,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<&'a Attempt>,
}

impl Status<'_> {
    /// The status as text: counts, running jobs, failures, finished rounds and how to continue.
    fn to_text(&self, store: &Store) -> String {
        let id = short(self.sweep.id);
        let mut text = format!("sweep {} ({id}): {}\n", self.sweep.name, self.state);
        text += &format!("{}\n", self.overview.counts());
        if let Some(report) = &self.report {
            text += &describe_report(report);
        }
        text += &slurm::describe_pending(&self.slurm_reasons);
        text += &self.overview.running(store);
        text += &self.overview.failures();
        for round in finished_rounds(self.plan) {
            text += &format!("{round}\n");
        }
        if let Some(lease) = &self.remote_lease {
            text += &format!("The store is in use by {lease}.\n");
        } else if !matches!(self.state, SweepState::Running | SweepState::Done) {
            text += &format!("No coordinator runs this sweep; `orch resume {id}` continues it.\n");
        }
        text
    }

    /// `sweeps` are all the sweeps in the store.
    fn to_json(&self, sweeps: &[Sweep]) -> StatusJson<'_> {
        let mut counts = serde_json::Map::new();
        for status in JobStatus::ALL {
            counts.insert(status.as_str().into(), self.overview.count(status).into());
        }
        let report = self.report.as_ref();
        let waiting = report.iter().flat_map(|report| &report.progress.waiting);
        let waiting = waiting.map(|(reason, count)| json!({"for": reason, "jobs": count}));
        let sweeps = sweeps.iter().map(|sweep| {
            json!({
                "id": sweep.id,
                "name": sweep.name,
                "runs": sweep.runs,
                "own": sweep.own,
                "started": sweep.started,
            })
        });
        let sweep = json!({
            "sweep": self.sweep.id,
            "name": self.sweep.name,
            "state": self.state,
            "counts": counts,
            "choices": Vec::from_iter(finished_rounds(self.plan)),
            "seconds_left": report.and_then(SweepReport::seconds_left),
            "waiting": Vec::from_iter(waiting),
            "slurm": self.slurm_reasons,
            "devices": report.map_or(&[][..], |report| &report.gpus),
            "sweeps": Vec::from_iter(sweeps),
        });
        let jobs = self.overview.jobs().map(|entry| JobJson {
            id: entry.job.id,
            stage: &entry.job.stage,
            title: self.overview.titles.full(entry.job),
            state: entry.status.as_str(),
            attempt: entry.attempt,
        });
        StatusJson {
            sweep,
            jobs: jobs.collect(),
        }
    }
}

/// The time left, a line for each GPU, and a line for each reason for which jobs wait.
fn describe_report(report: &SweepReport) -> String {
    let mut text = String::new();
    if let Some(seconds) = report.seconds_left() {
        text += &format!("about {} left\n", duration(seconds));
    }
    for entry in &report.gpus {
        text += &format!("{} ({}): {}\n", entry.gpu, entry.gpu.name, entry.describe());
    }
    for (reason, count) in &report.progress.waiting {
        text += &format!("{count} waiting {}\n", reason.description());
    }
    text
}

/// A table of each job's id, status and title.
fn list_jobs(overview: &Overview<'_>) -> String {
    grid(overview.jobs().map(|JobOverview { job, status, .. }| {
        let title = overview.titles.full(job);
        vec![short(job.id), status.as_str().to_owned(), title]
    }))
}

/// A table of the store's sweeps.
fn list_sweeps(sweeps: &[Sweep]) -> String {
    let header = ["sweep", "recipe", "runs", "last started"];
    let mut rows = vec![header.map(String::from).to_vec()];
    for sweep in sweeps {
        let mut row = vec![
            short(sweep.id),
            sweep.name.clone(),
            sweep.runs.to_string(),
            date(sweep.started),
        ];
        if !sweep.own {
            row.push("with --set or --only".to_owned());
        }
        rows.push(row);
    }
    grid(rows)
}
