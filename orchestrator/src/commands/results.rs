//! `orch results`, and the query flags that `orch report` shares with it.

use std::collections::HashSet;

use diagnostic::{UsageError, printable};
use indexmap::IndexMap;
use results::{
    Anonymizer, Condition, Query, RunResult, SweepResults, Table, merge_sweeps, reporter_for,
};
use store::{Index, JobState, Store};
use sweeps::{JobId, Plan, Run};

use crate::REPORTER;
use crate::names::{all_sweeps, find_sweep, short};
use crate::output::{Anonymity, TableFormat, emit, emit_json, say, terminal_width};

/// The maximum number of different notes from jobs that are printed before a table.
const MAX_JOB_NOTES: usize = 10;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// Combine the runs of every sweep in the store
    #[arg(long, conflicts_with = "sweep")]
    all: bool,
    #[command(flatten)]
    query: QueryArgs,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: TableFormat,
    #[command(flatten)]
    anonymity: Anonymity,
}

/// The flags that make a [`Query`].
#[derive(Clone, Debug, clap::Args)]
pub struct QueryArgs {
    /// Keep only the runs with this value; repeat a key to allow several values
    #[arg(long = "where", value_name = "KEY=VALUE")]
    conditions: Vec<Condition>,
    /// Show one row for each value of these keys, averaged over everything else
    #[arg(long, value_name = "KEY,…", value_delimiter = ',', value_parser = parse_name)]
    by: Vec<String>,
    /// The metrics to show [default: the recipe's]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = parse_name)]
    metrics: Vec<String>,
    /// Compare every row with this one, by a t-test paired by seed
    #[arg(long, value_name = "LABEL|KEY=VALUE")]
    against: Option<String>,
    /// Show the published figure beside each result
    #[arg(long = "paper")]
    published: bool,
    /// Metrics for which higher is better
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = parse_name)]
    maximize: Vec<String>,
    /// Metrics for which lower is better
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = parse_name)]
    minimize: Vec<String>,
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("a name is empty"),
        name => Ok(name.to_owned()),
    }
}

impl From<QueryArgs> for Query {
    fn from(args: QueryArgs) -> Self {
        Self {
            conditions: args.conditions,
            by: args.by,
            metrics: args.metrics,
            against: args.against,
            published: args.published,
            maximize: args.maximize,
            minimize: args.minimize,
        }
    }
}

/// Prints the table of one sweep, or with `--all` one table of every sweep.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let printer = TablePrinter {
        store,
        query: args.query.clone().into(),
        format: args.format,
        anonymity: args.anonymity,
    };
    if args.all {
        printer.print_all_sweeps()
    } else {
        printer.print_plan(&find_sweep(store, args.sweep.as_deref())?.plan)
    }
}

/// Prints a plan's current results as its recipe describes them.
pub fn print(store: &Store, plan: &Plan, format: TableFormat) -> anyhow::Result<()> {
    let printer = TablePrinter {
        store,
        query: Query::default(),
        format,
        anonymity: Anonymity::default(),
    };
    printer.print_plan(plan)
}

/// Builds tables for one query, and prints them in one format.
struct TablePrinter<'a> {
    store: &'a Store,
    query: Query,
    format: TableFormat,
    anonymity: Anonymity,
}

impl TablePrinter<'_> {
    /// Prints the plan's table, or that of each included recipe. CSV and JSON get one joined table.
    fn print_plan(&self, plan: &Plan) -> anyhow::Result<()> {
        if plan.parts.is_empty() {
            return self.print_table(self.table(plan)?, &[plan]);
        }
        let tables = map_tables(plan, |part| Ok((part, self.table(part)?)))?;
        if self.format.is_machine_readable() {
            let named = tables.into_iter().map(|(part, table)| (&*part.name, table));
            return self.print_table(Table::concat(named.collect()), &[plan]);
        }
        for (index, (part, table)) in tables.into_iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            let name = printable(&self.anonymity.heading(&part.name, self.format));
            emit(match self.format {
                TableFormat::Md => format!("{gap}## `{}`\n\n", name.replace('`', "'")),
                TableFormat::Latex => format!("{gap}% {name}\n"),
                _ => format!("{gap}{name}\n"),
            })?;
            self.print_table(table, &[part])?;
        }
        Ok(())
    }

    /// Prints one table of the merged runs of every sweep in the store.
    fn print_all_sweeps(&self) -> anyhow::Result<()> {
        let mut plans = Vec::new();
        for sweep in all_sweeps(self.store)?.iter().rev() {
            let plan = self.store.plan(sweep.id)?;
            if !plan.table.runs.is_empty() {
                plans.push((sweep.id, plan));
            }
        }
        let mut index = self.store.index();
        let mut sweeps = Vec::new();
        for (id, plan) in &plans {
            sweeps.push(SweepResults {
                id: short(id),
                plan,
                results: read_results(&mut index, plan)?,
            });
        }
        // Other processes wait while the index is open.
        drop(index);
        let (runs, results): (Vec<_>, Vec<_>) = merge_sweeps(sweeps).into_iter().unzip();
        let mut results = runs.iter().zip(results).collect();
        let plans = Vec::from_iter(plans.iter().map(|(_, plan)| plan));
        let table = self
            .query
            .table(REPORTER, self.store, &plans, &mut results)?;
        self.print_table(table, &plans)
    }

    fn table(&self, plan: &Plan) -> anyhow::Result<Table> {
        let mut results = read_results(&mut self.store.index(), plan)?;
        Ok(self
            .query
            .table(REPORTER, self.store, &[plan], &mut results)?)
    }

    /// Prints a table whose runs come from `plans`.
    fn print_table(&self, mut table: Table, plans: &[&Plan]) -> anyhow::Result<()> {
        let merge_cells = self.format != TableFormat::Json;
        reporter_for(plans, REPORTER).finish_table(&mut table, merge_cells);
        let rewrite = |anonymizer: &Anonymizer| anonymizer.table(&mut table);
        self.anonymity
            .apply(Some(self.store), self.format, rewrite)?;
        if self.format.is_machine_readable() {
            say(&table.all_notes().join("\n"));
        }
        match self.format {
            TableFormat::Table => emit(table.terminal(terminal_width()))?,
            TableFormat::Md => emit(table.markdown())?,
            TableFormat::Latex => emit(table.latex())?,
            TableFormat::Csv => emit(table.csv())?,
            TableFormat::Json => {
                // Without --metrics, JSON has every metric, and not only the recipe's.
                if !self.query.metrics.is_empty() {
                    let shown: HashSet<_> = table.metrics.iter().map(|shown| &shown.name).collect();
                    for cell in &mut table.cells {
                        cell.metrics.retain(|name, _| shown.contains(name));
                    }
                }
                emit_json(&table.cells)?;
            }
        }
        Ok(())
    }
}

/// Calls `build` with each of a plan's tables. A table that the query does not fit is skipped with
/// a message. If the query fits no table, the first table's error is returned.
pub fn map_tables<'a, T>(
    plan: &'a Plan,
    build: impl Fn(&'a Plan) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<T>> {
    let mut built = Vec::new();
    let mut skipped = Vec::new();
    for table in plan.tables() {
        match build(table) {
            Ok(value) => built.push(value),
            Err(error) if error.is::<UsageError>() => skipped.push((&table.name, error)),
            Err(error) => return Err(error),
        }
    }
    if built.is_empty() {
        return Err(skipped.swap_remove(0).1);
    }
    for (name, error) in skipped {
        say(&format!("{name} is left out: {error:#}"));
    }
    Ok(built)
}

/// Reads the current result of each of a plan's runs, and prints the jobs' notes on stderr.
pub fn read_results<'a>(
    index: &mut Index<'_>,
    plan: &'a Plan,
) -> anyhow::Result<Vec<(&'a Run, RunResult)>> {
    let states = index.states(plan)?;
    print_job_notes(plan, &states);
    results::run_results(REPORTER, index, plan, &states)
}

/// Prints the notes of finished jobs, which say how reported values were changed or dropped.
fn print_job_notes(plan: &Plan, states: &[JobState]) {
    let mut jobs_by_note: IndexMap<&str, Vec<JobId>> = IndexMap::new();
    for (job, state) in plan.graph.jobs.iter().zip(states) {
        for note in state.success().into_iter().flat_map(|done| &done.notes) {
            jobs_by_note.entry(note).or_default().push(job.id);
        }
    }
    for (note, jobs) in jobs_by_note.iter().take(MAX_JOB_NOTES) {
        let mut which = format!("job {}", short(jobs[0]));
        if jobs.len() > 1 {
            which += &format!(" and {} more", jobs.len() - 1);
        }
        say(&format!("note: {} ({which})", printable(note)));
    }
    if jobs_by_note.len() > MAX_JOB_NOTES {
        say("note: other jobs have other notes, which `orch show JOB` prints");
    }
}
