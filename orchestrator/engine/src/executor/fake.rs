//! An executor for tests, which starts no process and commits scripted outcomes to a real store.

use std::collections::{BTreeMap, VecDeque};
use std::future;
use std::time::Duration;

use store::{Attempt, AttemptEnd, ExitStatus, Failure, FailureCause, JobLock, Metrics, Outcome};

use super::{Executor, ExecutorEvent};
use crate::runner::AttemptSpec;
use crate::scheduler::{JobEnd, JobIndex};

/// What a fake attempt does.
pub enum Behaviour {
    /// Succeeds, with this value of the metric `score`.
    Succeed(f64),
    /// Fails with this exit status.
    Exit(ExitStatus),
    /// Loses its runner.
    Crash,
    /// Keeps running. The script is asked again at each poll, and a cancellation stops the attempt.
    Run,
    /// Keeps running, and ignores cancellation.
    Hang,
}

/// Decides the behaviour of an attempt, given its number.
type Script = Box<dyn FnMut(&AttemptSpec, u32) -> Behaviour>;

/// An attempt that has begun and not ended. It holds the job's lock, as a runner would.
struct FakeAttempt {
    spec: AttemptSpec,
    record: Attempt,
    lock: JobLock,
    is_cancelled: bool,
}

/// Runs each attempt as its script says.
pub struct FakeExecutor {
    script: Script,
    running: BTreeMap<JobIndex, FakeAttempt>,
    events: VecDeque<ExecutorEvent>,
}

impl FakeExecutor {
    pub fn new(script: impl FnMut(&AttemptSpec, u32) -> Behaviour + 'static) -> Self {
        Self {
            script: Box::new(script),
            running: BTreeMap::new(),
            events: VecDeque::new(),
        }
    }

    /// Ends the attempts whose script says so.
    fn advance(&mut self) {
        for (job, mut attempt) in std::mem::take(&mut self.running) {
            let outcome = match (self.script)(&attempt.spec, attempt.record.number) {
                Behaviour::Succeed(score) => {
                    Outcome::Succeeded(Metrics::from_iter([("score".to_owned(), Some(score))]))
                }
                Behaviour::Exit(status) => Outcome::Failed(Failure::from_exit(
                    FailureCause::Error,
                    status,
                    String::new(),
                )),
                Behaviour::Crash => {
                    self.events
                        .push_back(ExecutorEvent::Released(job, JobEnd::RunnerDied));
                    continue;
                }
                Behaviour::Run if attempt.is_cancelled => Outcome::Stopped,
                Behaviour::Run | Behaviour::Hang => {
                    self.running.insert(job, attempt);
                    continue;
                }
            };
            attempt.record.end = Some(AttemptEnd {
                at: store::now(),
                gpu_memory: None,
                outcome,
            });
            attempt.lock.commit(&attempt.record).unwrap();
            self.events
                .push_back(ExecutorEvent::Finished(job, attempt.record.into()));
        }
    }
}

impl Executor for FakeExecutor {
    fn submit(&mut self, job: JobIndex, spec: AttemptSpec) -> anyhow::Result<()> {
        let folder = spec.store.job(spec.job.id);
        let Some(lock) = folder.try_lock()? else {
            self.events
                .push_back(ExecutorEvent::Released(job, JobEnd::ClaimedElsewhere));
            return Ok(());
        };
        let record = serde_json::from_value(serde_json::json!({
            "number": folder.latest_attempt_number()? + 1,
            "sweep": spec.sweep,
            "mark": spec.tag,
            "version": "",
            "host": "",
            "cards": [],
            "threads": spec.threads,
            "started": store::now(),
        }))?;
        lock.begin(&record)?;
        self.running.insert(
            job,
            FakeAttempt {
                spec,
                record,
                lock,
                is_cancelled: false,
            },
        );
        Ok(())
    }

    fn cancel(&mut self, job: JobIndex, _kill: bool) -> anyhow::Result<()> {
        if let Some(attempt) = self.running.get_mut(&job) {
            attempt.is_cancelled = true;
        }
        Ok(())
    }

    async fn poll(&mut self) -> ExecutorEvent {
        if self.events.is_empty() {
            self.advance();
        }
        match self.events.pop_front() {
            Some(event) => event,
            // The coordinator's next tick cancels this call, and polls again.
            None => future::pending().await,
        }
    }

    fn running(&self) -> Vec<JobIndex> {
        self.running.keys().copied().collect()
    }

    fn stop_timeout(&self, kill: bool) -> Duration {
        if kill {
            Duration::from_millis(50)
        } else {
            Duration::from_secs(3600)
        }
    }

    async fn shutdown(self) {}
}
