//! A runner's inputs: the socket to its coordinator, and its signals.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use launch::{Supervisor, WakeReason};

use super::{AttemptResult, AttemptSpec, RunnerRequest};

/// Receives a runner's requests and signals, and sends its replies. Messages are lines of JSON.
pub struct ControlChannel {
    /// Starts the job's process, and owns the runner's signals.
    pub supervisor: Supervisor,
    /// Whether the runner itself has received a stop signal during the current attempt.
    pub signalled: bool,
    /// `None` if there is no coordinator, or no longer one.
    socket: Option<BufReader<UnixStream>>,
}

impl ControlChannel {
    /// The channel of a runner whose stdin is a socket to the coordinator.
    pub fn open() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(Self {
            socket: Some(BufReader::new(socket)),
            ..Self::disconnected()?
        })
    }

    /// The channel of a runner without a coordinator, which receives only signals.
    pub fn disconnected() -> io::Result<Self> {
        Ok(Self {
            supervisor: Supervisor::new()?,
            signalled: false,
            socket: None,
        })
    }

    /// Waits for the next attempt to make. Returns `None` once the coordinator is gone.
    pub fn next_attempt(&mut self) -> io::Result<Option<Box<AttemptSpec>>> {
        while self.socket.is_some() {
            // A stop request that arrives now was meant for the job that has just ended.
            if let Some(RunnerRequest::Run(spec)) = self.recv(None)? {
                self.signalled = false;
                return Ok(Some(spec));
            }
        }
        Ok(None)
    }

    /// Waits for a request. A stop signal to the runner counts as [`RunnerRequest::Stop`].
    ///
    /// Returns `None` if a child process ends, `timeout` passes or the coordinator dies first.
    pub fn recv(&mut self, timeout: Option<Duration>) -> io::Result<Option<RunnerRequest>> {
        let socket = self.socket.as_ref();
        if socket.is_some_and(|socket| !socket.buffer().is_empty()) {
            return Ok(self.read_request());
        }
        let input = socket.map(|socket| socket.get_ref().as_fd());
        Ok(match self.supervisor.wait(input, timeout)? {
            WakeReason::Signalled => {
                self.signalled = true;
                Some(RunnerRequest::Stop { at_once: false })
            }
            WakeReason::Input => self.read_request(),
            WakeReason::Other => None,
        })
    }

    /// Reads one request. Anything but a complete request means that the coordinator has died.
    fn read_request(&mut self) -> Option<RunnerRequest> {
        let mut line = String::new();
        let read = self.socket.as_mut()?.read_line(&mut line);
        let request = read.ok().and_then(|_| serde_json::from_str(&line).ok());
        if request.is_none() {
            self.socket = None;
        }
        request
    }

    /// Sends a result to the coordinator. A dead coordinator is no error, because the outcome is
    /// already in the store.
    pub fn send(&mut self, result: &AttemptResult) -> io::Result<()> {
        let mut line = serde_json::to_vec(result)?;
        line.push(b'\n');
        if let Some(socket) = &mut self.socket
            && socket.get_mut().write_all(&line).is_err()
        {
            self.socket = None;
        }
        Ok(())
    }
}
