//! `orch sweep`: plans a recipe, and runs the jobs that have no result yet.

use std::path::PathBuf;

use anyhow::bail;
use diagnostic::UsageError;
use store::{Store, Sweep};
use sweeps::{Overrides, Recipe};

use super::execute::{self, Options, Target};
use super::preview;
use crate::built_in::{self, RECIPES};
use crate::exit::Exit;
use crate::output::{TableFormat, say};
use crate::settings::{Folders, Settings, SettingsLayer};
use crate::{machine, recipes};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A recipe's file, or a name such as `demo`, which means NAME.toml, recipes/NAME.toml or a built-in recipe
    recipe: PathBuf,
    /// Pin a parameter, make it an axis with KEY=[…], or extend its axis with KEY+=[…]
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Run only the rows with this label
    #[arg(long, value_name = "LABEL")]
    only: Vec<String>,
    /// Print what would run, without changing or downloading anything
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: Options,
}

/// Plans the recipe, and then previews the plan (`--dry-run`) or executes it.
pub fn run(args: Args, store: &Store, folders: &Folders) -> anyhow::Result<Exit> {
    let Args {
        recipe,
        set,
        only,
        dry_run,
        options,
    } = args;
    let recipe = Recipe::load_with(&recipe, RECIPES)?;
    let settings = Settings::load(&[recipe.settings()], &options.flags)?;
    let mut workload = built_in::planner(&settings, folders);
    let context = machine::planning_host(store, dry_run);
    let plan = recipes::plan(&recipe, &Overrides { set, only }, &mut workload, &context)?;
    for warning in &plan.preview.warnings {
        say(&format!("warning: {warning}"));
    }
    let prints_table = !dry_run && !options.detach;
    if !prints_table && !matches!(options.format, TableFormat::Table | TableFormat::Json) {
        say("warning: with --dry-run or --detach, the only --format with an effect is json");
    }
    if dry_run {
        let format = options.format.into();
        let decided = engine::search::decide(store, &plan, crate::REPORTER)?;
        preview::print(&decided, store, format)?;
        // Freeing a large plan piece by piece would add noticeably to the time of a dry run.
        std::mem::forget(plan);
        return Ok(Exit::Done);
    }
    if !plan.preview.missing.is_empty() {
        bail!(UsageError::new(format!(
            "the sweep needs files that are missing:\n{}",
            preview::list_missing(&plan)
        )));
    }
    let sweep = Sweep {
        id: plan.id(),
        name: plan.name.clone(),
        recipe: plan.recipe.clone(),
        own: plan.own,
        runs: plan.table_runs().count(),
        started: store::now(),
        sequence: store.next_sequence()?,
        host: store::hostname(),
        settings: recipe.settings().clone(),
        flags: SettingsLayer::new(),
    };
    let target = Target {
        sweep,
        plan,
        only_job: None,
        settings,
        planner: Box::new(workload),
    };
    execute::run(target, &options, store, folders)
}
