//! The cards: which have room, and which are to blame when jobs die.
//!
//! A failure alone does not tell a bad card from a bad job. So a card on which jobs keep dying is
//! only a suspect: those jobs run once more on a card that is known to work, and that settles it.

use std::collections::BTreeSet;

use launch::{Load, Share};
use serde::{Deserialize, Serialize};

/// So many jobs must die on a card in a row for it to be set aside.
const STREAK: usize = 3;

/// Whether a card is given jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    InUse,
    SetAside,
    /// Not chosen, or taken out by the user.
    Out,
}

/// What a job needs of the pool, however empty that is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Demand {
    pub cards: usize,
    /// The declared bytes on each, or 0.
    pub memory: u64,
    /// The cards that the job cannot run on.
    pub excluded: Vec<usize>,
}

#[derive(Debug)]
struct Slot {
    /// The card's position in the pool.
    card: usize,
    standing: Standing,
    /// Its bytes, once a reading has told.
    memory: Option<u64>,
    /// The last reading, with our launches since.
    load: Option<Load>,
    /// Our own jobs. A reading may have been taken before their runners had reserved the card.
    ours: Vec<(usize, Share)>,
    successes: usize,
    /// The jobs that have died here since the last success.
    victims: Vec<usize>,
    /// Whether one of them has since succeeded on another card.
    convicted: bool,
}

impl Slot {
    fn new(card: usize, standing: Standing) -> Self {
        Self {
            card,
            standing,
            memory: None,
            load: None,
            ours: Vec::new(),
            successes: 0,
            victims: Vec::new(),
            convicted: false,
        }
    }

    fn is_proven(&self) -> bool {
        self.standing == Standing::InUse && self.successes > 0
    }

    fn could_serve(&self, demand: &Demand) -> bool {
        self.standing == Standing::InUse
            && !demand.excluded.contains(&self.card)
            && self.memory.is_none_or(|memory| memory >= demand.memory)
    }

    fn admits(&self, share: Share) -> bool {
        self.load.is_some_and(|load| {
            let mut own = Load {
                memory: load.memory,
                foreign: load.foreign,
                exclusive: load.exclusive,
                ..Load::default()
            };
            self.ours.iter().for_each(|&(_, share)| own.add(share));
            load.admits(share) && own.admits(share)
        })
    }
}

#[derive(Debug)]
pub(super) struct Pool {
    slots: Vec<Slot>,
    /// No card is set aside that one of these could not do without.
    demands: BTreeSet<Demand>,
    jobs_per_card: usize,
}

impl Pool {
    pub fn new(standings: &[Standing], demands: BTreeSet<Demand>, jobs_per_card: usize) -> Self {
        Self {
            slots: (0..)
                .zip(standings)
                .map(|(card, &standing)| Slot::new(card, standing))
                .collect(),
            demands,
            jobs_per_card,
        }
    }

    pub fn standing(&self, card: usize) -> Standing {
        self.slots[card].standing
    }

    /// Puts a card in or takes it out, and forgets what was held against it.
    pub fn set_standing(&mut self, card: usize, standing: Standing) {
        let slot = &mut self.slots[card];
        (slot.standing, slot.convicted) = (standing, false);
        slot.victims.clear();
    }

    pub fn jobs_on(&self, card: usize) -> Vec<usize> {
        self.slots[card].ours.iter().map(|&(job, _)| job).collect()
    }

    pub fn read(&mut self, loads: Vec<Option<Load>>) {
        for (slot, load) in self.slots.iter_mut().zip(loads) {
            slot.load = load;
            slot.memory = load.map_or(slot.memory, |load| load.memory);
        }
    }

    /// Launches nothing more on these cards until the next reading.
    pub fn distrust_reading(&mut self, cards: &[usize]) {
        cards.iter().for_each(|&card| self.slots[card].load = None);
    }

    /// The memory of the smallest card in use.
    pub fn smallest(&self) -> Option<u64> {
        let in_use = self
            .slots
            .iter()
            .filter(|slot| slot.standing == Standing::InUse);
        in_use.filter_map(|slot| slot.memory).min()
    }

    /// How many cards in use have neither a job nor a reading, as all have when a sweep starts.
    pub fn unread(&self) -> usize {
        let is_unread = |slot: &&Slot| {
            slot.standing == Standing::InUse && slot.load.is_none() && slot.ours.is_empty()
        };
        self.slots.iter().filter(is_unread).count()
    }

    /// Cards with room. A job that died on a suspect card takes only proven ones.
    pub fn find(&self, demand: &Demand, share: Share, moved: bool) -> Option<Vec<usize>> {
        let proven_only = moved
            && self
                .slots
                .iter()
                .any(|slot| slot.is_proven() && slot.could_serve(demand));
        let usable = |slot: &Slot| {
            slot.could_serve(demand)
                && (slot.is_proven() || !proven_only)
                && slot.ours.len() < self.jobs_per_card
                && slot.admits(share)
        };
        let mut cards: Vec<_> = (0..self.slots.len())
            .filter(|&c| usable(&self.slots[c]))
            .collect();
        cards.sort_by_key(|&c| {
            (
                self.slots[c].load.map(|load| load.jobs),
                self.slots[c].victims.len(),
            )
        });
        cards.get(..demand.cards).map(<[usize]>::to_vec)
    }

    pub fn occupy(&mut self, cards: &[usize], job: usize, share: Share) {
        for &card in cards {
            self.slots[card].ours.push((job, share));
            self.slots[card]
                .load
                .iter_mut()
                .for_each(|load| load.add(share));
        }
    }

    pub fn vacate(&mut self, cards: &[usize], job: usize) {
        cards
            .iter()
            .for_each(|&card| self.slots[card].ours.retain(|&(other, _)| other != job));
    }

    pub fn credit(&mut self, card: usize) {
        let slot = &mut self.slots[card];
        slot.successes += 1;
        // A card that is set aside keeps its victims, whose second tries decide its case.
        if slot.standing == Standing::InUse {
            slot.victims.clear();
        }
    }

    /// Notes that `job` died on `card`. Returns whether that sets the card aside.
    pub fn blame(&mut self, card: usize, job: usize) -> bool {
        let dispensable = self.can_spare(card);
        let slot = &mut self.slots[card];
        if !slot.victims.contains(&job) {
            slot.victims.push(job);
        }
        let suspect = slot.standing == Standing::InUse && slot.victims.len() >= STREAK;
        if suspect && dispensable {
            slot.standing = Standing::SetAside;
            return true;
        }
        false
    }

    /// Whether the sweep goes on without this card. A card that a stranger has filled since the
    /// start is nothing to fall back on.
    fn can_spare(&self, card: usize) -> bool {
        let others = || {
            self.slots
                .iter()
                .enumerate()
                .filter(move |(other, _)| *other != card)
                .map(|(_, slot)| slot)
        };
        let is_met = |demand: &Demand| {
            others().filter(|slot| slot.could_serve(demand)).count() >= demand.cards
        };
        let is_ours = |slot: &Slot| {
            slot.is_proven() || slot.standing == Standing::InUse && !slot.ours.is_empty()
        };
        self.demands.iter().all(is_met) && others().any(is_ours)
    }

    /// The victims that deserve a try on a proven card, each with the card that it died on.
    /// When nothing else is left to do, a card on which nothing has worked is suspect too.
    pub fn victims(&self, at_the_end: bool) -> Vec<(usize, usize)> {
        if !self.slots.iter().any(Slot::is_proven) {
            return Vec::new();
        }
        let suspect =
            |slot: &Slot| slot.standing == Standing::SetAside || at_the_end && slot.successes == 0;
        let suspects = self
            .slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| suspect(slot));
        suspects
            .flat_map(|(card, slot)| slot.victims.iter().map(move |&job| (job, card)))
            .collect()
    }

    /// One of the card's victims has succeeded elsewhere.
    pub fn convict(&mut self, card: usize) {
        self.slots[card].convicted = true;
    }

    /// One of the card's victims has failed elsewhere too. Returns whether that brings it back.
    pub fn acquit(&mut self, card: usize, job: usize) -> bool {
        let slot = &mut self.slots[card];
        slot.victims.retain(|&victim| victim != job);
        let cleared =
            slot.standing == Standing::SetAside && !slot.convicted && slot.victims.is_empty();
        if cleared {
            slot.standing = Standing::InUse;
        }
        cleared
    }
}
