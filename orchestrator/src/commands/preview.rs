//! `orch sweep --dry-run`: the jobs that a plan would run, and the files that it lacks.

use std::collections::HashSet;

use indexmap::IndexMap;
use results::columns::grid;
use results::unread_params;
use serde::Serialize;
use serde_json::json;
use store::Store;
use sweeps::Plan;

use crate::REPORTER;
use crate::output::{Format, clean, counted, emit, emit_json};

/// The numbers of one stage's jobs.
#[derive(Default, Serialize)]
struct JobCounts {
    total: usize,
    done: usize,
    /// An estimate of the jobs that will be planned once a search has chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pending: Option<usize>,
}

/// The counts of each stage, in the order in which the stages start.
type CountsByStage<'a> = IndexMap<&'a str, JobCounts>;

/// How much training is saved because runs share jobs.
struct Sharing {
    /// The number of runs that need a built-in training.
    runs: usize,
    /// `runs` minus the number of distinct training jobs.
    saved: usize,
}

/// Prints the dry run's summary of `plan`, as text or JSON.
pub fn print(plan: &Plan, store: &Store, format: Format) -> anyhow::Result<()> {
    let stages = count_jobs(plan, store)?;
    match format {
        Format::Json => emit_json(&to_json(plan, &stages))?,
        Format::Table => emit(clean(&to_text(plan, &stages)))?,
    }
    Ok(())
}

/// Lists each missing file, and where to get it.
pub fn list_missing(plan: &Plan) -> String {
    let files = plan.preview.missing.iter();
    files
        .map(|file| format!("  {}\n    {}\n", file.path.display(), file.source))
        .collect()
}

/// Counts each stage's jobs: all of them, those done, and those that will follow a search.
fn count_jobs<'a>(plan: &'a Plan, store: &Store) -> anyhow::Result<CountsByStage<'a>> {
    // One listing of the store saves a file lookup for each job that has never run.
    let stored: HashSet<_> = store.job_ids()?.into_iter().collect();
    let mut stages = CountsByStage::new();
    for job in &plan.graph.jobs {
        let counts = stages.entry(&job.stage).or_default();
        counts.total += 1;
        if stored.contains(&job.id) && store.job(job.id).is_done() {
            counts.done += 1;
        }
    }
    for (stage, &count) in &plan.search.pending {
        stages.entry(stage).or_default().pending = Some(count);
    }
    Ok(stages)
}

/// Counts the runs that train, and the trainings saved because runs share a job.
fn count_shared_trainings(plan: &Plan) -> Sharing {
    let stage = REPORTER.training_stage();
    let trainings = Vec::from_iter(plan.all_runs().filter_map(|run| run.jobs.get(stage?)));
    let distinct: HashSet<_> = trainings.iter().collect();
    Sharing {
        runs: trainings.len(),
        saved: trainings.len() - distinct.len(),
    }
}

/// The dry run's summary for `--format json`.
fn to_json(plan: &Plan, stages: &CountsByStage) -> serde_json::Value {
    let missing = plan.preview.missing.iter();
    json!({
        "runs": plan.table_runs().count(),
        "jobs": stages,
        "pending": plan.search.pending.values().sum::<usize>(),
        "trainings_saved": count_shared_trainings(plan).saved,
        "missing": Vec::from_iter(missing.map(|file| file.path.to_string_lossy())),
        "downloads": plan.preview.downloads,
    })
}

/// The dry run's summary as text: a table of stages, then notes, missing files and downloads.
fn to_text(plan: &Plan, stages: &CountsByStage) -> String {
    let mut rows = vec![
        ["stage", "jobs", "done", "to run"]
            .map(String::from)
            .to_vec(),
    ];
    for (stage, counts) in stages {
        rows.push(vec![
            stage.to_string(),
            counts.total.to_string(),
            counts.done.to_string(),
            (counts.total - counts.done).to_string(),
        ]);
    }
    let runs = counted(plan.table_runs().count(), "run");
    let mut text = format!("{}: {runs}\n{}", plan.name, grid(rows));
    let Sharing { runs, saved } = count_shared_trainings(plan);
    if saved > 0 {
        text += &format!("sharing saves {saved} of {runs} trainings\n");
    }
    let pending = plan.search.pending.values().sum();
    if pending > 0 {
        let jobs = counted(pending, "job");
        text += &format!("pending: about {jobs} will follow a search\n");
    }
    if let Some(note) = unread_params::dry_run_note(plan) {
        text += &format!("{note}\n");
    }
    if !plan.preview.missing.is_empty() {
        text += &format!("missing:\n{}", list_missing(plan));
    }
    for name in &plan.preview.downloads {
        text += &format!("to download: {name}\n");
    }
    text
}
