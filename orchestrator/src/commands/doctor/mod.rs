//! `orch doctor`: checks this machine, and optionally a recipe, before anything runs.

mod findings;
mod machine;
mod recipe;

use std::path::PathBuf;

use engine::settings::{ExecutorKind, Flags, Folders, Settings};
use sweeps::Recipe;

use super::wandb::{self, Connection};
use crate::built_in::{self, RECIPES};
use crate::exit::Exit;
use crate::output::{Format, emit, emit_json};
pub use findings::Findings;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check the inputs of this recipe, instead of those of the built-in recipes
    recipe: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    /// How to print the findings
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// Runs every check and prints the findings. Returns `Exit::Failed` if any is a problem.
pub fn run(args: &Args, folders: &Folders) -> anyhow::Result<Exit> {
    let mut findings = Findings::default();
    let recipe = match &args.recipe {
        Some(path) => Some(Recipe::load_with(path, RECIPES)?),
        None => None,
    };
    let layers: Vec<_> = recipe.iter().map(Recipe::settings).collect();
    let settings = findings
        .value_or_problem("settings", Settings::load(&layers, &args.flags))
        .unwrap_or_default();
    built_in::doctor::check_gpu_libraries(&mut findings);
    let local_gpus = machine::check_gpus(&mut findings, &settings);
    let cluster_gpus = machine::check_slurm(&mut findings, &settings);
    let gpus = match settings.on {
        ExecutorKind::Local => local_gpus,
        ExecutorKind::Slurm => cluster_gpus,
    };
    let store = machine::check_store(&mut findings, &folders.store);
    if let (Some(recipe), Some(store)) = (&recipe, &store) {
        let plan = recipe::check(&mut findings, recipe, store, &settings, folders);
        if let (Some(plan), Some(gpus)) = (plan, gpus) {
            let first_error = plan.graph.jobs.iter().find_map(|job| gpus.check(job).err());
            if let Some(error) = first_error {
                findings.problem("GPU", format!("{error:#}"));
            }
        }
    } else {
        built_in::doctor::check_default_inputs(&mut findings, &settings, folders);
    }
    match findings.value_or_problem("W&B", wandb::check(&settings)) {
        Some(Connection::Verified(message)) => findings.ok("W&B", message),
        Some(Connection::Unused(message)) => findings.note("W&B", message),
        None => {}
    }
    match args.format {
        Format::Json => emit_json(&findings)?,
        Format::Table => emit(findings.table())?,
    }
    Ok(if findings.has_problem() {
        Exit::Failed
    } else {
        Exit::Done
    })
}
