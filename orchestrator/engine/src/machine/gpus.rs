//! The cards of a sweep, and whether a job can run on them.

use std::env;

use indexmap::IndexMap;
use launch::Card;
use sweeps::Job;

use crate::exit::{refusal, refuse};
use crate::output::{counted, size};
use crate::scheduler::Standing;
use crate::settings::Devices;
use crate::workload::Workloads;

/// The cards that a sweep may be given, and those that it starts with.
#[derive(Debug)]
pub struct Gpus {
    pub cards: Vec<Card>,
    pub standings: Vec<Standing>,
    cpu_chosen: bool,
    /// Slurm has cards, and hands them out itself.
    from_slurm: bool,
    /// Why there is no card, if there is none.
    pub absence: String,
    workloads: Workloads,
}

impl Gpus {
    pub fn find(devices: &Devices, workloads: Workloads) -> anyhow::Result<Self> {
        let cpu_chosen = *devices == Devices::Cpu;
        let (cards, absence) = match (!cpu_chosen).then(launch::visible_cards) {
            None => (Vec::new(), "the devices are set to `cpu`".to_owned()),
            Some(Err(error)) => (Vec::new(), error.to_string()),
            Some(Ok(cards)) if env::var_os("CUDA_VISIBLE_DEVICES").is_some() => (
                cards,
                "CUDA_VISIBLE_DEVICES leaves no GPU visible".to_owned(),
            ),
            Some(Ok(cards)) => (cards, "the NVIDIA driver reports no GPU".to_owned()),
        };
        let chosen = match devices {
            Devices::Named(names) if cards.is_empty() => {
                refuse!(
                    "cannot use the devices `{}`: {absence}\n(hint: `--devices cpu` would go ahead)",
                    names.join(",")
                )
            }
            Devices::Named(names) => launch::find_cards(&cards, names).map_err(refusal)?,
            Devices::All | Devices::Cpu => cards.clone(),
        };
        let standing = |card| {
            if chosen.contains(card) {
                Standing::InUse
            } else {
                Standing::Out
            }
        };
        Ok(Self {
            standings: cards.iter().map(standing).collect(),
            cards,
            cpu_chosen,
            from_slurm: false,
            absence,
            workloads,
        })
    }

    /// For jobs that run on a cluster. The numbers of this host's cards mean nothing there.
    pub fn of_cluster(devices: &Devices, has_gpus: bool, workloads: Workloads) -> Self {
        let cpu_chosen = *devices == Devices::Cpu;
        let absence = if cpu_chosen {
            "the devices are set to `cpu`"
        } else {
            "the cluster has no GPUs"
        };
        Self {
            cards: Vec::new(),
            standings: Vec::new(),
            cpu_chosen,
            from_slurm: has_gpus && !cpu_chosen,
            absence: absence.to_owned(),
            workloads,
        }
    }

    /// The positions of the cards that the sweep uses.
    fn in_use(&self) -> impl Iterator<Item = usize> {
        (0..self.cards.len()).filter(|&card| self.standings[card] == Standing::InUse)
    }

    /// Why the job cannot run on this card, if it cannot.
    fn fault(&self, job: &Job, card: usize) -> Option<String> {
        if !job.gpu {
            return None;
        }
        let checked = self
            .workloads
            .of(job)
            .check_gpu(job, Some(&self.cards[card]));
        checked.err().map(|error| error.to_string())
    }

    /// The positions of the cards that the job cannot run on.
    pub fn excluded_for(&self, job: &Job) -> Vec<usize> {
        let all = 0..self.cards.len();
        all.filter(|&card| self.fault(job, card).is_some())
            .collect()
    }

    /// Why the job cannot run on some of the cards in use, with one message for each reason.
    pub fn exclusions(&self, job: &Job) -> Vec<String> {
        let mut by_reason: IndexMap<String, Vec<String>> = IndexMap::new();
        for card in self.in_use() {
            if let Some(reason) = self.fault(job, card) {
                let names = by_reason.entry(reason).or_default();
                names.push(self.cards[card].to_string());
            }
        }
        let describe = |(reason, names): (String, Vec<String>)| {
            format!("{} cannot be used: {reason}", names.join(", "))
        };
        by_reason.into_iter().map(describe).collect()
    }

    /// Why this job cannot have a card, if it cannot.
    fn obstacle(&self, job: &Job) -> Option<String> {
        if self.from_slurm {
            let checked = self.workloads.of(job).check_gpu(job, None);
            checked.err().map(|error| error.to_string())
        } else if self.cards.is_empty() {
            Some(self.absence.clone())
        } else if self.in_use().all(|card| self.fault(job, card).is_some()) {
            Some(self.exclusions(job).join("\n"))
        } else {
            None
        }
    }

    /// How many cards the job gets.
    pub fn count_for(&self, job: &Job) -> u32 {
        let asked = job.resources.gpus.unwrap_or(1);
        match job.gpu && self.obstacle(job).is_none() {
            false => 0,
            true => asked.min(self.workloads.of(job).requirements(job).max_gpus),
        }
    }

    /// Refuses a job that would never get what it needs, or would silently do without.
    pub fn check(&self, job: &Job) -> anyhow::Result<()> {
        let count = self.count_for(job) as usize;
        if count == 0 {
            let why = self.obstacle(job);
            let why = why.as_deref().unwrap_or("the recipe sets `gpus = 0`");
            if let Some(mut reason) = self.workloads.of(job).requirements(job).needs_gpu {
                reason.message += &format!(", and {why}");
                return Err(refusal(reason));
            }
            if job.gpu && job.resources.gpus > Some(0) && !self.cpu_chosen {
                refuse!(
                    "the recipe asks for a GPU, and {why}\n(hint: `--devices cpu` would go ahead without one)"
                );
            }
            return Ok(());
        }
        let bytes = job.resources.gpu_memory;
        let fitting = self
            .in_use()
            .filter(|&card| self.fault(job, card).is_none())
            .map(|card| &self.cards[card])
            .filter(|card| card.memory.is_none() || card.memory >= bytes)
            .count();
        if fitting < count && !self.from_slurm {
            let each = bytes
                .map(|bytes| format!(" with {}", size(bytes)))
                .unwrap_or_default();
            refuse!(
                "a job needs {}{each}, and the pool has {fitting}",
                counted(count, "GPU")
            );
        }
        Ok(())
    }
}
