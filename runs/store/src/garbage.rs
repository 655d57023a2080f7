//! What a store can do without.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use sweeps::COMMAND;

use crate::files::{self, PARTIAL, entries, name_of};
use crate::{AttemptFolder, JobFolder, Store, StoreError, SweepId};

/// A smaller log frees too little to be worth losing.
const LARGE_LOG: u64 = 64 << 10;

/// What is to go besides the things that can be of no use to anyone.
#[derive(Clone, Debug, Default)]
pub struct GcOptions {
    /// Every checkpoint folder, even a user's own or one that a job could continue from, and the
    /// large logs of all attempts that did not succeed.
    pub checkpoints: bool,
    /// These sweeps, and the results that no other sweep reads.
    pub sweeps: Vec<SweepId>,
}

/// One file or folder that could be deleted.
#[derive(Clone, Debug)]
pub struct GcItem {
    /// Where it is.
    pub path: PathBuf,
    /// What it is, for people.
    pub what: &'static str,
    /// Its size.
    pub bytes: u64,
    /// The job that must be claimed to delete it.
    job: Option<JobFolder>,
}

impl GcItem {
    fn new(path: PathBuf, what: &'static str, job: Option<&JobFolder>) -> Self {
        Self {
            bytes: size(&path),
            path,
            what,
            job: job.cloned(),
        }
    }

    /// Deletes it. Returns `false`, and leaves it, if its job has started in the meantime.
    pub fn delete(&self) -> Result<bool, StoreError> {
        let claim = self.job.as_ref().map(JobFolder::try_lock).transpose()?;
        let submission = self.job.as_ref().map(JobFolder::submission).transpose()?;
        if matches!(claim, Some(None)) || submission.flatten().is_some() {
            return Ok(false);
        }
        // What vouches for the rest goes first, in case we are killed half way.
        if let Some(job) = self.job.as_ref().filter(|job| job.path == self.path) {
            files::remove(&job.result_file())?;
        }
        files::remove(&self.path).map(|()| true)
    }
}

fn size(path: &Path) -> u64 {
    let found = files::walk(path).filter_map(|entry| entry.ok()?.metadata().ok());
    let files = found.filter(|found| !found.is_dir());
    files.map(|file| file.len()).sum()
}

impl Store {
    /// Finds what could be deleted, and deletes nothing. Running jobs are left alone.
    pub fn find_garbage(&self, wanted: &GcOptions) -> Result<Vec<GcItem>, StoreError> {
        self.check_no_remote_lease()?;
        let (mut found, mut any_claimed) = (Vec::new(), false);
        // In this order, the jobs of a sweep that starts meanwhile are not taken for unused.
        let ids = self.job_ids()?;
        // The jobs of the sweeps that stay, including those that a search may yet choose.
        let mut is_command = HashMap::new();
        for sweep in self.sweeps()? {
            if !wanted.sweeps.contains(&sweep.id) {
                let plans = [Some(self.plan(sweep.id)?), self.outcomes(sweep.id)?];
                let jobs = plans.iter().flatten().flat_map(|plan| &plan.graph.jobs);
                is_command.extend(jobs.map(|job| (job.id, &*job.stage == COMMAND)));
            }
        }
        for id in ids {
            let job = self.job(id);
            if job.is_in_use()? {
                any_claimed = true;
                continue;
            }
            if !wanted.sweeps.is_empty() && !is_command.contains_key(&id) {
                found.push(GcItem::new(
                    job.path.clone(),
                    "a job, with its result",
                    Some(&job),
                ));
            } else {
                let is_built_in = is_command.get(&id) == Some(&false);
                found.extend(leftovers(&job, is_built_in, wanted.checkpoints)?);
            }
        }
        // Plans go after their jobs, so that a `gc` that was cut off can be run again.
        let plan = |id: &SweepId| GcItem::new(self.sweep_folder(*id), "a sweep's plan", None);
        found.extend(wanted.sweeps.iter().map(plan));
        // In this order, the files of a sweep that starts meanwhile are not on the list.
        let (live, sessions) = (entries(&self.live_folder())?, self.sessions()?);
        if !any_claimed && sessions.is_empty() {
            let copy = |path| GcItem::new(path, "a copy of orch for Slurm's nodes", None);
            found.extend(entries(&self.executables_folder())?.into_iter().map(copy));
        }
        for path in live {
            let in_flight = name_of(&path).starts_with(PARTIAL) && !sessions.is_empty();
            if !in_flight && !sessions.iter().any(|session| session.owns(&path)) {
                found.push(GcItem::new(path, "left by a killed sweep", None));
            }
        }
        Ok(found)
    }
}

/// What a job that stays can do without. `checkpoints` is [`GcOptions::checkpoints`].
fn leftovers(
    job: &JobFolder,
    is_built_in: bool,
    checkpoints: bool,
) -> Result<Vec<GcItem>, StoreError> {
    let partial = entries(&job.path)?
        .into_iter()
        .filter(|path| name_of(path).starts_with(PARTIAL));
    let mut found: Vec<_> = partial.map(|path| (path, "a half-written file")).collect();
    let succeeded = job.success()?.map(|success| success.attempt);
    // The attempts before this one contributed nothing to the result.
    let first_used = match succeeded {
        Some(number) if is_built_in => number,
        Some(number) => job.last_fresh_start(number)?,
        None => 1,
    };
    let is_large = |path: &Path| path.metadata().is_ok_and(|file| file.len() >= LARGE_LOG);
    let unsuccessful = match succeeded {
        Some(number) => 1..number,
        None if checkpoints => 1..job.latest_attempt_number()? + 1,
        None => 0..0,
    };
    for number in unsuccessful {
        let (files, is_replaced) = (job.attempt(number), number < first_used);
        let result = succeeded.map(|number| job.attempt(number));
        // An earlier release did not carry output over, so this folder may hold the best model.
        let has_newer_copy = |result: AttemptFolder| names_exist_in(files.out(), result.out());
        if has_content(files.out()) && (is_replaced || result.is_some_and(has_newer_copy)) {
            let what = "output of an attempt that a later one replaced";
            found.push((files.out().to_owned(), what));
        }
        if (is_replaced || checkpoints) && is_large(&files.log()) {
            found.push((files.log(), "log of an attempt that did not succeed"));
        }
        if is_replaced && is_large(&files.metrics()) {
            let what = "metrics of an attempt that a later one replaced";
            found.push((files.metrics(), what));
        }
    }
    // Only a user's program may have put its best model among its checkpoints.
    let is_spent = is_built_in && succeeded.is_some();
    if (checkpoints || is_spent) && has_content(&job.checkpoints()) {
        found.push((job.checkpoints(), "checkpoints"));
    }
    Ok(found
        .into_iter()
        .map(|(path, what)| GcItem::new(path, what, Some(job)))
        .collect())
}

/// Whether `path` is a folder, and not a link to one, that is not known to be empty.
fn has_content(path: &Path) -> bool {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    is_folder && files::walk(path).nth(1).is_some()
}

/// Whether each file below `old` has a file of its name below `new`, which is not a link to it.
fn names_exist_in(old: &Path, new: &Path) -> bool {
    files::walk(old).all(|entry| {
        let Ok(entry) = entry else { return false };
        let name = entry.path().strip_prefix(old).unwrap_or(entry.path());
        let twin = new.join(name).symlink_metadata();
        twin.is_ok_and(|twin| twin.file_type() == entry.file_type())
    })
}
