//! The shipped recipes, which are part of the binary.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use sweeps::{Host, Library, Missing, Overrides, Plan, Recipe, Workload};

use crate::output::say;

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../recipes/", $name))),)*]
    };
}

/// Every file of `recipes/`.
pub const LIBRARY: Library = Library(files![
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
    let scripts = Vec::from_iter(plan.missing.extract_if(.., |file| text(file).is_some()));
    if scripts.is_empty() || host.dry_run || !plan.missing.is_empty() {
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
    let write = || {
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut draft =
            tempfile::Builder::new().make_in(folder, |draft| fs::File::create_new(draft))?;
        draft.write_all(text.as_bytes())?;
        match draft.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
            placed => Ok(placed.is_ok()),
        }
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
