//! A search with every outcome planned ahead, and the plan that the results so far make of it.
//!
//! So a mistake in any round is found before anything runs, and a sweep goes on without its recipe.
//! Choosing is a function of finished jobs, which never change: a kill cannot alter a choice.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::digest::Encoder;
use crate::plan::JobIndex;
use crate::{Name, Params, Plan, Run};

/// How far a plan's searches have come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SearchState {
    /// One for each cell, in place of the table's runs, until [`Plan::decide`] has been applied.
    pub trees: Vec<SearchTree>,
    /// The candidates' runs in the rounds that have been reached. No table shows them.
    pub trials: Vec<Run>,
    /// The rounds that have ended.
    pub rounds: Vec<RoundResult>,
    /// By stage, how many more jobs there will be if each round's first candidate wins.
    pub pending: BTreeMap<Name, usize>,
    /// The id of the undecided plan. A decided plan keeps that id as it grows.
    pub decided_from: Option<crate::Digest>,
}

/// One cell's search.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SearchTree {
    /// The cell's runs without jobs, which stand in until the last round has a winner.
    pub(crate) waiting: Vec<Run>,
    pub(crate) first: Step,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    Round {
        number: usize,
        metric: String,
        minimize: bool,
        candidates: Vec<Candidate>,
    },
    Final(Vec<Run>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Candidate {
    /// Those of the round's keys that it reads.
    pub values: Params,
    /// One for each of the round's seeds.
    pub trials: Vec<Run>,
    /// What follows if it wins.
    pub next: Step,
}

/// How one round of one cell has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundResult {
    pub label: Name,
    pub cell: Params,
    /// Counted from 1.
    pub round: usize,
    pub metric: String,
    pub minimize: bool,
    /// In the recipe's order.
    pub candidates: Vec<CandidateScore>,
    /// The place of the first of the best. `None` if no candidate has a score.
    pub winner: Option<usize>,
}

/// How a candidate did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CandidateScore {
    pub values: Params,
    /// The mean over the round's seeds. `None` if one of them has failed or has no finite value.
    pub score: Option<f64>,
}

impl fmt::Display for RoundResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |params: &Params| {
            String::from_iter(params.iter().map(|(key, value)| format!(" {key}={value}")))
        };
        let (metric, count) = (&self.metric, self.candidates.len());
        write!(
            f,
            "{}{}, round {}: ",
            self.label,
            words(&self.cell),
            self.round
        )?;
        let Some(CandidateScore {
            values,
            score: Some(score),
        }) = self.winner.map(|place| &self.candidates[place])
        else {
            return write!(f, "none of the {count} candidates has a finite `{metric}`");
        };
        let best = if self.minimize { "lowest" } else { "highest" };
        let score = format!("{score:.3e}").parse().unwrap_or(*score);
        write!(
            f,
            "chose{} ({metric} {score}, the {best} of {count}",
            words(values)
        )?;
        match self
            .candidates
            .iter()
            .filter(|standing| standing.score.is_none())
            .count()
        {
            0 => f.write_str(")"),
            unscored => write!(f, "; {unscored} without a score)"),
        }
    }
}

/// A run's value of a metric: `None` while it may yet come, and NaN if it will not.
type Score<'a, E> = dyn FnMut(&Run, &str) -> Result<Option<f64>, E> + 'a;

impl SearchTree {
    /// Follows the winners into `plan`. Gives the step that is not reached, if there is one.
    fn follow<E>(&self, plan: &mut Plan, score: &mut Score<E>) -> Result<Option<&Step>, E> {
        let mut step = &self.first;
        loop {
            let (round, metric, minimize, candidates) = match step {
                Step::Round {
                    number,
                    metric,
                    minimize,
                    candidates,
                } => (*number, metric, *minimize, candidates),
                Step::Final(runs) => {
                    plan.table.runs.extend_from_slice(runs);
                    return Ok(None);
                }
            };
            plan.search.trials.extend(
                candidates
                    .iter()
                    .flat_map(|candidate| candidate.trials.iter().cloned()),
            );
            let standings = standings(candidates, metric, score)?;
            let winner = standings
                .as_deref()
                .and_then(|standings| best(standings, minimize));
            plan.search
                .rounds
                .extend(standings.map(|candidates| RoundResult {
                    label: self.waiting[0].label.clone(),
                    cell: self.waiting[0].cell.clone(),
                    round,
                    metric: metric.clone(),
                    minimize,
                    candidates,
                    winner,
                }));
            match winner {
                Some(place) => step = &candidates[place].next,
                None => {
                    plan.table.runs.extend_from_slice(&self.waiting);
                    return Ok(Some(&candidates[0].next));
                }
            }
        }
    }
}

/// `None` until every trial has ended.
fn standings<E>(
    candidates: &[Candidate],
    metric: &str,
    score: &mut Score<E>,
) -> Result<Option<Vec<CandidateScore>>, E> {
    let mut standings = Vec::new();
    for Candidate { values, trials, .. } in candidates {
        let mut scores = Vec::new();
        for trial in trials {
            let Some(score) = score(trial, metric)? else {
                return Ok(None);
            };
            scores.push(score);
        }
        // Rounding must not break a tie between the same scores on other seeds.
        scores.sort_by(f64::total_cmp);
        let mean = scores.iter().sum::<f64>() / scores.len() as f64;
        standings.push(CandidateScore {
            values: values.clone(),
            score: mean.is_finite().then_some(mean),
        });
    }
    Ok(Some(standings))
}

fn best(standings: &[CandidateScore], minimize: bool) -> Option<usize> {
    let sign = if minimize { -1.0 } else { 1.0 };
    let scored = standings
        .iter()
        .enumerate()
        .filter_map(|(place, standing)| Some((place, sign * standing.score?)));
    scored
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
        .map(|(place, _)| place)
}

impl Step {
    /// The runs from here on, if the first candidate wins every round.
    fn usual_runs(&self) -> Vec<&Run> {
        match self {
            Self::Final(runs) => runs.iter().collect(),
            Self::Round { candidates, .. } => {
                let trials = candidates.iter().flat_map(|candidate| &candidate.trials);
                trials.chain(candidates[0].next.usual_runs()).collect()
            }
        }
    }

    /// The runs of every outcome.
    pub(crate) fn runs(&self) -> Vec<&Run> {
        match self {
            Self::Final(runs) => runs.iter().collect(),
            Self::Round { candidates, .. } => (candidates.iter())
                .flat_map(|candidate| candidate.trials.iter().chain(candidate.next.runs()))
                .collect(),
        }
    }

    /// Encodes how winners are chosen.
    pub(crate) fn encode(&self, encoder: &mut Encoder) {
        if let Self::Round {
            metric,
            minimize,
            candidates,
            ..
        } = self
        {
            encoder.text(metric).number(u64::from(*minimize));
            candidates
                .iter()
                .for_each(|candidate| candidate.next.encode(encoder));
        }
    }
}

impl Plan {
    /// Whether it has a search, and so must be [decided](Self::decide) before it can run.
    pub fn has_searches(&self) -> bool {
        self.tables()
            .iter()
            .any(|table| !table.search.trees.is_empty())
    }

    /// The plan as far as its searches are decided, with the jobs of the rounds that are reached.
    ///
    /// `score` gives a run's value of a metric: `None` while it may yet come, and NaN if it will not.
    pub fn decide<E>(&self, score: &mut Score<E>) -> Result<Self, E> {
        self.decide_with(score, &mut Vec::new())
    }

    /// Adds to `later` the runs that would follow if first candidates won.
    fn decide_with<'a, E>(
        &'a self,
        score: &mut Score<E>,
        later: &mut Vec<&'a Run>,
    ) -> Result<Self, E> {
        let mut plan = Self {
            name: self.name.clone(),
            recipe: self.recipe.clone(),
            own: self.own,
            table: self.table.clone(),
            preview: self.preview.clone(),
            ..Self::default()
        };
        let earlier = later.len();
        for part in &self.parts {
            plan.parts.push(part.decide_with(score, later)?);
        }
        for search in &self.search.trees {
            later.extend(
                search
                    .follow(&mut plan, score)?
                    .into_iter()
                    .flat_map(Step::usual_runs),
            );
        }
        plan.table
            .notes
            .extend(plan.search.rounds.iter().map(RoundResult::to_string));
        let index = JobIndex::new(&self.graph.jobs);
        plan.graph.jobs = index.needed_by(plan.all_runs());
        let known: HashSet<_> = plan.graph.jobs.iter().map(|job| job.id).collect();
        let mut pending = BTreeMap::new();
        for job in index.needed_by(later[earlier..].iter().copied()) {
            if !known.contains(&job.id) {
                *pending.entry(job.stage).or_default() += 1;
            }
        }
        plan.graph.inputs = self.graph.inputs.clone();
        plan.search.pending = pending;
        plan.search.decided_from = Some(self.id());
        Ok(plan)
    }
}
