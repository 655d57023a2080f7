//! Runs one job at a time, and makes sure that all its processes end with it.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpid, getppid, setsid};

use crate::tag::{KILL_TIMEOUT, ProcessTag};
use crate::{process, slurm};

/// Why [`Supervisor::wait`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeReason {
    /// The supervisor itself was asked to stop, by SIGINT, SIGTERM or SIGHUP.
    Signalled,
    /// The input can be read.
    Input,
    /// The timeout has passed, or a child process has exited.
    Other,
}

/// Starts jobs and waits for their signals. The process that owns this must have no other children.
pub struct Supervisor {
    signals: SignalFd,
}

impl Supervisor {
    /// Makes this process adopt its orphaned descendants. Call it before starting any thread.
    pub fn new() -> io::Result<Self> {
        // Leave the terminal's session, so that Ctrl-C reaches only the coordinator, which then stops
        // the jobs in order. This fails only in a process that already leads a group.
        let _ = setsid();
        prctl::set_child_subreaper(true)?;
        let watched = [
            Signal::SIGCHLD,
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGHUP,
        ];
        let watched = SigSet::from_iter(watched);
        watched.thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self {
            signals: SignalFd::with_flags(&watched, flags)?,
        })
    }

    /// Starts `command` in a process group of its own, with `tag`. The process is killed if the
    /// supervisor dies.
    pub fn spawn(&self, command: &mut Command, tag: ProcessTag) -> io::Result<SupervisedJob> {
        let supervisor = getpid();
        let prepare = move || {
            tag.apply_to_self();
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != supervisor {
                return Err(Errno::ESRCH.into());
            }
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: `prepare` makes system calls only: it neither allocates nor takes a lock.
        let child = unsafe { command.process_group(0).pre_exec(prepare) }.spawn()?;
        Ok(SupervisedJob {
            pid: Pid::from_raw(child.id().cast_signed()),
            status: None,
        })
    }

    /// Sleeps until a signal arrives, `input` can be read, or `timeout` has passed.
    pub fn wait(
        &self,
        input: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> io::Result<WakeReason> {
        let sources = [Some(self.signals.as_fd()), input].into_iter().flatten();
        let mut sources: Vec<_> = sources
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let timeout = timeout.and_then(|timeout| PollTimeout::try_from(timeout).ok());
        match poll(&mut sources, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let readable = sources.get(1).and_then(PollFd::any).unwrap_or(false);
        let mut wake = if readable {
            WakeReason::Input
        } else {
            WakeReason::Other
        };
        while let Some(signal) = self.signals.read_signal()? {
            if signal.ssi_signo != Signal::SIGCHLD as u32 {
                wake = WakeReason::Signalled;
            }
        }
        Ok(wake)
    }
}

/// A running job, known by its first process. Dropping this kills all the job's processes.
pub struct SupervisedJob {
    pid: Pid,
    status: Option<ExitStatus>,
}

impl SupervisedJob {
    /// The exit status of the first process, or `None` while it runs.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.reap()?;
        Ok(self.status)
    }

    /// Whether any process is left in the job's process group.
    pub fn group_has_processes(&mut self) -> io::Result<bool> {
        // No signal is sent, so it does no harm if the pid has been reused.
        Ok(self.reap()? && killpg(self.pid, None).is_ok())
    }

    /// Whether any process of the job is left, in its process group or outside it.
    pub fn has_processes(&mut self) -> io::Result<bool> {
        self.reap()
    }

    /// Sends SIGTERM to the job's process group, followed by SIGCONT, since a suspended process
    /// cannot handle the signal. An `srun` is not signalled itself, but its tasks are.
    pub fn terminate(&self) {
        let processes = process::all().into_iter().flatten();
        let group: Vec<_> = processes
            .filter_map(|pid| Some((pid, process::stat(pid)?)))
            .filter(|(_, stat)| stat.group == self.pid)
            .collect();
        let sruns = group.iter().filter(|(_, stat)| stat.name == "srun");
        let sruns: Vec<Pid> = sruns.map(|(pid, _)| *pid).collect();
        if sruns.is_empty() {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
            return;
        }
        let spared = slurm::terminate_steps(&sruns);
        for (pid, stat) in group {
            // An `srun` has a child of its own, which must outlive it.
            let is_spared = spared.contains(&pid) || spared.contains(&stat.parent);
            // Slurm may have taken long to answer, and the pid may have been reused since.
            if !is_spared && getpgid(Some(pid)) == Ok(self.pid) {
                let _ = kill(pid, Signal::SIGTERM);
            }
        }
        self.signal(Signal::SIGCONT);
    }

    /// Kills the job's process group.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
    }

    fn signal(&self, signal: Signal) {
        // Until the first process is reaped, its pid cannot be reused. If the process has
        // left its group, it is signalled alone.
        if self.status.is_none() {
            let _ = killpg(self.pid, signal).or_else(|_| kill(self.pid, signal));
        }
    }

    /// Kills whatever is left of the job, and returns once all of it is gone.
    pub fn kill_and_wait(&mut self) -> io::Result<()> {
        let supervisor = getpid();
        let deadline = Instant::now() + KILL_TIMEOUT;
        // The supervisor adopts the orphans of each round, so the loop works down the whole tree.
        while self.reap()? {
            let is_child = |pid: &Pid| process::stat(*pid).is_some_and(|s| s.parent == supervisor);
            for child in process::all()?.filter(is_child) {
                kill(child, Signal::SIGKILL)?;
            }
            if Instant::now() > deadline {
                return Err(io::Error::other(
                    "a process of the job is still running, although it was killed",
                ));
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Reaps the children that have exited. Returns whether any children remain.
    fn reap(&mut self) -> io::Result<bool> {
        loop {
            let mut status = 0;
            // SAFETY: `status` outlives the call.
            match Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) }) {
                Ok(0) => return Ok(true),
                Ok(pid) if pid == self.pid.as_raw() && self.status.is_none() => {
                    self.status = Some(ExitStatus::from_raw(status));
                }
                Ok(_) => {}
                Err(Errno::ECHILD) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Drop for SupervisedJob {
    fn drop(&mut self) {
        if let Err(error) = self.kill_and_wait() {
            tracing::warn!("{error}");
        }
    }
}
