//! The sled database, which answers for the store's files.
//!
//! Every entry holds a stamp of what it was derived from, and counts only while that stamp is
//! current. So the index can be stale, missing or busy without any answer being wrong.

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
/// A busy index is waited for this many times 2 ms. Reading the files is then the quicker way.
const TRIES: usize = 100;

/// A short use of the database: other processes wait for it, so drop it soon.
pub struct Index<'a> {
    store: &'a Store,
    /// Opened by the first look-up. The inner `None` means that the files must answer.
    database: Option<Option<Database>>,
}

impl Store {
    /// The store's index.
    pub fn index(&self) -> Index<'_> {
        Index {
            store: self,
            database: None,
        }
    }
}

impl<'a> Index<'a> {
    /// The store that it answers for.
    pub fn store(&self) -> &'a Store {
        self.store
    }

    /// Where each of a plan's jobs stands.
    pub fn states(&mut self, plan: &Plan) -> Result<Vec<JobState>, StoreError> {
        plan.graph
            .jobs
            .iter()
            .map(|job| self.state(job.id))
            .collect()
    }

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

    /// What `derive` gave for this key and stamp before, or else what it gives now.
    pub fn get_or_compute<T: Serialize + DeserializeOwned, E>(
        &mut self,
        key: &[u8],
        stamp: &[u8],
        derive: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let database = self
            .database
            .get_or_insert_with(|| Database::open(self.store));
        let Some(database) = database else {
            return derive();
        };
        if let Some(entry) = database.attempt(|db| db.get(key)).flatten()
            && let Some(Ok(known)) = entry.strip_prefix(stamp).map(serde_json::from_slice)
        {
            return Ok(known);
        }
        let value = derive()?;
        if let Ok(json) = serde_json::to_vec(&value) {
            database.written = true;
            database.attempt(|db| db.insert(key, [stamp, &json].concat()));
        }
        Ok(value)
    }
}

struct Database {
    /// `None` once sled has failed.
    db: Option<sled::Db>,
    written: bool,
    /// Exists from opening until a clean close. Whoever finds it starts the index afresh, which
    /// covers every way in which sled can fail, down to taking the process with it.
    in_use: PathBuf,
    _lock: File,
}

impl Database {
    fn open(store: &Store) -> Option<Self> {
        store.check_no_remote_lease().ok()?;
        let lock = File::open(store.root()).ok()?;
        patiently(|| lock.try_lock().ok())?;
        // sled's threads keep its own lock for a moment after closing.
        let folder = store.index_folder();
        // NFS grants an exclusive lock only on a file that is open for writing.
        if let Ok(file) = File::options().write(true).open(folder.join("db")) {
            patiently(|| file.try_lock().ok())?;
        }
        let in_use = folder.join("in-use");
        let open = |afresh: bool| {
            if afresh {
                files::remove(&folder).ok()?;
            }
            fs::create_dir_all(&folder)
                .and_then(|()| File::create(&in_use))
                .ok()?;
            let config = sled::Config::new()
                .path(&folder)
                .cache_capacity(CACHE_BYTES);
            guarded(|| config.flush_every_ms(None).open())
        };
        let db = open(in_use.exists()).or_else(|| open(true))?;
        Some(Self {
            db: Some(db),
            written: false,
            in_use,
            _lock: lock,
        })
    }

    fn attempt<T>(&mut self, action: impl FnOnce(&sled::Db) -> sled::Result<T>) -> Option<T> {
        let db = self.db.as_ref()?;
        let done = guarded(|| action(db));
        if done.is_none() {
            // Closing it would write through state that cannot be trusted.
            std::mem::forget(self.db.take());
        }
        done
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if self.written {
            self.attempt(|db| db.flush());
        }
        if self.db.take().is_some() {
            let _ = fs::remove_file(&self.in_use);
        }
    }
}

/// sled meets some damage with a panic.
fn guarded<T>(action: impl FnOnce() -> sled::Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(action)).ok()?.ok()
}

fn patiently(attempt: impl Fn() -> Option<()>) -> Option<()> {
    (0..TRIES).find_map(|_| {
        attempt().or_else(|| {
            thread::sleep(Duration::from_millis(2));
            None
        })
    })
}
