//! Who has been promised which card's memory, among all sweeps of this machine.
//!
//! A card still reads empty for seconds after a launch, so the driver's figures cannot keep two
//! sweeps apart. A reservation is a file `UUID.MARK.BYTES` that its runner keeps locked.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::gpus::held_by;
use crate::{Gpu, ProcessTag};

/// A job that wants a whole card puts up with strangers in one part in this many of it, which
/// lets a desktop stay.
const TOLERATED_PART: u64 = 6;

/// Leftovers that take longer than this to die keep their card until a later reading.
const DYING_TIME: Duration = Duration::from_millis(200);

/// How much of a card a job asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryRequest {
    /// The card to itself.
    Whole,
    /// This many bytes, beside other jobs.
    Bytes(u64),
}

/// The state of a card in exclusive-process mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExclusiveMode {
    /// No process has a context on the card.
    Free,
    /// One process has, and any other would fail to start CUDA.
    Taken,
}

/// What a card carries at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUsage {
    /// The card's bytes, where the driver tells.
    pub memory: Option<u64>,
    /// The jobs of any sweep that have reserved it.
    pub jobs: u32,
    /// Whether one of them has it to itself.
    pub whole: bool,
    /// The bytes that those jobs were promised or, where that is more, use.
    pub promised: u64,
    /// The bytes that other processes use.
    pub foreign: u64,
    /// `None` unless the card takes one process at a time.
    #[serde(default)]
    pub exclusive: Option<ExclusiveMode>,
}

impl GpuUsage {
    /// Whether one more job can start without overfilling the card.
    pub fn admits(&self, share: MemoryRequest) -> bool {
        match (share, self.memory) {
            _ if self.whole || self.exclusive == Some(ExclusiveMode::Taken) => false,
            _ if self.exclusive.is_some() && self.jobs > 0 => false,
            (_, None) => self.jobs == 0,
            (MemoryRequest::Whole, Some(memory)) => {
                self.jobs == 0 && self.foreign <= memory / TOLERATED_PART
            }
            (MemoryRequest::Bytes(bytes), Some(memory)) => {
                bytes
                    <= memory
                        .saturating_sub(self.promised)
                        .saturating_sub(self.foreign)
            }
        }
    }

    /// Counts one more job.
    pub fn add(&mut self, share: MemoryRequest) {
        self.jobs += 1;
        match share {
            MemoryRequest::Whole => self.whole = true,
            MemoryRequest::Bytes(bytes) => self.promised = self.promised.saturating_add(bytes),
        }
    }
}

/// The folder of reservations, which every user and store of the machine shares.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuReservations {
    folder: PathBuf,
}

/// Memory promised to one attempt, until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation {
    files: Vec<(PathBuf, File)>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for (path, _) in &self.files {
            // A file that stays is unlocked, and the next reader clears it away.
            let _ = fs::remove_file(path);
        }
    }
}

/// A reservation's file, as another process sees it.
struct Entry {
    path: PathBuf,
    uuid: String,
    mark: ProcessTag,
    share: MemoryRequest,
}

impl Entry {
    fn parse(path: PathBuf) -> Option<Self> {
        let mut parts = path.file_name()?.to_str()?.rsplitn(3, '.');
        let share = match parts.next()? {
            "whole" => MemoryRequest::Whole,
            bytes => MemoryRequest::Bytes(bytes.parse().ok()?),
        };
        let (mark, uuid) = (parts.next()?.parse().ok()?, parts.next()?.to_owned());
        Some(Self {
            path,
            uuid,
            mark,
            share,
        })
    }

    /// Whether the reservation stands. What a killed runner left on the card is cleared here.
    fn stands(&self) -> io::Result<bool> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            opened => opened?,
        };
        match file.try_lock_shared() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(true),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // Another user's leftovers are not ours to kill. They count as foreign memory.
        if file.metadata()?.uid() == geteuid().as_raw() {
            if self.mark.kill_all(DYING_TIME).is_err() {
                return Ok(true);
            }
            let _ = fs::remove_file(&self.path);
        }
        Ok(false)
    }
}

impl GpuReservations {
    /// The ledger in `folder`, which is made when it is first needed.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// What each of `cards` carries now; `None` for one that does not answer.
    pub fn usage(&self, cards: &[Gpu]) -> io::Result<Vec<Option<GpuUsage>>> {
        let _guard = self.lock()?;
        self.read(cards)
    }

    /// Reserves `share` of every one of `cards`, or of none if one has no room.
    pub fn reserve(
        &self,
        cards: &[Gpu],
        share: MemoryRequest,
        mark: ProcessTag,
    ) -> io::Result<Option<Reservation>> {
        let mut reservation = Reservation::default();
        if cards.is_empty() {
            return Ok(Some(reservation));
        }
        let _guard = self.lock()?;
        if !self
            .read(cards)?
            .into_iter()
            .all(|load| load.is_some_and(|load| load.admits(share)))
        {
            return Ok(None);
        }
        let amount = match share {
            MemoryRequest::Whole => "whole".to_owned(),
            MemoryRequest::Bytes(bytes) => bytes.to_string(),
        };
        for card in cards {
            let path = self
                .folder
                .join(format!("{}.{mark}.{amount}", file_name(card)));
            let file = File::create_new(&path)?;
            // Other users must be able to test the lock, whatever our umask.
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.lock()?;
            reservation.files.push((path, file));
        }
        Ok(Some(reservation))
    }

    fn read(&self, cards: &[Gpu]) -> io::Result<Vec<Option<GpuUsage>>> {
        let mut standing = Vec::new();
        for file in fs::read_dir(&self.folder)? {
            if let Some(entry) = Entry::parse(file?.path())
                && cards.iter().any(|card| file_name(card) == entry.uuid)
                && entry.stands()?
            {
                standing.push(entry);
            }
        }
        Ok(cards.iter().map(|card| load(card, &standing)).collect())
    }

    /// Keeps everyone else out between reading the ledger and writing to it.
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
            // If another user made it at the same moment, they set this.
            let _ = fs::set_permissions(&self.folder, Permissions::from_mode(0o1777));
        }
        let folder = File::open(&self.folder)?;
        // The holder may have been suspended, and then waiting without end would hang us too.
        for _ in 0..500 {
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

/// Older drivers put slashes in a slice's UUID.
fn file_name(card: &Gpu) -> String {
    card.uuid.replace('/', "_")
}

fn load(card: &Gpu, standing: &[Entry]) -> Option<GpuUsage> {
    // Read in this order, memory taken in between counts twice and not never.
    let holders = card.holders();
    let foreign = card.used().ok()?;
    let mut load = GpuUsage {
        memory: card.memory,
        exclusive: card.exclusive(),
        foreign,
        ..GpuUsage::default()
    };
    let name = file_name(card);
    for entry in standing.iter().filter(|entry| entry.uuid == name) {
        let held = held_by(&holders, entry.mark);
        load.foreign = load.foreign.saturating_sub(held);
        load.add(match entry.share {
            MemoryRequest::Bytes(bytes) => MemoryRequest::Bytes(bytes.max(held)),
            MemoryRequest::Whole => MemoryRequest::Whole,
        });
    }
    Some(load)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_admits_only_what_fits() {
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
        let ledger = GpuReservations::new(folder.path().join("cards"));
        let cards = [Gpu {
            index: 0,
            uuid: "MIG-GPU-a/1/0".into(),
            name: "card".into(),
            capability: None,
            memory: None,
        }];
        let reserve = || {
            ledger
                .reserve(&cards, MemoryRequest::Whole, ProcessTag::random())
                .unwrap()
        };
        let first = reserve();
        assert!(first.is_some());
        assert!(reserve().is_none());
        drop(first);
        assert!(reserve().is_some());
    }
}
