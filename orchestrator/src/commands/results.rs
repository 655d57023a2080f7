//! `orch results`.

use std::collections::{BTreeMap, HashMap};

use runs::{Index, JobState, Layout, RunResult, Store, summarise};
use sweeps::{COMMAND, JobId, Plan, Run};

use crate::names::{find_sweep, positions};
use crate::output::{Format, clean, emit, emit_json, say};
use crate::paper::score;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// How to print them
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let plan = find_sweep(store, args.sweep.as_deref())?.plan;
    let states = store.index().states(&plan)?;
    print(store, &plan, &states, args.format)
}

/// Prints a plan's table as it stands.
pub fn print(
    store: &Store,
    plan: &Plan,
    states: &[JobState],
    format: Format,
) -> anyhow::Result<()> {
    let positions = positions(plan);
    let mut index = store.index();
    let results = plan
        .runs
        .iter()
        .map(|run| Ok((run, result(run, states, &positions, store, &mut index)?)));
    let cells = summarise(results.collect::<anyhow::Result<Vec<_>>>()?);
    drop(index);
    let notes = plan.notes.join("\n");
    if format == Format::Json {
        say(&notes);
        return Ok(emit_json(&cells)?);
    }
    let is_paper = plan.jobs.iter().any(|job| job.command.is_empty());
    let metrics = match &plan.report.metrics[..] {
        [] if is_paper => score::HEADLINE.map(str::to_owned).to_vec(),
        named => named.to_vec(),
    };
    let layout = Layout {
        axes: &plan.axes,
        columns: &plan.report.columns,
        metrics: &metrics,
        style: &|metric| score::style(metric, &metrics).filter(|_| is_paper),
        width: console::Term::stdout()
            .size_checked()
            .map(|(_, columns)| columns.into()),
    };
    Ok(emit(layout.render(&cells) + &clean(&notes))?)
}

fn result(
    run: &Run,
    states: &[JobState],
    positions: &HashMap<JobId, usize>,
    store: &Store,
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
    let Some(results) = results else {
        return Ok(RunResult::Missing);
    };
    Ok(RunResult::Done(match results.get(COMMAND) {
        Some(command) => command.metrics.clone(),
        None => score::metrics(run, &results, store, index)?,
    }))
}
