//! What an attempt of a user's program inherits from the attempts before it.
//!
//! An attempt that continues works in the output folder of the one before it. Nothing is copied or
//! moved when it starts, so a kill cannot lose a file, and a path that a checkpoint holds stays
//! right. The folder gets the name of the attempt that succeeds.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::files::{self, if_present, modified_since};
use crate::metrics::parse_line;
use crate::{AttemptFolder, IoContext, JobFolder, JobLock, StartMode, StoreError};

impl JobFolder {
    fn started_fresh(&self, number: u32) -> Result<bool, StoreError> {
        let record = self.read_attempt(number)?;
        Ok(record.is_some_and(|attempt| attempt.start == Some(StartMode::Fresh)))
    }

    /// The last attempt up to `last` that is known to have inherited nothing, or else the first.
    pub(crate) fn last_fresh_start(&self, last: u32) -> Result<u32, StoreError> {
        for number in (2..=last).rev() {
            if self.started_fresh(number)? {
                return Ok(number);
            }
        }
        Ok(1)
    }

    /// The output folder that attempt `number` works in, or would continue in.
    pub fn current_output(&self, number: u32) -> Result<Option<PathBuf>, StoreError> {
        for number in (1..=number).rev() {
            let files = self.attempt(number);
            if files.out().symlink_metadata().is_ok() || self.started_fresh(number)? {
                return Ok(Some(files.out().to_owned()));
            }
        }
        Ok(None)
    }

    /// Whether the job has saved anything to continue from. An unreadable folder may hold something.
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

/// The file whose presence says that an output folder must not be continued.
fn discard_marker(out: &Path) -> PathBuf {
    out.with_extension("discarded")
}

impl JobLock {
    /// How attempt `number` of a user's program starts.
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

    /// Makes the next attempt start afresh, since what `files` and the checkpoints hold is wrong.
    pub fn discard_progress(&self, files: &AttemptFolder) -> Result<(), StoreError> {
        files::save(&discard_marker(files.out()), &[])?;
        self.discard_checkpoints()
    }

    /// Writes the metrics file of attempt `number`, which continues: whole, or not at all.
    pub(crate) fn inherit_metrics(&self, number: u32) -> Result<(), StoreError> {
        let path = self.folder.attempt(number).metrics();
        let earlier = self.folder.inherited_metrics(number)?;
        // After a power cut, the number of an attempt that left no record is given out again.
        if path.exists() {
            return Ok(());
        }
        files::save_with(&path, |file| match &earlier {
            Some(earlier) => copy_lines(File::open(earlier)?, file),
            None => Ok(()),
        })
    }

    /// Gives the output folder the name of attempt `number`, which has succeeded.
    pub(crate) fn rename_output(&self, number: u32) -> Result<(), StoreError> {
        let own = self.folder.attempt(number).out().to_owned();
        let Some(old) = self
            .folder
            .current_output(number)?
            .filter(|old| *old != own)
        else {
            return Ok(());
        };
        if_present(fs::rename(&old, &own)).io_context("rename", &old)?;
        // The link only serves files that hold the old path, so a file system may refuse it.
        let _ = symlink(files::name_of(&own), &old);
        Ok(())
    }
}

/// Copies every line, but for a last one that was cut off: the next row must not be appended to it.
fn copy_lines(from: File, to: &mut File) -> io::Result<()> {
    let (mut from, mut to) = (BufReader::new(from), BufWriter::new(to));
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
