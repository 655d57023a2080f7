//! What the user sees while a sweep runs: the board on a terminal, plain lines elsewhere.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use store::Attempt;

use super::board::{Board, stalled_on, summary, tell};
use super::{Mission, Report, describe_progress, progress};
use crate::names::Titles;
use crate::output::{duration, say};
use crate::scheduler::{JobEnd, Launch, Notice, WaitReason};

/// Without a terminal, the state of things is written down this often.
const HEARTBEAT: Duration = Duration::from_secs(60);

pub struct View<'a> {
    mission: &'a Mission<'a>,
    pub titles: Titles<'a>,
    /// `None` without a terminal.
    screen: Option<Board>,
    done: usize,
    total: usize,
    last_heartbeat: Instant,
    /// What the sweep was last said to stand still for.
    stalled_on: Option<WaitReason>,
    /// The reasons that Slurm has been said to give.
    reasons: HashSet<String>,
    troubled: bool,
}

impl<'a> View<'a> {
    pub fn new(mission: &'a Mission<'a>) -> Self {
        let done = mission.done_before();
        Self {
            mission,
            titles: Titles::new(mission.plan),
            screen: Board::open(),
            done,
            total: done + mission.wanted().count(),
            last_heartbeat: Instant::now(),
            stalled_on: None,
            reasons: HashSet::new(),
            troubled: false,
        }
    }

    /// Only the first is shown: the others are the same trouble, met by other jobs.
    pub fn trouble(&mut self, message: &str) {
        if !std::mem::replace(&mut self.troubled, true) {
            tell(&format!("error: no more jobs are started: {message}"));
        }
    }

    pub fn title(&self, job: usize) -> String {
        self.titles.with_id(&self.mission.plan.graph.jobs[job])
    }

    pub fn started(&mut self, launch: &Launch) {
        let cards: Vec<_> = launch
            .gpus
            .iter()
            .map(|&card| self.mission.gpus.devices[card.0].to_string())
            .collect();
        let place = if cards.is_empty() {
            "CPU".to_owned()
        } else {
            cards.join(", ")
        };
        if self.screen.is_none() {
            say(&format!("started {} on {place}", self.title(launch.job.0)));
        }
    }

    pub fn outcome(&mut self, job: usize, attempt: &Attempt) {
        if let Some(failure) = attempt.failure() {
            tell(&format!("failed {}: {}", self.title(job), failure.message));
        } else if attempt.success().is_some() {
            self.done += 1;
            if self.screen.is_none() {
                let (title, took) = (self.title(job), duration(attempt.seconds()));
                say(&format!(
                    "[{}/{}] done {title} in {took}",
                    self.done, self.total
                ));
            }
        } else {
            tell(&format!("stopped {}", self.title(job)));
        }
    }

    pub fn ended(&mut self, job: usize, end: JobEnd) {
        match end {
            JobEnd::RunnerDied => tell(&format!("lost {}: its runner was killed", self.title(job))),
            JobEnd::ClaimedElsewhere if self.screen.is_none() => say(&format!(
                "{} is left to the sweep that has it",
                self.title(job)
            )),
            JobEnd::GpuFull if self.screen.is_none() => say(&format!(
                "{} waits after all: its GPU has filled up",
                self.title(job)
            )),
            _ => {}
        }
    }

    pub fn notice(&self, notice: &Notice) {
        tell(&notice.message(|job| self.title(job.0), &self.mission.gpus.devices));
    }

    pub fn refresh(&mut self, report: &Report, running: &[usize]) {
        let stalled_on = stalled_on(&report.outlook);
        let reasons = report.slurm.keys();
        let has_news = reasons
            .filter(|&reason| self.reasons.insert(reason.clone()))
            .count()
            > 0;
        if let Some(board) = &self.screen {
            board.draw(report);
        } else if has_news
            || self.last_heartbeat.elapsed() >= HEARTBEAT
            || stalled_on.is_some() && stalled_on != self.stalled_on
        {
            self.last_heartbeat = Instant::now();
            say(&summary(&report.outlook));
            crate::cluster::describe(&report.slurm)
                .lines()
                .for_each(say);
            for &job in running {
                if let Some(progress) = progress(&self.mission.folder(job)) {
                    say(&format!(
                        "  {}: {}",
                        self.title(job),
                        describe_progress(&progress)
                    ));
                }
            }
        }
        self.stalled_on = stalled_on;
    }

    pub fn finish(&mut self) {
        self.screen = None;
    }
}
