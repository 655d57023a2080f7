//! A sled database that caches values derived from the store's files.
//!
//! Each entry holds a stamp of the files that it was derived from, and is used only while that
//! stamp is current. So a stale, missing or busy index never gives a wrong answer.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sweeps::{JobId, Plan};

use crate::files::{self, if_present};
use crate::{IoContext, JobState, Store, StoreError};

/// sled's default cache of 1 GiB is too much for a login node.
const CACHE_BYTES: u64 = 64 << 20;
/// How often the lock of a busy index is tried. After that, reading the files is faster than
/// waiting.
const LOCK_TRIES: usize = 100;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// A handle to the store's index. Other processes wait while it is open, so drop it soon.
pub struct Index<'a> {
    store: &'a Store,
    /// Opened by the first look-up. The inner `None` means that the database is unavailable, and
    /// values are computed from the files.
    database: Option<Option<Database>>,
}

impl Store {
    /// A handle to the store's index. The database is opened on first use.
    pub fn index(&self) -> Index<'_> {
        Index {
            store: self,
            database: None,
        }
    }
}

impl<'a> Index<'a> {
    /// The store that this index belongs to.
    pub fn store(&self) -> &'a Store {
        self.store
    }

    /// The state of each job of a plan, in the plan's order.
    pub fn states(&mut self, plan: &Plan) -> Result<Vec<JobState>, StoreError> {
        plan.graph
            .jobs
            .iter()
            .map(|job| self.state(job.id))
            .collect()
    }

    /// A job's state. A success is cached until its result file changes.
    fn state(&mut self, job: JobId) -> Result<JobState, StoreError> {
        let folder = self.store.job(job);
        let path = folder.result_file();
        let Some(file) = if_present(path.metadata()).io_context("read", &path)? else {
            return if folder.path().exists() {
                folder.state()
            } else {
                Ok(JobState::Pending)
            };
        };
        let stamp =
            [file.ino(), file.len(), file.ctime_nsec().cast_unsigned()].map(u64::to_le_bytes);
        let key = format!("job/{job}");
        let success =
            self.get_or_compute(key.as_bytes(), stamp.as_flattened(), || folder.success())?;
        Ok(success.map_or(JobState::Pending, JobState::Done))
    }

    /// Returns the value cached under `key` if it has this `stamp`. Otherwise calls `compute`, and
    /// caches the value.
    pub fn get_or_compute<T: Serialize + DeserializeOwned, E>(
        &mut self,
        key: &[u8],
        stamp: &[u8],
        compute: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let database = self
            .database
            .get_or_insert_with(|| Database::open(self.store));
        let Some(database) = database else {
            return compute();
        };
        if let Some(entry) = database.run(|db| db.get(key)).flatten()
            && let Some(Ok(cached)) = entry.strip_prefix(stamp).map(serde_json::from_slice)
        {
            return Ok(cached);
        }
        let value = compute()?;
        if let Ok(json) = serde_json::to_vec(&value) {
            database.needs_flush = true;
            database.run(|db| db.insert(key, [stamp, &json].concat()));
        }
        Ok(value)
    }
}

/// An open sled database, with the lock that makes this process its only user.
struct Database {
    /// `None` once sled has failed.
    db: Option<sled::Db>,
    needs_flush: bool,
    /// A file that exists from opening until a clean close. A process that finds it rebuilds the
    /// index, which covers every way in which sled can fail, including aborting the process.
    dirty_marker: PathBuf,
    _lock: File,
}

impl Database {
    /// Returns `None` if the database is busy, is in use on another host, or cannot be opened.
    fn open(store: &Store) -> Option<Self> {
        store.check_no_remote_lease().ok()?;
        let lock = File::open(store.root()).ok()?;
        retry_briefly(|| lock.try_lock().ok())?;
        // sled's threads hold sled's own lock for a moment after the database has been closed.
        let folder = store.index_folder();
        // NFS grants an exclusive lock only on a file that is open for writing.
        if let Ok(file) = File::options().write(true).open(folder.join("db")) {
            retry_briefly(|| file.try_lock().ok())?;
        }
        let dirty_marker = folder.join("in-use");
        let open = |wipe: bool| {
            if wipe {
                files::remove(&folder).ok()?;
            }
            fs::create_dir_all(&folder)
                .and_then(|()| File::create(&dirty_marker))
                .ok()?;
            let config = sled::Config::new()
                .path(&folder)
                .cache_capacity(CACHE_BYTES);
            catch_failure(|| config.flush_every_ms(None).open())
        };
        let db = open(dirty_marker.exists()).or_else(|| open(true))?;
        Some(Self {
            db: Some(db),
            needs_flush: false,
            dirty_marker,
            _lock: lock,
        })
    }

    /// Runs a database operation. After any failure, the database is abandoned.
    fn run<T>(&mut self, action: impl FnOnce(&sled::Db) -> sled::Result<T>) -> Option<T> {
        let db = self.db.as_ref()?;
        let result = catch_failure(|| action(db));
        if result.is_none() {
            // Closing the database would write state that may be corrupt.
            std::mem::forget(self.db.take());
        }
        result
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if self.needs_flush {
            self.run(|db| db.flush());
        }
        if self.db.take().is_some() {
            let _ = fs::remove_file(&self.dirty_marker);
        }
    }
}

/// Returns `None` if a sled operation fails or panics, as it does on some damaged files.
fn catch_failure<T>(action: impl FnOnce() -> sled::Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(action)).ok()?.ok()
}

/// Calls `action` until it succeeds, at most [`LOCK_TRIES`] times.
fn retry_briefly(action: impl Fn() -> Option<()>) -> Option<()> {
    for _ in 0..LOCK_TRIES {
        if action().is_some() {
            return Some(());
        }
        thread::sleep(LOCK_RETRY_INTERVAL);
    }
    None
}
