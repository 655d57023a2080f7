//! The coordinator's side of its runners: copies of this program that see jobs through.
//!
//! A runner takes one job after another, so a short job does not pay for starting one. The two
//! speak in JSON lines over a socket that is the runner's standard input.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::prctl;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Child;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// This very program, even if its file has been rebuilt or deleted since it started.
pub fn self_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(std::env::args_os().next().unwrap_or_default());
    command
}

/// Undoes a side effect of [`self_command`], after which `top` and `pgrep` would call us "exe".
pub fn restore_process_name() {
    if prctl::get_name().is_ok_and(|name| *name == *c"exe") {
        let _ = prctl::set_name(c"orch");
    }
}

/// Names one of the [`RunnerPool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunnerId(usize);

/// What came from a runner.
#[derive(Debug)]
pub enum RunnerEvent<Reply> {
    /// It is through with its job, and free again.
    Reply(Reply),
    /// It has died.
    Exited,
}

/// The runners of one coordinator. When this is dropped, each exits as soon as it is free.
pub struct RunnerPool<Reply> {
    subcommand: &'static str,
    writers: Vec<Option<OwnedWriteHalf>>,
    idle: Vec<RunnerId>,
    sender: UnboundedSender<(RunnerId, RunnerEvent<Reply>)>,
    receiver: UnboundedReceiver<(RunnerId, RunnerEvent<Reply>)>,
}

impl<Reply: DeserializeOwned + Send + 'static> RunnerPool<Reply> {
    /// RunnerPool will be started as this program with `subcommand`, as they are needed.
    pub fn new(subcommand: &'static str) -> Self {
        let (sender, receiver) = unbounded_channel();
        Self {
            subcommand,
            writers: Vec::new(),
            idle: Vec::new(),
            sender,
            receiver,
        }
    }

    /// A runner that has nothing to do. It counts as busy until it replies.
    pub fn acquire(&mut self) -> io::Result<RunnerId> {
        if let Some(runner) = self.idle.pop() {
            return Ok(runner);
        }
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut command = self_command();
        // A runner that outlives us must not hold our pipes open for whoever reads them.
        command.arg(self.subcommand).stdin(OwnedFd::from(theirs));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let child = tokio::process::Command::from(command).spawn()?;
        ours.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(ours)?.into_split();
        let runner = RunnerId(self.writers.len());
        self.writers.push(Some(writer));
        tokio::spawn(listen(runner, child, reader, self.sender.clone()));
        Ok(runner)
    }

    /// Sends a message. If the runner has died, [`Self::recv`] will say so.
    pub async fn send(&mut self, runner: RunnerId, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        if let Some(writer) = &mut self.writers[runner.0]
            && let Err(error) = writer.write_all(&line).await
        {
            tracing::debug!("a runner did not get its message: {error}");
        }
        Ok(())
    }

    /// The next thing that any runner says. Nothing is lost if the call is cancelled.
    pub async fn recv(&mut self) -> (RunnerId, RunnerEvent<Reply>) {
        let (runner, heard) = self
            .receiver
            .recv()
            .await
            .expect("we hold a sender ourselves");
        match heard {
            RunnerEvent::Reply(_) => self.idle.push(runner),
            RunnerEvent::Exited => {
                self.idle.retain(|idle| *idle != runner);
                self.writers[runner.0] = None;
            }
        }
        (runner, heard)
    }

    /// Tells the runners that there is no more work, and waits until they have exited.
    pub async fn close(self) {
        let Self {
            writers,
            sender,
            mut receiver,
            ..
        } = self;
        drop((writers, sender));
        while receiver.recv().await.is_some() {}
    }
}

async fn listen<Reply: DeserializeOwned>(
    runner: RunnerId,
    mut child: Child,
    reader: OwnedReadHalf,
    sender: UnboundedSender<(RunnerId, RunnerEvent<Reply>)>,
) {
    let mut lines = BufReader::new(reader).lines();
    // Sending fails only when the coordinator has stopped listening.
    while let Ok(Some(line)) = lines.next_line().await
        && let Ok(reply) = serde_json::from_str(&line)
    {
        let _ = sender.send((runner, RunnerEvent::Reply(reply)));
    }
    // Once it is reaped, its locks are certain to be free.
    let _ = child.kill().await;
    let _ = sender.send((runner, RunnerEvent::Exited));
}
