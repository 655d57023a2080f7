//! Hashes input files, with a cache of the digests of large ones.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::digest::Encoder;
use crate::{Digest, InputError};

/// Smaller files are hashed every time, which is about as quick as a look-up in the cache.
const MIN_CACHED_BYTES: u64 = 1 << 20;
/// A newer file could be written again within one tick of a coarse file system clock, so its digest
/// is not cached.
const MIN_CACHED_AGE: Duration = Duration::from_secs(2);

/// The local folders and options with which a plan is made or its inputs are checked.
#[derive(Clone, Debug)]
pub struct PlanContext {
    /// The store, which need not exist yet. A command's folder is named relative to the store.
    pub store: PathBuf,
    /// The folder that caches the digests of large files. It is created when first needed.
    pub digests: PathBuf,
    /// Whether to write nothing and download nothing.
    pub dry_run: bool,
}

impl PlanContext {
    /// The digest of a file's content.
    pub(crate) fn file_digest(&self, path: &Path) -> Result<Digest, InputError> {
        self.cached_digest(path)
            .map_err(|cause| InputError::Unreadable {
                path: path.into(),
                cause,
            })
    }

    /// The digests of files, by their names relative to `folder`.
    pub(crate) fn file_digests(
        &self,
        folder: &Path,
        files: &BTreeSet<PathBuf>,
    ) -> Result<BTreeMap<String, Digest>, InputError> {
        let entry = |path: &PathBuf| {
            let name = path.strip_prefix(folder).unwrap_or(path);
            Ok((name_as_text(name), self.file_digest(path)?))
        };
        files.iter().map(entry).collect()
    }

    /// The file's digest, from the cache if possible. Only large files not changed lately are cached.
    fn cached_digest(&self, path: &Path) -> io::Result<Digest> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let is_large = metadata.len() >= MIN_CACHED_BYTES;
        let key = cache_key(&metadata);
        let entry = self.digests.join(key.to_string());
        // A partly written entry does not parse, and is written again.
        if is_large
            && let Ok(text) = fs::read_to_string(&entry)
            && let Ok(digest) = text.parse()
        {
            return Ok(digest);
        }
        let is_recent = metadata
            .modified()?
            .elapsed()
            .is_ok_and(|age| age <= MIN_CACHED_AGE);
        let digest = Digest::from(blake3::Hasher::new().update_reader(&file)?.finalize());
        if is_large && !is_recent && !self.dry_run && cache_key(&file.metadata()?) == key {
            // The cache only saves time, so a full or read-only disk is no reason to fail.
            let _ = fs::create_dir_all(&self.digests)
                .and_then(|()| fs::write(entry, digest.to_string()));
        }
        Ok(digest)
    }
}

/// A digest of the metadata that changes when a file is written. The change time catches a copy
/// that preserves the modification time.
fn cache_key(file: &Metadata) -> Digest {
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

/// A file's name as text. Each byte that is not UTF-8 becomes U+FFFD and its two hexadecimal digits,
/// so that names in another encoding stay distinct.
fn name_as_text(name: &Path) -> String {
    let mut text = String::new();
    for chunk in name.as_os_str().as_encoded_bytes().utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            text.push_str(&format!("\u{fffd}{byte:02x}"));
        }
    }
    text
}
