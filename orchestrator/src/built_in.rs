//! The shipped recipes, which are part of the binary.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use store::{At, StoreError};
use sweeps::{BuiltInRecipes, Host, Missing, Overrides, Plan, Recipe, Workload};

use crate::output::say;

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../recipes/", $name))),)*]
    };
}

/// Every file of `recipes/`.
pub const LIBRARY: BuiltInRecipes = BuiltInRecipes(files![
    "demo.toml",
    "table1.toml",
    "table2.toml",
    "table3.toml",
    "iemocap.toml",
    "override.toml",
    "backbones.toml",
    "permanent.toml",
    "diagnosis.toml",
    "mrbench-h.toml",
    "paper.toml",
    "search.toml",
    "norm.toml",
    "own-method.toml",
    "ridge.py",
]);

/// As [`sweeps::plan`]. A built-in recipe's script must be on the disk to run, so it is written
/// where `orch init` would put it, which also gives its jobs the same ids.
pub fn plan(
    recipe: &Recipe,
    overrides: &Overrides,
    workload: &mut dyn Workload,
    host: &Host,
) -> Result<Plan> {
    let mut plan = sweeps::plan(recipe, overrides, workload, host)?;
    let text = |file: &Missing| LIBRARY.text(&file.path).filter(|_| recipe.uses_library());
    let scripts = Vec::from_iter(
        plan.preview
            .missing
            .extract_if(.., |file| text(file).is_some()),
    );
    if scripts.is_empty() || host.dry_run || !plan.preview.missing.is_empty() {
        return Ok(plan);
    }
    for script in &scripts {
        write_new(&script.path, text(script).unwrap_or_default())?;
        say(&format!("wrote {}", script.path.display()));
    }
    Ok(sweeps::plan(recipe, overrides, workload, host)?)
}

/// Writes a file whole unless there is one, and says whether it did.
pub fn write_new(path: &Path, text: &str) -> Result<bool> {
    fs::create_dir_all(path.parent().unwrap_or(Path::new("."))).at("write", path)?;
    match store::save_new(path, text.as_bytes()) {
        Ok(()) => Ok(true),
        Err(StoreError::Io { cause, .. }) if cause.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error.into()),
    }
}
