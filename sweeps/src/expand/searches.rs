//! Builds each cell's [`SearchTree`]: the runs and jobs of every possible outcome of its search.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::grid::{RunConfig, select};
use super::runs::RunBuilder;
use crate::digest::Encoder;
use crate::recipe::error::Result;
use crate::recipe::params::ParamTable;
use crate::search::{Candidate, SearchNode};
use crate::{Diagnostic, Name, Params, RunOutputs, SearchTree};

/// Adds the jobs of a grid's searches to a graph.
///
/// In the methods, `base` holds one cell's runs without searched values, one for each seed, and
/// `winners` holds the values that won the earlier rounds.
pub(super) struct SearchBuilder<'a, 'context> {
    runs: RunBuilder<'a, 'context>,
    /// The keys that any run of any search reads.
    pub read_keys: HashSet<Name>,
    /// The keys of search spaces that any candidate reads.
    pub searched_keys: HashSet<Name>,
}

/// A [`Candidate`] before its trials have jobs.
struct CandidateConfig {
    /// The candidate's values, merged over the earlier winners'.
    with_winners: Params,
    /// The candidate's values as its runs read them, after rules.
    values: Params,
    /// One run for each of the round's seeds.
    trials: Vec<RunConfig>,
}

impl<'a, 'context> SearchBuilder<'a, 'context> {
    pub fn new(runs: RunBuilder<'a, 'context>) -> Self {
        Self {
            runs,
            read_keys: HashSet::new(),
            searched_keys: HashSet::new(),
        }
    }

    /// Groups the runs by cell, and builds a search for each cell.
    pub fn add_searches(&mut self, configs: Vec<RunConfig>) -> Result<Vec<SearchTree>> {
        let mut cells: IndexMap<_, Vec<RunConfig>> = IndexMap::new();
        for config in configs {
            let cell = self.runs.grid.cell(&config);
            cells.entry((config.row, cell)).or_default().push(config);
        }
        cells.values().map(|base| self.add_search(base)).collect()
    }

    /// Builds the search tree of one cell, with a placeholder run for each seed of `base`.
    fn add_search(&mut self, base: &[RunConfig]) -> Result<SearchTree> {
        let grid = self.runs.grid;
        let mut placeholders = Vec::new();
        let mut seeds = HashSet::new();
        for config in base {
            let params = config.params.clone();
            let mut run =
                self.runs
                    .new_run(config.row, params, grid.cell(config), RunOutputs::default());
            for key in grid.rows[config.row]
                .search_spaces
                .iter()
                .flat_map(ParamTable::keys)
            {
                run.params.remove(key);
            }
            if seeds.insert(run.seed.clone()) {
                placeholders.push(run);
            }
        }
        let root = self.add_node(base, 0, &Params::new())?;
        Ok(SearchTree { placeholders, root })
    }

    /// Builds the subtree that starts at `round`. A round with a single candidate needs no trials.
    fn add_node(
        &mut self,
        base: &[RunConfig],
        round: usize,
        winners: &Params,
    ) -> Result<SearchNode> {
        let grid = self.runs.grid;
        if round == grid.rounds.len() {
            let configs = self.with_searched(base, std::slice::from_ref(winners))?;
            return self.runs.add_runs(configs).map(SearchNode::Final);
        }
        let candidates = self.candidate_configs(base, round, winners)?;
        match &candidates[..] {
            [] => {
                let message = format!("`when` rules skip every candidate of round {}", round + 1);
                Err(grid.locate_error(&base[0], Diagnostic::new(message)))
            }
            [only] => self.add_node(base, round + 1, &only.with_winners),
            _ => {
                let add = |candidate| self.add_candidate(base, round, candidate);
                Ok(SearchNode::Round {
                    number: round + 1,
                    metric: grid.rounds[round].metric.clone(),
                    minimize: grid.rounds[round].minimizes(),
                    candidates: candidates.into_iter().map(add).collect::<Result<_>>()?,
                })
            }
        }
    }

    /// The combinations of a round's search space that no rule skips and whose runs are distinct.
    fn candidate_configs(
        &mut self,
        base: &[RunConfig],
        round: usize,
        winners: &Params,
    ) -> Result<Vec<CandidateConfig>> {
        let grid = self.runs.grid;
        let space = &grid.rows[base[0].row].search_spaces[round];
        let seeds = &grid.rounds[round].seeds;
        // A round's own seeds replace the cell's, so any one of the cell's runs will do as a base.
        let base = if seeds.is_empty() { base } else { &base[..1] };
        let mut seen = HashSet::new();
        let mut candidates = Vec::new();
        for combination in 0..space.combination_count() {
            let mut with_winners = winners.clone();
            with_winners.extend(space.combination(combination));
            let with_seed = |seed| {
                let mut values = with_winners.clone();
                values.extend(seeds.combination(seed));
                values
            };
            let seeded: Vec<Params> = (0..seeds.combination_count()).map(with_seed).collect();
            let trials = self.with_searched(base, &seeded)?;
            let mut identity = Encoder::new("candidate");
            for trial in &trials {
                identity.params(&trial.params);
            }
            if !trials.is_empty() && seen.insert(identity.finish()) {
                let values = select(&trials[0].params, space.keys());
                self.searched_keys.extend(values.keys().cloned());
                candidates.push(CandidateConfig {
                    with_winners,
                    values,
                    trials,
                });
            }
        }
        Ok(candidates)
    }

    /// Adds a candidate's trials, and the subtree that follows if it wins `round`.
    fn add_candidate(
        &mut self,
        base: &[RunConfig],
        round: usize,
        config: CandidateConfig,
    ) -> Result<Candidate> {
        let mut trials = self.runs.add_runs(config.trials)?;
        for trial in &mut trials {
            trial.cell.extend(config.values.clone());
        }
        Ok(Candidate {
            values: config.values,
            trials,
            next: self.add_node(base, round + 1, &config.with_winners)?,
        })
    }

    /// Combines each base run with each set of searched values, and drops the runs that rules skip.
    fn with_searched(&mut self, base: &[RunConfig], searched: &[Params]) -> Result<Vec<RunConfig>> {
        let grid = self.runs.grid;
        let mut configs = Vec::new();
        for base in base {
            for values in searched {
                let Some(config) = grid.with_searched(base, values, self.runs.workload) else {
                    continue;
                };
                if grid.cell(&config) != grid.cell(base) {
                    let error = Diagnostic::new(
                        "a search moves a run to another cell of the table",
                    )
                    .hint("no searched key may be an axis too, or decide whether an axis is read");
                    return Err(grid.locate_error(base, error));
                }
                self.read_keys.extend(config.params.keys().cloned());
                configs.push(config);
            }
        }
        Ok(configs)
    }
}
