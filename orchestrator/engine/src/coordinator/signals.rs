//! The signals that stop a sweep.

use nix::sys::signal::{self, SigHandler};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::scheduler::Halt;

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    /// `None` under `nohup`.
    hangup: Option<Signal>,
    heard: bool,
    /// Whether the last one was Ctrl-C. The other two also come when the user logs out.
    pub typed: bool,
}

impl Signals {
    pub fn listen() -> anyhow::Result<Self> {
        // SAFETY: ignoring a signal installs no code, and the old handler is only compared.
        let inherited = unsafe { signal::signal(signal::SIGHUP, SigHandler::SigIgn) }?;
        let ignored = matches!(inherited, SigHandler::SigIgn);
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!ignored)
                .then(|| signal(SignalKind::hangup()))
                .transpose()?,
            heard: false,
            typed: false,
        })
    }

    /// Only a second Ctrl-C kills: shells and service managers send the other two more than once.
    pub async fn next(&mut self) -> Halt {
        let hangup = async { self.hangup.as_mut()?.recv().await };
        let typed = tokio::select! {
            _ = self.interrupt.recv() => true,
            _ = self.terminate.recv() => false,
            Some(()) = hangup => false,
        };
        let halt = if typed && self.heard {
            Halt::Killed
        } else {
            Halt::Interrupted
        };
        (self.heard, self.typed) = (true, typed);
        halt
    }
}
