//! `orch sweep`.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use protocol::settings::stage;
use runs::{Store, Sweep, grid};
use serde::Serialize;
use serde_json::json;
use sweeps::{Overrides, Plan, Recipe};

use super::execute::{Execution, Options};
use super::rounds;
use crate::built_in::{self, LIBRARY};
use crate::exit::{Exit, refuse};
use crate::output::{Format, clean, counted, emit, emit_json};
use crate::settings::{Folders, Layer, Settings};
use crate::{machine, paper};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A recipe's file, or a name such as `demo`: NAME.toml, recipes/NAME.toml, or else built in
    recipe: PathBuf,
    /// Pin a parameter, make it an axis with KEY=[…], or extend its axis with KEY+=[…]
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Run only the rows with this label
    #[arg(long, value_name = "LABEL")]
    only: Vec<String>,
    /// Say what would run; change and download nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args, store: &Store, folders: &Folders) -> anyhow::Result<Exit> {
    let Args {
        recipe,
        set,
        only,
        dry_run,
        options,
    } = args;
    let recipe = Recipe::load_with(&recipe, LIBRARY)?;
    let settings = Settings::load(&[recipe.settings()], &options.flags)?;
    let mut workload = paper::workload(&settings, folders);
    let host = machine::planning_host(store, dry_run);
    let plan = built_in::plan(&recipe, &Overrides { set, only }, &mut workload, &host)?;
    if dry_run {
        preview(
            &*rounds::decide(store, &plan)?,
            store,
            options.format.into(),
        )?;
        // Freeing a large plan piece by piece takes a good part of the time that making it did.
        std::mem::forget(plan);
        return Ok(Exit::Done);
    }
    if !plan.missing.is_empty() {
        refuse!(
            "the sweep needs files that are missing:\n{}",
            list_missing(&plan)
        );
    }
    let sweep = Sweep {
        id: plan.id(),
        name: plan.name.clone(),
        recipe: plan.recipe.clone(),
        own: plan.own,
        runs: plan.table_runs().count(),
        started: runs::now(),
        host: machine::host(),
        settings: recipe.settings().clone(),
        flags: Layer::new(),
    };
    Execution {
        store,
        folders,
        sweep,
        plan: &plan,
        settings: &settings,
        options: &options,
        only_job: None,
    }
    .run(&workload)
}

/// Each missing file, and where to get it.
pub fn list_missing(plan: &Plan) -> String {
    plan.missing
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

fn preview(plan: &Plan, store: &Store, format: Format) -> anyhow::Result<()> {
    let claimed: HashSet<_> = store.job_ids()?.into_iter().collect();
    let mut stages: BTreeMap<&str, Count> = BTreeMap::new();
    for job in &plan.jobs {
        let count = stages.entry(&job.stage).or_default();
        count.total += 1;
        count.done += usize::from(claimed.contains(&job.id) && store.job(job.id).is_done());
    }
    for (stage, &count) in &plan.pending {
        stages.entry(stage).or_default().pending = Some(count);
    }
    let (runs, pending) = (
        plan.table_runs().count(),
        plan.pending.values().sum::<usize>(),
    );
    let (readers, trainings) = sharing(plan);
    let saved = readers - trainings;
    if format == Format::Json {
        let missing: Vec<_> = plan
            .missing
            .iter()
            .map(|file| file.path.to_string_lossy())
            .collect();
        return Ok(emit_json(
            &json!({"runs": runs, "jobs": stages, "pending": pending, "trainings_saved": saved, "missing": missing, "downloads": plan.downloads}),
        )?);
    }
    let mut order: Vec<_> = stages.into_iter().collect();
    order.sort_by_cached_key(|(stage, _)| plan.jobs.iter().position(|job| *job.stage == **stage));
    let header = ["stage", "jobs", "done", "to run"]
        .map(str::to_owned)
        .to_vec();
    let rows = order.into_iter().map(|(stage, Count { total, done, .. })| {
        vec![
            stage.to_owned(),
            total.to_string(),
            done.to_string(),
            (total - done).to_string(),
        ]
    });
    let mut text = format!("{}: {}\n", plan.name, counted(runs, "run"));
    text += &grid([header].into_iter().chain(rows));
    if saved > 0 {
        text += &format!("sharing saves {saved} of {readers} trainings\n");
    }
    if pending > 0 {
        text += &format!(
            "pending: about {} will follow a search\n",
            counted(pending, "job")
        );
    }
    if !plan.missing.is_empty() {
        text += &format!("missing:\n{}", list_missing(plan));
    }
    text.extend(
        plan.downloads
            .iter()
            .map(|name| format!("to download: {name}\n")),
    );
    Ok(emit(clean(&text))?)
}
