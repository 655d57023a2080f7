//! `orch report`.

use std::path::PathBuf;

use indexmap::IndexSet;
use runs::report::{Part, Report, figures};
use runs::{At, Attempt, Cell, JobState, RunResult, Store, Sweep};
use sweeps::{COMMAND, Content, Input, Plan, Run};

use super::overview::{Overview, Phase};
use super::query::Query;
use super::{results, sessions_of, trials};
use crate::names::{Found, find_sweep};
use crate::output::{date, duration, last_lines, say};
use crate::{history, paper};

/// The most failed jobs that are shown, and the lines of each one's output.
const MOST_FAILURES: usize = 100;
const TAIL_LINES: usize = 12;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// The page to write
    #[arg(long, short, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    query: Query,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let Found { sweep, plan, .. } = find_sweep(store, args.sweep.as_deref())?;
    let live = !sessions_of(store, sweep.id)?.is_empty();
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let parts = results::each_table(&plan, |table| {
        let title = if plan.parts.is_empty() {
            "Results"
        } else {
            &table.name
        };
        parts(store, table, title, &args.query)
    })?;
    let report = Report {
        title: sweep.name.clone(),
        state: format!(
            "{}, as of {} ({})",
            overview.counts(),
            date(runs::now()),
            overview.state(live)
        ),
        parts: parts.into_iter().flatten().collect(),
        failures: failures(&overview),
        provenance: provenance(store, &sweep, &plan, &states)?,
    };
    if let Some(folder) = args.out.parent() {
        std::fs::create_dir_all(folder).at("create", folder)?;
    }
    std::fs::write(&args.out, report.html()).at("write", &args.out)?;
    say(&format!("wrote {}", args.out.display()));
    Ok(())
}

/// A plan's table, and that of its search once a round has ended.
fn parts(store: &Store, plan: &Plan, title: &str, query: &Query) -> anyhow::Result<Vec<Part>> {
    let states = store.index().states(plan)?;
    let mut parts = vec![part(
        store,
        plan,
        results::of_plan(store, plan, &states)?,
        title,
        query,
    )?];
    if let Some(trials) = trials::as_plan(plan).filter(|_| !plan.choices.is_empty()) {
        let mut results = results::of_plan(store, &trials, &states)?;
        trials::hide_test_scores(&mut results);
        parts.push(part(
            store,
            &trials,
            results,
            &format!("{title}: the search"),
            &Query::default(),
        )?);
    }
    Ok(parts)
}

fn part(
    store: &Store,
    plan: &Plan,
    results: Vec<(&Run, RunResult)>,
    title: &str,
    query: &Query,
) -> anyhow::Result<Part> {
    let results = query.filter(results)?;
    let runs: Vec<&Run> = results.iter().map(|(run, _)| *run).collect();
    let mut table = query.answer(store, &[plan], results)?;
    paper::tables::mark_pooled(&mut table, false);
    let panels = table.panels();
    let histories = |cell: &Cell| {
        cell.members
            .iter()
            .map(|member| history::of(store, runs[member.run]))
            .collect()
    };
    let wanted = |cell: &Cell, metric: &str| {
        runs[cell.members[0].run].jobs.contains_key(COMMAND)
            || paper::figures::CURVES.contains(&metric)
    };
    let mut sections = vec![
        figures::seeds(&table, &panels),
        figures::curves(&panels, histories, wanted)?,
    ];
    sections.extend(paper::figures::sections(&table, &panels, &runs, store)?);
    Ok(Part {
        title: title.to_owned(),
        table,
        sections,
    })
}

fn failures(overview: &Overview<'_>) -> Vec<(String, String)> {
    let describe = |job: usize| {
        let failure = overview.attempt(job)?.failure()?;
        let title = overview.titles.with_id(&overview.plan.jobs[job]);
        Some((
            format!("{title}: {}", failure.message),
            last_lines(&failure.tail, TAIL_LINES),
        ))
    };
    let mut failed = overview.in_phase(Phase::Failed);
    let mut shown: Vec<_> = failed
        .by_ref()
        .take(MOST_FAILURES)
        .filter_map(describe)
        .collect();
    if let more @ 1.. = failed.count() {
        shown.push((
            format!("and {more} more; `orch status --jobs` lists all"),
            String::new(),
        ));
    }
    shown
}

fn provenance(
    store: &Store,
    sweep: &Sweep,
    plan: &Plan,
    states: &[JobState],
) -> anyhow::Result<Vec<(&'static str, Vec<String>)>> {
    let mut attempts = Vec::new();
    for (job, state) in plan.jobs.iter().zip(states) {
        // Nobody knows how long an attempt ran whose runner was killed.
        let is_timed = |attempt: &Attempt| {
            attempt.end.is_some()
                || matches!(state, JobState::Running(own) if own.number == attempt.number)
        };
        attempts.extend(store.job(job.id).attempts()?.into_iter().filter(is_timed));
    }
    let distinct = |of: fn(&Attempt) -> Vec<String>| {
        Vec::from_iter(attempts.iter().flat_map(of).collect::<IndexSet<_>>())
    };
    let total = |of: fn(&Attempt) -> f64| {
        attempts
            .iter()
            .map(of)
            .fold(0.0, |sum, seconds| sum + seconds)
    };
    let gpu_hours = total(|attempt| attempt.seconds() * attempt.cards.len() as f64) / 3600.0;
    let first = attempts
        .iter()
        .map(|attempt| attempt.started)
        .reduce(f64::min);
    let last = attempts
        .iter()
        .map(|attempt| attempt.started + attempt.seconds())
        .reduce(f64::max);
    Ok(vec![
        (
            "GPU hours",
            vec![format!(
                "{gpu_hours:.2} (failed attempts count, and a shared card counts for each of its jobs)"
            )],
        ),
        ("Time of all jobs", vec![duration(total(Attempt::seconds))]),
        (
            "Ran",
            Vec::from_iter(
                first
                    .zip(last)
                    .map(|(first, last)| format!("{} to {}", date(first), date(last))),
            ),
        ),
        ("Sweep", vec![sweep.id.to_string()]),
        (
            "Recipe",
            vec![format!(
                "{}{}",
                sweep.recipe.display(),
                if sweep.own {
                    ""
                } else {
                    ", with --set or --only"
                }
            )],
        ),
        (
            "Git commit",
            distinct(|attempt| Vec::from_iter(attempt.git_commit.clone())),
        ),
        ("orch", distinct(|attempt| vec![attempt.version.clone()])),
        ("Hosts", distinct(|attempt| vec![attempt.host.clone()])),
        (
            "GPUs",
            distinct(|attempt| attempt.cards.iter().map(|card| card.name.clone()).collect()),
        ),
        ("Inputs", plan.inputs.iter().flat_map(pins).collect()),
        ("Fixed settings", shared_settings(plan)),
    ])
}

fn pins(input: &Input) -> Vec<String> {
    match &input.content {
        Content::File(digest) => vec![format!("{}: {digest}", input.name)],
        Content::Folder { files, .. } => files
            .iter()
            .map(|(name, digest)| format!("{name}: {digest}"))
            .collect(),
        Content::Revision(commit) => vec![format!("{}@{commit}", input.name)],
        Content::Absent => Vec::new(),
    }
}

/// The parameters that have one value in all the runs that read them.
fn shared_settings(plan: &Plan) -> Vec<String> {
    let mut values = std::collections::BTreeMap::new();
    for (key, value) in plan.table_runs().flat_map(|run| &run.params) {
        values
            .entry(key)
            .or_insert(Some(value))
            .take_if(|known| *known != value);
    }
    let shared = values
        .into_iter()
        .filter_map(|(key, value)| Some(format!("{key}={}", value?)));
    Vec::from_iter(Some(Vec::from_iter(shared).join(", ")).filter(|text| !text.is_empty()))
}
