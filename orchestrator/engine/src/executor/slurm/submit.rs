//! Submits jobs to Slurm, in such an order that a crash at any point runs none of them twice.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use launch::ProcessTag;
use launch::slurm::{self, Array, Client, Resources};
use store::{IoContext, JobFolder, JobLock, SLURM_LOG, Store, Submission};

use super::task;
use crate::runner::AttemptSpec;

/// Copies this program into the store, and returns the copy's path. The nodes can see the copy,
/// and rebuilding orch while jobs wait does not change it.
pub fn copy_program(store: &Store) -> anyhow::Result<PathBuf> {
    let program = Path::new("/proc/self/exe");
    let metadata = program.metadata().io_context("read", program)?;
    let folder = store.executables_folder();
    let path = folder.join(format!(
        "{:x}-{:x}-{:x}/orch",
        metadata.len(),
        metadata.mtime(),
        metadata.mtime_nsec()
    ));
    let copy = || {
        fs::create_dir_all(path.parent().unwrap_or(&folder))?;
        let temporary = tempfile::NamedTempFile::new_in(&folder)?;
        fs::copy(program, temporary.path())?;
        temporary.as_file().sync_all()?;
        Ok(temporary.persist(&path).map(drop)?)
    };
    if !path.exists() {
        copy().io_context("write", &path)?;
    }
    Ok(path)
}

/// An array whose submissions are recorded in the store, and which `sbatch` has not been given yet.
pub struct PreparedArray {
    name: String,
    cluster: Option<String>,
    jobs: Vec<(JobFolder, Submission)>,
}

impl PreparedArray {
    /// An empty array with a unique name.
    pub fn new(config: &slurm::Config) -> Self {
        Self {
            name: format!("orch-{}", ProcessTag::random()),
            cluster: config.name.clone(),
            jobs: Vec::new(),
        }
    }

    /// Records that the array's next task will run `spec`.
    pub fn add(&mut self, lock: JobLock, spec: &AttemptSpec) -> anyhow::Result<()> {
        let folder = spec.store.job(spec.job.id);
        let submission = Submission {
            sweep: spec.sweep,
            user: nix::unistd::getuid().as_raw(),
            cluster: self.cluster.clone(),
            name: self.name.clone(),
            index: self.jobs.len(),
            array: None,
            previous_attempt: folder.latest_attempt_number()?,
            submitted_at: store::now(),
        };
        store::replace_json(&folder.path().join(task::SPEC_FILE), spec)?;
        lock.submit(submission.clone())?;
        self.jobs.push((folder, submission));
        Ok(())
    }

    /// Runs `sbatch`, and returns the array's job id. If the controller does not answer, the jobs
    /// stay recorded as submitted until `squeue` shows whether they are.
    pub fn submit(
        self,
        client: &Client,
        settings: &slurm::Settings,
        program: &Path,
        resources: Resources,
    ) -> anyhow::Result<u64> {
        let array = Array {
            settings,
            name: &self.name,
            resources,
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
            log_name: SLURM_LOG,
            // `gc` deletes the links with the program, once no job is in Slurm.
            link_folder: program.parent(),
        };
        if let Err(error) = array.link_logs().io_context("write beside", program) {
            for (folder, _) in &self.jobs {
                folder.clear_submission()?;
            }
            return Err(error.into());
        }
        let result = client.submit(&array);
        for (folder, submission) in self.jobs {
            match result {
                Ok(id) if folder.is_submitted_as(&self.name)? => {
                    folder.record_submission(Submission {
                        array: Some(id),
                        ..submission
                    })?;
                }
                Ok(_) | Err(slurm::Error::Unreachable(_)) => {}
                Err(_) => folder.clear_submission()?,
            }
        }
        Ok(result?)
    }
}
