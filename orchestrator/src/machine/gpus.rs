//! The cards of a sweep, and whether a job can run on them.

use std::env;

use launch::Card;
use sweeps::Job;

use crate::exit::{refusal, refuse};
use crate::output::{counted, size};
use crate::paper;
use crate::scheduler::Standing;
use crate::settings::Devices;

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
}

impl Gpus {
    pub fn find(devices: &Devices) -> anyhow::Result<Self> {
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
        })
    }

    /// For jobs that run on a cluster. The numbers of this host's cards mean nothing there.
    pub fn of_cluster(devices: &Devices, has_gpus: bool) -> Self {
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
        }
    }

    fn in_use(&self) -> impl Iterator<Item = &Card> {
        let cards = self.cards.iter().zip(&self.standings);
        cards
            .filter(|(_, standing)| **standing == Standing::InUse)
            .map(|(card, _)| card)
    }

    /// Why this job cannot have a card, if it cannot.
    fn obstacle(&self, job: &Job) -> Option<&str> {
        if self.from_slurm {
            // A login node need not have the driver that the nodes have.
            let lacks_cuda = job.command.is_empty() && !cfg!(feature = "cuda");
            lacks_cuda.then_some("this orch was built without the `cuda` feature")
        } else if self.cards.is_empty() {
            Some(&self.absence)
        } else if job.command.is_empty() {
            paper::cuda_fault()
        } else {
            None
        }
    }

    /// How many cards the job gets.
    pub fn count_for(&self, job: &Job) -> u32 {
        let asked = job.resources.gpus.unwrap_or(1);
        match job.gpu && self.obstacle(job).is_none() {
            false => 0,
            // A worker computes on one card, and would leave the others idle.
            true if job.command.is_empty() => asked.min(1),
            true => asked,
        }
    }

    /// Refuses a job that would never get what it needs, or would silently do without.
    pub fn check(&self, job: &Job) -> anyhow::Result<()> {
        let count = self.count_for(job) as usize;
        if count == 0 {
            let why = self.obstacle(job).unwrap_or("the recipe sets `gpus = 0`");
            if paper::needs_gpu(job) {
                refuse!(
                    "the plan trains in bf16, which needs a GPU, and {why}\n\
                     (hint: `orch sweep RECIPE --devices cpu` would go ahead in f32, which takes weeks at full size)"
                );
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
