//! A plan, made ready to run on this host.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use launch::{Mark, slurm};
use store::{JobFolder, JobState, Store, SweepId};
use sweeps::{InputId, Job, JobId, Plan, Workload};
use wandb::ProgramEnv;

use crate::exit::{refusal, refuse};
use crate::machine::{self, Gpus};
use crate::output::{counted, say};
use crate::runner::AttemptSpec;
use crate::runner::task::OnNode;
use crate::scheduler::{InitialState, JobIndex, JobSpec, JobStats, Launch, Limits};
use crate::settings::{Devices, Place, Settings};
use crate::workload::Workloads;

/// The Slurm cluster that a mission's jobs go to.
pub struct Cluster {
    pub settings: slurm::Settings,
    pub limits: slurm::Config,
}

/// What a coordinator is to do, and what with.
pub struct Mission<'a> {
    pub store: &'a Store,
    pub sweep: SweepId,
    pub plan: &'a Plan,
    pub positions: HashMap<JobId, usize>,
    pub workloads: Workloads,
    pub gpus: Gpus,
    pub limits: Limits,
    /// `None` if jobs run on this host.
    pub cluster: Option<Cluster>,
    /// For each job that Slurm had when the mission was made, its last attempt before that.
    submitted: Vec<Option<u32>>,
    /// Where each job stood when the mission was made.
    states: Vec<JobState>,
    /// The jobs to see done.
    wanted: Vec<bool>,
    /// The jobs that an earlier round of this sweep was to see done.
    pub tried: HashSet<JobId>,
    /// The `WANDB_*` variables of each job.
    pub wandb: HashMap<JobId, ProgramEnv>,
    inputs: HashMap<InputId, PathBuf>,
}

impl<'a> Mission<'a> {
    /// A mission to run every job that has no result.
    pub fn new(
        store: &'a Store,
        sweep: SweepId,
        plan: &'a Plan,
        states: Vec<JobState>,
        settings: &Settings,
        workloads: Workloads,
    ) -> anyhow::Result<Self> {
        let mut jobs = settings.jobs.map(NonZeroUsize::get);
        let (gpus, cluster) = match settings.on {
            Place::Local => (Gpus::find(&settings.devices, workloads)?, None),
            Place::Slurm => {
                let limits = slurm::limits().map_err(refusal)?;
                if matches!(settings.devices, Devices::Named(_)) {
                    say(
                        "warning: Slurm chooses the GPUs, so those that `devices` names do not apply",
                    );
                }
                if plan
                    .graph
                    .jobs
                    .iter()
                    .any(|job| job.resources.gpu_memory.is_some())
                {
                    say("warning: Slurm gives a job whole GPUs, so `gpu_memory` does not apply");
                }
                // Half of the controller's room is left to other people.
                let window = settings.slurm.max_queued().min(limits.jobs.div_ceil(2));
                jobs = Some(jobs.map_or(window, |jobs| jobs.min(window)));
                let gpus = Gpus::of_cluster(&settings.devices, limits.has_gpus, workloads);
                (
                    gpus,
                    Some(Cluster {
                        settings: settings.slurm.clone(),
                        limits,
                    }),
                )
            }
        };
        let submitted = |(job, state): (&Job, &JobState)| match state {
            JobState::Done(_) => Ok(None),
            _ => Ok(store.job(job.id).submission()?.map(|found| found.after)),
        };
        let submitted = plan.graph.jobs.iter().zip(&states).map(submitted);
        Ok(Self {
            store,
            sweep,
            plan,
            positions: crate::names::positions(plan),
            workloads,
            gpus,
            cluster,
            submitted: submitted.collect::<anyhow::Result<_>>()?,
            limits: Limits {
                jobs,
                cores: machine::cores(),
                memory: machine::memory(),
                fail_fast: false,
            },
            wanted: states
                .iter()
                .map(|state| state.success().is_none())
                .collect(),
            states,
            inputs: HashMap::new(),
            tried: HashSet::new(),
            wandb: HashMap::new(),
        })
    }

    /// Keeps only `job`, the jobs that wait for it, and whatever those need.
    pub fn narrow_to(&mut self, job: usize) {
        let mut kept = vec![false; self.wanted.len()];
        for position in job..kept.len() {
            kept[position] = position == job || self.needs(position).any(|need| kept[need]);
        }
        for position in (0..kept.len()).rev() {
            if kept[position] {
                self.needs(position).for_each(|need| kept[need] = true);
            }
        }
        self.wanted
            .iter_mut()
            .zip(kept)
            .for_each(|(wanted, kept)| *wanted &= kept);
    }

    /// The positions of the jobs to see done.
    pub fn wanted(&self) -> impl Iterator<Item = usize> {
        (0..self.wanted.len()).filter(|&job| self.wanted[job])
    }

    /// The wanted jobs that Slurm had already.
    pub(super) fn submitted(&self) -> impl Iterator<Item = usize> {
        self.wanted().filter(|&job| self.submitted[job].is_some())
    }

    pub(super) fn folder(&self, job: usize) -> JobFolder {
        self.store.job(self.plan.graph.jobs[job].id)
    }

    /// How many jobs were done before.
    pub fn done_before(&self) -> usize {
        self.states.iter().filter_map(JobState::success).count()
    }

    /// Refuses now what would fail later, and then fetches and finds the inputs.
    pub fn equip(&mut self, workload: &dyn Workload) -> anyhow::Result<()> {
        if let (None, count @ 1..) = (&self.cluster, self.submitted().count()) {
            refuse!(
                "Slurm has {} of this sweep\n(hint: `--on slurm` adopts them, and `orch cancel` takes them back)",
                counted(count, "job")
            );
        }
        let jobs: Vec<&Job> = self
            .wanted()
            .map(|job| &self.plan.graph.jobs[job])
            .collect();
        jobs.iter().try_for_each(|job| self.gpus.check(job))?;
        let host = machine::planning_host(self.store, false);
        for id in jobs.iter().flat_map(|job| job.inputs.values()) {
            if let Entry::Vacant(place) = self.inputs.entry(*id) {
                let input = &self.plan.graph.inputs[id.0];
                workload.fetch(input, &mut say).map_err(refusal)?;
                place.insert(input.resolve(workload, &host).map_err(|error| {
                    refusal(anyhow::anyhow!("{error}\n(hint: put it back to continue this sweep, or plan anew with `orch sweep`)"))
                })?);
            }
        }
        Ok(())
    }

    fn needs(&self, job: usize) -> impl Iterator<Item = usize> {
        self.plan.graph.jobs[job]
            .needs
            .values()
            .map(|id| self.positions[id])
    }

    /// The wanted jobs that other processes held.
    pub(super) fn running(&self) -> impl Iterator<Item = usize> {
        self.wanted().filter(|&job| {
            self.submitted[job].is_none() && matches!(self.states[job], JobState::Running(_))
        })
    }

    /// Each job's latest attempt whose failure is no news.
    pub(super) fn known_attempts(&self) -> Vec<u32> {
        let known = |known: (&JobState, &Option<u32>)| match known {
            (_, Some(after)) => *after,
            (JobState::Failed(attempt), None) => attempt.number,
            _ => 0,
        };
        self.states.iter().zip(&self.submitted).map(known).collect()
    }

    /// The jobs as the scheduler sees them. `alone` says that no other coordinator runs this sweep.
    pub(super) fn tasks(&self, alone: bool) -> Vec<JobSpec> {
        let (mut stages, mut groups) = (HashMap::new(), HashMap::new());
        let mut specs: Vec<JobSpec> = Vec::with_capacity(self.plan.graph.jobs.len());
        for (position, job) in self.plan.graph.jobs.iter().enumerate() {
            let needs: Vec<_> = self.needs(position).map(JobIndex).collect();
            let stage = number(&mut stages, &job.stage);
            let needed: Vec<usize> = needs.iter().map(|need| specs[need.0].group).collect();
            specs.push(JobSpec {
                needs,
                stage,
                group: number(
                    &mut groups,
                    (stage, needed, &job.inputs, job.seedless_digest()),
                ),
                cost: job.cost,
                resources: self.gpus.resources_for(job),
                retries: job.resources.retries.unwrap_or(0),
                initial: self.before(position, alone),
            });
        }
        specs
    }

    fn before(&self, job: usize, alone: bool) -> InitialState {
        let is_done = |need: usize| self.states[need].success().is_some();
        match &self.states[job] {
            JobState::Done(success) => InitialState::Done(JobStats {
                seconds: success.seconds,
                gpu_memory: success.gpu_memory,
            }),
            _ if !self.wanted[job] => InitialState::Skipped,
            _ if self.submitted[job].is_some() => InitialState::Orphaned,
            JobState::Running(attempt) if alone && attempt.sweep == self.sweep => {
                InitialState::Orphaned
            }
            JobState::Running(_) => InitialState::External,
            _ if self.tried.contains(&self.plan.graph.jobs[job].id)
                && self.needs(job).all(is_done) =>
            {
                InitialState::Failed
            }
            JobState::Failed(_) => InitialState::FailedBefore,
            JobState::Pending => InitialState::Pending,
        }
    }

    pub(super) fn order(
        &self,
        launch: &Launch,
        known_attempt: u32,
        git_commit: Option<String>,
    ) -> AttemptSpec {
        let job = &self.plan.graph.jobs[launch.job.0];
        let input = |id: &InputId| {
            (
                self.plan.graph.inputs[id.0].clone(),
                self.inputs[id].clone(),
            )
        };
        let params = |id: &JobId| self.plan.graph.jobs[self.positions[id]].params.clone();
        AttemptSpec {
            store: self.store.clone(),
            sweep: self.sweep,
            git_commit,
            job: job.clone(),
            inputs: job
                .inputs
                .iter()
                .map(|(role, id)| (role.clone(), input(id)))
                .collect(),
            needs: job
                .needs
                .iter()
                .map(|(role, id)| (role.clone(), params(id)))
                .collect(),
            known_attempt,
            wandb: self.wandb.get(&job.id).cloned().unwrap_or_default(),
            reservations: machine::ledger(),
            gpus: launch
                .gpus
                .iter()
                .map(|&card| self.gpus.devices[card.0].clone())
                .collect(),
            gpu_memory: launch.gpu_memory,
            threads: self.cluster.as_ref().map_or(launch.threads, |cluster| {
                cluster.settings.cpus(self.gpus.count_for(job))
            }),
            node: self.cluster.as_ref().map(|_| OnNode {
                gpus: self.gpus.count_for(job),
                task: None,
            }),
            tag: Mark::random(),
        }
    }
}

/// Numbers distinct keys from 0.
fn number<K: Eq + std::hash::Hash>(numbers: &mut HashMap<K, usize>, key: K) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}
