//! Checks this machine: its GPUs, Slurm and the store.

use std::path::Path;

use diagnostic::Diagnostic;
use engine::coordinator::describe_usage;
use launch::{MemoryRequest, slurm};
use nix::unistd::{AccessFlags, access};
use store::Store;

use super::Findings;
use crate::machine::{self, Gpus};
use crate::output::{counted, size};
use crate::settings::{ExecutorKind, Settings};

/// Reports the state of each local GPU. Returns the GPUs, unless `devices` is wrong.
pub fn check_gpus(findings: &mut Findings, settings: &Settings) -> Option<Gpus> {
    let gpus = findings.value_or_problem("GPU", Gpus::find(&settings.devices, crate::WORKLOADS))?;
    if gpus.devices.is_empty() {
        let cores = counted(machine::cores(), "core");
        let hint = format!("`nvidia-smi` must list a GPU; without one, jobs run on {cores}");
        findings.note("GPU", Diagnostic::new(&gpus.absence).hint(hint));
        return Some(gpus);
    }
    let usages = findings.value_or_problem("GPU", machine::gpu_reservations().usage(&gpus.devices));
    for (gpu, usage) in gpus.devices.iter().zip(usages.unwrap_or_default()) {
        let title = format!("{gpu}, {}, {}", gpu.name, gpu.uuid);
        let Some(usage) = usage else {
            let problem = Diagnostic::new(format!("{title}: it does not answer"));
            findings.problem("GPU", problem.hint("see what `nvidia-smi` says"));
            continue;
        };
        let state = Diagnostic::new(format!("{title}: {}", describe_usage(usage)));
        if usage.admits(MemoryRequest::Whole) {
            findings.ok("GPU", state);
        } else {
            findings.note("GPU", state.hint("a job that needs all of it would wait"));
        }
    }
    Some(gpus)
}

/// Checks Slurm if the settings mention it. Returns the cluster's GPUs if it would accept a job.
pub fn check_slurm(findings: &mut Findings, settings: &Settings) -> Option<Gpus> {
    if !settings.knows_slurm() {
        return None;
    }
    let state = match slurm::Client::default().check(&settings.slurm) {
        // A project with a `[slurm]` table may also be run on a workstation.
        Err(error) if settings.on == ExecutorKind::Local => {
            findings.note("Slurm", error);
            return None;
        }
        checked => findings.value_or_problem("Slurm", checked)?,
    };
    findings.ok("Slurm", state);
    let limits = findings.value_or_problem("Slurm", slurm::Client::default().config())?;
    Some(Gpus::of_cluster(
        &settings.devices,
        limits.has_gpus,
        crate::WORKLOADS,
    ))
}

/// Checks that the store can be written and locked, and has room. Returns the store if it opens.
pub fn check_store(findings: &mut Findings, root: &Path) -> Option<Store> {
    let store = findings.value_or_problem("store", Store::open(root))?;
    let existing_folder = store.root().ancestors().find(|folder| folder.exists())?;
    if !existing_folder.is_dir() || access(existing_folder, AccessFlags::W_OK).is_err() {
        let problem = Diagnostic::new(format!("cannot write into {}", existing_folder.display()));
        findings.problem("store", problem.hint("choose another --store"));
    } else if findings
        .value_or_problem("store", store.check_locks())
        .is_some()
        && let Some(sweeps) = findings.value_or_problem("store", store.sweeps())
    {
        let sweeps = counted(sweeps.len(), "sweep");
        findings.ok(
            "store",
            format!("{} holds {sweeps}", store.root().display()),
        );
    }
    if let Some(free) = findings.value_or_problem(
        "disk",
        store.check_quota().and_then(|()| store.check_free_space()),
    ) {
        findings.ok("disk", format!("{} free", size(free)));
    }
    Some(store)
}
