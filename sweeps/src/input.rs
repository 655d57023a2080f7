//! Files that jobs read: pinned by content when planned, and checked again before use.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::digest::Encoder;
use crate::patterns::matching;
use crate::{Digest, Workload, command, paths};

/// Smaller files are hashed every time, which is about as quick as looking them up.
const LARGE_FILE: u64 = 1 << 20;
/// A file this new could be written again within one tick of a coarse file system clock.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// The machine on which a plan is made or checked.
#[derive(Clone, Debug)]
pub struct PlanContext {
    /// The store, which need not exist yet. A command's folder is named relative to it.
    pub store: PathBuf,
    /// The folder that remembers the digests of large files. It is made when first needed.
    pub digests: PathBuf,
    /// Write nothing and download nothing.
    pub dry_run: bool,
}

/// A file or a folder, with the content that it had when the sweep was planned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// What the workload calls it, to find it again on another host.
    pub name: String,
    /// Where it was when planned.
    pub path: PathBuf,
    pub content: Fingerprint,
}

/// How an input is pinned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fingerprint {
    File(Digest),
    /// The files of a folder that match some patterns, by relative name.
    Folder {
        patterns: Vec<String>,
        files: BTreeMap<String, Digest>,
    },
    /// A folder that never changes, such as one commit of a repository.
    Revision(String),
    /// A stand-in for what is not on this host.
    Absent,
}

/// Why an input cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("input changed: {} is not what it was when the sweep was planned", .0.display())]
    Changed(PathBuf),
    #[error("input changed: {} is new since the sweep was planned", .0.display())]
    Added(PathBuf),
    #[error("input changed: {} is gone", .0.display())]
    Gone(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("`{pattern}` is not a valid pattern: {cause}")]
    Pattern {
        pattern: String,
        cause: glob::PatternError,
    },
}

impl Input {
    /// The digest that enters the ids of the jobs that read it. It holds no absolute path.
    pub fn digest(&self) -> Digest {
        match &self.content {
            Fingerprint::File(digest) => *digest,
            Fingerprint::Folder { files, .. } => Encoder::new("folder")
                // A program may read undeclared files beside it, so its folder is part of what it is.
                .text(command::folder_name(self).unwrap_or_default())
                .digests(files.iter().map(|(name, digest)| (name, *digest)))
                .finish(),
            Fingerprint::Revision(revision) => Encoder::new("revision").text(revision).finish(),
            Fingerprint::Absent => Encoder::new("absent").text(&self.name).finish(),
        }
    }

    /// Finds the pinned content on this host: where the workload would look now, or else where
    /// it was when planned.
    pub fn resolve(
        &self,
        workload: &dyn Workload,
        host: &PlanContext,
    ) -> Result<PathBuf, InputError> {
        let mut places = match command::folder_name(self) {
            Some(from_store) => vec![paths::real(&host.store.join(from_store))],
            None => workload.locate(self),
        };
        places.push(self.path.clone());
        let mut first_error = None;
        for place in places.iter().filter(|place| place.exists()) {
            match self.check_at(place, host) {
                Ok(()) => return Ok(paths::absolute(place)),
                Err(error) => first_error.get_or_insert(error),
            };
        }
        Err(first_error.unwrap_or_else(|| InputError::Gone(self.path.clone())))
    }

    /// Checks that `path` still holds the pinned content.
    pub fn check_at(&self, path: &Path, host: &PlanContext) -> Result<(), InputError> {
        match &self.content {
            _ if !path.exists() => Err(InputError::Gone(path.into())),
            Fingerprint::File(digest) if host.digest(path)? == *digest => Ok(()),
            Fingerprint::Revision(_) => Ok(()),
            Fingerprint::File(_) | Fingerprint::Absent => Err(InputError::Changed(path.into())),
            Fingerprint::Folder { patterns, files } => {
                let found = matching(path, patterns, &host.store)?.files;
                let mut now = host.digests_below(path, &found)?;
                for (name, digest) in files {
                    match now.remove(name) {
                        Some(found) if found == *digest => {}
                        Some(_) => return Err(InputError::Changed(path.join(name))),
                        None => return Err(InputError::Gone(path.join(name))),
                    }
                }
                let added = now.keys().next();
                added.map_or(Ok(()), |name| Err(InputError::Added(path.join(name))))
            }
        }
    }
}

impl PlanContext {
    /// The digest of a file's content.
    pub(crate) fn digest(&self, path: &Path) -> Result<Digest, InputError> {
        self.read_digest(path)
            .map_err(|cause| InputError::Unreadable {
                path: path.into(),
                cause,
            })
    }

    fn read_digest(&self, path: &Path) -> io::Result<Digest> {
        let file = File::open(path)?;
        let before = file.metadata()?;
        let large = before.len() >= LARGE_FILE;
        let memo = self.digests.join(stamp(&before).to_string());
        // A torn memo does not parse, and is written again.
        if large && let Some(known) = fs::read_to_string(&memo).ok().and_then(|t| t.parse().ok()) {
            return Ok(known);
        }
        let settled = before
            .modified()?
            .elapsed()
            .map_or(true, |age| age > SETTLING_TIME);
        let digest = Digest::from(blake3::Hasher::new().update_reader(&file)?.finalize());
        if large && settled && !self.dry_run && stamp(&file.metadata()?) == stamp(&before) {
            // The memo only saves time, so a full or read-only disk is no reason to fail.
            let _ = fs::create_dir_all(&self.digests)
                .and_then(|()| fs::write(memo, digest.to_string()));
        }
        Ok(digest)
    }

    /// The digests of files, by their names relative to `folder`.
    pub(crate) fn digests_below(
        &self,
        folder: &Path,
        files: &BTreeSet<PathBuf>,
    ) -> Result<BTreeMap<String, Digest>, InputError> {
        let entry = |path: &PathBuf| {
            let name = path.strip_prefix(folder).unwrap_or(path);
            Ok((name_as_text(name), self.digest(path)?))
        };
        files.iter().map(entry).collect()
    }
}

/// A file's name as text. Each byte that is not UTF-8 becomes U+FFFD and its two hexadecimal digits,
/// so that names in another encoding stay distinct.
fn name_as_text(name: &Path) -> String {
    let mut text = String::new();
    for chunk in name.as_os_str().as_encoded_bytes().utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(
            chunk
                .invalid()
                .iter()
                .map(|byte| format!("\u{fffd}{byte:02x}")),
        );
    }
    text
}

/// What changes when a file is written. The change time catches a copy that keeps the old
/// modification time.
fn stamp(file: &Metadata) -> Digest {
    let mut encoder = Encoder::new("stamp");
    encoder.number(file.len()).number(file.ino());
    for time in [
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
    ] {
        encoder.number(time.cast_unsigned());
    }
    encoder.finish()
}
