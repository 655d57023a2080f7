//! Lets a sweep ask the other sweeps of this machine to start no more jobs on some GPUs.
//!
//! Without holds, a job that needs several GPUs would never find them free at the same moment while
//! another sweep keeps refilling them. A hold is an empty file `UUID.OWNER.hold-SINCE` in the folder
//! of reservations. Of several holds on one GPU the oldest counts, so sweeps cannot deadlock.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{Gpu, GpuReservations, ProcessTag};

/// A hold that has not been renewed for this long is ignored, so that a suspended or killed sweep
/// blocks no one.
const EXPIRY: Duration = Duration::from_secs(5);
/// The file of a hold that has not been renewed for this long is deleted.
const DELETE_AFTER: Duration = Duration::from_secs(3600);

/// The holds of one sweep, which end when this is dropped.
///
/// Holds only decide whose turn it is, so errors in reading or writing their files are ignored.
#[derive(Debug)]
pub struct GpuHolds {
    folder: PathBuf,
    owner: ProcessTag,
    /// The waiting job that the holds are for.
    waiter: Option<u64>,
    /// When the first GPU was held for that job, in nanoseconds since the epoch.
    since: u128,
    files: BTreeMap<PathBuf, File>,
}

impl GpuHolds {
    /// No holds yet, in the folder of `reservations`.
    pub fn new(reservations: &GpuReservations) -> Self {
        Self {
            folder: reservations.folder().to_owned(),
            owner: ProcessTag::random(),
            waiter: None,
            since: 0,
            files: BTreeMap::new(),
        }
    }

    /// Holds exactly `gpus` for the next few seconds. The holds keep their seniority as long as
    /// `waiter`, which identifies the waiting job, stays the same.
    pub fn renew<'a>(&mut self, waiter: u64, gpus: impl IntoIterator<Item = &'a Gpu>) {
        let now = SystemTime::now();
        let mut previous = std::mem::take(&mut self.files);
        for gpu in gpus {
            if self.waiter.replace(waiter) != Some(waiter) {
                self.since = now
                    .duration_since(UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_nanos();
            }
            let name = format!("{}.{}.hold-{}", gpu.file_name(), self.owner, self.since);
            let path = self.folder.join(name);
            if let Some(file) = previous
                .remove(&path)
                .or_else(|| File::create_new(&path).ok())
            {
                let _ = file.set_modified(now);
                self.files.insert(path, file);
            }
        }
        for path in previous.keys() {
            let _ = fs::remove_file(path);
        }
    }

    /// Ends all holds.
    pub fn clear(&mut self) {
        self.renew(0, []);
    }

    /// For each of `gpus`, whether the oldest hold on it belongs to another sweep.
    pub fn held_by_others(&self, gpus: &[Gpu]) -> Vec<bool> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut holds: Vec<Hold> = entries.filter_map(|entry| Hold::read(&entry)).collect();
        holds.sort_unstable();
        let is_held = |gpu: &Gpu| {
            let oldest = holds.iter().find(|hold| hold.gpu == gpu.file_name());
            oldest.is_some_and(|hold| hold.owner != self.owner)
        };
        gpus.iter().map(is_held).collect()
    }
}

impl Drop for GpuHolds {
    fn drop(&mut self) {
        self.clear();
    }
}

/// One sweep's hold on one GPU. Older holds sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Hold {
    since: u128,
    owner: ProcessTag,
    gpu: String,
}

impl Hold {
    /// `None` if the file is not a hold, or the hold has expired.
    fn read(entry: &fs::DirEntry) -> Option<Self> {
        let name = entry.file_name();
        let (prefix, since) = name.to_str()?.rsplit_once(".hold-")?;
        let (gpu, owner) = prefix.rsplit_once('.')?;
        let hold = Self {
            since: since.parse().ok()?,
            owner: owner.parse().ok()?,
            gpu: gpu.to_owned(),
        };
        let renewed = entry.metadata().ok()?.modified().ok()?;
        // The time lies in the future if the clock has been set back.
        let age = renewed.elapsed().unwrap_or_else(|ahead| ahead.duration());
        if age > DELETE_AFTER {
            let _ = fs::remove_file(entry.path());
        }
        (age <= EXPIRY).then_some(hold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_hold_counts_until_it_ends_or_expires() {
        let folder = tempfile::tempdir().unwrap();
        let reservations = GpuReservations::new(folder.path().to_owned());
        let gpus = [Gpu::fake(0, "GPU-a"), Gpu::fake(1, "GPU-b")];
        let mut first = GpuHolds::new(&reservations);
        let mut second = GpuHolds::new(&reservations);
        first.renew(1, &gpus[..1]);
        second.renew(1, &gpus);
        first.renew(1, &gpus[..1]);
        assert_eq!(first.held_by_others(&gpus), [false, true]);
        assert_eq!(second.held_by_others(&gpus), [true, false]);

        // The first sweep's next job queues behind the second sweep.
        first.renew(2, &gpus[..1]);
        assert_eq!(first.held_by_others(&gpus), [true, true]);

        for file in second.files.values() {
            file.set_modified(SystemTime::now() - 2 * EXPIRY).unwrap();
        }
        assert_eq!(first.held_by_others(&gpus), [false, false]);
        drop((first, second));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
