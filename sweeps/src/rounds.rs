//! From a grid's drafts to runs with jobs, and to the searches of its cells.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use crate::SEED;
use crate::digest::Encoder;
use crate::grid::{Draft, Grid};
use crate::layer::Layer;
use crate::search::{Candidate, SearchTree, Step};
use crate::sections::Round;
use crate::syntax::Result;
use crate::{Diagnostic, GraphBuilder, Name, Params, Run, RunOutputs, Workload};

/// Adds runs to a graph.
pub(crate) struct Builder<'a, 'host> {
    pub grid: &'a Grid<'a>,
    pub workload: &'a mut dyn Workload,
    pub graph: &'a mut GraphBuilder<'host>,
    /// The keys that a search's runs read.
    pub read: HashSet<Name>,
    /// Those of them that a search gave.
    pub searched: HashSet<Name>,
}

/// A candidate that has no jobs yet.
struct Entrant {
    /// Those of its round, on top of those that have won.
    values: Params,
    /// Those of its round that its runs read.
    shown: Params,
    drafts: Vec<Draft>,
}

impl Builder<'_, '_> {
    /// Gives each distinct run its jobs.
    pub fn runs(&mut self, drafts: Vec<Draft>) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::with_capacity(drafts.len());
        let mut slots = HashMap::with_capacity(drafts.len());
        for draft in drafts {
            self.graph.resources = draft.resources;
            let reads = (self.grid.programs)
                .add_run(draft.row, &draft.params, self.workload, self.graph)
                .map_err(|fault| self.grid.blame(&draft, fault))?;
            let cell = self.cell(&draft);
            let mut slot = Encoder::new("slot");
            draft
                .params
                .get(SEED)
                .into_iter()
                .fold(slot.params(&cell), Encoder::value);
            let index = *slots
                .entry((draft.row, slot.finish()))
                .or_insert(runs.len());
            match runs.get(index) {
                None => runs.push(self.run(draft.row, draft.params, cell, reads)),
                Some(same) if same.params == draft.params => {}
                Some(_) => {
                    let fault = Diagnostic::new(
                        "a `when` rule puts two different runs with one seed in one cell of the table",
                    )
                    .hint("make an axis of the key that the rule sets, not of the one that it matches");
                    return Err(self.grid.blame(&draft, fault));
                }
            }
        }
        Ok(runs)
    }

    fn cell(&self, draft: &Draft) -> Params {
        let on_axis = |key: &Name| Some((key.clone(), draft.params.get(key)?.clone()));
        self.grid.rows[draft.row]
            .axes
            .iter()
            .filter_map(on_axis)
            .collect()
    }

    fn run(&self, row: usize, params: Params, cell: Params, reads: RunOutputs) -> Run {
        Run {
            label: self.grid.rows[row].label.clone(),
            seed: params.get(SEED).cloned(),
            params,
            cell,
            jobs: reads.jobs,
            evaluation: reads.evaluation,
        }
    }

    /// The search of each cell.
    pub fn searches(&mut self, drafts: Vec<Draft>) -> Result<Vec<SearchTree>> {
        let mut cells: IndexMap<_, Vec<Draft>> = IndexMap::new();
        for draft in drafts {
            let cell = Encoder::new("cell").params(&self.cell(&draft)).finish();
            cells.entry((draft.row, cell)).or_default().push(draft);
        }
        cells.values().map(|seeds| self.search(seeds)).collect()
    }

    fn search(&mut self, base: &[Draft]) -> Result<SearchTree> {
        let (mut waiting, mut seeds) = (Vec::new(), HashSet::new());
        for draft in base {
            let mut run = self.run(
                draft.row,
                draft.params.clone(),
                self.cell(draft),
                RunOutputs::default(),
            );
            let searches = &self.grid.rows[draft.row].searches;
            for key in searches.iter().flat_map(|search| search.keys()) {
                run.params.remove(key);
            }
            if seeds.insert(run.seed.clone()) {
                waiting.push(run);
            }
        }
        let first = self.step(base, 0, &Params::new())?;
        Ok(SearchTree { waiting, first })
    }

    /// A cell's round, on top of the values that have `won`.
    fn step(&mut self, base: &[Draft], round: usize, won: &Params) -> Result<Step> {
        let grid = self.grid;
        let Some(search) = grid.rows[base[0].row].searches.get(round) else {
            let drafts = self.drafts(base, std::slice::from_ref(won))?;
            return self.runs(drafts).map(Step::Final);
        };
        let entrants = self.entrants(base, search, &grid.rounds[round], won)?;
        match &entrants[..] {
            [] => {
                let message = format!("`when` rules skip every candidate of round {}", round + 1);
                Err(grid.blame(&base[0], Diagnostic::new(message)))
            }
            [only] => self.step(base, round + 1, &only.values),
            _ => {
                let candidate = |entrant| self.candidate(base, round, entrant);
                Ok(Step::Round {
                    number: round + 1,
                    metric: grid.rounds[round].metric.clone(),
                    minimize: grid.rounds[round].minimizes(),
                    candidates: entrants.into_iter().map(candidate).collect::<Result<_>>()?,
                })
            }
        }
    }

    /// The elements of a search's product that no rule skips, and whose runs differ.
    fn entrants(
        &mut self,
        base: &[Draft],
        search: &Layer,
        round: &Round,
        won: &Params,
    ) -> Result<Vec<Entrant>> {
        // A round with seeds of its own needs only one of the cell's runs to put them in.
        let base = if round.seeds.0.is_empty() {
            base
        } else {
            &base[..1]
        };
        let (mut seen, mut entrants) = (HashSet::new(), Vec::new());
        for combination in 0..search.combinations() {
            let mut values = won.clone();
            values.extend(search.combination(combination));
            let seeded = |seed| {
                values
                    .clone()
                    .into_iter()
                    .chain(round.seeds.combination(seed))
                    .collect()
            };
            let seeded: Vec<Params> = (0..round.seeds.combinations()).map(seeded).collect();
            let drafts = self.drafts(base, &seeded)?;
            let mut identity = Encoder::new("candidate");
            drafts
                .iter()
                .map(|draft| &draft.params)
                .fold(&mut identity, Encoder::params);
            if let Some(first) = drafts.first().filter(|_| seen.insert(identity.finish())) {
                let own = |key: &Name| Some((key.clone(), first.params.get(key)?.clone()));
                let shown: Params = search.keys().filter_map(own).collect();
                self.searched.extend(shown.keys().cloned());
                entrants.push(Entrant {
                    values,
                    shown,
                    drafts,
                });
            }
        }
        Ok(entrants)
    }

    fn candidate(&mut self, base: &[Draft], round: usize, entrant: Entrant) -> Result<Candidate> {
        let mut trials = self.runs(entrant.drafts)?;
        for trial in &mut trials {
            trial.cell.extend(entrant.shown.clone());
        }
        Ok(Candidate {
            values: entrant.shown,
            trials,
            next: self.step(base, round + 1, &entrant.values)?,
        })
    }

    /// Each of a cell's drafts with each set of searched values.
    fn drafts(&mut self, base: &[Draft], searched: &[Params]) -> Result<Vec<Draft>> {
        let mut drafts = Vec::new();
        for (base, values) in base
            .iter()
            .flat_map(|base| searched.iter().map(move |values| (base, values)))
        {
            let Some(draft) = self.grid.searched(base, values, self.workload) else {
                continue;
            };
            if self.cell(&draft) != self.cell(base) {
                let fault = Diagnostic::new("a search moves a run to another cell of the table")
                    .hint("no searched key may be an axis too, or decide whether an axis is read");
                return Err(self.grid.blame(base, fault));
            }
            self.read.extend(draft.params.keys().cloned());
            drafts.push(draft);
        }
        Ok(drafts)
    }
}
