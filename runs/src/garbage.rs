//! What a store can do without.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use sweeps::{COMMAND, JobId};

use crate::files::{self, PARTIAL, entries, name_of};
use crate::{JobFolder, Store, StoreError, SweepId};

/// What is to go besides the things that can be of no use to anyone.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// Every checkpoint folder, even a user's own or one that a job could continue from.
    pub checkpoints: bool,
    /// These sweeps, and the results that no other sweep reads.
    pub sweeps: Vec<SweepId>,
}

/// One file or folder that could be deleted.
#[derive(Clone, Debug)]
pub struct Garbage {
    /// Where it is.
    pub path: PathBuf,
    /// What it is, for people.
    pub what: &'static str,
    /// Its size.
    pub bytes: u64,
    /// The job that must be claimed to delete it.
    job: Option<JobFolder>,
}

impl Garbage {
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
        let claim = self.job.as_ref().map(JobFolder::claim).transpose()?;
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
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => entries(path).iter().flatten().map(|path| size(path)).sum(),
        found => found.map_or(0, |found| found.len()),
    }
}

impl Store {
    /// Finds what could be deleted, and deletes nothing. Running jobs are left alone.
    pub fn garbage(&self, wanted: &Wanted) -> Result<Vec<Garbage>, StoreError> {
        self.check_host()?;
        let (mut found, mut any_claimed) = (Vec::new(), false);
        let (mut is_command, mut forgotten) = (HashMap::new(), HashSet::<JobId>::new());
        for sweep in self.sweeps()? {
            let jobs = self.plan(sweep.id)?.jobs;
            if wanted.sweeps.contains(&sweep.id) {
                forgotten.extend(jobs.iter().map(|job| job.id));
            } else {
                is_command.extend(jobs.iter().map(|job| (job.id, &*job.stage == COMMAND)));
            }
        }
        for id in self.job_ids()? {
            let job = self.job(id);
            if job.is_claimed()? {
                any_claimed = true;
                continue;
            }
            if forgotten.contains(&id) && !is_command.contains_key(&id) {
                found.push(Garbage::new(
                    job.path.clone(),
                    "a job, with its result",
                    Some(&job),
                ));
            } else {
                // Only a user's program may have put its best model among its checkpoints.
                let spent = job.is_done() && is_command.get(&id) == Some(&false);
                found.extend(leftovers(&job, wanted.checkpoints || spent)?);
            }
        }
        // Plans go after their jobs, so that a `gc` that was cut off can be run again.
        let plan = |id: &SweepId| Garbage::new(self.sweep_folder(*id), "a sweep's plan", None);
        found.extend(wanted.sweeps.iter().map(plan));
        // In this order, the files of a sweep that starts meanwhile are not on the list.
        let (live, sessions) = (entries(&self.live_folder())?, self.sessions()?);
        if !any_claimed && sessions.is_empty() {
            let copy = |path| Garbage::new(path, "a copy of orch for Slurm's nodes", None);
            found.extend(entries(&self.programs())?.into_iter().map(copy));
        }
        for path in live {
            let in_flight = name_of(&path).starts_with(PARTIAL) && !sessions.is_empty();
            if !in_flight && !sessions.iter().any(|session| session.owns(&path)) {
                found.push(Garbage::new(path, "left by a killed sweep", None));
            }
        }
        Ok(found)
    }
}

fn leftovers(job: &JobFolder, checkpoints: bool) -> Result<Vec<Garbage>, StoreError> {
    let partial = entries(&job.path)?
        .into_iter()
        .filter(|path| name_of(path).starts_with(PARTIAL));
    let mut found: Vec<_> = partial.map(|path| (path, "a half-written file")).collect();
    let succeeded = job.success()?.map_or(0, |success| success.attempt);
    let outputs = (1..succeeded).map(|number| job.attempt(number).out().to_owned());
    let outputs = outputs.map(|path| (path, "output of an attempt that a later one replaced"));
    for (folder, what) in outputs.chain(checkpoints.then(|| (job.checkpoints(), "checkpoints"))) {
        if !entries(&folder)?.is_empty() {
            found.push((folder, what));
        }
    }
    Ok(found
        .into_iter()
        .map(|(path, what)| Garbage::new(path, what, Some(job)))
        .collect())
}
