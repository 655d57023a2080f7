//! A finished job's output: written to the disk, and checked before orch reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use sweeps::Digest;

use crate::files::{self, if_present};
use crate::{AttemptFolder, IoContext, JobFolder, StoreError, Success, read_json};

/// Up to this many files and folders are synced one by one. For more, syncing the whole file
/// system once is quicker, although that also waits for what other programs have written.
const MAX_SEPARATE_SYNCS: usize = 16;
/// A file of this size is hashed again only if its modification or change time is not the recorded one.
const LARGE_FILE: u64 = 16 << 20;
/// File names are bytes. These are percent-encoded in a checksum file, as is all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The files that this process has found intact. Hundreds of runs may read one large corpus.
static VERIFIED: Mutex<BTreeSet<(PathBuf, Stamp, Digest)>> = Mutex::new(BTreeSet::new());

/// A file's size, and its modification and change times in seconds and nanoseconds.
type Stamp = (u64, [i64; 4]);

#[derive(Serialize, Deserialize)]
struct Checksum {
    digest: Digest,
    stamp: Stamp,
}

/// By the file's encoded path below the output folder.
type Checksums = BTreeMap<String, Checksum>;

fn stamp(file: &File) -> io::Result<Stamp> {
    let found = file.metadata()?;
    let times = [
        found.mtime(),
        found.mtime_nsec(),
        found.ctime(),
        found.ctime_nsec(),
    ];
    Ok((found.len(), times))
}

fn digest(file: &File) -> io::Result<Digest> {
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().into())
}

fn encode(name: &Path) -> String {
    percent_encode(name.as_os_str().as_bytes(), ESCAPED).to_string()
}

fn checksum_file(files: &AttemptFolder) -> PathBuf {
    files.out().with_extension("checksums")
}

/// Records the checksum of each file of an attempt's output, and returns once the disk has all of
/// it. Links are not followed. What this user may not read is synced, and has no checksum.
pub(crate) fn seal(files: &AttemptFolder) -> Result<(), StoreError> {
    let out = files.out();
    let (mut checksums, mut paths, mut all_readable) = (Checksums::new(), Vec::new(), true);
    let mut is_empty = true;
    for entry in files::walk(out) {
        let Ok(entry) = entry else {
            all_readable = false;
            continue;
        };
        is_empty &= entry.depth() == 0 && entry.file_type().is_dir();
        if entry.file_type().is_file() {
            let file = match File::open(entry.path()) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    all_readable = false;
                    continue;
                }
                opened => opened.io_context("read", entry.path())?,
            };
            let checksum = Checksum {
                stamp: stamp(&file).io_context("read", entry.path())?,
                digest: digest(&file).io_context("read", entry.path())?,
            };
            let name = entry.path().strip_prefix(out).unwrap_or(entry.path());
            checksums.insert(encode(name), checksum);
        } else if !entry.file_type().is_dir() {
            continue;
        }
        paths.push(entry.into_path());
    }
    if !all_readable || paths.len() > MAX_SEPARATE_SYNCS {
        let job = out.parent().unwrap_or(out);
        let synced = File::open(job).and_then(|job| Ok(nix::unistd::syncfs(job)?));
        synced.io_context("sync", job)?;
    } else if !is_empty {
        paths.iter().try_for_each(|path| files::sync(path))?;
    }
    let path = checksum_file(files);
    if checksums.is_empty() {
        return Ok(());
    }
    files::save(&path, &files::json(&checksums, &path)?)
}

impl JobFolder {
    /// The job's verified output folder, or `None` if the job has not succeeded.
    pub fn finished_output(&self) -> Result<Option<PathBuf>, StoreError> {
        self.success()?
            .map(|success| self.verified_output(&success))
            .transpose()
    }

    /// One verified file of the job's output, or `None` if the job has not succeeded.
    pub fn finished_file(&self, name: &str) -> Result<Option<PathBuf>, StoreError> {
        self.success()?
            .map(|success| self.verified_file(&success, name))
            .transpose()
    }

    /// The output folder of the job's result, once all its files have been found intact.
    pub fn verified_output(&self, success: &Success) -> Result<PathBuf, StoreError> {
        let files = self.attempt(success.attempt);
        for (name, checksum) in checksums(&files)? {
            let name = Vec::from_iter(percent_decode_str(&name));
            let name = Path::new(OsStr::from_bytes(&name));
            if name.as_os_str().is_empty() {
                // The program has put a file in the folder's place.
                self.verify(files.out(), &checksum)?;
            } else {
                self.verify(&files.out().join(name), &checksum)?;
            }
        }
        Ok(files.out().to_owned())
    }

    /// One file of the job's result, once it has been found intact.
    pub fn verified_file(&self, success: &Success, name: &str) -> Result<PathBuf, StoreError> {
        let files = self.attempt(success.attempt);
        let path = files.out().join(name);
        if let Some(checksum) = checksums(&files)?.get(&encode(name.as_ref())) {
            self.verify(&path, checksum)?;
        }
        Ok(path)
    }

    fn verify(&self, path: &Path, checksum: &Checksum) -> Result<(), StoreError> {
        let damaged = |what| StoreError::DamagedOutput {
            path: path.into(),
            what,
            job: self.path.clone(),
        };
        let file = if_present(File::open(path)).io_context("read", path)?;
        let file = file.ok_or_else(|| damaged("has been deleted"))?;
        let stamp = stamp(&file).io_context("read", path)?;
        let key = (path.to_owned(), stamp, checksum.digest);
        let verified = || VERIFIED.lock().unwrap_or_else(PoisonError::into_inner);
        if stamp.0 >= LARGE_FILE && stamp == checksum.stamp || verified().contains(&key) {
            return Ok(());
        }
        if digest(&file).io_context("read", path)? != checksum.digest {
            return Err(damaged("has been damaged or changed"));
        }
        verified().insert(key);
        Ok(())
    }
}

/// Empty for an empty output, and for a result from before checksums were recorded.
fn checksums(files: &AttemptFolder) -> Result<Checksums, StoreError> {
    Ok(read_json(&checksum_file(files))?.unwrap_or_default())
}
