//! How an attempt of a user's program resumes from the attempts before it.
//!
//! A resuming attempt works in the previous attempt's output folder. No output is copied or moved
//! at the start, so a kill cannot lose a file, and paths stored in a checkpoint stay valid. When an
//! attempt succeeds, the folder is renamed after that attempt.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::files::{self, if_present, modified_since};
use crate::history::parse_line;
use crate::{AttemptFolder, IoContext, JobFolder, JobLock, StartMode, StoreError};

impl JobFolder {
    fn started_fresh(&self, number: u32) -> Result<bool, StoreError> {
        let record = self.read_attempt(number)?;
        Ok(record.is_some_and(|attempt| attempt.start == Some(StartMode::Fresh)))
    }

    /// The number of the latest attempt up to `last` that started from scratch, or 1 if no record
    /// says so.
    pub(crate) fn last_fresh_start(&self, last: u32) -> Result<u32, StoreError> {
        for number in (2..=last).rev() {
            if self.started_fresh(number)? {
                return Ok(number);
            }
        }
        Ok(1)
    }

    /// The output folder that attempt `number` works in, or would resume in.
    pub fn current_output(&self, number: u32) -> Result<Option<PathBuf>, StoreError> {
        for number in (1..=number).rev() {
            let files = self.attempt(number);
            if files.out().symlink_metadata().is_ok() || self.started_fresh(number)? {
                return Ok(Some(files.out().to_owned()));
            }
        }
        Ok(None)
    }

    /// Whether the job has saved a checkpoint. An unreadable checkpoint folder counts as non-empty.
    fn has_checkpoints(&self) -> bool {
        match if_present(fs::read_dir(self.checkpoints())) {
            Ok(listing) => listing.is_some_and(|mut listing| listing.next().is_some()),
            Err(_) => true,
        }
    }

    /// The latest metrics file that attempt `number` can inherit.
    fn inherited_metrics(&self, number: u32) -> Result<Option<PathBuf>, StoreError> {
        let attempts = (self.last_fresh_start(number)?..number).rev();
        let mut paths = attempts.map(|number| self.attempt(number).metrics());
        Ok(paths.find(|path| path.exists()))
    }
}

/// The marker file that forbids resuming in the output folder `out`.
fn discard_marker(out: &Path) -> PathBuf {
    out.with_extension("discarded")
}

impl JobLock {
    /// Decides whether attempt `number` of a user's program resumes or starts from scratch.
    pub fn start_mode(&self, number: u32, resumable: bool) -> Result<StartMode, StoreError> {
        let folder = &self.folder;
        let has_checkpoints = folder.has_checkpoints();
        match folder.current_output(number)? {
            Some(out) if discard_marker(&out).exists() => {
                self.discard_checkpoints()?;
                return Ok(StartMode::Fresh);
            }
            Some(_) if has_checkpoints || resumable => {}
            _ => return Ok(StartMode::Fresh),
        }
        let metrics = folder.inherited_metrics(number)?;
        let last_row = metrics.and_then(|path| path.metadata().ok()?.modified().ok());
        let saved_last = last_row.is_some_and(|time| modified_since(&folder.checkpoints(), time));
        Ok(StartMode::Continued { saved_last })
    }

    /// Makes the next attempt start from scratch, because the output in `files` and the checkpoints
    /// are invalid.
    pub fn discard_progress(&self, files: &AttemptFolder) -> Result<(), StoreError> {
        files::save(&discard_marker(files.out()), &[])?;
        self.discard_checkpoints()
    }

    /// Atomically creates the metrics file of the resuming attempt `number`, as a copy of the
    /// previous one.
    pub(super) fn inherit_metrics(&self, number: u32) -> Result<(), StoreError> {
        let path = self.folder.attempt(number).metrics();
        let earlier = self.folder.inherited_metrics(number)?;
        // A power cut can lose an attempt's record, so that its number is reused and its metrics
        // file already exists.
        if path.exists() {
            return Ok(());
        }
        atomic_file::write(&path, |file| match &earlier {
            Some(earlier) => copy_lines(File::open(earlier)?, file),
            None => Ok(()),
        })
        .io_context("write", &path)
    }

    /// Renames the output folder after attempt `number`, which has succeeded.
    pub(super) fn rename_output(&self, number: u32) -> Result<(), StoreError> {
        let new = self.folder.attempt(number).out().to_owned();
        let Some(old) = self
            .folder
            .current_output(number)?
            .filter(|old| *old != new)
        else {
            return Ok(());
        };
        if_present(fs::rename(&old, &new)).io_context("rename", &old)?;
        // The link keeps the old path valid for files that mention it. It is optional, since some
        // file systems have no links.
        let _ = symlink(files::file_name(&new), &old);
        Ok(())
    }
}

/// Copies a metrics file, leaving out a truncated last line so that the next row is not appended to
/// that line.
fn copy_lines(from: File, to: &mut File) -> io::Result<()> {
    let mut from = BufReader::new(from);
    let mut to = BufWriter::new(to);
    let mut line = Vec::new();
    while from.read_until(b'\n', &mut line)? > 0 {
        if line.ends_with(b"\n") {
            to.write_all(&line)?;
        } else if parse_line(&line).is_some() {
            to.write_all(&line)?;
            to.write_all(b"\n")?;
        }
        line.clear();
    }
    to.flush()
}
