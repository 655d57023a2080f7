//! Lets a program's background processes finish the files that they are writing when it exits.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use launch::{Mark, Supervised};

use super::RunnerRequest;
use super::channel::ControlChannel;

/// A process whose files have not grown for this long is taken to be idle.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// The longest wait, which a monitor that never ends costs its job.
const MAX_WAIT: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_millis(20);

/// Waits while processes with `mark` have files below `folders` open for writing, and those grow.
/// Returns the files that are still open then.
pub fn wait_for_writers(
    job: &mut Supervised,
    mark: Mark,
    folders: &[PathBuf],
    line: &mut ControlChannel,
) -> io::Result<Vec<PathBuf>> {
    let started = Instant::now();
    let (mut last_sizes, mut last_growth) = (Vec::new(), started);
    while job.has_processes()? {
        // The kernel names open files by their real paths.
        let folders = Vec::from_iter(folders.iter().flat_map(|folder| folder.canonicalize()));
        let mut files = mark.files_open_for_writing()?;
        files.retain(|file| folders.iter().any(|folder| file.starts_with(folder)));
        let sizes = Vec::from_iter(files.iter().map(|file| Some(file.metadata().ok()?.len())));
        if sizes != last_sizes {
            (last_sizes, last_growth) = (sizes, Instant::now());
        }
        if files.is_empty() || last_growth.elapsed() > IDLE_TIME || started.elapsed() > MAX_WAIT {
            return Ok(files);
        }
        if let Some(RunnerRequest::Stop { at_once: true }) = line.recv(Some(INTERVAL))? {
            return Ok(files);
        }
    }
    Ok(Vec::new())
}
