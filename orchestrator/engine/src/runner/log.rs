//! The job's log, which also receives the runner's own stderr during an attempt.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};

use nix::unistd::dup2_stderr;
use store::{AttemptFolder, IoContext};

/// An attempt's open log. Until it is dropped, the runner's stderr is redirected to it, so that the
/// runner's `tracing` events, panic messages and aborts appear in `orch logs`.
pub struct JobLog {
    file: File,
    original_stderr: OwnedFd,
}

impl JobLog {
    /// Opens the log for appending, and redirects stderr to it.
    pub fn open(files: &AttemptFolder) -> anyhow::Result<Self> {
        let path = files.log();
        let file = File::options().create(true).append(true).open(&path);
        let file = file.io_context("create", &path)?;
        let original_stderr = io::stderr().as_fd().try_clone_to_owned()?;
        dup2_stderr(&file)?;
        Ok(Self {
            file,
            original_stderr,
        })
    }

    /// Sends the stdout and stderr of `command` to the log, and gives it no stdin.
    pub fn attach(&self, command: &mut Command) -> io::Result<()> {
        command
            .stdin(Stdio::null())
            .stdout(self.file.try_clone()?)
            .stderr(self.file.try_clone()?);
        Ok(())
    }

    /// Appends an error of the runner itself. The write may fail, as the error may be a full disk.
    pub fn write_runner_error(&self, message: &str) {
        let _ = writeln!(&self.file, "orch runner: error: {message}");
    }
}

impl Drop for JobLog {
    fn drop(&mut self) {
        let _ = dup2_stderr(&self.original_stderr);
    }
}
