//! The environment of a user's program that calls `wandb.init` itself.
//!
//! The program never gets the id of a run that orch uploads, since two writers would overwrite each
//! other's rows. It gets a separate run in the same group.

use std::collections::{BTreeMap, HashMap};

use results::Reporter;
use serde::{Deserialize, Serialize};
use store::{JobFolder, StoreError, read_json, replace_json};
use sweeps::{JobId, Plan};

use crate::record::new_run_id;
use crate::settings::env_var;
use crate::{Mode, ModeSetting, Project, naming};

const RESUME: &str = "WANDB_RESUME";

/// The `WANDB_*` variables for each job of a plan. `project` is the project that orch uploads to, if any.
pub fn program_envs(
    plan: &Plan,
    project: Option<&Project>,
    reporter: &dyn Reporter,
) -> HashMap<JobId, ProgramEnv> {
    // If orch has no project, reporting an invalid mode is left to the program's own client.
    let mode = ModeSetting::find(&plan.recipe).map_or(Mode::Online, |setting| setting.mode);
    let env = ProgramEnv::new(mode);
    let mut envs = HashMap::from_iter(plan.graph.jobs.iter().map(|job| (job.id, env.clone())));
    if let Some(project) = project {
        for (job, (group, name)) in naming::by_training_job(plan, reporter) {
            envs.insert(job, env.clone().in_group(project, &group, &name));
        }
    }
    envs
}

/// The `WANDB_*` variables for one job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProgramEnv(BTreeMap<String, String>);

impl ProgramEnv {
    /// Sets `WANDB_MODE` if the mode forbids uploads. The program's own client would miss a mode
    /// that was set outside its working directory.
    fn new(mode: Mode) -> Self {
        let mut variables = BTreeMap::new();
        if mode != Mode::Online {
            variables.insert("WANDB_MODE".to_owned(), mode.name().to_owned());
        }
        Self(variables)
    }

    /// Puts the program's run in the group of the run that orch uploads. Variables that the user
    /// has set are not overridden.
    fn in_group(mut self, project: &Project, group: &str, name: &str) -> Self {
        let defaults = [
            ("WANDB_PROJECT", Some(&*project.name)),
            ("WANDB_ENTITY", project.entity.as_deref()),
            ("WANDB_RUN_GROUP", Some(group)),
            ("WANDB_NAME", Some(name)),
            ("WANDB_JOB_TYPE", Some("program")),
        ];
        for (key, value) in defaults {
            if let Some(value) = value
                && env_var(key).is_none()
            {
                self.0.insert(key.to_owned(), value.to_owned());
            }
        }
        if env_var("WANDB_RUN_ID").is_none() {
            let resume = env_var(RESUME).unwrap_or_else(|| "allow".to_owned());
            self.0.insert(RESUME.to_owned(), resume);
        }
        self
    }

    /// The variables for one attempt. An attempt that `resumes` the previous one gets the same run
    /// id. A fresh attempt gets a new id, since the client drops rows whose step goes back.
    pub fn for_attempt(
        &self,
        job: &JobFolder,
        resumes: bool,
    ) -> Result<BTreeMap<String, String>, StoreError> {
        let mut variables = self.0.clone();
        if variables.contains_key(RESUME) {
            let file = job.path().join("wandb-run-id.json");
            // A file that a power cut has truncated must not fail the job.
            let earlier = read_json(&file).ok().flatten().filter(|_| resumes);
            let id: String = earlier.unwrap_or_else(new_run_id);
            replace_json(&file, &id)?;
            variables.insert("WANDB_RUN_ID".to_owned(), id);
        }
        Ok(variables)
    }
}
