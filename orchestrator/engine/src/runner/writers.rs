//! Lets a program's background processes finish the files that they are writing when it exits.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use launch::{ProcessTag, SupervisedJob};

use super::RunnerRequest;
use super::channel::ControlChannel;

/// The wait ends once no open file has grown for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The wait ends after this long in any case. A logger such as `nvidia-smi -l` never stops writing.
const MAX_WAIT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Waits as long as processes with `tag` keep writing to files below `folders`. Returns the files
/// that are still open for writing when the wait ends.
pub fn wait_for_writers(
    job: &mut SupervisedJob,
    tag: ProcessTag,
    folders: &[PathBuf],
    channel: &mut ControlChannel,
) -> io::Result<Vec<PathBuf>> {
    let started = Instant::now();
    let mut last_sizes = Vec::new();
    let mut last_growth = started;
    while job.has_processes()? {
        // The kernel reports open files by their canonical paths.
        let folders = Vec::from_iter(folders.iter().flat_map(|folder| folder.canonicalize()));
        let mut files = tag.files_open_for_writing()?;
        files.retain(|file| folders.iter().any(|folder| file.starts_with(folder)));
        let sizes = Vec::from_iter(files.iter().map(|file| Some(file.metadata().ok()?.len())));
        if sizes != last_sizes {
            last_sizes = sizes;
            last_growth = Instant::now();
        }
        if files.is_empty() || last_growth.elapsed() > IDLE_TIMEOUT || started.elapsed() > MAX_WAIT
        {
            return Ok(files);
        }
        if let Some(RunnerRequest::Stop { at_once: true }) = channel.recv(Some(POLL_INTERVAL))? {
            return Ok(files);
        }
    }
    Ok(Vec::new())
}
