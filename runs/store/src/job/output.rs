//! A finished job's output: checksummed and synced when the job commits, and verified before orch
//! reads it.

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
/// A file of at least this size is hashed again only if its [`FileStamp`] has changed.
const LARGE_FILE_BYTES: u64 = 16 << 20;
/// The ASCII bytes of a file name that are percent-encoded in a checksum file. Non-ASCII bytes
/// always are.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The files that this process has already verified, since hundreds of runs may read one large
/// file.
static VERIFIED: Mutex<BTreeSet<(PathBuf, FileStamp, Digest)>> = Mutex::new(BTreeSet::new());

/// A file's size, and its modification and change times in seconds and nanoseconds.
type FileStamp = (u64, [i64; 4]);

/// The digest and the stamp of an output file when its job finished.
#[derive(Serialize, Deserialize)]
struct Checksum {
    digest: Digest,
    stamp: FileStamp,
}

/// The checksums of an output folder, by each file's percent-encoded relative path.
type Checksums = BTreeMap<String, Checksum>;

/// The file's size and its modification and change times, which reveal a later write.
fn stamp(file: &File) -> io::Result<FileStamp> {
    let metadata = file.metadata()?;
    let times = [
        metadata.mtime(),
        metadata.mtime_nsec(),
        metadata.ctime(),
        metadata.ctime_nsec(),
    ];
    Ok((metadata.len(), times))
}

fn digest(file: &File) -> io::Result<Digest> {
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().into())
}

fn encode_name(name: &Path) -> String {
    percent_encode(name.as_os_str().as_bytes(), ESCAPED).to_string()
}

fn checksum_file(files: &AttemptFolder) -> PathBuf {
    files.out().with_extension("checksums")
}

/// Records the checksum of each file of an attempt's output, and syncs the output to disk. Links
/// are not followed. Files that this user cannot read are synced, but get no checksum.
pub(super) fn checksum_and_sync(files: &AttemptFolder) -> Result<(), StoreError> {
    let out = files.out();
    let mut checksums = Checksums::new();
    let mut paths = Vec::new();
    let mut all_readable = true;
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
            checksums.insert(encode_name(name), checksum);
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
        for path in &paths {
            files::sync(path)?;
        }
    }
    if checksums.is_empty() {
        return Ok(());
    }
    files::save_json(&checksum_file(files), &checksums)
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

    /// Returns the output folder of the job's result, after verifying the checksums of all its
    /// files.
    pub fn verified_output(&self, success: &Success) -> Result<PathBuf, StoreError> {
        let files = self.attempt(success.attempt);
        for (name, checksum) in read_checksums(&files)? {
            let name = Vec::from_iter(percent_decode_str(&name));
            let name = Path::new(OsStr::from_bytes(&name));
            if name.as_os_str().is_empty() {
                // The program has replaced its output folder with a file.
                self.verify(files.out(), &checksum)?;
            } else {
                self.verify(&files.out().join(name), &checksum)?;
            }
        }
        Ok(files.out().to_owned())
    }

    /// Returns the path of one output file of the job's result, after verifying its checksum.
    pub fn verified_file(&self, success: &Success, name: &str) -> Result<PathBuf, StoreError> {
        let files = self.attempt(success.attempt);
        let path = files.out().join(name);
        if let Some(checksum) = read_checksums(&files)?.get(&encode_name(name.as_ref())) {
            self.verify(&path, checksum)?;
        }
        Ok(path)
    }

    /// Checks a file against its checksum, unless it is untouched and either large or checked already.
    fn verify(&self, path: &Path, checksum: &Checksum) -> Result<(), StoreError> {
        let damaged = |change| StoreError::DamagedOutput {
            path: path.into(),
            change,
            job_folder: self.path.clone(),
        };
        let file = if_present(File::open(path)).io_context("read", path)?;
        let file = file.ok_or_else(|| damaged("has been deleted"))?;
        let stamp = stamp(&file).io_context("read", path)?;
        let key = (path.to_owned(), stamp, checksum.digest);
        let verified = || VERIFIED.lock().unwrap_or_else(PoisonError::into_inner);
        let (size, _) = stamp;
        let is_large_and_untouched = size >= LARGE_FILE_BYTES && stamp == checksum.stamp;
        if is_large_and_untouched || verified().contains(&key) {
            return Ok(());
        }
        if digest(&file).io_context("read", path)? != checksum.digest {
            return Err(damaged("has been damaged or changed"));
        }
        verified().insert(key);
        Ok(())
    }
}

/// Reads an attempt's checksums. There are none for an empty output, or for a result of release
/// 0.1.0.
fn read_checksums(files: &AttemptFolder) -> Result<Checksums, StoreError> {
    Ok(read_json(&checksum_file(files))?.unwrap_or_default())
}
