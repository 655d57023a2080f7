//! `orch doctor`.

#[cfg(feature = "paper")]
mod cuda;
mod findings;
mod inputs;
mod machine;

use std::path::PathBuf;

use sweeps::Recipe;

use crate::built_in::LIBRARY;
use crate::exit::Exit;
use crate::output::{Format, emit, emit_json};
use crate::settings::{Flags, Folders, Place, Settings};
use findings::Findings;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check what this recipe needs, in place of the paper's corpora and backbone
    recipe: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    /// How to print the findings
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: &Args, folders: &Folders) -> anyhow::Result<Exit> {
    let mut findings = Findings::default();
    let load = |path| Recipe::load_with(path, LIBRARY);
    let recipe = args.recipe.as_deref().map(load).transpose()?;
    let layers: Vec<_> = recipe.iter().map(Recipe::settings).collect();
    let settings = findings
        .judge("settings", Settings::load(&layers, &args.flags))
        .unwrap_or_default();
    #[cfg(feature = "paper")]
    cuda::check(&mut findings);
    let gpus = machine::check_gpus(&mut findings, &settings);
    let cluster = machine::check_slurm(&mut findings, &settings);
    let gpus = if settings.on == Place::Slurm {
        cluster
    } else {
        gpus
    };
    let store = machine::check_store(&mut findings, &folders.store);
    match (&recipe, &store) {
        (Some(recipe), Some(store)) => {
            let plan = inputs::check_recipe(&mut findings, recipe, store, &settings, folders);
            if let (Some(plan), Some(gpus)) = (plan, gpus) {
                findings.judge(
                    "GPU",
                    plan.graph.jobs.iter().try_for_each(|job| gpus.check(job)),
                );
            }
        }
        _ => inputs::check_paper(
            &mut findings,
            &crate::paper::data_folder(&settings, folders),
        ),
    }
    match findings.judge("W&B", super::wandb::check(&settings)) {
        Some(super::wandb::Connection::Verified(message)) => findings.ok("W&B", message),
        Some(super::wandb::Connection::Unused(message)) => findings.note("W&B", message),
        None => {}
    }
    match args.format {
        Format::Json => emit_json(&findings)?,
        Format::Table => emit(findings.table())?,
    }
    Ok(match findings.has_problem() {
        true => Exit::Failed,
        false => Exit::Done,
    })
}
