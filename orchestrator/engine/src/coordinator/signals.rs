//! The signals that stop a sweep.

use nix::sys::signal::{self, SigHandler, Signal};
use tokio::signal::unix::SignalKind;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// A signal that asks the coordinator to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopSignal {
    /// SIGINT, which the user types as Ctrl-C.
    Interrupt,
    /// SIGTERM or SIGHUP. These also come when the user logs out, and often more than once.
    Terminate,
}

/// The installed handlers.
pub struct SignalHandlers {
    signals: Vec<Signal>,
}

impl SignalHandlers {
    /// Installs the handlers, and returns the signals as they arrive. Must be called in a runtime.
    pub fn install() -> anyhow::Result<(Self, UnboundedReceiver<StopSignal>)> {
        let mut signals = vec![Signal::SIGINT, Signal::SIGTERM];
        // SAFETY: ignoring a signal installs no code, and the old handler is only compared.
        let inherited = unsafe { signal::signal(Signal::SIGHUP, SigHandler::SigIgn) }?;
        // Under `nohup`, SIGHUP stays ignored.
        if !matches!(inherited, SigHandler::SigIgn) {
            signals.push(Signal::SIGHUP);
        }
        let (sender, receiver) = unbounded_channel();
        for &signal in &signals {
            let mut stream = tokio::signal::unix::signal(SignalKind::from_raw(signal as i32))?;
            let sender = sender.clone();
            let meaning = match signal {
                Signal::SIGINT => StopSignal::Interrupt,
                _ => StopSignal::Terminate,
            };
            tokio::spawn(async move {
                while stream.recv().await.is_some() && sender.send(meaning).is_ok() {}
            });
        }
        Ok((Self { signals }, receiver))
    }

    /// Lets the signals end the process again, as while it waits to write to a full pipe.
    pub fn restore_defaults(self) {
        for signal in self.signals {
            // SAFETY: the default action runs no code of ours.
            let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
        }
    }
}
