//! `--dry-run`: what a plan would run, and what it lacks.

use std::collections::HashSet;

use cover_protocol::settings::stage;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;
use store::{Store, grid};
use sweeps::Plan;

use super::unused;
use crate::output::{Format, clean, counted, emit, emit_json};

/// Each missing file, and where to get it.
pub fn list_missing(plan: &Plan) -> String {
    plan.preview
        .missing
        .iter()
        .map(|file| format!("  {}\n    {}\n", file.path.display(), file.source))
        .collect()
}

#[derive(Default, Serialize)]
struct Count {
    total: usize,
    done: usize,
    /// Those that wait for a search.
    #[serde(skip_serializing_if = "Option::is_none")]
    pending: Option<usize>,
}

/// How many runs read a training, and how many trainings they share.
fn sharing(plan: &Plan) -> (usize, usize) {
    let trainings: Vec<_> = plan
        .all_runs()
        .filter_map(|run| run.jobs.get(stage::TRAIN))
        .collect();
    (
        trainings.len(),
        trainings.iter().collect::<HashSet<_>>().len(),
    )
}

/// By stage, in the order in which they start.
type Stages<'a> = IndexMap<&'a str, Count>;

fn stages<'a>(plan: &'a Plan, store: &Store) -> anyhow::Result<Stages<'a>> {
    let claimed: HashSet<_> = store.job_ids()?.into_iter().collect();
    let mut stages = Stages::new();
    for job in &plan.graph.jobs {
        let count = stages.entry(&job.stage).or_default();
        count.total += 1;
        count.done += usize::from(claimed.contains(&job.id) && store.job(job.id).is_done());
    }
    for (stage, &count) in &plan.search.pending {
        stages.entry(stage).or_default().pending = Some(count);
    }
    Ok(stages)
}

pub fn print(plan: &Plan, store: &Store, format: Format) -> anyhow::Result<()> {
    let stages = stages(plan, store)?;
    Ok(match format {
        Format::Json => emit_json(&as_json(plan, &stages)),
        Format::Table => emit(clean(&as_text(plan, &stages))),
    }?)
}

fn as_json(plan: &Plan, stages: &Stages) -> serde_json::Value {
    let (readers, trainings) = sharing(plan);
    let missing = plan
        .preview
        .missing
        .iter()
        .map(|file| file.path.to_string_lossy());
    json!({
        "runs": plan.table_runs().count(),
        "jobs": stages,
        "pending": plan.search.pending.values().sum::<usize>(),
        "trainings_saved": readers - trainings,
        "missing": Vec::from_iter(missing),
        "downloads": plan.preview.downloads,
    })
}

fn as_text(plan: &Plan, stages: &Stages) -> String {
    let header = ["stage", "jobs", "done", "to run"].map(String::from);
    let rows = stages.iter().map(|(stage, &Count { total, done, .. })| {
        let [total, done, left] = [total, done, total - done].map(|count| count.to_string());
        [stage.to_string(), total, done, left]
    });
    let runs = counted(plan.table_runs().count(), "run");
    let mut text = format!("{}: {runs}\n", plan.name);
    text += &grid([header].into_iter().chain(rows).map(Vec::from));
    let (readers, trainings) = sharing(plan);
    if readers > trainings {
        text += &format!(
            "sharing saves {} of {readers} trainings\n",
            readers - trainings
        );
    }
    if let pending @ 1.. = plan.search.pending.values().sum() {
        let jobs = counted(pending, "job");
        text += &format!("pending: about {jobs} will follow a search\n");
    }
    if let Some(note) = unused::required_keys(plan) {
        text += &format!("{note}\n");
    }
    if !plan.preview.missing.is_empty() {
        text += &format!("missing:\n{}", list_missing(plan));
    }
    text.extend(
        plan.preview
            .downloads
            .iter()
            .map(|name| format!("to download: {name}\n")),
    );
    text
}
