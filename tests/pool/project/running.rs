//! A child process whose output goes to files.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;

use super::eventually;

/// A process that a test has started.
pub struct Running {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

/// The exit status and output of a process that has ended.
pub struct Output {
    /// `None` if a signal killed the process.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    /// Starts `command`. Its output goes to `stem` with the extensions `stdout` and `stderr`.
    pub(super) fn spawn(command: &mut Command, stem: &Path) -> Self {
        let stdout = stem.with_extension("stdout");
        let stderr = stem.with_extension("stderr");
        command
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        // Under `nohup`, the child would otherwise inherit an ignored SIGHUP.
        let reset_sighup = || {
            // SAFETY: the default disposition installs no handler.
            unsafe { signal(Signal::SIGHUP, SigHandler::SigDfl) }?;
            Ok(())
        };
        // SAFETY: `signal` may be called between fork and exec.
        unsafe { command.pre_exec(reset_sighup) };
        Self {
            child: command.spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits until the process has printed `text` on stdout or stderr.
    #[track_caller]
    pub fn await_text(&self, text: &str) {
        let has = |path| fs::read_to_string(path).is_ok_and(|printed| printed.contains(text));
        eventually(&format!("the process prints `{text}`"), || {
            has(&self.stdout) || has(&self.stderr)
        });
    }

    /// Waits for the process to end.
    #[track_caller]
    pub fn end(mut self) -> Output {
        eventually("the process ends", || self.has_ended());
        Output {
            status: self.child.wait().unwrap().code(),
            stdout: fs::read_to_string(&self.stdout).unwrap(),
            stderr: fs::read_to_string(&self.stderr).unwrap(),
        }
    }

    /// Waits for the process to end, and asserts its exit status.
    #[track_caller]
    pub fn ends_with(self, status: i32) -> Output {
        let output = self.end();
        assert_eq!(
            output.status,
            Some(status),
            "{}{}",
            output.stderr,
            output.stdout
        );
        output
    }

    /// Kills the process with SIGKILL, and waits for it.
    pub fn kill(mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
