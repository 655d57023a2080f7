//! Hyperparameter searches: the tree of every possible outcome, and the choice of winners.
//!
//! Planning every outcome ahead finds a mistake in any round before anything runs, and lets a sweep
//! continue without its recipe. Winners depend only on finished jobs, which never change, so
//! killing a sweep cannot alter them.

pub(crate) mod direction;

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::digest::Encoder;
use crate::graph::JobIndex;
use crate::{Digest, Name, Params, Plan, Run};

/// A plan's searches, and how far they have come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SearchState {
    /// One tree for each cell. [`Plan::decide`] replaces the trees by the table's runs and the
    /// other fields here.
    pub trees: Vec<SearchTree>,
    /// The candidates' runs in the rounds that have been reached. No table shows them.
    pub trials: Vec<Run>,
    /// The rounds that have ended.
    pub rounds: Vec<RoundResult>,
    /// By stage, how many more jobs there will be if each round's first candidate wins.
    pub pending: BTreeMap<Name, usize>,
    /// The id of the undecided plan. A decided plan keeps that id as it grows.
    pub decided_from: Option<Digest>,
}

/// Every possible outcome of the search in one cell of the table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SearchTree {
    /// The cell's runs without jobs. The table shows them until the last round has a winner.
    #[serde(rename = "waiting")]
    pub(crate) placeholders: Vec<Run>,
    #[serde(rename = "first")]
    pub(crate) root: SearchNode,
}

/// A point in a search, given the winners of the earlier rounds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SearchNode {
    /// A round that compares two or more candidates.
    Round {
        /// The round's position in the recipe, counted from 1.
        number: usize,
        metric: String,
        minimize: bool,
        candidates: Vec<Candidate>,
    },
    /// The table's runs, with the winning values.
    Final(Vec<Run>),
}

/// One combination of a round's search space.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Candidate {
    /// The values of the searched keys that the candidate's runs read.
    pub values: Params,
    /// One run for each of the round's seeds.
    pub trials: Vec<Run>,
    /// What follows if this candidate wins.
    pub next: SearchNode,
}

/// The result of one round in one cell. `Display` gives a line for the table's notes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundResult {
    pub label: Name,
    pub cell: Params,
    /// The round's position in the recipe, counted from 1.
    pub round: usize,
    pub metric: String,
    pub minimize: bool,
    /// The candidates, in the recipe's order.
    pub candidates: Vec<CandidateScore>,
    /// The position of the best candidate; the first wins a tie. `None` if none has a score.
    pub winner: Option<usize>,
}

/// A candidate's values and its score.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CandidateScore {
    pub values: Params,
    /// The mean over the round's seeds. `None` if a trial failed or has no finite value.
    pub score: Option<f64>,
}

impl fmt::Display for RoundResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let assignments = |params: &Params| {
            String::from_iter(params.iter().map(|(key, value)| format!(" {key}={value}")))
        };
        let metric = &self.metric;
        let count = self.candidates.len();
        write!(
            f,
            "{}{}, round {}: ",
            self.label,
            assignments(&self.cell),
            self.round
        )?;
        let winner = self.winner.map(|position| &self.candidates[position]);
        let Some(CandidateScore {
            values,
            score: Some(score),
        }) = winner
        else {
            return write!(f, "none of the {count} candidates has a finite `{metric}`");
        };
        let values = assignments(values);
        let best = if self.minimize { "lowest" } else { "highest" };
        let rounded = format!("{score:.3e}").parse().unwrap_or(*score);
        write!(
            f,
            "chose{values} ({metric} {rounded}, the {best} of {count}"
        )?;
        let unscored = self
            .candidates
            .iter()
            .filter(|candidate| candidate.score.is_none());
        match unscored.count() {
            0 => f.write_str(")"),
            unscored => write!(f, "; {unscored} without a score)"),
        }
    }
}

/// Returns a run's value of a metric: `None` while the value may yet come, and NaN if it never will.
type Scorer<'a, E> = dyn FnMut(&Run, &str) -> Result<Option<f64>, E> + 'a;

impl SearchTree {
    /// Follows the winners from the root, and adds the trials, results and runs to `plan`. If a
    /// round has no winner, returns the node that would follow if its first candidate won.
    fn follow_winners<E>(
        &self,
        plan: &mut Plan,
        score: &mut Scorer<E>,
    ) -> Result<Option<&SearchNode>, E> {
        let mut node = &self.root;
        loop {
            match node {
                SearchNode::Final(runs) => {
                    plan.table.runs.extend_from_slice(runs);
                    return Ok(None);
                }
                SearchNode::Round {
                    number,
                    metric,
                    minimize,
                    candidates,
                } => {
                    for candidate in candidates {
                        plan.search.trials.extend_from_slice(&candidate.trials);
                    }
                    let mut winner = None;
                    if let Some(scores) = score_candidates(candidates, metric, score)? {
                        winner = best_candidate(&scores, *minimize);
                        plan.search.rounds.push(RoundResult {
                            label: self.placeholders[0].label.clone(),
                            cell: self.placeholders[0].cell.clone(),
                            round: *number,
                            metric: metric.clone(),
                            minimize: *minimize,
                            candidates: scores,
                            winner,
                        });
                    }
                    let Some(winner) = winner else {
                        plan.table.runs.extend_from_slice(&self.placeholders);
                        return Ok(Some(&candidates[0].next));
                    };
                    node = &candidates[winner].next;
                }
            }
        }
    }
}

/// Each candidate's mean score, or `None` until every trial has ended.
fn score_candidates<E>(
    candidates: &[Candidate],
    metric: &str,
    score: &mut Scorer<E>,
) -> Result<Option<Vec<CandidateScore>>, E> {
    let mut means = Vec::new();
    for candidate in candidates {
        let mut scores = Vec::new();
        for trial in &candidate.trials {
            let Some(score) = score(trial, metric)? else {
                return Ok(None);
            };
            scores.push(score);
        }
        // Summing in sorted order keeps rounding from breaking a tie between equal sets of scores.
        scores.sort_by(f64::total_cmp);
        let mean = scores.iter().sum::<f64>() / scores.len() as f64;
        means.push(CandidateScore {
            values: candidate.values.clone(),
            score: mean.is_finite().then_some(mean),
        });
    }
    Ok(Some(means))
}

/// The position of the first candidate with the best score.
fn best_candidate(candidates: &[CandidateScore], minimize: bool) -> Option<usize> {
    let sign = if minimize { -1.0 } else { 1.0 };
    candidates
        .iter()
        .enumerate()
        .filter_map(|(position, candidate)| Some((position, sign * candidate.score?)))
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
        .map(|(position, _)| position)
}

impl SearchNode {
    /// The runs from this node on, if the first candidate wins every round.
    fn projected_runs(&self) -> Vec<&Run> {
        match self {
            Self::Final(runs) => runs.iter().collect(),
            Self::Round { candidates, .. } => {
                let trials = candidates.iter().flat_map(|candidate| &candidate.trials);
                trials.chain(candidates[0].next.projected_runs()).collect()
            }
        }
    }

    /// The runs of every outcome from this node on.
    pub(crate) fn all_runs(&self) -> Vec<&Run> {
        match self {
            Self::Final(runs) => runs.iter().collect(),
            Self::Round { candidates, .. } => candidates
                .iter()
                .flat_map(|candidate| candidate.trials.iter().chain(candidate.next.all_runs()))
                .collect(),
        }
    }

    /// Adds each round's metric and direction to a plan's id.
    pub(crate) fn encode(&self, encoder: &mut Encoder) {
        if let Self::Round {
            metric,
            minimize,
            candidates,
            ..
        } = self
        {
            encoder.text(metric).number(u64::from(*minimize));
            for candidate in candidates {
                candidate.next.encode(encoder);
            }
        }
    }
}

impl Plan {
    /// Whether the plan has a search, and so must be [decided](Self::decide) before it can run.
    pub fn has_searches(&self) -> bool {
        self.tables()
            .iter()
            .any(|plan| !plan.search.trees.is_empty())
    }

    /// The plan as far as its searches are decided, with the jobs of the rounds that are reached.
    ///
    /// `score` returns a run's value of a metric: `None` while the value may yet come, and NaN if
    /// it never will.
    pub fn decide<E>(&self, score: &mut Scorer<E>) -> Result<Self, E> {
        self.decide_and_project(score).map(|(plan, _)| plan)
    }

    /// The decided plan, and the runs that would follow if the first candidates won.
    fn decide_and_project<E>(&self, score: &mut Scorer<E>) -> Result<(Self, Vec<&Run>), E> {
        let mut plan = Self {
            name: self.name.clone(),
            recipe: self.recipe.clone(),
            own: self.own,
            table: self.table.clone(),
            preview: self.preview.clone(),
            ..Self::default()
        };
        plan.search.decided_from = Some(self.id());
        let mut projected = Vec::new();
        for part in &self.parts {
            let (part, runs) = part.decide_and_project(score)?;
            plan.parts.push(part);
            projected.extend(runs);
        }
        for tree in &self.search.trees {
            if let Some(next) = tree.follow_winners(&mut plan, score)? {
                projected.extend(next.projected_runs());
            }
        }
        plan.table
            .notes
            .extend(plan.search.rounds.iter().map(RoundResult::to_string));

        let index = JobIndex::new(&self.graph.jobs);
        plan.graph.jobs = index.needed_by(plan.all_runs()).cloned().collect();
        plan.graph.inputs = self.graph.inputs.clone();
        let reached: HashSet<_> = plan.graph.jobs.iter().map(|job| job.id).collect();
        for job in index.needed_by(projected.iter().copied()) {
            if !reached.contains(&job.id) {
                *plan.search.pending.entry(job.stage.clone()).or_default() += 1;
            }
        }
        Ok((plan, projected))
    }
}
