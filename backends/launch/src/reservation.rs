//! Reserves GPU memory for jobs, across all sweeps and users of this machine.
//!
//! A GPU still reads empty for seconds after a launch, so the driver's figures alone cannot keep two
//! sweeps from choosing it. A reservation is a file `UUID.TAG.BYTES` that its runner keeps locked.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{io, thread};

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::gpus::{held_by, query_gpus};
use crate::{Gpu, ProcessTag};

/// A job that needs a whole GPU starts if other processes use at most 1/N of the memory, so that a
/// desktop does not block it.
const FOREIGN_MEMORY_DIVISOR: u64 = 6;
/// How long a reading waits for the processes of a dead runner to exit once they are killed. If they
/// take longer, their reservation stands until a later reading.
const LEFTOVER_KILL_TIMEOUT: Duration = Duration::from_millis(200);
/// How long to wait for the folder's lock, whose holder may have been suspended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// How much of a GPU's memory a job asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryRequest {
    /// The whole GPU, with no other job on it.
    Whole,
    /// This many bytes, on a GPU that other jobs may share.
    Bytes(u64),
}

/// The state of a GPU in exclusive-process mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExclusiveMode {
    /// No process has a context on the GPU.
    Free,
    /// One process has a context, and any other would fail to initialize CUDA.
    Taken,
}

/// One reading of a GPU's memory and reservations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUsage {
    /// The GPU's bytes, if the driver reports them.
    pub memory: Option<u64>,
    /// The number of jobs, of any sweep, that have a reservation.
    pub jobs: u32,
    /// Whether a job has reserved the whole GPU.
    pub whole: bool,
    /// The bytes reserved. A job that uses more than it has reserved counts with what it uses.
    #[serde(rename = "promised")]
    pub reserved: u64,
    /// The bytes used by processes that have no reservation.
    pub foreign: u64,
    /// `None` unless the GPU is in exclusive-process mode.
    #[serde(default)]
    pub exclusive: Option<ExclusiveMode>,
    /// When the oldest reservation was made, in nanoseconds since the epoch.
    #[serde(skip)]
    pub oldest_reservation: Option<u64>,
    /// When the newest reservation was made, in nanoseconds since the epoch.
    #[serde(skip)]
    pub newest_reservation: Option<u64>,
    /// Whether another sweep is draining the GPU. The reader sets this from its [`crate::GpuHolds`].
    #[serde(skip)]
    pub held_for_other_sweep: bool,
}

impl GpuUsage {
    /// Whether one more job can start without overfilling the GPU.
    pub fn admits(&self, request: MemoryRequest) -> bool {
        match (request, self.memory) {
            _ if self.whole || self.exclusive == Some(ExclusiveMode::Taken) => false,
            _ if self.exclusive.is_some() && self.jobs > 0 => false,
            (_, None) => self.jobs == 0,
            (MemoryRequest::Whole, Some(memory)) => {
                self.jobs == 0 && self.foreign <= memory / FOREIGN_MEMORY_DIVISOR
            }
            (MemoryRequest::Bytes(bytes), Some(memory)) => {
                bytes
                    <= memory
                        .saturating_sub(self.reserved)
                        .saturating_sub(self.foreign)
            }
        }
    }

    /// The same GPU with no reservations.
    pub fn without_jobs(&self) -> Self {
        Self {
            memory: self.memory,
            foreign: self.foreign,
            exclusive: self.exclusive,
            ..Self::default()
        }
    }

    /// Counts one more reservation.
    pub fn add(&mut self, request: MemoryRequest) {
        self.jobs += 1;
        match request {
            MemoryRequest::Whole => self.whole = true,
            MemoryRequest::Bytes(bytes) => self.reserved = self.reserved.saturating_add(bytes),
        }
    }
}

/// The folder of reservations, which every user and store of the machine shares.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuReservations {
    folder: PathBuf,
}

/// The GPU memory reserved for one attempt. Dropping this releases it.
#[derive(Debug, Default)]
pub struct Reservation {
    files: Vec<(PathBuf, File)>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for (path, _) in &self.files {
            // If this fails, the next reader finds the file unlocked and deletes it.
            let _ = fs::remove_file(path);
        }
    }
}

/// A reservation, as read from its file's name.
struct ReservationFile {
    path: PathBuf,
    uuid: String,
    tag: ProcessTag,
    request: MemoryRequest,
    /// In nanoseconds since the epoch.
    created: u64,
}

impl ReservationFile {
    fn parse(path: PathBuf) -> Option<Self> {
        let mut parts = path.file_name()?.to_str()?.rsplitn(3, '.');
        let request = match parts.next()? {
            "whole" => MemoryRequest::Whole,
            bytes => MemoryRequest::Bytes(bytes.parse().ok()?),
        };
        let tag = parts.next()?.parse().ok()?;
        let uuid = parts.next()?.to_owned();
        let modified = path.metadata().and_then(|metadata| metadata.modified());
        let created = modified
            .ok()
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Some(Self {
            created: created.unwrap_or_default().as_nanos() as u64,
            path,
            uuid,
            tag,
            request,
        })
    }

    /// Whether the reservation is still in force. If its runner has died, this kills the job's
    /// remaining processes and deletes the file.
    fn is_live(&self) -> io::Result<bool> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            opened => opened?,
        };
        match file.try_lock_shared() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(true),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // Another user's processes cannot be killed, and their memory counts as foreign.
        if file.metadata()?.uid() == geteuid().as_raw() {
            if self.tag.kill_all(LEFTOVER_KILL_TIMEOUT).is_err() {
                return Ok(true);
            }
            let _ = fs::remove_file(&self.path);
        }
        Ok(false)
    }
}

impl GpuReservations {
    /// The reservations in `folder`, which is created when it is first needed.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Reads the usage of each of `gpus`, with `None` for a GPU that does not answer.
    ///
    /// This calls NVML, and fails with [`io::ErrorKind::WouldBlock`] if the folder stays locked.
    pub fn usage(&self, gpus: &[Gpu]) -> io::Result<Vec<Option<GpuUsage>>> {
        Ok(self.lock_and_read(gpus)?.1)
    }

    /// Reserves `request` on every one of `gpus`. Returns `None` if one of them has no room.
    pub fn reserve(
        &self,
        gpus: &[Gpu],
        request: MemoryRequest,
        tag: ProcessTag,
    ) -> io::Result<Option<Reservation>> {
        let mut reservation = Reservation::default();
        if gpus.is_empty() {
            return Ok(Some(reservation));
        }
        let (_guard, usages) = self.lock_and_read(gpus)?;
        if !usages
            .into_iter()
            .all(|usage| usage.is_some_and(|usage| usage.admits(request)))
        {
            return Ok(None);
        }
        let amount = match request {
            MemoryRequest::Whole => "whole".to_owned(),
            MemoryRequest::Bytes(bytes) => bytes.to_string(),
        };
        for gpu in gpus {
            let path = self
                .folder
                .join(format!("{}.{tag}.{amount}", gpu.file_name()));
            let file = File::create_new(&path)?;
            // Other users must be able to test the lock, whatever the umask is.
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.lock()?;
            reservation.files.push((path, file));
        }
        Ok(Some(reservation))
    }

    /// Returns the folder's lock and the usage of `gpus`. NVML is called before the lock is taken,
    /// so that a GPU that hangs does not block the other sweeps.
    fn lock_and_read(&self, gpus: &[Gpu]) -> io::Result<(File, Vec<Option<GpuUsage>>)> {
        let measurements = query_gpus(gpus, measure);
        let guard = self.lock()?;
        let mut live = Vec::new();
        for file in fs::read_dir(&self.folder)? {
            if let Some(entry) = ReservationFile::parse(file?.path())
                && gpus.iter().any(|gpu| gpu.file_name() == entry.uuid)
                && entry.is_live()?
            {
                live.push(entry);
            }
        }
        let usages = gpus.iter().zip(measurements);
        let usages = usages.map(|(gpu, measured)| Some(add_reservations(gpu, measured??, &live)));
        Ok((guard, usages.collect()))
    }

    /// Locks the folder, so that no other process reserves between a reading and a reservation.
    fn lock(&self) -> io::Result<File> {
        self.lock_folder().map_err(|error| {
            let folder = self.folder.display();
            io::Error::new(
                error.kind(),
                format!("cannot use the GPU locks in {folder}: {error}"),
            )
        })
    }

    fn lock_folder(&self) -> io::Result<File> {
        if !self.folder.exists() {
            fs::create_dir_all(&self.folder)?;
            // This fails if another user has just created the folder, and that user's orch sets it.
            let _ = fs::set_permissions(&self.folder, Permissions::from_mode(0o1777));
        }
        let folder = File::open(&self.folder)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while Instant::now() < deadline {
            match folder.try_lock() {
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(2)),
                locked => return Ok(locked.map(|()| folder)?),
            }
        }
        Err(io::Error::new(
            io::ErrorKind::WouldBlock,
            "another process keeps it locked",
        ))
    }
}

/// NVML's figures for a GPU: its usage with all memory counted as foreign, and its tagged processes.
type Measurement = (GpuUsage, Vec<(ProcessTag, u64)>);

/// Asks NVML about a GPU. `None` if the GPU is lost.
fn measure(gpu: &Gpu) -> Option<Measurement> {
    // In this order, memory allocated between the two calls is counted as foreign, and not missed.
    let processes = gpu.tagged_processes();
    let usage = GpuUsage {
        foreign: gpu.used_memory().ok()?,
        memory: gpu.memory,
        exclusive: gpu.exclusive_mode(),
        ..GpuUsage::default()
    };
    Some((usage, processes))
}

/// Combines NVML's figures for a GPU with its reservations.
fn add_reservations(gpu: &Gpu, measured: Measurement, live: &[ReservationFile]) -> GpuUsage {
    let (mut usage, processes) = measured;
    let name = gpu.file_name();
    let entries = live.iter().filter(|entry| entry.uuid == name);
    usage.oldest_reservation = entries.clone().map(|entry| entry.created).min();
    usage.newest_reservation = entries.clone().map(|entry| entry.created).max();
    for entry in entries {
        let held = held_by(&processes, entry.tag);
        usage.foreign = usage.foreign.saturating_sub(held);
        usage.add(match entry.request {
            MemoryRequest::Bytes(bytes) => MemoryRequest::Bytes(bytes.max(held)),
            MemoryRequest::Whole => MemoryRequest::Whole,
        });
    }
    usage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_admits_only_what_fits() {
        let empty = GpuUsage {
            memory: Some(24),
            ..GpuUsage::default()
        };
        let desktop = GpuUsage {
            foreign: 2,
            ..empty
        };
        assert!(desktop.admits(MemoryRequest::Whole));
        assert!(
            !GpuUsage {
                foreign: 12,
                ..empty
            }
            .admits(MemoryRequest::Whole)
        );

        let mut shared = desktop;
        shared.add(MemoryRequest::Bytes(12));
        assert!(shared.admits(MemoryRequest::Bytes(10)));
        assert!(!shared.admits(MemoryRequest::Bytes(11)));
        assert!(!shared.admits(MemoryRequest::Whole));

        let mut taken = empty;
        taken.add(MemoryRequest::Whole);
        assert!(!taken.admits(MemoryRequest::Bytes(1)));
    }

    #[test]
    fn a_reservation_holds_until_it_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let reservations = GpuReservations::new(folder.path().join("gpus"));
        let gpus = [Gpu::fake(0, "MIG-GPU-a/1/0")];
        let reserve = || {
            reservations
                .reserve(&gpus, MemoryRequest::Whole, ProcessTag::random())
                .unwrap()
        };
        let first = reserve();
        assert!(first.is_some());
        assert!(reserve().is_none());
        drop(first);
        assert!(reserve().is_some());
    }
}
