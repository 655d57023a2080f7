//! Turns run configurations into runs, by having the workload add their jobs.

use std::collections::HashMap;

use super::grid::{Grid, RunConfig};
use crate::digest::Encoder;
use crate::recipe::error::Result;
use crate::{Diagnostic, GraphBuilder, Params, Run, RunOutputs, SEED, Workload};

/// Adds the jobs of a grid's runs to a graph.
pub(super) struct RunBuilder<'a, 'context> {
    pub grid: &'a Grid,
    pub workload: &'a mut dyn Workload,
    pub graph: &'a mut GraphBuilder<'context>,
}

impl RunBuilder<'_, '_> {
    /// Adds the jobs of each configuration, and returns the distinct runs. Configurations coincide
    /// when they differed only in keys that the run does not read.
    pub fn add_runs(&mut self, configs: Vec<RunConfig>) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::with_capacity(configs.len());
        // Positions in `runs`, by row and by the digest of cell and seed.
        let mut positions = HashMap::with_capacity(configs.len());
        for config in configs {
            self.graph.run_resources = config.resources;
            let outputs = self
                .workload
                .add_run(config.row, &config.params, self.graph)
                .map_err(|error| self.grid.locate_error(&config, error))?;
            let cell = self.grid.cell(&config);
            let mut cell_and_seed = Encoder::new("cell and seed");
            cell_and_seed.params(&cell);
            if let Some(seed) = config.params.get(SEED) {
                cell_and_seed.value(seed);
            }
            let position = *positions
                .entry((config.row, cell_and_seed.finish()))
                .or_insert(runs.len());
            if position == runs.len() {
                runs.push(self.new_run(config.row, config.params, cell, outputs));
            } else if runs[position].params != config.params {
                let error = Diagnostic::new(
                    "a `when` rule puts two different runs with one seed in one cell of the table",
                )
                .hint("make an axis of the key that the rule sets, not of the one that it matches");
                return Err(self.grid.locate_error(&config, error));
            }
        }
        Ok(runs)
    }

    /// A run of the grid's row `row`, with the jobs and the evaluation in `outputs`.
    pub fn new_run(&self, row: usize, params: Params, cell: Params, outputs: RunOutputs) -> Run {
        Run {
            label: self.grid.rows[row].label.clone(),
            seed: params.get(SEED).cloned(),
            params,
            cell,
            jobs: outputs.jobs,
            evaluation: outputs.evaluation,
        }
    }
}
