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
        })
    }

    /// Only a second Ctrl-C kills: shells and service managers send the other two more than once.
    pub async fn next(&mut self) -> Halt {
        let hangup = async { self.hangup.as_mut()?.recv().await };
        let halt = tokio::select! {
            _ = self.interrupt.recv() => if self.heard { Halt::Killed } else { Halt::Interrupted },
            _ = self.terminate.recv() => Halt::Interrupted,
            Some(()) = hangup => Halt::Interrupted,
        };
        self.heard = true;
        halt
    }
}
