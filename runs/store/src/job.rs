//! A job's folder: its lock, its attempts, its checkpoints and its one result.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Serialize};
use sweeps::Digest;

use crate::files::{self, entries, if_present, name_of};
use crate::{Attempt, IoContext, StartMode, StoreError, Success, output, read_json, replace_json};

/// How much of a log's end is kept with a failure.
const TAIL_BYTES: u64 = 4096;

/// Where a job stands, as its files tell.
#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// Never tried, queued in Slurm, stopped, or cut off by a crash.
    Pending,
    /// A living process holds it.
    Running(Box<Attempt>),
    /// Its latest attempt failed.
    Failed(Box<Attempt>),
    /// It has its result.
    Done(Success),
}

impl JobState {
    /// The result, if there is one.
    pub fn success(&self) -> Option<&Success> {
        match self {
            Self::Done(success) => Some(success),
            _ => None,
        }
    }
}

/// The folder of one job. It need not exist.
#[derive(Clone, Debug)]
pub struct JobFolder {
    pub(crate) path: PathBuf,
}

/// The files of one attempt. The job's own output is a folder apart, so that nothing it writes or
/// deletes there can touch them.
#[derive(Clone, Debug)]
pub struct AttemptFolder {
    /// `attempt-N`, from which the files have their names.
    stem: PathBuf,
    /// The same, but while the attempt continues in an earlier one's folder.
    out: PathBuf,
}

/// What `result.json` holds.
#[derive(Serialize, Deserialize)]
struct StoredResult {
    #[serde(flatten)]
    attempt: Attempt,
    /// The digest of the metrics, which shows a changed digit. Older results have none.
    #[serde(default)]
    metrics_digest: Option<Digest>,
}

fn metrics_digest(attempt: &Attempt) -> Option<Digest> {
    let json = serde_json::to_vec(&attempt.success()?.metrics).ok()?;
    Some(blake3::hash(&json).into())
}

impl AttemptFolder {
    /// The folder that the job writes its output to.
    pub fn out(&self) -> &Path {
        &self.out
    }

    /// Its standard output and error.
    pub fn log(&self) -> PathBuf {
        self.stem.with_extension("log")
    }

    /// The JSON lines that a command appends to.
    pub fn metrics(&self) -> PathBuf {
        self.stem.with_extension("metrics")
    }

    /// What the job is told: a command's parameters, or a worker's assignment.
    pub fn params(&self) -> PathBuf {
        self.stem.with_extension("params")
    }

    /// How far a worker has got.
    pub fn progress(&self) -> PathBuf {
        self.stem.with_extension("progress")
    }

    fn record(&self) -> PathBuf {
        self.stem.with_extension("json")
    }

    fn stop_request(&self) -> PathBuf {
        self.stem.with_extension("stop")
    }

    /// Asks the attempt's runner to stop it: in good order, or with `at_once` by killing it.
    pub fn request_stop(&self, at_once: bool) -> Result<(), StoreError> {
        let at_once = at_once || self.stop_requested() == Some(true);
        replace_json(&self.stop_request(), &at_once)
    }

    /// The `at_once` of [`Self::request_stop`], once that has been called.
    pub fn stop_requested(&self) -> Option<bool> {
        read_json(&self.stop_request()).ok().flatten()
    }

    /// The end of the log; empty if there is none.
    pub fn log_tail(&self) -> String {
        tail(&self.log())
    }
}

pub(crate) fn tail(path: &Path) -> String {
    let mut bytes = Vec::new();
    // This only adorns a failure, and must not hide it behind another.
    let _ = File::open(path).and_then(|mut log| {
        log.seek(SeekFrom::Start(
            log.metadata()?.len().saturating_sub(TAIL_BYTES),
        ))?;
        log.take(TAIL_BYTES).read_to_end(&mut bytes)
    });
    String::from_utf8_lossy(&bytes).into_owned()
}

impl JobFolder {
    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder that outlasts attempts.
    pub fn checkpoints(&self) -> PathBuf {
        self.path.join("checkpoints")
    }

    /// The files of an attempt.
    pub fn attempt(&self, number: u32) -> AttemptFolder {
        let stem = self.path.join(format!("attempt-{number}"));
        AttemptFolder {
            out: stem.clone(),
            stem,
        }
    }

    pub(crate) fn result_file(&self) -> PathBuf {
        self.path.join("result.json")
    }

    /// Whether it has a result.
    pub fn is_done(&self) -> bool {
        self.result_file().exists()
    }

    /// Whether a living process has claimed it, or Slurm has it.
    pub fn is_in_use(&self) -> Result<bool, StoreError> {
        Ok(files::is_locked(&self.path)? || self.submission()?.is_some())
    }

    /// Its result, if it has one.
    pub fn success(&self) -> Result<Option<Success>, StoreError> {
        Ok(self.result()?.and_then(|attempt| attempt.success()))
    }

    /// The record of the attempt that succeeded.
    fn result(&self) -> Result<Option<Attempt>, StoreError> {
        let path = self.result_file();
        let Some(stored) = read_json::<StoredResult>(&path)? else {
            return Ok(None);
        };
        let fault = match (metrics_digest(&stored.attempt), stored.metrics_digest) {
            (None, _) => "it records no success",
            (Some(found), Some(recorded)) if found != recorded => "its metrics have changed",
            _ => return Ok(Some(stored.attempt)),
        };
        let cause = serde_json::Error::custom(fault);
        Err(StoreError::Damaged { path, cause })
    }

    /// The number of its latest attempt; 0 if it was never tried.
    pub fn latest_attempt_number(&self) -> Result<u32, StoreError> {
        let number = |path: &PathBuf| {
            name_of(path)
                .strip_prefix("attempt-")?
                .strip_suffix(".json")?
                .parse()
                .ok()
        };
        Ok(entries(&self.path)?
            .iter()
            .filter_map(number)
            .max()
            .unwrap_or(0))
    }

    /// The record of an attempt that did not succeed, or has not yet.
    pub fn read_attempt(&self, number: u32) -> Result<Option<Attempt>, StoreError> {
        match read_json(&self.attempt(number).record()) {
            // Only results are synced. What a power cut tore is an attempt that came to nothing.
            Err(StoreError::Damaged { .. }) => Ok(None),
            other => other,
        }
    }

    /// The records of all its attempts, oldest first.
    pub fn attempts(&self) -> Result<Vec<Attempt>, StoreError> {
        let result = self.result()?;
        let last = result.as_ref().map_or(self.latest_attempt_number()?, |r| {
            r.number.saturating_sub(1)
        });
        let earlier = (1..=last).filter_map(|number| self.read_attempt(number).transpose());
        earlier.chain(result.map(Ok)).collect()
    }

    /// The last of [`Self::attempts`], without reading the others.
    pub fn last_attempt(&self) -> Result<Option<Attempt>, StoreError> {
        if let Some(result) = self.result()? {
            return Ok(Some(result));
        }
        let mut numbers = (1..=self.latest_attempt_number()?).rev();
        numbers
            .find_map(|number| self.read_attempt(number).transpose())
            .transpose()
    }

    /// Where it stands now.
    pub fn state(&self) -> Result<JobState, StoreError> {
        let number = self.latest_attempt_number()?;
        // In this order, an attempt that ends while we look is seen as running or as ended.
        let claimed = number > 0 && self.is_in_use()?;
        let is_queued = self
            .submission()?
            .is_some_and(|submission| submission.after >= number);
        if let Some(success) = self.success()? {
            return Ok(JobState::Done(success));
        } else if is_queued {
            return Ok(JobState::Pending);
        }
        Ok(match self.read_attempt(number)? {
            Some(attempt) if attempt.failure().is_some() => JobState::Failed(attempt.into()),
            Some(attempt) if claimed && attempt.end.is_none() => JobState::Running(attempt.into()),
            _ => JobState::Pending,
        })
    }

    /// Its latest attempt, if that never ended and no runner is left to end it.
    pub fn abandoned_attempt(&self) -> Result<Option<Attempt>, StoreError> {
        let number = self.latest_attempt_number()?;
        if number == 0 || self.is_in_use()? || self.is_done() {
            return Ok(None);
        }
        Ok(self
            .read_attempt(number)?
            .filter(|attempt| attempt.end.is_none()))
    }

    /// Takes the job for this process, unless another has it. The claim dies with the process.
    pub fn try_lock(&self) -> Result<Option<JobLock>, StoreError> {
        let take = || {
            fs::create_dir_all(&self.path)?;
            let lock = File::open(&self.path)?;
            let locked = files::got(lock.try_lock())?;
            // `gc` may have deleted the folder between our opening and locking it.
            let inode = if_present(self.path.metadata())?.map(|found| found.ino());
            Ok((locked && inode == Some(lock.metadata()?.ino())).then_some(lock))
        };
        let lock = take().io_context("claim", &self.path)?;
        Ok(lock.map(|lock| JobLock {
            folder: self.clone(),
            _lock: lock,
        }))
    }
}

/// The sole right to run a job and to write to its folder.
#[derive(Debug)]
pub struct JobLock {
    pub(crate) folder: JobFolder,
    _lock: File,
}

impl JobLock {
    /// Records that an attempt starts, and makes its folders and a program's metrics file.
    pub fn begin(&self, attempt: &Attempt) -> Result<AttemptFolder, StoreError> {
        let mut files = self.folder.attempt(attempt.number);
        replace_json(&files.record(), attempt)?;
        if let Some(StartMode::Continued { .. }) = attempt.start {
            files.out = (self.folder.current_output(attempt.number)?).unwrap_or(files.out);
            self.inherit_metrics(attempt.number)?;
        } else {
            // After a power cut, the number of an attempt that left no record is given out again.
            files::remove(files.out())?;
        }
        if attempt.start == Some(StartMode::Fresh) {
            fs::write(files.metrics(), "").io_context("write", &files.metrics())?;
        }
        for folder in [files.out(), &self.folder.checkpoints()] {
            // What the program has put in a folder's place is the program's to deal with.
            if folder.symlink_metadata().is_err() {
                fs::create_dir_all(folder).io_context("create", folder)?;
            }
        }
        Ok(files)
    }

    /// Records how an attempt ended. A success is on the disk, output and all, when this returns,
    /// and can never be replaced.
    pub fn commit(&self, attempt: &Attempt) -> Result<(), StoreError> {
        let files = self.folder.attempt(attempt.number);
        if attempt.success().is_none() {
            return replace_json(&files.record(), attempt);
        }
        self.rename_output(attempt.number)?;
        output::seal(&files)?;
        let stored = StoredResult {
            metrics_digest: metrics_digest(attempt),
            attempt: attempt.clone(),
        };
        let result = self.folder.result_file();
        files::save_new(&result, &files::json(&stored, &result)?)?;
        self.folder.path.parent().map_or(Ok(()), files::sync)
    }

    /// Fails if the user's quota is used up, which the disk's free space does not show.
    pub fn check_quota(&self) -> Result<(), StoreError> {
        files::check_quota(&self.folder.path)
    }

    /// Deletes the job's checkpoints.
    pub fn discard_checkpoints(&self) -> Result<(), StoreError> {
        files::remove(&self.folder.checkpoints())
    }
}
