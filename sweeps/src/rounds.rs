//! From a grid's drafts to runs with jobs, and to the searches of its cells.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use crate::digest::Encoder;
use crate::grid::{Draft, Grid, SEED};
use crate::search::{Candidate, Search, Step};
use crate::syntax::Result;
use crate::{Fault, Graph, Key, Params, Reads, Run, Workload};

/// Adds runs to a graph.
pub(crate) struct Builder<'a, 'host> {
    pub grid: &'a Grid<'a>,
    pub workload: &'a mut dyn Workload,
    pub graph: &'a mut Graph<'host>,
    /// The keys that a search's runs read.
    pub read: HashSet<Key>,
    /// Those of them that a search gave.
    pub searched: HashSet<Key>,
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
                    let fault = Fault::new(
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
        let on_axis = |key: &Key| Some((key.clone(), draft.params.get(key)?.clone()));
        self.grid.rows[draft.row]
            .axes
            .iter()
            .filter_map(on_axis)
            .collect()
    }

    fn run(&self, row: usize, params: Params, cell: Params, reads: Reads) -> Run {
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
    pub fn searches(&mut self, drafts: Vec<Draft>) -> Result<Vec<Search>> {
        let mut cells: IndexMap<_, Vec<Draft>> = IndexMap::new();
        for draft in drafts {
            let cell = Encoder::new("cell").params(&self.cell(&draft)).finish();
            cells.entry((draft.row, cell)).or_default().push(draft);
        }
        cells.values().map(|seeds| self.search(seeds)).collect()
    }

    fn search(&mut self, base: &[Draft]) -> Result<Search> {
        let (mut waiting, mut seeds) = (Vec::new(), HashSet::new());
        for draft in base {
            let mut run = self.run(
                draft.row,
                draft.params.clone(),
                self.cell(draft),
                Reads::default(),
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
        Ok(Search { waiting, first })
    }

    /// A cell's round, on top of the values that have `won`.
    fn step(&mut self, base: &[Draft], round: usize, won: &Params) -> Result<Step> {
        let grid = self.grid;
        let Some(search) = grid.rows[base[0].row].searches.get(round) else {
            let drafts = self.drafts(base, std::slice::from_ref(won))?;
            return self.runs(drafts).map(Step::Final);
        };
        let (rules, mut seen, mut entrants) = (&grid.rounds[round], HashSet::new(), Vec::new());
        for combination in 0..search.combinations() {
            let mut values = won.clone();
            values.extend(search.combination(combination));
            let seeded = |seed| {
                values
                    .clone()
                    .into_iter()
                    .chain(rules.seeds.combination(seed))
                    .collect()
            };
            let seeded: Vec<Params> = (0..rules.seeds.combinations()).map(seeded).collect();
            let drafts = self.drafts(
                if rules.seeds.0.is_empty() {
                    base
                } else {
                    &base[..1]
                },
                &seeded,
            )?;
            let mut identity = Encoder::new("candidate");
            drafts
                .iter()
                .map(|draft| &draft.params)
                .fold(&mut identity, Encoder::params);
            if let Some(first) = drafts.first().filter(|_| seen.insert(identity.finish())) {
                let own = |key: &Key| Some((key.clone(), first.params.get(key)?.clone()));
                let shown: Params = search.keys().filter_map(own).collect();
                self.searched.extend(shown.keys().cloned());
                entrants.push((values, shown, drafts));
            }
        }
        match &entrants[..] {
            [] => Err(grid.blame(
                &base[0],
                Fault::new(format!(
                    "`when` rules skip every candidate of round {}",
                    round + 1
                )),
            )),
            [(only, ..)] => self.step(base, round + 1, only),
            _ => {
                let candidate = |(values, shown, drafts): (Params, Params, _)| {
                    let mut trials = self.runs(drafts)?;
                    trials
                        .iter_mut()
                        .for_each(|trial| trial.cell.extend(shown.clone()));
                    Ok(Candidate {
                        values: shown,
                        trials,
                        next: self.step(base, round + 1, &values)?,
                    })
                };
                Ok(Step::Round {
                    number: round + 1,
                    metric: rules.metric.clone(),
                    minimize: rules.minimize,
                    candidates: entrants.into_iter().map(candidate).collect::<Result<_>>()?,
                })
            }
        }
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
                let fault = Fault::new("a search moves a run to another cell of the table")
                    .hint("no searched key may be an axis too, or decide whether an axis is read");
                return Err(self.grid.blame(base, fault));
            }
            self.read.extend(draft.params.keys().cloned());
            drafts.push(draft);
        }
        Ok(drafts)
    }
}
