//! Where a plan's jobs stand, in the words that users see.

use engine::coordinator::{describe_progress, worker_progress};
use engine::status::{JobStatus, SweepState, job_statuses};
use store::{Attempt, JobState, Store};
use sweeps::Plan;

use crate::names::Titles;
use crate::output::{counted, duration, last_lines};

/// So many failed jobs are shown with their errors, and so many blocked ones.
const MOST_SHOWN: usize = 10;
/// The lines of a failed job's output that are shown.
const TAIL_LINES: usize = 5;

/// A plan's jobs, as their files show them.
pub struct Overview<'a> {
    pub plan: &'a Plan,
    states: &'a [JobState],
    statuses: Vec<JobStatus>,
    pub titles: Titles<'a>,
}

impl<'a> Overview<'a> {
    pub fn new(plan: &'a Plan, states: &'a [JobState]) -> Self {
        Self {
            plan,
            states,
            statuses: job_statuses(plan, states),
            titles: Titles::new(plan),
        }
    }

    /// The word for where a job stands.
    pub fn word(&self, job: usize) -> &'static str {
        self.statuses[job].as_str()
    }

    pub fn with_status(&self, status: JobStatus) -> impl Iterator<Item = usize> {
        (0..self.statuses.len()).filter(move |&job| self.statuses[job] == status)
    }

    /// The attempt that runs, or that has failed.
    pub fn attempt(&self, job: usize) -> Option<&'a Attempt> {
        match &self.states[job] {
            JobState::Running(attempt) | JobState::Failed(attempt) => Some(attempt),
            JobState::Done(_) | JobState::Pending => None,
        }
    }

    fn title(&self, job: usize) -> String {
        self.titles.with_id(&self.plan.graph.jobs[job])
    }

    /// Such as "5 jobs: 3 done, 2 failed".
    pub fn counts(&self) -> String {
        let counts =
            JobStatus::ALL.map(|status| (self.with_status(status).count(), status.as_str()));
        let counts = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, word)| format!("{count} {word}"));
        let later = self.plan.search.pending.values().sum::<usize>();
        let later = (later > 0).then(|| format!("and about {later} more after a search"));
        format!(
            "{}: {}",
            counted(self.statuses.len(), "job"),
            counts.chain(later).collect::<Vec<_>>().join(", ")
        )
    }

    /// The failed jobs with the ends of their errors, and the jobs that they block.
    pub fn failures(&self) -> String {
        let mut text = String::new();
        for status in [JobStatus::Failed, JobStatus::Blocked] {
            let mut jobs = self.with_status(status);
            for job in jobs.by_ref().take(MOST_SHOWN) {
                text += &format!("{} {}", status.as_str(), self.title(job));
                text += &match self.attempt(job).and_then(Attempt::failure) {
                    Some(failure) => format!(
                        ": {}\n{}",
                        failure.message,
                        last_lines(&failure.tail, TAIL_LINES)
                    ),
                    None => "\n".to_owned(),
                };
            }
            if let more @ 1.. = jobs.count() {
                text += &format!(
                    "and {more} more {} (`orch status --jobs` lists all)\n",
                    status.as_str()
                );
            }
        }
        text
    }

    /// A line for each running job.
    pub fn running(&self, store: &Store) -> String {
        let line = |job: usize| {
            let attempt = self.attempt(job)?;
            let progress = worker_progress(&store.job(self.plan.graph.jobs[job].id));
            let progress = progress.map(|progress| format!(": {}", describe_progress(&progress)));
            let (title, took) = (self.title(job), duration(attempt.seconds()));
            Some(format!(
                "running {title} on {} for {took}{}\n",
                place(attempt),
                progress.unwrap_or_default()
            ))
        };
        self.with_status(JobStatus::Running)
            .filter_map(line)
            .collect()
    }

    /// The sweep's state. `is_live` says that a coordinator runs it, and `is_in_slurm` that Slurm
    /// still has jobs of it.
    pub fn state(&self, is_live: bool, is_in_slurm: bool) -> SweepState {
        if is_live {
            SweepState::Running
        } else {
            SweepState::without_coordinator(self.plan, &self.statuses, is_in_slurm)
        }
    }
}

/// An attempt's node, its cards, or "CPU".
fn place(attempt: &Attempt) -> String {
    let cards: Vec<_> = attempt
        .cards
        .iter()
        .map(|card| format!("GPU {}", card.index))
        .collect();
    if let Some(id) = &attempt.slurm_job {
        format!("{} (Slurm job {id})", attempt.host)
    } else if cards.is_empty() {
        "CPU".to_owned()
    } else {
        cards.join(", ")
    }
}
