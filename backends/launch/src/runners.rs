//! The coordinator's pool of runners: copies of this program that start, watch and commit jobs.
//!
//! A runner takes one job after another, so a short job does not pay for starting one. Coordinator
//! and runner exchange JSON lines over a socket that is the runner's standard input.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{future, io};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// A command that starts this very program, even if its file has been rebuilt or deleted.
pub fn self_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(std::env::args_os().next().unwrap_or_default());
    command
}

/// Undoes a side effect of [`self_command`], after which `top` and `pgrep` would show "exe".
pub fn restore_process_name() {
    if prctl::get_name().is_ok_and(|name| *name == *c"exe") {
        let _ = prctl::set_name(c"orch");
    }
}

/// Identifies a runner within its [`RunnerPool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunnerId(usize);

/// What [`RunnerPool::recv`] reports about a runner.
#[derive(Debug)]
pub enum RunnerEvent<Reply> {
    /// The runner has finished its job, and is idle again.
    Reply(Reply),
    /// The runner has died.
    Exited,
}

/// The runners of one coordinator. When the pool is dropped, each runner exits once it is idle.
pub struct RunnerPool<Reply> {
    subcommand: &'static str,
    /// The queue of unsent lines for each living runner.
    outboxes: HashMap<RunnerId, UnboundedSender<Vec<u8>>>,
    idle: Vec<RunnerId>,
    spawned: usize,
    sender: UnboundedSender<(RunnerId, RunnerEvent<Reply>)>,
    receiver: UnboundedReceiver<(RunnerId, RunnerEvent<Reply>)>,
}

impl<Reply: DeserializeOwned + Send + 'static> RunnerPool<Reply> {
    /// An empty pool. Runners are started on demand, as this program with `subcommand`.
    pub fn new(subcommand: &'static str) -> Self {
        let (sender, receiver) = unbounded_channel();
        Self {
            subcommand,
            outboxes: HashMap::new(),
            idle: Vec::new(),
            spawned: 0,
            sender,
            receiver,
        }
    }

    /// Takes an idle runner, or starts one. The runner counts as busy until it replies.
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
        let socket = UnixStream::from_std(ours)?;
        let runner = RunnerId(self.spawned);
        self.spawned += 1;
        let (outbox, lines) = unbounded_channel();
        self.outboxes.insert(runner, outbox);
        tokio::spawn(relay(runner, child, socket, lines, self.sender.clone()));
        Ok(runner)
    }

    /// Queues a message without blocking. If the runner has died, [`Self::recv`] reports that.
    pub fn send(&mut self, runner: RunnerId, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        if let Some(outbox) = self.outboxes.get(&runner) {
            let _ = outbox.send(line);
        }
        Ok(())
    }

    /// The next event from any runner. Cancel-safe.
    pub async fn recv(&mut self) -> (RunnerId, RunnerEvent<Reply>) {
        let received = self.receiver.recv().await;
        let (runner, event) = received.expect("the pool holds a sender itself");
        match event {
            RunnerEvent::Reply(_) => self.idle.push(runner),
            RunnerEvent::Exited => {
                self.idle.retain(|idle| *idle != runner);
                self.outboxes.remove(&runner);
            }
        }
        (runner, event)
    }

    /// Tells the runners that there is no more work, and waits until they have exited.
    pub async fn close(mut self) {
        drop(self.outboxes);
        drop(self.sender);
        while self.receiver.recv().await.is_some() {}
    }
}

/// Passes messages to one runner and its replies back, until the runner exits.
async fn relay<Reply: DeserializeOwned>(
    runner: RunnerId,
    mut child: Child,
    socket: UnixStream,
    mut outbox: UnboundedReceiver<Vec<u8>>,
    events: UnboundedSender<(RunnerId, RunnerEvent<Reply>)>,
) {
    let (reader, mut writer) = socket.into_split();
    let pid = child.id().map(|id| Pid::from_raw(id.cast_signed()));
    let write_messages = async move {
        loop {
            let line = outbox.recv().await;
            // A runner that SIGSTOP has suspended would never read its message, or exit.
            if let Some(pid) = pid {
                let _ = kill(pid, Signal::SIGCONT);
            }
            let Some(line) = line else { break };
            if let Err(error) = writer.write_all(&line).await {
                tracing::debug!("a runner did not get its message: {error}");
            }
        }
        drop(writer);
        future::pending::<()>().await;
    };
    let read_replies = async {
        let mut lines = BufReader::new(reader).lines();
        while let Ok(Some(line)) = lines.next_line().await
            && let Ok(reply) = serde_json::from_str(&line)
        {
            // Sending fails only when the coordinator has stopped listening.
            let _ = events.send((runner, RunnerEvent::Reply(reply)));
        }
    };
    tokio::select! {
        () = write_messages => {}
        () = read_replies => {}
    }
    // Once the runner is reaped, its locks are certain to be free.
    let _ = child.kill().await;
    let _ = events.send((runner, RunnerEvent::Exited));
}
