//! A runner's ears: the socket to its coordinator, and its signals.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use launch::{Supervisor, Wake};

use super::{AttemptResult, AttemptSpec, RunnerRequest};

pub struct ControlChannel {
    pub supervisor: Supervisor,
    /// Whether this process itself was signalled since its last order.
    pub signalled: bool,
    /// `None` once the coordinator is gone.
    socket: Option<BufReader<UnixStream>>,
}

impl ControlChannel {
    pub fn open() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(Self {
            supervisor: Supervisor::new()?,
            signalled: false,
            socket: Some(BufReader::new(socket)),
        })
    }

    /// For a runner that has its order, and no coordinator.
    pub fn disconnected() -> io::Result<Self> {
        Ok(Self {
            supervisor: Supervisor::new()?,
            signalled: false,
            socket: None,
        })
    }

    /// Waits for work. `None` means that there will be no more.
    pub fn next_order(&mut self) -> io::Result<Option<Box<AttemptSpec>>> {
        while self.socket.is_some() {
            // A stop that comes now was meant for the job that has just ended.
            if let Some(RunnerRequest::Run(order)) = self.recv(None)? {
                self.signalled = false;
                return Ok(Some(order));
            }
        }
        Ok(None)
    }

    /// Waits for a message, a child's end or `limit`. A signal is heard as a request to stop.
    pub fn recv(&mut self, limit: Option<Duration>) -> io::Result<Option<RunnerRequest>> {
        let wake = match &self.socket {
            Some(socket) if !socket.buffer().is_empty() => Wake::Input,
            socket => self
                .supervisor
                .wait(socket.as_ref().map(|s| s.get_ref().as_fd()), limit)?,
        };
        self.signalled |= wake == Wake::Signalled;
        Ok(match wake {
            Wake::Signalled => Some(RunnerRequest::Stop { at_once: false }),
            Wake::Input => self.read(),
            Wake::Other => None,
        })
    }

    /// Anything but a whole message means that the coordinator has died.
    fn read(&mut self) -> Option<RunnerRequest> {
        let mut text = String::new();
        let read = self.socket.as_mut()?.read_line(&mut text);
        let message = read.ok().and_then(|_| serde_json::from_str(&text).ok());
        if message.is_none() {
            self.socket = None;
        }
        message
    }

    /// The outcome is in the store already, so it does not matter if nobody listens.
    pub fn reply(&mut self, reply: &AttemptResult) -> io::Result<()> {
        let mut text = serde_json::to_vec(reply)?;
        text.push(b'\n');
        self.socket
            .take_if(|socket| socket.get_mut().write_all(&text).is_err());
        Ok(())
    }
}
