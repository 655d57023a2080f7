//! What the user sees while a sweep runs: bars on a terminal, plain lines elsewhere.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use runs::Attempt;

use super::{Mission, describe_progress, describe_wait};
use crate::names::Titles;
use crate::output::{clean, duration, say};
use crate::scheduler::{End, Launch, Notice, Outlook, Wait};
use crate::worker::Progress;

/// More bars than this would not fit a screen.
const MOST_BARS: usize = 16;
/// Without a terminal, the state of things is written down this often.
const HEARTBEAT: Duration = Duration::from_secs(60);

pub struct View<'a> {
    mission: &'a Mission<'a>,
    titles: Titles<'a>,
    /// `None` without a terminal.
    screen: Option<(MultiProgress, ProgressBar)>,
    bars: HashMap<usize, ProgressBar>,
    done: usize,
    total: usize,
    last_heartbeat: Instant,
    /// What the sweep was last said to stand still for.
    stalled_on: Option<Wait>,
    troubled: bool,
}

fn bar(screen: &MultiProgress, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    screen.add(
        ProgressBar::new(1)
            .with_style(style.progress_chars("=> "))
            .with_finish(ProgressFinish::AndClear),
    )
}

impl<'a> View<'a> {
    pub fn new(mission: &'a Mission<'a>) -> Self {
        let screen = Some(MultiProgress::new())
            .filter(|screen| !screen.is_hidden())
            .map(|screen| {
                let overall = bar(&screen, "[{bar:20}] {wide_msg}");
                (screen, overall)
            });
        let done = mission.done_before();
        Self {
            mission,
            titles: Titles::new(mission.plan),
            screen,
            bars: HashMap::new(),
            done,
            total: done + mission.wanted().count(),
            last_heartbeat: Instant::now(),
            stalled_on: None,
            troubled: false,
        }
    }

    /// A line that stays on the screen.
    pub fn line(&self, text: &str) {
        match &self.screen {
            Some((screen, _)) => drop(screen.println(clean(text).trim_end())),
            None => say(text),
        }
    }

    /// Only the first is shown: the others are the same trouble, met by other jobs.
    pub fn trouble(&mut self, message: &str) {
        if !std::mem::replace(&mut self.troubled, true) {
            self.line(&format!("error: no more jobs are started: {message}"));
        }
    }

    fn title(&self, job: usize) -> String {
        self.titles.with_id(&self.mission.plan.jobs[job])
    }

    pub fn started(&mut self, launch: &Launch) {
        let cards: Vec<_> = launch
            .cards
            .iter()
            .map(|&card| self.mission.gpus.cards[card].to_string())
            .collect();
        let place = if cards.is_empty() {
            "CPU".to_owned()
        } else {
            cards.join(", ")
        };
        match &self.screen {
            None => say(&format!("started {} on {place}", self.title(launch.job))),
            Some((screen, _)) if self.bars.len() < MOST_BARS => {
                let title = self.titles.of(&self.mission.plan.jobs[launch.job]);
                let bar = bar(screen, "  {prefix} {elapsed} {wide_msg}");
                bar.set_prefix(format!("{place}: {title}"));
                self.bars.insert(launch.job, bar);
            }
            Some(_) => {}
        }
    }

    pub fn outcome(&mut self, job: usize, attempt: &Attempt) {
        if let Some(failure) = attempt.failure() {
            self.line(&format!("failed {}: {}", self.title(job), failure.message));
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
            self.line(&format!("stopped {}", self.title(job)));
        }
    }

    pub fn ended(&mut self, job: usize, end: End) {
        if let (Some((screen, _)), Some(bar)) = (&self.screen, self.bars.remove(&job)) {
            screen.remove(&bar);
        }
        match end {
            End::Lost => self.line(&format!("lost {}: its runner was killed", self.title(job))),
            End::Taken if self.screen.is_none() => say(&format!(
                "{} is left to the sweep that has it",
                self.title(job)
            )),
            End::NoRoom if self.screen.is_none() => say(&format!(
                "{} waits after all: its GPU has filled up",
                self.title(job)
            )),
            _ => {}
        }
    }

    pub fn notice(&self, notice: Notice) {
        let cards = &self.mission.gpus.cards;
        self.line(&match notice {
            Notice::Retrying(job) => format!("trying {} again", self.title(job)),
            Notice::RetryingAlone(job) => {
                format!("trying {} again with a GPU to itself", self.title(job))
            }
            Notice::Moving(job) => format!("trying {} again on another GPU", self.title(job)),
            Notice::SetAside(card) => {
                format!("{} is set aside: jobs keep dying on it", cards[card])
            }
            Notice::Reinstated(card) => format!(
                "{} is back in use: those jobs fail elsewhere too",
                cards[card]
            ),
        });
    }

    pub fn refresh(&mut self, outlook: &Outlook, progress: &HashMap<usize, Progress>) {
        let stalled_on = stalled_on(outlook);
        if let Some((_, overall)) = &self.screen {
            for (job, bar) in &self.bars {
                bar.set_message(progress.get(job).map(describe_progress).unwrap_or_default());
            }
            overall.set_length(outlook.total() as u64);
            overall.set_position(outlook.done as u64);
            overall.set_message(summary(outlook));
        } else if self.last_heartbeat.elapsed() >= HEARTBEAT
            || stalled_on.is_some() && stalled_on != self.stalled_on
        {
            self.last_heartbeat = Instant::now();
            say(&summary(outlook));
            for (&job, progress) in progress {
                say(&format!(
                    "  {}: {}",
                    self.title(job),
                    describe_progress(progress)
                ));
            }
        }
        self.stalled_on = stalled_on;
    }

    pub fn finish(&mut self) {
        self.bars.clear();
        self.screen = None;
    }
}

/// Why nothing runs, if nothing does.
fn stalled_on(outlook: &Outlook) -> Option<Wait> {
    let mut waits = outlook.waiting.iter().map(|(wait, _)| *wait);
    waits
        .find(|wait| *wait != Wait::Dependency)
        .filter(|_| outlook.running == 0)
}

fn summary(outlook: &Outlook) -> String {
    let mut text = format!("{}/{} jobs done", outlook.done, outlook.total());
    for (count, word) in [
        (outlook.running, "running"),
        (outlook.failed, "failed"),
        (outlook.blocked, "blocked"),
    ] {
        if count > 0 {
            text += &format!(", {count} {word}");
        }
    }
    if let Some(wait) = stalled_on(outlook) {
        text += &format!(", waiting {}", describe_wait(wait));
    }
    text + &outlook
        .seconds_left
        .map(|left| format!(", about {} left", duration(left)))
        .unwrap_or_default()
}
