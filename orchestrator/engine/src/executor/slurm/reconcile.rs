//! Compares the store's submitted jobs with Slurm's queue, and records the ends of their tasks.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use diagnostic::Diagnostic;
use launch::slurm::{self, Client, Task};
use results::units::counted;
use store::{JobFolder, Store, StoreError, Submission};
use sweeps::Plan;

use super::status::{Listing, hidden_reason, update_status};
use super::{SlurmJobStatus, command_timeout, heartbeat};

/// The time between two `squeue` calls while someone waits for jobs to stop.
pub(super) const STOPPING_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// What the user is told when jobs are cancelled without Slurm.
pub(super) const WITHDRAWN_WARNING: &str = "warning: Slurm does not answer, so the jobs are stopped \
    through the store; a task that stays in its queue will exit as soon as it starts";

/// A job that was handed to Slurm.
#[derive(Clone, Debug)]
pub struct SubmittedJob {
    pub(crate) folder: JobFolder,
    /// The submission as it was before `squeue` was called.
    pub(crate) submission: Submission,
    /// Whether the user has asked for the job to stop.
    pub(crate) is_cancelled: bool,
}

impl SubmittedJob {
    /// `None` unless the job's folder holds a submission.
    pub(crate) fn read(folder: JobFolder) -> Result<Option<Self>, StoreError> {
        let submission = folder.submission()?;
        Ok(submission.map(|submission| Self {
            folder,
            submission,
            is_cancelled: false,
        }))
    }

    /// The number of the job's latest attempt, if this submission has started one.
    pub(super) fn started_attempt(&self) -> Result<Option<u32>, StoreError> {
        let number = self.folder.latest_attempt_number()?;
        Ok((number > self.submission.previous_attempt).then_some(number))
    }

    /// Has a running job killed by its own runner, which unlike Slurm gives it no time to save.
    pub(super) fn request_kill(&self) -> Result<(), StoreError> {
        if let Some(number) = self.started_attempt()? {
            self.folder.attempt(number).request_stop(true)?;
        }
        Ok(())
    }

    /// Of the job's tasks, the one that has taken the job, or else one that still may.
    fn own_task<'a>(&self, tasks: &[&'a Task]) -> Result<Option<&'a Task>, StoreError> {
        let assigned = self.folder.assigned_task(&self.submission.name)?;
        let rank = |task: &&Task| {
            (
                assigned.as_ref() == Some(&task.job_id),
                task.state.is_alive(),
            )
        };
        Ok(tasks.iter().copied().max_by_key(rank))
    }
}

/// The plan's jobs that Slurm has, as far as the store knows.
pub fn submitted_jobs(store: &Store, plan: &Plan) -> Result<Vec<SubmittedJob>, StoreError> {
    let jobs = plan.graph.jobs.iter();
    jobs.filter_map(|job| SubmittedJob::read(store.job(job.id)).transpose())
        .collect()
}

/// Polls Slurm about submitted jobs, and remembers for how long its controller has been unreachable.
pub(super) struct Reconciler {
    client: Client,
    /// From the start of the first unanswered command to the end of the latest, until one is answered.
    outage: Option<Range<Instant>>,
}

impl Reconciler {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            outage: None,
        }
    }

    /// Runs Slurm's commands, and notes whether the controller has answered them.
    pub fn call<T>(&mut self, run: impl FnOnce(&Client) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let started = Instant::now();
        let result = run(&self.client);
        if result.as_ref().is_err_and(is_unreachable) {
            let start = self.outage.as_ref().map_or(started, |outage| outage.start);
            self.outage = Some(start..Instant::now());
        } else {
            self.outage = None;
        }
        result
    }

    /// Whether [`Self::poll`] will stop these jobs through their folders, because all of them are
    /// cancelled and the controller has not answered for a whole timeout.
    pub fn bypasses_slurm(&self, jobs: &[SubmittedJob]) -> bool {
        let is_long = |outage: &Range<Instant>| outage.end - outage.start >= self.client.timeout();
        self.outage.as_ref().is_some_and(is_long)
            && !jobs.is_empty()
            && jobs.iter().all(|job| job.is_cancelled)
    }

    /// Gets the status of each job with one `squeue` call, cancels the tasks of cancelled jobs, and
    /// records the end of the tasks that are over.
    pub fn poll(&mut self, jobs: &[SubmittedJob]) -> anyhow::Result<Vec<SlurmJobStatus>> {
        if jobs.is_empty() {
            self.outage = None;
            return Ok(Vec::new());
        }
        if self.bypasses_slurm(jobs) {
            let withdraw = |job| update_status(job, Listing::Cancelled, store::now());
            return jobs.iter().map(withdraw).collect();
        }
        self.call(|client| poll_queue(client, jobs))
    }
}

fn is_unreachable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(slurm::Error::Unreachable(_)))
}

/// Lists Slurm's queue, cancels the tasks of cancelled jobs, and returns each job's status.
fn poll_queue(client: &Client, jobs: &[SubmittedJob]) -> anyhow::Result<Vec<SlurmJobStatus>> {
    let users: BTreeSet<_> = jobs.iter().map(|job| job.submission.user).collect();
    let listed_at = store::now();
    let queue = client.queue(users)?;
    // `sbatch` itself may have sent a request twice, so a job can have several tasks.
    let mut tasks_by_job: HashMap<_, Vec<&Task>> = HashMap::new();
    for task in &queue {
        tasks_by_job
            .entry((&*task.name, task.index))
            .or_default()
            .push(task);
    }
    // Every command runs before anything is recorded, so a failed command loses no job's end.
    let mut listings = Vec::new();
    let mut to_cancel = Vec::new();
    let mut config = None;
    for job in jobs {
        let key = (&*job.submission.name, job.submission.index);
        let tasks = tasks_by_job.remove(&key).unwrap_or_default();
        if job.is_cancelled {
            let alive = tasks.iter().filter(|task| task.state.is_alive());
            to_cancel.extend(alive.map(|task| task.id.clone()));
        }
        listings.push(match job.own_task(&tasks)? {
            Some(task) => Listing::Listed(&task.state),
            None if job.is_cancelled => Listing::Cancelled,
            None => {
                let config = match &config {
                    Some(config) => config,
                    None => config.insert(client.config()?),
                };
                hidden_reason(&job.submission, config).map_or(Listing::Missing, Listing::Hidden)
            }
        });
    }
    if !to_cancel.is_empty() {
        client.cancel(&to_cancel)?;
    }
    let status = |(job, listing): (&SubmittedJob, _)| match listing {
        Listing::Listed(state) if job.is_cancelled && state.is_alive() => {
            Ok(SlurmJobStatus::Running)
        }
        listing => update_status(job, listing, listed_at),
    };
    jobs.iter().zip(listings).map(status).collect()
}

/// Records the end of the jobs whose tasks are over, and returns the statuses of the others. This
/// waits only briefly for the controller.
pub fn live_jobs(jobs: &[SubmittedJob]) -> anyhow::Result<Vec<SlurmJobStatus>> {
    let mut statuses = Reconciler::new(Client::new(command_timeout(false))).poll(jobs)?;
    statuses.retain(|status| !status.is_over());
    Ok(statuses)
}

/// Records the end of the jobs whose tasks are over. For a job that `squeue` does not list, this
/// waits until the job has shown a heartbeat or has certainly ended.
pub fn reconcile(mut jobs: Vec<SubmittedJob>, notify: &dyn Fn(&str)) -> anyhow::Result<()> {
    let mut reconciler = Reconciler::new(Client::default());
    let mut has_notified = false;
    loop {
        let mut statuses = reconciler.poll(&jobs)?.into_iter();
        jobs.retain(|_| matches!(statuses.next(), Some(SlurmJobStatus::Missing { .. })));
        if jobs.is_empty() {
            return Ok(());
        }
        if !has_notified {
            has_notified = true;
            notify(&format!(
                "`squeue` does not list {}; waiting up to {} for a sign of life",
                counted(jobs.len(), "submitted job"),
                humantime::format_duration(heartbeat::TIMEOUT)
            ));
        }
        thread::sleep(STOPPING_POLL_INTERVAL);
    }
}

/// Cancels jobs, and waits until their tasks have ended. Fails if any remains at `deadline`.
/// Returns a warning if Slurm did not answer.
pub(crate) fn cancel(
    mut jobs: Vec<SubmittedJob>,
    kill: bool,
    deadline: Instant,
) -> anyhow::Result<Option<&'static str>> {
    for job in &mut jobs {
        job.is_cancelled = true;
        if kill {
            job.request_kill()?;
        }
    }
    let mut reconciler = Reconciler::new(Client::new(command_timeout(kill)));
    let mut warning = None;
    loop {
        if reconciler.bypasses_slurm(&jobs) {
            warning = Some(WITHDRAWN_WARNING);
        }
        match reconciler.poll(&jobs) {
            Ok(statuses) => {
                let mut statuses = statuses.into_iter();
                jobs.retain(|_| statuses.next().is_some_and(|status| !status.is_over()));
            }
            Err(error) if is_unreachable(&error) => tracing::debug!("{error}"),
            Err(error) => return Err(error),
        }
        if jobs.is_empty() {
            return Ok(warning);
        }
        if Instant::now() >= deadline {
            let message = format!(
                "Slurm has not ended {} yet",
                counted(jobs.len(), "cancelled job")
            );
            let hint = "`squeue` shows why, and `orch cancel` waits again";
            return Err(Diagnostic::new(message).hint(hint).into());
        }
        thread::sleep(STOPPING_POLL_INTERVAL);
    }
}
