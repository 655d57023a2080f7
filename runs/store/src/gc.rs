//! Finds and deletes the files that a store no longer needs (`orch gc`).

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use atomic_file::TEMP_PREFIX;

use crate::files::{self, file_name, list_folder};
use crate::{AttemptFolder, JobFolder, Store, StoreError, SweepId};

/// Smaller logs and metrics files are kept, since deleting them would free too little space.
const MIN_LOG_BYTES: u64 = 64 << 10;

/// What to delete in addition to the files that can no longer be used.
#[derive(Clone, Debug, Default)]
pub struct GcOptions {
    /// Delete all checkpoints, including those of users' programs and of unfinished jobs, and the
    /// large logs of all unsuccessful attempts.
    pub checkpoints: bool,
    /// Delete these sweeps, and the jobs that no other sweep uses.
    pub forget: Vec<SweepId>,
}

/// One file or folder that could be deleted.
#[derive(Clone, Debug)]
pub struct GcItem {
    pub path: PathBuf,
    /// What the item is, as shown to the user.
    pub description: &'static str,
    /// The total size of the item's files.
    pub bytes: u64,
    /// The job whose lock is needed to delete the item.
    job: Option<JobFolder>,
}

impl GcItem {
    fn new(path: PathBuf, description: &'static str, job: Option<&JobFolder>) -> Self {
        Self {
            bytes: total_size(&path),
            path,
            description,
            job: job.cloned(),
        }
    }

    /// Deletes the item. Returns `false` without deleting if the item's job has started in the
    /// meantime.
    pub fn delete(&self) -> Result<bool, StoreError> {
        let lock = self.job.as_ref().map(JobFolder::try_lock).transpose()?;
        let submission = self.job.as_ref().map(JobFolder::submission).transpose()?;
        if matches!(lock, Some(None)) || submission.flatten().is_some() {
            return Ok(false);
        }
        // The result is deleted first, so that a kill cannot leave a result without its output.
        if let Some(job) = self.job.as_ref().filter(|job| job.path == self.path) {
            files::remove(&job.result_file())?;
        }
        files::remove(&self.path).map(|()| true)
    }
}

/// The bytes of a file, or of all files below a folder.
fn total_size(path: &Path) -> u64 {
    let entries = files::walk(path).filter_map(|entry| entry.ok()?.metadata().ok());
    entries
        .filter(|entry| !entry.is_dir())
        .map(|file| file.len())
        .sum()
}

impl Store {
    /// Lists what could be deleted, without deleting anything. Running jobs are skipped.
    pub fn find_garbage(&self, options: &GcOptions) -> Result<Vec<GcItem>, StoreError> {
        self.check_no_remote_lease()?;
        let mut found = Vec::new();
        let mut any_job_in_use = false;
        // Jobs are listed before sweeps, so that the jobs of a sweep that starts meanwhile do not
        // look unused.
        let ids = self.job_ids()?;
        // For each job of the remaining sweeps, including the jobs that a search may still choose:
        // whether the job is a built-in stage.
        let mut kept_jobs = HashMap::new();
        for sweep in self.sweeps()? {
            if !options.forget.contains(&sweep.id) {
                let plans = [Some(self.plan(sweep.id)?), self.full_plan(sweep.id)?];
                let jobs = plans.iter().flatten().flat_map(|plan| &plan.graph.jobs);
                kept_jobs.extend(jobs.map(|job| (job.id, job.is_built_in())));
            }
        }
        for id in ids {
            let job = self.job(id);
            if job.is_in_use()? {
                any_job_in_use = true;
                continue;
            }
            if !options.forget.is_empty() && !kept_jobs.contains_key(&id) {
                found.push(GcItem::new(
                    job.path.clone(),
                    "a job, with its result",
                    Some(&job),
                ));
            } else {
                let is_built_in = kept_jobs.get(&id) == Some(&true);
                found.extend(job_garbage(&job, is_built_in, options.checkpoints)?);
            }
        }
        // Plans are deleted after their jobs, so that an interrupted `gc` can be run again.
        for &id in &options.forget {
            found.push(GcItem::new(self.sweep_folder(id), "a sweep's plan", None));
        }
        // Files are listed before sessions, so that the files of a sweep that starts meanwhile are
        // kept.
        let live = list_folder(&self.live_folder())?;
        let sessions = self.sessions()?;
        if !any_job_in_use && sessions.is_empty() {
            for path in list_folder(&self.executables_folder())? {
                found.push(GcItem::new(path, "a copy of orch for Slurm's nodes", None));
            }
        }
        for path in live {
            let is_being_written =
                file_name(&path).starts_with(TEMP_PREFIX) && !sessions.is_empty();
            if !is_being_written && !sessions.iter().any(|session| session.owns(&path)) {
                found.push(GcItem::new(path, "left by a killed sweep", None));
            }
        }
        Ok(found)
    }
}

/// The unneeded files of a job that is kept. `checkpoints` is [`GcOptions::checkpoints`].
fn job_garbage(
    job: &JobFolder,
    is_built_in: bool,
    checkpoints: bool,
) -> Result<Vec<GcItem>, StoreError> {
    let temp_files = list_folder(&job.path)?
        .into_iter()
        .filter(|path| file_name(path).starts_with(TEMP_PREFIX));
    let mut found: Vec<_> = temp_files
        .map(|path| (path, "a half-written file"))
        .collect();
    let succeeded = job.success()?.map(|success| success.attempt);
    // The attempts before `first_used` contributed nothing to the result.
    let first_used = match succeeded {
        Some(number) if is_built_in => number,
        Some(number) => job.last_fresh_start(number)?,
        None => 1,
    };
    let is_large = |path: &Path| {
        path.metadata()
            .is_ok_and(|file| file.len() >= MIN_LOG_BYTES)
    };
    let unsuccessful = match succeeded {
        Some(number) => 1..number,
        None if checkpoints => 1..job.latest_attempt_number()? + 1,
        None => 0..0,
    };
    for number in unsuccessful {
        let files = job.attempt(number);
        let is_replaced = number < first_used;
        let result = succeeded.map(|number| job.attempt(number));
        // Release 0.1.0 gave each attempt its own output folder, so an earlier attempt's folder may
        // hold the only copy of the best model.
        let has_newer_copy = |result: AttemptFolder| names_exist_in(files.out(), result.out());
        if has_content(files.out()) && (is_replaced || result.is_some_and(has_newer_copy)) {
            let description = "output of an attempt that a later one replaced";
            found.push((files.out().to_owned(), description));
        }
        if (is_replaced || checkpoints) && is_large(&files.log()) {
            found.push((files.log(), "log of an attempt that did not succeed"));
        }
        if is_replaced && is_large(&files.metrics()) {
            let description = "metrics of an attempt that a later one replaced";
            found.push((files.metrics(), description));
        }
    }
    // Only a user's program may have put its best model among its checkpoints.
    let are_obsolete = is_built_in && succeeded.is_some();
    if (checkpoints || are_obsolete) && has_content(&job.checkpoints()) {
        found.push((job.checkpoints(), "checkpoints"));
    }
    Ok(found
        .into_iter()
        .map(|(path, description)| GcItem::new(path, description, Some(job)))
        .collect())
}

/// Whether `path` is a real folder, not a link, that is non-empty or unreadable.
fn has_content(path: &Path) -> bool {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    is_folder && files::walk(path).nth(1).is_some()
}

/// Whether each entry below `old` has an entry of the same name and type below `new`. A link to an
/// old file does not count.
fn names_exist_in(old: &Path, new: &Path) -> bool {
    files::walk(old).all(|entry| {
        let Ok(entry) = entry else { return false };
        let name = entry.path().strip_prefix(old).unwrap_or(entry.path());
        let counterpart = new.join(name).symlink_metadata();
        counterpart.is_ok_and(|counterpart| counterpart.file_type() == entry.file_type())
    })
}
