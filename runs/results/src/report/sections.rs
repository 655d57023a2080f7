//! Draws the charts that follow a table in the report.

use store::Store;
use sweeps::{COMMAND, Plan, Run};

use super::TableSection;
use super::curves::training_curves;
use super::panels::{panels, seed_dots};
use crate::{Anonymizer, Cell, Reporter, Table, history, reporter_for};

impl TableSection {
    /// Anonymizes a table and draws its charts. `runs` are the runs of `plan` that the cells index.
    pub fn new(
        title: String,
        mut table: Table,
        runs: &[&Run],
        plan: &Plan,
        built_in: &dyn Reporter,
        store: &Store,
        anonymizer: Option<&Anonymizer>,
    ) -> anyhow::Result<Self> {
        let reporter = reporter_for(&[plan], built_in);
        reporter.finish_table(&mut table, false);
        if let Some(anonymizer) = anonymizer {
            anonymizer.table(&mut table);
        }
        let panels = panels(&table);
        let histories = |cell: &Cell| {
            let read = |index| history::read_averaged_over_ranks(reporter, store, runs[index]);
            cell.runs.iter().map(|run| read(run.index)).collect()
        };
        let has_curve = |cell: &Cell, metric: &str| {
            let is_command = runs[cell.runs[0].index].jobs.contains_key(COMMAND);
            // A curve's title is the metric's original name, which must not reveal anything.
            (is_command || reporter.has_curve(metric))
                && anonymizer.is_none_or(|anonymizer| anonymizer.text(metric) == metric)
        };
        let mut chart_sections = vec![
            seed_dots(&table, &panels),
            training_curves(&panels, histories, has_curve)?,
        ];
        chart_sections.extend(built_in.sections(&table, &panels, runs, store)?);
        Ok(Self {
            title,
            table,
            chart_sections,
        })
    }
}
