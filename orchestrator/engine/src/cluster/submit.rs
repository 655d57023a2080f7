//! Hands jobs to Slurm, in such an order that a crash at any point runs none of them twice.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use launch::Mark;
use launch::slurm::{self, Array};
use store::{At, Claim, SLURM_LOG, Store, Submission};

use crate::runner::{AttemptSpec, task};

/// A copy of this program in the store. The nodes see it there, and it stays as it is when orch is
/// rebuilt while jobs wait.
pub fn pin_program(store: &Store) -> anyhow::Result<PathBuf> {
    let (own, folder) = (Path::new("/proc/self/exe"), store.programs());
    let file = own.metadata().at("read", own)?;
    let path = folder.join(format!(
        "{:x}-{:x}-{:x}/orch",
        file.len(),
        file.mtime(),
        file.mtime_nsec()
    ));
    let copy = || {
        fs::create_dir_all(path.parent().unwrap_or(&folder))?;
        let draft = tempfile::NamedTempFile::new_in(&folder)?;
        fs::copy(own, draft.path())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(&path).map(drop)?)
    };
    if !path.exists() {
        copy().at("write", &path)?;
    }
    Ok(path)
}

/// The submissions of one array, which have been written down and not yet sent.
pub struct Draft {
    name: String,
    cluster: Option<String>,
    jobs: Vec<super::Submitted>,
}

impl Draft {
    pub fn new(config: &slurm::Config) -> Self {
        Self {
            name: format!("orch-{}", Mark::random()),
            cluster: config.name.clone(),
            jobs: Vec::new(),
        }
    }

    pub fn add(&mut self, claim: Claim, order: &AttemptSpec) -> anyhow::Result<()> {
        let folder = order.store.job(order.job.id);
        let submission = Submission {
            sweep: order.sweep,
            user: nix::unistd::getuid().as_raw(),
            cluster: self.cluster.clone(),
            name: self.name.clone(),
            index: self.jobs.len(),
            array: None,
            after: folder.latest_number()?,
            at: store::now(),
        };
        store::replace_json(&folder.path().join(task::ORDER), order)?;
        claim.submit(submission.clone())?;
        self.jobs.push((folder, submission));
        Ok(())
    }

    /// Submits the array. Without an answer its jobs stay submitted, until the queue tells.
    pub fn send(
        self,
        settings: &slurm::Settings,
        program: &Path,
        gpus: u32,
    ) -> anyhow::Result<u64> {
        let array = Array {
            settings,
            name: &self.name,
            gpus,
            command: &[
                program.as_ref(),
                task::SUBCOMMAND.as_ref(),
                self.name.as_ref(),
            ],
            folders: self
                .jobs
                .iter()
                .map(|(folder, _)| folder.path().to_owned())
                .collect(),
            log: SLURM_LOG,
            // `gc` deletes them with the program, once no job is in Slurm.
            links: program.parent(),
        };
        if let Err(error) = array.link_logs().at("write beside", program) {
            for (folder, _) in &self.jobs {
                folder.withdraw()?;
            }
            return Err(error.into());
        }
        let sent = slurm::submit(&array);
        for (folder, submission) in self.jobs {
            match sent {
                Ok(array) if folder.awaits(&self.name)? => {
                    folder.record_submission(Submission {
                        array: Some(array),
                        ..submission
                    })?;
                }
                Ok(_) | Err(slurm::Error::Silent(_)) => {}
                Err(_) => folder.withdraw()?,
            }
        }
        Ok(sent?)
    }
}
