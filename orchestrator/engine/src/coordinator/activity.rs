//! What each running job is doing, as far as its files and its card tell.

use results::Metric;
use serde::{Deserialize, Serialize};
use store::{JobFolder, Journal, Metrics, StoreError};
use sweeps::Job;

use super::{CardReport, progress};

/// The most bytes of a program's metrics that are read at one look.
const MOST_READ: u64 = 1 << 20;

/// One running job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub title: String,
    /// The numbers of its cards.
    pub cards: Vec<u32>,
    /// Such as "12/30".
    pub epoch: Option<String>,
    /// As text, since it may be NaN.
    pub loss: Option<String>,
    /// The best validation score so far.
    pub best: Option<f64>,
    /// The bytes that it holds on its cards.
    pub memory: Option<u64>,
    pub seconds_left: Option<f64>,
}

/// Follows one job.
#[derive(Debug, Default)]
pub struct Tracker {
    attempt: u32,
    journal: Journal,
    last: Metrics,
    best: Option<f64>,
}

impl Tracker {
    /// `None` until the job's attempt has begun.
    pub fn look(
        &mut self,
        job: &Job,
        folder: &JobFolder,
        cards: &[CardReport],
    ) -> Option<Activity> {
        let attempt = folder.record(folder.latest_number().ok()?).ok()??;
        if attempt.end.is_some() {
            return None;
        } else if attempt.number != self.attempt {
            *self = Self {
                attempt: attempt.number,
                ..Self::default()
            };
        }
        let mut seconds_left = None;
        if !job.is_built_in() {
            // A job is shown even if its figures cannot be read.
            let _ = self.catch_up(folder);
        } else if let Some(progress) = progress(folder) {
            self.last = progress.values.into_iter().collect();
            (self.best, seconds_left) = (
                self.last.get("best").copied().flatten(),
                progress.seconds_left,
            );
        }
        let own = cards.iter().map(|entry| &entry.card);
        let own = own.filter(|card| attempt.cards.iter().any(|used| used.uuid == card.uuid));
        let mark = attempt.mark.clone().try_into().ok();
        let memory = mark.map(|mark| own.map(|card| card.used_by(mark)).sum());
        let of = job.params.get("epochs").map(|all| format!("/{all}"));
        let epoch = self.last.get("epoch").copied().flatten();
        Some(Activity {
            title: String::new(),
            cards: attempt.cards.iter().map(|card| card.index).collect(),
            epoch: epoch.map(|epoch| format!("{}{}", epoch.floor(), of.unwrap_or_default())),
            loss: self
                .loss()
                .map(|loss| Metric::named("").format(loss.unwrap_or(f64::NAN))),
            best: self.best,
            memory: memory.filter(|&bytes| bytes > 0),
            seconds_left,
        })
    }

    fn catch_up(&mut self, folder: &JobFolder) -> Result<(), StoreError> {
        let new = self.journal.take_new(folder, self.attempt, MOST_READ)?;
        if new.replace_earlier {
            (self.last, self.best) = (Metrics::new(), None);
        }
        let rows = new.rows;
        self.last.extend(rows.iter().flat_map(Metrics::clone));
        if let Some((name, higher)) = self.score() {
            let scores = rows.iter().filter_map(|row| *row.get(name)?);
            let better = if higher { f64::max } else { f64::min };
            self.best = scores.chain(self.best).reduce(better);
        }
        Ok(())
    }

    /// The first validation metric whose direction is known, and that direction.
    fn score(&self) -> Option<(&String, bool)> {
        let mut names = self.last.keys().filter(|name| is_validation(name));
        names.find_map(|name| Some((name, Metric::named(name).higher_is_better?)))
    }

    fn loss(&self) -> Option<Option<f64>> {
        let is_loss = |name: &str| name.to_lowercase().contains("loss") && !is_validation(name);
        self.last
            .iter()
            .find(|(name, _)| is_loss(name))
            .map(|(_, value)| *value)
    }
}

fn is_validation(name: &str) -> bool {
    let known = ["val", "valid", "validation", "dev", "eval"];
    let mut words = name.split(|c: char| !c.is_alphanumeric());
    words.any(|word| known.contains(&&*word.to_lowercase()))
}
