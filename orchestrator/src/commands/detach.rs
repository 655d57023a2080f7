//! `--detach`: hands a sweep that has been checked and stored to a process without a terminal.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::bail;
use engine::sessions::{sessions_of, wait_until};
use serde_json::json;
use store::{IoContext, Store, SweepId};
use sweeps::JobId;

use super::execute::Options;
use crate::exit::Exit;
use crate::names::short;
use crate::output::{Format, emit, emit_json, say};
use crate::settings::Folders;

/// Starts the sweep in the background, and returns once another terminal can see and cancel it.
pub fn start(
    store: &Store,
    folders: &Folders,
    sweep: SweepId,
    only_job: Option<JobId>,
    options: &Options,
) -> anyhow::Result<Exit> {
    let mut command = launch::self_command();
    match only_job {
        Some(job) => command.arg("retry").arg(job.to_string()),
        None => command.arg("resume").arg(sweep.to_string()),
    };
    command.arg("--store").arg(store.root());
    command.arg("--data").arg(&folders.data);
    add_options(&mut command, options);
    let path = store.sweep_log(sweep);
    let log = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .io_context("create", &path)?;
    command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    // SAFETY: `setsid` is one system call, which neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };

    let earlier = sessions_of(store, sweep)?;
    let mut child = command.spawn()?;
    wait_until(Duration::MAX, || {
        let has_started = sessions_of(store, sweep)?
            .iter()
            .any(|session| !earlier.contains(session));
        Ok(has_started || child.try_wait()?.is_some())
    })?;
    if child.try_wait()?.is_some_and(|status| !status.success()) {
        bail!(
            "the detached sweep has failed already; see `orch status`, or {}",
            path.display()
        );
    }
    let id = short(sweep);
    say(&format!(
        "running in the background; see `orch status {id}`, and stop it with `orch cancel {id}`"
    ));
    match options.format.into() {
        Format::Table => emit(format!("{id}\n"))?,
        Format::Json => emit_json(&json!({"sweep": sweep, "pid": child.id(), "log": path}))?,
    }
    Ok(Exit::Done)
}

/// Passes `--devices`, `--jobs` and `--fail-fast` on to the detached process.
fn add_options(command: &mut Command, options: &Options) {
    if let Some(devices) = &options.flags.devices {
        command.arg(format!("--devices={devices}"));
    }
    if let Some(jobs) = options.flags.jobs {
        command.arg(format!("--jobs={jobs}"));
    }
    if options.fail_fast {
        command.arg("--fail-fast");
    }
}
