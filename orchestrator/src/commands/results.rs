//! `orch results`.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;
use results::{RunResult, Table};
use store::{Index, JobState, Store};
use sweeps::{JobId, Plan, Run};

use super::merge::{merge, unused_key};
use super::query::Query;
use crate::exit::is_refusal;
use crate::names::{all_sweeps, find_sweep, positions, short};
use crate::output::{Anonymity, TableFormat, emit, emit_json, say, terminal_width};
use crate::paper::{score, tables};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// The runs of every sweep in the store
    #[arg(long, conflicts_with = "sweep")]
    all: bool,
    #[command(flatten)]
    query: Query,
    /// How to print them
    #[arg(long, value_enum, default_value_t)]
    format: TableFormat,
    #[command(flatten)]
    anonymity: Anonymity,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    if args.all {
        return print_all(store, &args.query, args.format, args.anonymity);
    }
    let plan = find_sweep(store, args.sweep.as_deref())?.plan;
    answer(store, &plan, &args.query, args.format, args.anonymity)
}

/// Prints a plan's table as it stands.
pub fn print(store: &Store, plan: &Plan, format: TableFormat) -> anyhow::Result<()> {
    answer(store, plan, &Query::default(), format, Anonymity::default())
}

fn answer(
    store: &Store,
    plan: &Plan,
    query: &Query,
    format: TableFormat,
    anonymity: Anonymity,
) -> anyhow::Result<()> {
    if !plan.parts.is_empty() {
        return answer_parts(store, plan, query, format, anonymity);
    }
    let runs = current(&mut store.index(), plan)?;
    write(
        store,
        query.answer(store, &[plan], runs)?,
        query,
        format,
        anonymity,
    )
}

/// What `make` gives for each of a plan's tables. One that a query does not fit is left out, unless
/// it fits none.
pub fn each_table<'a, T>(
    plan: &'a Plan,
    make: impl Fn(&'a Plan) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<T>> {
    let (mut made, mut unfit) = (Vec::new(), Vec::new());
    for table in plan.tables() {
        match make(table) {
            Ok(value) => made.push(value),
            Err(error) if is_refusal(&error) => unfit.push((&table.name, error)),
            Err(error) => return Err(error),
        }
    }
    if made.is_empty() {
        return Err(unfit.swap_remove(0).1);
    }
    for (name, error) in unfit {
        say(&format!("{name} is left out: {error:#}"));
    }
    Ok(made)
}

/// The table of each included recipe. For programs, they become one list.
fn answer_parts(
    store: &Store,
    plan: &Plan,
    query: &Query,
    format: TableFormat,
    anonymity: Anonymity,
) -> anyhow::Result<()> {
    let tables = each_table(plan, |part| {
        let runs = current(&mut store.index(), part)?;
        Ok((&part.name, query.answer(store, &[part], runs)?))
    })?;
    if matches!(format, TableFormat::Csv | TableFormat::Json) {
        return write(store, join(tables), query, format, anonymity);
    }
    for (place, (name, table)) in tables.into_iter().enumerate() {
        let gap = if place == 0 { "" } else { "\n" };
        let name = store::printable(&anonymity.heading(name, format));
        emit(match format {
            TableFormat::Md => format!("{gap}## `{}`\n\n", name.replace('`', "'")),
            TableFormat::Latex => format!("{gap}% {name}\n"),
            _ => format!("{gap}{name}\n"),
        })?;
        write(store, table, query, format, anonymity)?;
    }
    Ok(())
}

/// One table of all the cells, each with its recipe's name as a parameter.
fn join(tables: Vec<(&String, Table)>) -> Table {
    let cells = tables.iter().flat_map(|(_, table)| &table.cells);
    let recipe_key = unused_key("recipe_name", cells.map(|cell| &cell.params));
    let mut metric_names = HashSet::new();
    let mut joined = Table {
        axes: vec![recipe_key.clone()],
        ..Table::default()
    };
    for (name, mut table) in tables {
        for cell in &mut table.cells {
            for params in [&mut cell.params, &mut cell.place] {
                params.insert(recipe_key.clone(), name.as_str().into());
            }
        }
        table
            .metrics
            .retain(|metric| metric_names.insert(metric.name.clone()));
        joined.metrics.extend(table.metrics);
        joined.cells.extend(table.cells);
        joined.axes.extend(table.axes);
        joined
            .notes
            .extend(table.notes.iter().map(|note| format!("{name}: {note}")));
        joined.against = table.against;
    }
    joined
}

fn print_all(
    store: &Store,
    query: &Query,
    format: TableFormat,
    anonymity: Anonymity,
) -> anyhow::Result<()> {
    let plans = all_sweeps(store)?
        .into_iter()
        .rev()
        .map(|sweep| store.plan(sweep.id));
    let mut plans = plans.collect::<Result<Vec<_>, _>>()?;
    plans.retain(|plan| !plan.table.runs.is_empty());
    let (mut sweeps, mut index) = (Vec::new(), store.index());
    for plan in &plans {
        sweeps.push((plan, current(&mut index, plan)?));
    }
    drop(index);
    let (runs, results): (Vec<_>, Vec<_>) = merge(sweeps).into_iter().unzip();
    let table = query.answer(
        store,
        &Vec::from_iter(&plans),
        runs.iter().zip(results).collect(),
    )?;
    write(store, table, query, format, anonymity)
}

fn write(
    store: &Store,
    mut table: Table,
    query: &Query,
    format: TableFormat,
    anonymity: Anonymity,
) -> anyhow::Result<()> {
    tables::mark_pooled(&mut table, format != TableFormat::Json);
    anonymity.apply(store, &mut table, format)?;
    if matches!(format, TableFormat::Csv | TableFormat::Json) {
        say(&table.remarks().join("\n"));
    }
    Ok(match format {
        TableFormat::Table => emit(table.terminal(terminal_width())),
        TableFormat::Md => emit(table.markdown()),
        TableFormat::Latex => emit(table.latex()),
        TableFormat::Csv => emit(table.csv()),
        TableFormat::Json => {
            let shown: HashSet<_> = table.metrics.iter().map(|metric| &metric.name).collect();
            for cell in &mut table.cells {
                cell.metrics
                    .retain(|name, _| query.metrics.is_empty() || shown.contains(name));
            }
            emit_json(&table.cells)
        }
    }?)
}

/// What each of a plan's runs has come to by now.
pub fn current<'a>(
    index: &mut Index<'_>,
    plan: &'a Plan,
) -> anyhow::Result<Vec<(&'a Run, RunResult)>> {
    let states = index.states(plan)?;
    print_job_notes(plan, &states);
    of_plan(index, plan, &states)
}

/// Says what became of reported values that are not in the results as they were written.
fn print_job_notes(plan: &Plan, states: &[JobState]) {
    const MAX_NOTES: usize = 10;
    let mut jobs_by_note: IndexMap<&str, Vec<JobId>> = IndexMap::new();
    for (job, state) in plan.graph.jobs.iter().zip(states) {
        for note in state.success().into_iter().flat_map(|done| &done.notes) {
            jobs_by_note.entry(note).or_default().push(job.id);
        }
    }
    for (note, jobs) in jobs_by_note.iter().take(MAX_NOTES) {
        let others = match jobs.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let note = store::printable(note);
        say(&format!("note: {note} (job {}{others})", short(jobs[0])));
    }
    if jobs_by_note.len() > MAX_NOTES {
        say("note: other jobs have other notes, which `orch show JOB` prints");
    }
}

/// What each of a plan's runs had come to when its jobs had these states.
pub fn of_plan<'a>(
    index: &mut Index<'_>,
    plan: &'a Plan,
    states: &[JobState],
) -> anyhow::Result<Vec<(&'a Run, RunResult)>> {
    let positions = positions(plan);
    let results = plan
        .table
        .runs
        .iter()
        .map(|run| Ok((run, result(run, states, &positions, index)?)));
    let mut results = results.collect::<anyhow::Result<Vec<_>>>()?;
    score::pool_corpora(&mut results);
    Ok(results)
}

fn result(
    run: &Run,
    states: &[JobState],
    positions: &HashMap<JobId, usize>,
    index: &mut Index<'_>,
) -> anyhow::Result<RunResult> {
    let jobs = run
        .jobs
        .iter()
        .map(|(role, id)| (&**role, &states[positions[id]]));
    if jobs
        .clone()
        .any(|(_, state)| matches!(state, JobState::Failed(_)))
    {
        return Ok(RunResult::Failed);
    }
    let results: Option<BTreeMap<_, _>> = jobs
        .map(|(role, state)| Some((role, state.success()?)))
        .collect();
    let Some(results) = results.filter(|results| !results.is_empty()) else {
        return Ok(RunResult::Missing);
    };
    Ok(RunResult::Done(match score::reported(&results) {
        Some(metrics) => metrics.clone(),
        None => score::metrics(run, &results, index.store(), index)?,
    }))
}
