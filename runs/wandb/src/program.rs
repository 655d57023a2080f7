//! The environment of a user's program that calls `wandb.init` itself.
//!
//! The program never gets the id of a run that orch uploads: two writers would overwrite each
//! other's lines. It gets a run of its own in the same group.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ledger::new_id;
use super::settings::variable;
use super::{Mode, Project};
use store::{JobFolder, StoreError, read_json, replace_json};

const RESUME: &str = "WANDB_RESUME";

/// The `WANDB_*` variables for one job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProgramEnv(BTreeMap<String, String>);

impl ProgramEnv {
    /// Passes on a mode that forbids uploads. The program's own client would miss one that was set
    /// in another folder than its working directory.
    pub fn new(mode: Mode) -> Self {
        let mut variables = BTreeMap::new();
        if mode != Mode::Online {
            variables.insert("WANDB_MODE".to_owned(), mode.name().to_owned());
        }
        Self(variables)
    }

    /// Puts the program's run beside the one that orch uploads. The user's own variables stay.
    pub fn in_group(mut self, project: &Project, group: &str, name: &str) -> Self {
        let defaults = [
            ("WANDB_PROJECT", Some(&*project.name)),
            ("WANDB_ENTITY", project.entity.as_deref()),
            ("WANDB_RUN_GROUP", Some(group)),
            ("WANDB_NAME", Some(name)),
            ("WANDB_JOB_TYPE", Some("program")),
        ];
        for (key, value) in defaults {
            if let (None, Some(value)) = (variable(key), value) {
                self.0.insert(key.to_owned(), value.to_owned());
            }
        }
        if variable("WANDB_RUN_ID").is_none() {
            let resume = variable(RESUME).unwrap_or_else(|| "allow".to_owned());
            self.0.insert(RESUME.to_owned(), resume);
        }
        self
    }

    /// The variables for one attempt. An attempt that `continues` the last one resumes its run. One
    /// that starts afresh gets a new run, since the client drops rows whose step goes back.
    pub fn for_attempt(
        &self,
        job: &JobFolder,
        continues: bool,
    ) -> Result<BTreeMap<String, String>, StoreError> {
        let mut variables = self.0.clone();
        if variables.contains_key(RESUME) {
            let file = job.path().join("wandb-run-id.json");
            // A file that a power cut has torn must not fail the job.
            let earlier = read_json(&file).ok().flatten().filter(|_| continues);
            let id: String = earlier.unwrap_or_else(new_id);
            replace_json(&file, &id)?;
            variables.insert("WANDB_RUN_ID".to_owned(), id);
        }
        Ok(variables)
    }
}
