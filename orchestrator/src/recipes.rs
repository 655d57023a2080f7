//! Plans recipes, including the built-in ones that have no file.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use store::{IoContext, StoreError};
use sweeps::{MissingInput, Overrides, Plan, PlanContext, Recipe, Workload};

use crate::built_in::RECIPES;
use crate::output::say;

/// Plans a recipe, as [`sweeps::plan`] does, but first writes out the scripts of a built-in recipe.
///
/// A script must be on the disk to run. It is written where `orch init` would put it, so that its
/// jobs have the same ids either way.
pub fn plan(
    recipe: &Recipe,
    overrides: &Overrides,
    planner: &mut dyn Workload,
    context: &PlanContext,
) -> Result<Plan> {
    let mut plan = sweeps::plan(recipe, overrides, planner, context)?;
    if !recipe.uses_built_in() {
        return Ok(plan);
    }
    let is_built_in = |file: &mut MissingInput| RECIPES.text(&file.path).is_some();
    let scripts = Vec::from_iter(plan.preview.missing.extract_if(.., is_built_in));
    if scripts.is_empty() || context.dry_run || !plan.preview.missing.is_empty() {
        return Ok(plan);
    }
    for MissingInput { path, .. } in &scripts {
        write_new(path, RECIPES.text(path).unwrap_or_default())?;
        say(&format!("wrote {}", path.display()));
    }
    Ok(sweeps::plan(recipe, overrides, planner, context)?)
}

/// Writes a file atomically, unless it exists. Returns whether the file was written.
pub fn write_new(path: &Path, text: &str) -> Result<bool> {
    fs::create_dir_all(path.parent().unwrap_or(Path::new("."))).io_context("write", path)?;
    match store::save_new(path, text.as_bytes()) {
        Ok(()) => Ok(true),
        Err(StoreError::Io { cause, .. }) if cause.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error.into()),
    }
}
