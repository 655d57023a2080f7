//! `orch gc`: lists or deletes the files that the store no longer needs.

use anyhow::bail;
use diagnostic::UsageError;
use results::columns::grid;
use store::{GcOptions, Store};

use crate::names::find_sweep;
use crate::output::{counted, emit, say, size};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Delete what is listed
    #[arg(long, short)]
    yes: bool,
    /// Also delete the checkpoints of unfinished jobs, those that your own programs left, and the large logs of failed attempts
    #[arg(long)]
    checkpoints: bool,
    /// Also delete this sweep, with the results and best models that no other sweep reads
    #[arg(long, value_name = "SWEEP")]
    forget: Vec<String>,
}

/// Lists the store's garbage, and deletes it if `--yes` is given.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    if !args.forget.is_empty() && !store.sessions()?.is_empty() {
        bail!(in_use(
            "results cannot be deleted while a sweep runs in this store"
        ));
    }
    let mut forget = Vec::new();
    for name in &args.forget {
        let found = find_sweep(store, Some(name))?;
        for job in &found.plan.graph.jobs {
            if store.job(job.id).is_in_use()? {
                bail!(in_use(format!(
                    "`{name}` still has a job that runs or is in Slurm"
                )));
            }
        }
        forget.push(found.sweep.id);
        forget.extend(engine::sessions::included_sweeps(&found.plan));
    }
    let options = GcOptions {
        checkpoints: args.checkpoints,
        forget,
    };
    let garbage = store.find_garbage(&options)?;
    if garbage.is_empty() {
        say("nothing to delete");
        return Ok(());
    }
    emit(grid(garbage.iter().map(|item| {
        let path = item.path.strip_prefix(store.root()).unwrap_or(&item.path);
        vec![
            size(item.bytes),
            path.display().to_string(),
            item.description.to_owned(),
        ]
    })))?;
    let mut deleted = Vec::new();
    let mut errors = Vec::new();
    for item in &garbage {
        let result = if args.yes { item.delete() } else { Ok(true) };
        match result {
            Ok(true) => deleted.push(item),
            Ok(false) => {}
            // One folder that belongs to another user must not keep the rest from being deleted.
            Err(error) => errors.push(error.to_string()),
        }
    }
    let bytes = deleted.iter().map(|item| item.bytes).sum();
    let amount = format!("{}, {}", counted(deleted.len(), "item"), size(bytes));
    if args.yes {
        say(&format!("deleted {amount}"));
    } else {
        say(&format!("would delete {amount}; add --yes to do so"));
    }
    anyhow::ensure!(errors.is_empty(), errors.join("\n"));
    Ok(())
}

/// The error for results that cannot be deleted because a running sweep or job may need them.
fn in_use(message: impl Into<String>) -> UsageError {
    UsageError::new(message).hint("wait for it, or `orch cancel` it")
}
