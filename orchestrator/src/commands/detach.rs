//! `--detach`: hands a sweep that has been checked and stored to a process with no terminal.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use anyhow::bail;
use serde_json::json;
use store::At;

use super::execute::Execution;
use super::{sessions_of, wait_until};
use crate::exit::Exit;
use crate::names::short;
use crate::output::{Format, emit, emit_json, say};

/// Returns once the sweep can be seen and cancelled from another terminal.
pub fn start(execution: &Execution<'_>) -> anyhow::Result<Exit> {
    let Execution {
        store,
        options,
        sweep,
        ..
    } = execution;
    let mut command = launch::own_program();
    match execution.only_job {
        Some(job) => command.arg("retry").arg(job.to_string()),
        None => command.arg("resume").arg(sweep.id.to_string()),
    };
    command
        .arg("--store")
        .arg(store.root())
        .arg("--data")
        .arg(&execution.folders.data);
    command.args(
        options
            .flags
            .devices
            .iter()
            .map(|devices| format!("--devices={devices}")),
    );
    command.args(options.flags.jobs.map(|jobs| format!("--jobs={jobs}")));
    command.args(options.fail_fast.then_some("--fail-fast"));
    let path = store.sweep_log(sweep.id);
    let log = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .at("create", &path)?;
    command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    // SAFETY: `setsid` is one system call, which neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };

    let earlier = sessions_of(store, sweep.id)?;
    let mut child = command.spawn()?;
    let has_begun = || {
        Ok::<_, anyhow::Error>(
            sessions_of(store, sweep.id)?
                .iter()
                .any(|session| !earlier.contains(session)),
        )
    };
    wait_until(|| Ok(has_begun()? || child.try_wait()?.is_some()))?;
    if child.try_wait()?.is_some_and(|status| !status.success()) {
        bail!(
            "the detached sweep has failed already; see `orch status`, or {}",
            path.display()
        );
    }
    let id = short(sweep.id);
    say(&format!(
        "running in the background; see `orch status {id}`, and stop it with `orch cancel {id}`"
    ));
    match options.format.into() {
        Format::Table => emit(format!("{id}\n"))?,
        Format::Json => emit_json(&json!({"sweep": sweep.id, "pid": child.id(), "log": path}))?,
    }
    Ok(Exit::Done)
}
