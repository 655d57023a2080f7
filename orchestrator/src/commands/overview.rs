//! Where a plan's jobs stand, in the words that users see.

use std::cell::LazyCell;

use store::{Attempt, JobState, Store};
use sweeps::{Choice, Plan};

use crate::coordinator::{describe_progress, progress};
use crate::names::{Titles, positions};
use crate::output::{counted, duration, last_lines};

/// So many failed jobs are shown with their errors, and so many blocked ones.
const MOST_SHOWN: usize = 10;
/// The lines of a failed job's output that are shown.
const TAIL_LINES: usize = 5;

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Done,
    Running,
    Failed,
    /// It needs a job that has failed.
    Blocked,
    Pending,
}

impl Phase {
    pub const ALL: [Self; 5] = [
        Self::Done,
        Self::Running,
        Self::Failed,
        Self::Blocked,
        Self::Pending,
    ];

    pub fn word(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Running => "running",
            Self::Failed => "failed",
            Self::Blocked => "blocked",
            Self::Pending => "pending",
        }
    }
}

/// A plan's jobs, as their files show them.
pub struct Overview<'a> {
    pub plan: &'a Plan,
    states: &'a [JobState],
    phases: Vec<Phase>,
    pub titles: Titles<'a>,
}

impl<'a> Overview<'a> {
    pub fn new(plan: &'a Plan, states: &'a [JobState]) -> Self {
        let positions = LazyCell::new(|| positions(plan));
        let mut phases: Vec<Phase> = Vec::with_capacity(states.len());
        for (job, state) in plan.graph.jobs.iter().zip(states) {
            let holds_up = |need| matches!(phases[positions[need]], Phase::Failed | Phase::Blocked);
            phases.push(match state {
                JobState::Done(_) => Phase::Done,
                JobState::Running(_) => Phase::Running,
                JobState::Failed(_) => Phase::Failed,
                JobState::Pending if job.needs.values().any(holds_up) => Phase::Blocked,
                JobState::Pending => Phase::Pending,
            });
        }
        Self {
            plan,
            states,
            phases,
            titles: Titles::new(plan),
        }
    }

    /// The word for where a job stands.
    pub fn word(&self, job: usize) -> &'static str {
        self.phases[job].word()
    }

    pub fn in_phase(&self, phase: Phase) -> impl Iterator<Item = usize> {
        (0..self.phases.len()).filter(move |&job| self.phases[job] == phase)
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
        let counts = Phase::ALL.map(|phase| (self.in_phase(phase).count(), phase.word()));
        let counts = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, word)| format!("{count} {word}"));
        let later = self.plan.search.pending.values().sum::<usize>();
        let later = (later > 0).then(|| format!("and about {later} more after a search"));
        format!(
            "{}: {}",
            counted(self.phases.len(), "job"),
            counts.chain(later).collect::<Vec<_>>().join(", ")
        )
    }

    /// The failed jobs with the ends of their errors, and the jobs that they block.
    pub fn failures(&self) -> String {
        let mut text = String::new();
        for phase in [Phase::Failed, Phase::Blocked] {
            let mut jobs = self.in_phase(phase);
            for job in jobs.by_ref().take(MOST_SHOWN) {
                text += &format!("{} {}", phase.word(), self.title(job));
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
                    phase.word()
                );
            }
        }
        text
    }

    /// A line for each running job.
    pub fn running(&self, store: &Store) -> String {
        let line = |job: usize| {
            let attempt = self.attempt(job)?;
            let progress = progress(&store.job(self.plan.graph.jobs[job].id));
            let progress = progress.map(|progress| format!(": {}", describe_progress(&progress)));
            let (title, took) = (self.title(job), duration(attempt.seconds()));
            Some(format!(
                "running {title} on {} for {took}{}\n",
                place(attempt),
                progress.unwrap_or_default()
            ))
        };
        self.in_phase(Phase::Running).filter_map(line).collect()
    }

    /// One word for the whole sweep. `live` says that a coordinator runs it.
    pub fn state(&self, live: bool) -> &'static str {
        let any = |phase| self.phases.contains(&phase);
        match () {
            () if live => "running",
            () if any(Phase::Running) => "finishing",
            () if any(Phase::Failed)
                || choices(self.plan).any(|choice| choice.winner.is_none()) =>
            {
                "failed"
            }
            () if any(Phase::Pending) || awaits_choice(self.plan) => "stopped",
            () => "done",
        }
    }
}

/// The rounds of search that have ended, in all of a plan's tables.
pub fn choices(plan: &Plan) -> impl Iterator<Item = &Choice> {
    plan.tables().iter().flat_map(|table| &table.search.rounds)
}

/// Whether one of a plan's cells has no winner yet.
pub fn awaits_choice(plan: &Plan) -> bool {
    plan.table_runs().any(|run| run.jobs.is_empty())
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
