//! `orch gc`.

use store::{GcOptions, Store, grid};

use crate::exit::refuse;
use crate::names::find_sweep;
use crate::output::{counted, emit, say, size};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Delete what is listed
    #[arg(long, short)]
    yes: bool,
    /// Also the checkpoints of unfinished jobs, those that your own programs left, and the large logs of failed attempts
    #[arg(long)]
    checkpoints: bool,
    /// Also this sweep, with the results and best models that no other sweep reads
    #[arg(long, value_name = "SWEEP")]
    forget: Vec<String>,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    if !args.forget.is_empty() && !store.sessions()?.is_empty() {
        refuse!(
            "results cannot be deleted while a sweep runs in this store\n(hint: wait for it, or `orch cancel` it)"
        );
    }
    let mut sweeps = Vec::new();
    for name in &args.forget {
        let found = find_sweep(store, Some(name))?;
        for job in &found.plan.graph.jobs {
            if store.job(job.id).is_in_use()? {
                refuse!(
                    "`{name}` still has a job that runs or is in Slurm\n(hint: wait for it, or `orch cancel` it)"
                );
            }
        }
        sweeps.push(found.sweep.id);
        sweeps.extend(super::included(&found.plan));
    }
    let wanted = GcOptions {
        checkpoints: args.checkpoints,
        sweeps,
    };
    let garbage = store.find_garbage(&wanted)?;
    if garbage.is_empty() {
        say("nothing to delete");
        return Ok(());
    }
    emit(grid(garbage.iter().map(|item| {
        let path = item.path.strip_prefix(store.root()).unwrap_or(&item.path);
        vec![
            size(item.bytes),
            path.display().to_string(),
            item.what.to_owned(),
        ]
    })))?;
    let (mut count, mut bytes, mut errors) = (0, 0, Vec::new());
    for item in &garbage {
        // One folder that belongs to another user must not keep the rest from being freed.
        match if args.yes { item.delete() } else { Ok(true) } {
            Ok(true) => (count, bytes) = (count + 1, bytes + item.bytes),
            Ok(false) => {}
            Err(error) => errors.push(error.to_string()),
        }
    }
    let amount = format!("{}, {}", counted(count, "item"), size(bytes));
    say(&if args.yes {
        format!("deleted {amount}")
    } else {
        format!("would delete {amount}; add --yes to do so")
    });
    anyhow::ensure!(errors.is_empty(), errors.join("\n"));
    Ok(())
}
