//! `orch report`.

use std::ffi::OsStr;
use std::path::PathBuf;

use ::results::report::{Anonymizer, Part, Report, curves, figures};
use ::results::{Cell, RunResult};
use store::{At, Store};
use sweeps::{COMMAND, Plan, Run};

use super::overview::{Overview, Phase};
use super::query::Query;
use super::{provenance, results, sessions_of, trials};
use crate::exit::refuse;
use crate::names::{Found, find_sweep};
use crate::output::{Anonymity, date, last_lines, say};
use crate::{history, paper};

/// The most failed jobs that are shown, and the lines of each one's output.
const MOST_FAILURES: usize = 100;
const TAIL_LINES: usize = 12;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// The page to write
    #[arg(long, short, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    query: Query,
    #[command(flatten)]
    anonymity: Anonymity,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    // A completion may have put the recipe's name after `--out`.
    let is_page =
        |kind: &OsStr| kind.eq_ignore_ascii_case("html") || kind.eq_ignore_ascii_case("htm");
    let has_content = args
        .out
        .metadata()
        .is_ok_and(|file| file.is_file() && file.len() > 0);
    if has_content && !args.out.extension().is_some_and(is_page) {
        refuse!(
            "{} would be overwritten, and is not a page\n(hint: name a file that ends in .html)",
            args.out.display()
        );
    }
    let Found { sweep, plan, .. } = find_sweep(store, args.sweep.as_deref())?;
    let live = !sessions_of(store, sweep.id)?.is_empty();
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let mut provenance = provenance::of(store, &sweep, &plan, &states)?;
    let hosts = provenance
        .iter()
        .filter(|(name, _)| *name == provenance::HOSTS)
        .flat_map(|(_, hosts)| hosts.clone());
    let anonymizer = args.anonymity.anonymizer(store, hosts.collect())?;
    let anonymizer = anonymizer.as_ref();
    if anonymizer.is_some() {
        provenance.retain(|(name, _)| *name != provenance::HOSTS);
    }
    let parts = results::each_table(&plan, |table| {
        let title = if plan.parts.is_empty() {
            "Results"
        } else {
            &table.name
        };
        parts(store, table, title, &args.query, anonymizer)
    })?;
    let mut report = Report {
        title: sweep.name.clone(),
        state: format!(
            "{}, as of {} ({})",
            overview.counts(),
            date(store::now()),
            overview.state(live)
        ),
        parts: parts.into_iter().flatten().collect(),
        failures: failures(&overview),
        provenance,
    };
    if let Some(anonymizer) = anonymizer {
        anonymize_texts(&mut report, anonymizer);
    }
    if let Some(folder) = args.out.parent() {
        std::fs::create_dir_all(folder).at("create", folder)?;
    }
    std::fs::write(&args.out, report.html()).at("write", &args.out)?;
    say(&format!("wrote {}", args.out.display()));
    Ok(())
}

/// Anonymizes all but the tables, which are anonymized before their charts are drawn.
fn anonymize_texts(report: &mut Report, anonymizer: &Anonymizer) {
    let titles = report.parts.iter_mut().map(|part| &mut part.title);
    let failures = (report.failures.iter_mut()).flat_map(|(title, output)| [title, output]);
    let facts = report.provenance.iter_mut().flat_map(|(_, values)| values);
    for text in titles
        .chain(failures)
        .chain(facts)
        .chain([&mut report.title])
    {
        *text = anonymizer.text(text);
    }
}

/// A plan's table, and that of its search once a round has ended.
fn parts(
    store: &Store,
    plan: &Plan,
    title: &str,
    query: &Query,
    anonymizer: Option<&Anonymizer>,
) -> anyhow::Result<Vec<Part>> {
    let results = results::current(&mut store.index(), plan)?;
    let mut parts = vec![part(store, plan, results, title, query, anonymizer)?];
    if let Some(trials) = trials::as_plan(plan).filter(|_| !plan.search.rounds.is_empty()) {
        let mut results = results::current(&mut store.index(), &trials)?;
        trials::hide_test_scores(&mut results);
        parts.push(part(
            store,
            &trials,
            results,
            &format!("{title}: the search"),
            &Query::default(),
            anonymizer,
        )?);
    }
    Ok(parts)
}

fn part(
    store: &Store,
    plan: &Plan,
    results: Vec<(&Run, RunResult)>,
    title: &str,
    query: &Query,
    anonymizer: Option<&Anonymizer>,
) -> anyhow::Result<Part> {
    let results = query.filter(results)?;
    let runs: Vec<&Run> = results.iter().map(|(run, _)| *run).collect();
    let mut table = query.answer(store, &[plan], results)?;
    paper::tables::mark_pooled(&mut table, false);
    if let Some(anonymizer) = anonymizer {
        anonymizer.table(&mut table);
    }
    let panels = table.panels();
    let histories = |cell: &Cell| {
        cell.members
            .iter()
            .map(|member| history::averaged_over_ranks(store, runs[member.run]))
            .collect()
    };
    let wanted = |cell: &Cell, metric: &str| {
        let is_drawn = runs[cell.members[0].run].jobs.contains_key(COMMAND)
            || paper::figures::CURVES.contains(&metric);
        // A curve's title is its metric's name as the program wrote it.
        is_drawn && anonymizer.is_none_or(|anonymizer| anonymizer.text(metric) == metric)
    };
    let mut sections = vec![
        figures::seeds(&table, &panels),
        curves(&panels, histories, wanted)?,
    ];
    sections.extend(paper::figures::sections(&table, &panels, &runs, store)?);
    Ok(Part {
        title: title.to_owned(),
        table,
        sections,
    })
}

fn failures(overview: &Overview<'_>) -> Vec<(String, String)> {
    let describe = |job: usize| {
        let failure = overview.attempt(job)?.failure()?;
        let title = overview.titles.with_id(&overview.plan.graph.jobs[job]);
        Some((
            format!("{title}: {}", failure.message),
            last_lines(&failure.tail, TAIL_LINES),
        ))
    };
    let mut failed = overview.in_phase(Phase::Failed);
    let mut shown: Vec<_> = failed
        .by_ref()
        .take(MOST_FAILURES)
        .filter_map(describe)
        .collect();
    if let more @ 1.. = failed.count() {
        shown.push((
            format!("and {more} more; `orch status --jobs` lists all"),
            String::new(),
        ));
    }
    shown
}
