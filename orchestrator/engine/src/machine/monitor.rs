//! Reads the usage of the GPUs without blocking the coordinator.
//!
//! A reading calls NVML, which hangs when a GPU fails, and takes the lock on the reservations, which
//! a suspended process may hold. Both therefore happen on a thread of their own.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;
use std::{future, io, thread};

use launch::{Gpu, GpuHolds, GpuReservations, GpuUsage};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use crate::scheduler::GpuHold;

/// When a reading takes this long, all GPUs count as not answering.
const READING_TIMEOUT: Duration = Duration::from_secs(10);
/// The user is warned after this many readings in a row have found the reservations locked.
const LOCKED_READINGS_BEFORE_WARNING: u32 = 5;

/// The usage of each GPU, with `None` for a GPU that does not answer.
type Reading = Vec<Option<GpuUsage>>;

/// Takes readings of a sweep's GPUs on request, and publishes the sweep's holds on them.
#[derive(Debug)]
pub struct GpuMonitor {
    gpu_count: usize,
    requests: mpsc::Sender<GpuHold>,
    readings: UnboundedReceiver<io::Result<Reading>>,
    holds: Arc<Mutex<GpuHolds>>,
    /// When the requested reading is overdue. `None` if no reading is outstanding.
    deadline: Option<Instant>,
    locked_readings: u32,
}

impl GpuMonitor {
    /// Starts the thread, unless there are no GPUs. The thread ends after the monitor is dropped.
    pub fn start(gpus: Vec<Gpu>) -> Self {
        let reservations = super::gpu_reservations();
        let (requests, request_receiver) = mpsc::channel();
        let (reading_sender, readings) = unbounded_channel();
        let monitor = Self {
            gpu_count: gpus.len(),
            requests,
            readings,
            holds: Arc::new(Mutex::new(GpuHolds::new(&reservations))),
            deadline: None,
            locked_readings: 0,
        };
        if !gpus.is_empty() {
            let reader = Reader {
                gpus,
                reservations,
                holds: Arc::clone(&monitor.holds),
            };
            thread::spawn(move || reader.serve(&request_receiver, &reading_sender));
        }
        monitor
    }

    /// Asks for a reading and renews `hold`, without waiting. Requests that arrive during a reading
    /// are answered together by the next one.
    pub fn request(&mut self, hold: GpuHold) {
        if self.requests.send(hold).is_ok() {
            let deadline = Instant::now() + READING_TIMEOUT;
            self.deadline.get_or_insert(deadline);
        }
    }

    /// Waits for the next reading, for ever if none is requested. This is cancel-safe.
    ///
    /// A request that finds the reservations locked yields nothing, since the GPUs may be fine.
    pub async fn recv(&mut self) -> io::Result<Reading> {
        loop {
            let next = self.readings.recv();
            let received = match self.deadline {
                Some(deadline) => timeout_at(deadline, next).await,
                None => Ok(next.await),
            };
            self.deadline = None;
            match received {
                Err(_timeout) => return Ok(vec![None; self.gpu_count]),
                Ok(None) => return future::pending().await,
                Ok(Some(Err(error))) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.locked_readings += 1;
                    if self.locked_readings == LOCKED_READINGS_BEFORE_WARNING {
                        tracing::warn!("no job can start on a GPU for now: {error}");
                    }
                }
                Ok(Some(reading)) => {
                    self.locked_readings = 0;
                    return reading;
                }
            }
        }
    }
}

impl Drop for GpuMonitor {
    fn drop(&mut self) {
        // The process may exit before the thread has dropped the holds.
        if let Ok(mut holds) = self.holds.try_lock() {
            holds.clear();
        }
    }
}

/// The state of the monitor's thread.
struct Reader {
    gpus: Vec<Gpu>,
    reservations: GpuReservations,
    holds: Arc<Mutex<GpuHolds>>,
}

impl Reader {
    fn serve(
        &self,
        requests: &mpsc::Receiver<GpuHold>,
        readings: &UnboundedSender<io::Result<Reading>>,
    ) {
        while let Ok(first) = requests.recv() {
            let hold = requests.try_iter().last().unwrap_or(first);
            if readings.send(self.read(&hold)).is_err() {
                return;
            }
        }
    }

    fn read(&self, hold: &GpuHold) -> io::Result<Reading> {
        let mut reading = self.reservations.usage(&self.gpus)?;
        let mut holds = self.holds.lock().unwrap_or_else(PoisonError::into_inner);
        holds.renew(hold.id, hold.gpus.iter().map(|gpu| &self.gpus[gpu.0]));
        for (usage, is_held) in reading.iter_mut().zip(holds.held_by_others(&self.gpus)) {
            if let Some(usage) = usage {
                usage.held_for_other_sweep = is_held;
            }
        }
        Ok(reading)
    }
}
