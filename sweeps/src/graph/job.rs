//! A job: one process's work, and the resources that it may use.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::digest::Encoder;
use crate::{Digest, InputId, JobId, Name, Params, SEED, Template, differing_keys};

/// The stage of a job that runs a user's command, and the role of that job and of its folder.
pub const COMMAND: &str = "command";

/// One process's work. Its JSON form is defined in `plan/stored.rs`.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub id: JobId,
    /// The kind of work, such as `train`. Progress and time estimates are grouped by stage.
    pub stage: Name,
    /// The version of the stage's arithmetic.
    pub version: u32,
    /// The parameters that this stage reads, with defaults filled in.
    pub params: Params,
    /// The jobs whose outputs this job reads, by role.
    pub needs: BTreeMap<Name, JobId>,
    /// The files that this job reads, by role.
    pub inputs: BTreeMap<Name, InputId>,
    pub action: Action,
    pub resources: Resources,
    /// An estimate of the running time, only for comparing the jobs of one plan.
    pub cost: f64,
    /// Whether the job can use a GPU at all.
    pub gpu: bool,
}

/// What a job executes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Action {
    /// The built-in workload's own code for the job's stage.
    #[default]
    BuiltIn,
    /// A user's program. Its working directory is the job's input with the role [`COMMAND`].
    Command(UserCommand),
}

/// How to run a user's program. Only the expanded template is part of the job's id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserCommand {
    pub template: Template,
    /// Whether the program continues from what an earlier attempt left in its output folder, even
    /// without checkpoints.
    pub resumable: bool,
    /// The parameters that no argument passes but that must reach the program, because `--set` gave
    /// them or because nothing else distinguishes this job from another. The job fails unless the
    /// program opens `ORCH_PARAMS`.
    pub required: Vec<Name>,
    /// The other parameters that only `ORCH_PARAMS` carries.
    pub unpassed: Vec<Name>,
}

impl Job {
    /// The user's command that this job runs. `None` for a built-in stage.
    pub fn command(&self) -> Option<&UserCommand> {
        match &self.action {
            Action::BuiltIn => None,
            Action::Command(command) => Some(command),
        }
    }

    /// Whether this job is a stage of the built-in workload.
    pub fn is_built_in(&self) -> bool {
        matches!(self.action, Action::BuiltIn)
    }

    /// Whether this job runs a user's command that is [resumable](UserCommand::resumable).
    pub fn is_resumable(&self) -> bool {
        self.command().is_some_and(|command| command.resumable)
    }

    /// The command's [required](UserCommand::required) parameters. Empty for a built-in stage.
    pub fn required_params(&self) -> &[Name] {
        self.command().map_or(&[], |command| &command.required)
    }

    /// The command's [unpassed](UserCommand::unpassed) parameters. Empty for a built-in stage.
    pub fn unpassed_params(&self) -> &[Name] {
        self.command().map_or(&[], |command| &command.unpassed)
    }

    /// The user's program and its arguments, with values substituted. `None` for a built-in stage.
    pub fn argv(&self) -> Option<Vec<String>> {
        self.argv_with(&self.params)
    }

    fn argv_with(&self, params: &Params) -> Option<Vec<String>> {
        Some(self.command()?.template.expand(params))
    }

    /// A digest of the stage, parameters and command line without the seed, by which to group a
    /// plan's jobs. Inputs and dependencies are left to the caller.
    pub fn seedless_digest(&self) -> Digest {
        let mut params = self.params.clone();
        params.remove(SEED);
        let mut encoder = Encoder::new("seedless job");
        encoder.text(&self.stage).number(self.version.into());
        encoder.params(&params);
        if let Some(command) = self.command() {
            command.template.encode(&params, &mut encoder);
        }
        encoder.finish()
    }

    /// Whether `other`, which may be from another plan, is this job with another seed. Inputs and
    /// dependencies are left to the caller.
    pub fn differs_only_by_seed(&self, other: &Self) -> bool {
        let differing = differing_keys(&self.params, &other.params).map(AsRef::as_ref);
        // Two templates can give one command line, so either may account for the other job.
        let generates = |a: &Self, b: &Self| a.argv_with(&b.params) == b.argv();
        self.stage == other.stage
            && self.version == other.version
            && differing.eq([SEED])
            && (generates(self, other) || generates(other, self))
    }
}

/// What a job may use. `None` leaves the choice to the scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub gpus: Option<u32>,
    /// Bytes of memory on each GPU.
    pub gpu_memory: Option<u64>,
    /// CPU cores; at least 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    /// Bytes of host memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// Attempts after the first.
    pub retries: Option<u32>,
    /// The time limit of one attempt.
    pub timeout: Option<Duration>,
}

impl Resources {
    /// Replaces each field that `later` sets.
    pub(crate) fn overridden_by(self, later: Self) -> Self {
        Self {
            gpus: later.gpus.or(self.gpus),
            gpu_memory: later.gpu_memory.or(self.gpu_memory),
            cpus: later.cpus.or(self.cpus),
            memory: later.memory.or(self.memory),
            retries: later.retries.or(self.retries),
            timeout: later.timeout.or(self.timeout),
        }
    }

    /// The resources of a job that two runs share: the larger of each limit.
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            gpus: match (self.gpus, other.gpus) {
                // A run that states nothing gets a GPU if the pool has one.
                (Some(0), None) | (None, Some(0)) => None,
                (a, b) => a.max(b),
            },
            gpu_memory: self.gpu_memory.max(other.gpu_memory),
            cpus: self.cpus.max(other.cpus),
            memory: self.memory.max(other.memory),
            retries: self.retries.max(other.retries),
            // A run without a timeout has no limit.
            timeout: self.timeout.zip(other.timeout).map(|(a, b)| a.max(b)),
        }
    }

    /// Adds the resources to a plan's id.
    pub(crate) fn encode(&self, encoder: &mut Encoder) {
        const UNSET: u64 = u64::MAX;
        encoder
            .number(self.gpus.map_or(UNSET, u64::from))
            .number(self.gpu_memory.unwrap_or(UNSET))
            .number(self.retries.map_or(UNSET, u64::from))
            .number(self.timeout.map_or(UNSET, |limit| limit.as_millis() as u64));
        // Encoded only when set, so that plans from before these two keys keep their ids.
        if self.cpus.is_some() || self.memory.is_some() {
            encoder
                .text("host")
                .number(self.cpus.map_or(UNSET, u64::from))
                .number(self.memory.unwrap_or(UNSET));
        }
    }
}
