//! The checks of this machine: the cards, Slurm and the store.

use std::path::Path;

use launch::{Share, slurm};
use nix::unistd::{AccessFlags, access};
use store::Store;

use super::Findings;
use crate::coordinator::describe_load;
use crate::machine::{self, Gpus};
use crate::output::{counted, size};
use crate::settings::{Place, Settings};

pub fn check_gpus(findings: &mut Findings, settings: &Settings) -> Option<Gpus> {
    let gpus = findings.judge("GPU", Gpus::find(&settings.devices, crate::WORKLOADS))?;
    if gpus.devices.is_empty() {
        let (why, cores) = (&gpus.absence, counted(machine::cores(), "core"));
        let hint = format!("`nvidia-smi` must list a card; without one, jobs run on {cores}");
        findings.note("GPU", format!("{why}\n(hint: {hint})"));
        return Some(gpus);
    }
    let loads = findings.judge("GPU", machine::ledger().loads(&gpus.devices));
    for (card, load) in gpus.devices.iter().zip(loads.unwrap_or_default()) {
        let card = format!("{card}, {}, {}", card.name, card.uuid);
        let Some(load) = load else {
            let hint = "see what `nvidia-smi` says";
            findings.problem("GPU", format!("{card}: it does not answer\n(hint: {hint})"));
            continue;
        };
        let state = format!("{card}: {}", describe_load(load));
        match load.admits(Share::Whole) {
            true => findings.ok("GPU", state),
            false => findings.note(
                "GPU",
                state + "\n(hint: a job that needs all of it would wait)",
            ),
        }
    }
    Some(gpus)
}

/// Gives what the cluster offers, if there is one that would take a job.
pub fn check_slurm(findings: &mut Findings, settings: &Settings) -> Option<Gpus> {
    if !settings.knows_slurm() {
        return None;
    }
    let state = match slurm::check(&settings.slurm) {
        // A `[slurm]` table may have come along to a workstation.
        Err(error) if settings.on == Place::Local => {
            findings.note("Slurm", error.to_string());
            return None;
        }
        checked => findings.judge("Slurm", checked)?,
    };
    findings.ok("Slurm", state);
    let limits = findings.judge("Slurm", slurm::limits())?;
    Some(Gpus::of_cluster(
        &settings.devices,
        limits.has_gpus,
        crate::WORKLOADS,
    ))
}

pub fn check_store(findings: &mut Findings, root: &Path) -> Option<Store> {
    let store = findings.judge("store", Store::open(root))?;
    let nearest = store.root().ancestors().find(|folder| folder.exists())?;
    if !nearest.is_dir() || access(nearest, AccessFlags::W_OK).is_err() {
        let (folder, hint) = (nearest.display(), "choose another --store");
        findings.problem(
            "store",
            format!("cannot write into {folder}\n(hint: {hint})"),
        );
    } else if findings.judge("store", store.check_locks()).is_some()
        && let Some(sweeps) = findings.judge("store", store.sweeps())
    {
        let sweeps = counted(sweeps.len(), "sweep");
        findings.ok(
            "store",
            format!("{} holds {sweeps}", store.root().display()),
        );
    }
    if let Some(free) = findings.judge(
        "disk",
        store.check_quota().and_then(|()| store.check_room()),
    ) {
        findings.ok("disk", format!("{} free", size(free)));
    }
    Some(store)
}
