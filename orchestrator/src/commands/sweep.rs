//! `orch sweep`.

use std::path::PathBuf;

use store::{Store, Sweep};
use sweeps::{Overrides, Recipe};

use super::execute::{Execution, Options};
use super::{preview, rounds};
use crate::built_in::{self, LIBRARY};
use crate::exit::{Exit, refuse};
use crate::output::{TableFormat, say};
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
    for warning in &plan.preview.warnings {
        say(&format!("warning: {warning}"));
    }
    let prints_table = !dry_run && !options.detach;
    if !prints_table && !matches!(options.format, TableFormat::Table | TableFormat::Json) {
        say("warning: with --dry-run or --detach, the only --format with an effect is json");
    }
    if dry_run {
        let format = options.format.into();
        preview::print(&*rounds::decide(store, &plan)?, store, format)?;
        // Freeing a large plan piece by piece takes a good part of the time that making it did.
        std::mem::forget(plan);
        return Ok(Exit::Done);
    }
    if !plan.preview.missing.is_empty() {
        refuse!(
            "the sweep needs files that are missing:\n{}",
            preview::list_missing(&plan)
        );
    }
    let sweep = Sweep {
        id: plan.id(),
        name: plan.name.clone(),
        recipe: plan.recipe.clone(),
        own: plan.own,
        runs: plan.table_runs().count(),
        started: store::now(),
        sequence: store.next_sequence()?,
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
