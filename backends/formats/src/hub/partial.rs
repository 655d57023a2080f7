//! An incomplete download, which stays on disk so that a later process can continue it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::client::Transfer;
use crate::backbone;
use crate::files::create_parent;
use crate::torch::StateDictFile;

/// The path of a file that is still being downloaded.
pub(super) struct PartialFile(pub PathBuf);

impl PartialFile {
    /// The number of bytes received so far.
    pub fn len(&self) -> u64 {
        self.0.metadata().map_or(0, |file| file.len())
    }

    /// Writes a transfer at its start offset. If the transfer breaks off, the bytes received so far
    /// are kept.
    pub fn receive(&self, transfer: Transfer) -> io::Result<()> {
        create_parent(&self.0)?;
        let mut file = File::options().create(true).append(true).open(&self.0)?;
        file.set_len(transfer.start)?;
        let copied = io::copy(&mut transfer.body.into_reader(), &mut file);
        file.sync_all()?;
        copied.map(drop)
    }

    /// Renames the file to `path` if its content matches that extension, and otherwise deletes it,
    /// so that a proxy's error page never enters the cache.
    pub fn finish(self, path: &Path) -> Result<()> {
        if let Err(error) = self.check(path) {
            fs::remove_file(&self.0)?;
            return Err(error);
        }
        create_parent(path)?;
        Ok(fs::rename(&self.0, path)?)
    }

    /// Checks that the download is a valid file of the kind that `path`'s extension names.
    fn check(&self, path: &Path) -> Result<()> {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("json") => serde_json::from_slice::<serde::de::IgnoredAny>(&fs::read(&self.0)?)
                .map(drop)
                .context("it is not JSON"),
            Some("pt") => StateDictFile::open(&self.0).map(drop),
            _ => backbone::check_weights(&self.0),
        }
    }
}
