//! How the end of a job, wherever it ran, becomes an event.

use store::{Attempt, Cause, Outcome};

use super::Coordinator;
use super::board::tell;
use super::remote::News;
use crate::cluster::Fate;
use crate::runner::AttemptResult;
use crate::scheduler::{Event, JobEnd, JobIndex, JobStats};

impl Coordinator<'_> {
    /// Takes in a runner's reply; `None` if it died.
    pub(super) fn hear(&mut self, job: usize, reply: Option<AttemptResult>) -> anyhow::Result<()> {
        // A runner may have died between its commit and its reply.
        let reply = reply.or_else(|| {
            self.last_ended(job)
                .ok()?
                .map(|attempt| AttemptResult::Ended(attempt.into()))
        });
        let end = match reply {
            Some(AttemptResult::Ended(attempt)) => self.account(job, &attempt),
            Some(AttemptResult::AlreadyClaimed) => {
                self.foreign.insert(job);
                JobEnd::ClaimedElsewhere
            }
            Some(AttemptResult::GpuFull) => JobEnd::GpuFull,
            Some(AttemptResult::Error(message)) => {
                self.survive(Err(anyhow::Error::msg(message)));
                JobEnd::Stopped
            }
            None => JobEnd::RunnerDied,
        };
        self.view.ended(job, end);
        self.events.push_back(Event::Ended(JobIndex(job), end));
        Ok(())
    }

    /// The job's latest attempt, if it has ended and is news to us.
    fn last_ended(&self, job: usize) -> anyhow::Result<Option<Attempt>> {
        let last = self.mission.folder(job).attempts()?.pop();
        Ok(last.filter(|last| last.end.is_some() && last.number > self.known_attempts[job]))
    }

    fn account(&mut self, job: usize, attempt: &Attempt) -> JobEnd {
        self.known_attempts[job] = attempt.number;
        if self.is_timeout_of_another_sweep(job, attempt) {
            return JobEnd::Preempted;
        }
        self.view.outcome(job, attempt);
        match attempt
            .end
            .as_ref()
            .map(|end| (&end.outcome, end.gpu_memory))
        {
            Some((Outcome::Succeeded(_), gpu_memory)) => JobEnd::Succeeded(JobStats {
                seconds: attempt.seconds(),
                gpu_memory,
            }),
            Some((Outcome::Failed(failure), _)) if self.remote.is_none() => {
                JobEnd::from_failure(failure)
            }
            Some((Outcome::Failed(failure), _)) => JobEnd::Failed(failure.cause),
            Some((Outcome::Stopped, _)) | None => JobEnd::Stopped,
        }
    }

    /// Whether another sweep has ended this attempt for a time limit that ours would have allowed.
    fn is_timeout_of_another_sweep(&self, job: usize, attempt: &Attempt) -> bool {
        let own_limit = self.mission.plan.graph.jobs[job].resources.timeout;
        attempt.sweep != self.mission.sweep
            && attempt
                .failure()
                .is_some_and(|failure| failure.cause == Cause::Timeout)
            && own_limit.is_none_or(|limit| limit.as_secs_f64() > attempt.seconds())
    }

    /// Takes in what has become of a job that was meant for Slurm.
    fn hear_from_slurm(&mut self, job: usize, news: News) -> anyhow::Result<()> {
        let end = match news {
            News::Taken => return self.hear(job, Some(AttemptResult::AlreadyClaimed)),
            News::Dropped => JobEnd::Preempted,
            News::Over(Fate::Cancelled) => {
                if self.scheduler.halt().is_none() {
                    tell(&format!("stopped {}", self.view.title(job)));
                    self.events.push_back(Event::Cancel(JobIndex(job)));
                    let recorded = self.mission.folder(job).record_cancellation();
                    self.survive(recorded.map_err(Into::into));
                }
                JobEnd::Stopped
            }
            News::Over(Fate::Unfinished(why)) => {
                tell(&format!(
                    "{} goes back to the queue: {why}",
                    self.view.title(job)
                ));
                JobEnd::Preempted
            }
            News::Over(_) => match self.last_ended(job) {
                Ok(Some(last)) if last.success().is_some() || last.failure().is_some() => {
                    self.account(job, &last)
                }
                Ok(_) => JobEnd::Preempted,
                Err(error) => {
                    self.survive(Err(error));
                    JobEnd::Stopped
                }
            },
        };
        self.events.push_back(Event::Ended(JobIndex(job), end));
        Ok(())
    }

    pub(super) fn look_at_slurm(&mut self) {
        if let Some(remote) = &mut self.remote {
            let (looked, news) = (
                remote.look(self.scheduler.halt().is_some()),
                remote.take_news(),
            );
            self.survive(looked);
            for (job, news) in news {
                let heard = self.hear_from_slurm(job, news);
                self.survive(heard);
            }
        }
    }

    /// Looks for the end of the jobs that runners other than ours hold.
    pub(super) fn look_at_others(&mut self) {
        for job in self.foreign.clone() {
            if !self.mission.folder(job).is_claimed().unwrap_or(false) {
                self.foreign.remove(&job);
                // If its folder cannot be read, our own runner will say why.
                let ended = self.last_ended(job).ok().flatten();
                let end = ended.map_or(JobEnd::Stopped, |attempt| self.account(job, &attempt));
                self.view.ended(job, end);
                self.events.push_back(Event::Ended(JobIndex(job), end));
            }
        }
    }
}
