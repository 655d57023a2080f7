//! `orch status`.

use std::cell::LazyCell;

use runs::{Attempt, JobState, Store, Sweep, grid};
use serde::Serialize;
use serde_json::json;
use sweeps::{JobId, Plan};

use super::sessions_of;
use crate::coordinator::{Report, describe_progress, describe_wait, progress};
use crate::names::{Found, Titles, find_sweep, positions, short};
use crate::output::{Format, clean, counted, date, duration, emit, emit_json, last_lines};

/// So many failed jobs are shown with their errors, and so many blocked ones.
const MOST_SHOWN: usize = 10;
/// The lines of a failed job's output that are shown.
const TAIL_LINES: usize = 5;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep, and a list of all]
    sweep: Option<String>,
    /// List every job
    #[arg(long)]
    jobs: bool,
    /// How to print it
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// Where a job stands, in the words that users see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Done,
    Running,
    Failed,
    /// It needs a job that has failed.
    Blocked,
    Pending,
}

impl Phase {
    const ALL: [Self; 5] = [
        Self::Done,
        Self::Running,
        Self::Failed,
        Self::Blocked,
        Self::Pending,
    ];

    fn word(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Running => "running",
            Self::Failed => "failed",
            Self::Blocked => "blocked",
            Self::Pending => "pending",
        }
    }
}

/// A plan's jobs, as their files show them.
pub struct Overview<'a> {
    plan: &'a Plan,
    states: &'a [JobState],
    phases: Vec<Phase>,
    titles: Titles<'a>,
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

impl<'a> Overview<'a> {
    pub fn new(plan: &'a Plan, states: &'a [JobState]) -> Self {
        let positions = LazyCell::new(|| positions(plan));
        let mut phases: Vec<Phase> = Vec::with_capacity(states.len());
        for (job, state) in plan.jobs.iter().zip(states) {
            let holds_up = |need| matches!(phases[positions[need]], Phase::Failed | Phase::Blocked);
            phases.push(match state {
                JobState::Done(_) => Phase::Done,
                JobState::Running(_) => Phase::Running,
                JobState::Failed(_) => Phase::Failed,
                JobState::Pending if job.needs.values().any(holds_up) => Phase::Blocked,
                JobState::Pending => Phase::Pending,
            });
        }
        Self {
            plan,
            states,
            phases,
            titles: Titles::new(plan),
        }
    }

    /// The word for where a job stands.
    pub fn word(&self, job: usize) -> &'static str {
        self.phases[job].word()
    }

    fn in_phase(&self, phase: Phase) -> impl Iterator<Item = usize> {
        (0..self.phases.len()).filter(move |&job| self.phases[job] == phase)
    }

    fn attempt(&self, job: usize) -> Option<&'a Attempt> {
        match &self.states[job] {
            JobState::Running(attempt) | JobState::Failed(attempt) => Some(attempt),
            JobState::Done(_) | JobState::Pending => None,
        }
    }

    fn title(&self, job: usize) -> String {
        self.titles.with_id(&self.plan.jobs[job])
    }

    /// Such as "5 jobs: 3 done, 2 failed".
    pub fn counts(&self) -> String {
        let counts = Phase::ALL.map(|phase| (self.in_phase(phase).count(), phase.word()));
        let counts = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, word)| format!("{count} {word}"));
        format!(
            "{}: {}",
            counted(self.phases.len(), "job"),
            counts.collect::<Vec<_>>().join(", ")
        )
    }

    /// The failed jobs with the ends of their errors, and the jobs that they block.
    pub fn failures(&self) -> String {
        let mut text = String::new();
        for phase in [Phase::Failed, Phase::Blocked] {
            let mut jobs = self.in_phase(phase);
            for job in jobs.by_ref().take(MOST_SHOWN) {
                text += &format!("{} {}", phase.word(), self.title(job));
                text += &match self.attempt(job).and_then(Attempt::failure) {
                    Some(failure) => format!(
                        ": {}\n{}",
                        failure.message,
                        last_lines(&failure.tail, TAIL_LINES)
                    ),
                    None => "\n".to_owned(),
                };
            }
            if let more @ 1.. = jobs.count() {
                text += &format!(
                    "and {more} more {} (`orch status --jobs` lists all)\n",
                    phase.word()
                );
            }
        }
        text
    }

    fn running(&self, store: &Store) -> String {
        let line = |job: usize| {
            let attempt = self.attempt(job)?;
            let progress = progress(&store.job(self.plan.jobs[job].id));
            let progress = progress.map(|progress| format!(": {}", describe_progress(&progress)));
            let (title, took) = (self.title(job), duration(attempt.seconds()));
            Some(format!(
                "running {title} on {} for {took}{}\n",
                place(attempt),
                progress.unwrap_or_default()
            ))
        };
        self.in_phase(Phase::Running).filter_map(line).collect()
    }

    fn state(&self, live: bool) -> &'static str {
        let any = |phase| self.phases.contains(&phase);
        match () {
            () if live => "running",
            () if any(Phase::Running) => "finishing",
            () if any(Phase::Failed) => "failed",
            () if any(Phase::Pending) => "stopped",
            () => "done",
        }
    }
}

/// "CPU", or an attempt's cards.
fn place(attempt: &Attempt) -> String {
    let cards: Vec<_> = attempt
        .cards
        .iter()
        .map(|card| format!("GPU {}", card.index))
        .collect();
    if cards.is_empty() {
        "CPU".to_owned()
    } else {
        cards.join(", ")
    }
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let Found { sweep, plan, .. } = find_sweep(store, args.sweep.as_deref())?;
    // Asked first: a sweep that is said to have ended has then committed all its jobs.
    let session = sessions_of(store, sweep.id)?.into_iter().next();
    let report: Option<Report> = session.as_ref().and_then(|session| session.report().ok()?);
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let state = overview.state(session.is_some());
    let sweeps = store.sweeps()?;
    if args.format == Format::Json {
        return print_json(&sweep, state, &overview, report.as_ref(), &sweeps);
    }
    let mut text = format!(
        "sweep {} ({}): {state}\n{}\n",
        sweep.name,
        short(sweep.id),
        overview.counts()
    );
    text += &report.as_ref().map(describe_report).unwrap_or_default();
    text += &overview.running(store);
    text += &overview.failures();
    if session.is_none() && state != "done" {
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
        text += &format!("\n{}", grid(plan.jobs.iter().enumerate().map(row)));
    }
    if args.sweep.is_none() && sweeps.len() > 1 {
        text += &format!("\n{}", list(&sweeps));
    }
    Ok(emit(clean(&text))?)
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

fn print_json(
    sweep: &Sweep,
    state: &str,
    overview: &Overview<'_>,
    report: Option<&Report>,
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
        "seconds_left": report.and_then(Report::seconds_left),
        "waiting": waiting.map(|(wait, count)| json!({"for": wait, "jobs": count})).collect::<Vec<_>>(),
        "devices": report.map_or(&[][..], |report| &report.cards),
        "sweeps": sweeps.iter().map(listed).collect::<Vec<_>>(),
    });
    let jobs = overview
        .plan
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
