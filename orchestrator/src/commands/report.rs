//! `orch report`: writes a sweep's table and charts as one HTML page.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::bail;
use diagnostic::UsageError;
use engine::sessions::sessions_of;
use engine::status::JobStatus;
use results::report::{Provenance, Report, TableSection};
use results::{Anonymizer, Query, RunResult, trials};
use store::{IoContext, Store};
use sweeps::{Plan, Run};

use super::results::{QueryArgs, map_tables, read_results};
use crate::REPORTER;
use crate::names::{Found, find_sweep};
use crate::output::{Anonymity, JobOverview, Overview, date, last_lines, say};

/// The maximum number of failed jobs that the report lists.
const MAX_FAILURES: usize = 100;
/// The number of lines of a failed job's output that the report shows.
const TAIL_LINES: usize = 12;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// The HTML file to write
    #[arg(long, short, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    query: QueryArgs,
    #[command(flatten)]
    anonymity: Anonymity,
}

/// Builds the sweep's report, and writes it to `--out`.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    check_output_path(&args.out)?;
    let Found { sweep, plan, .. } = find_sweep(store, args.sweep.as_deref())?;
    let has_coordinator = !sessions_of(store, sweep.id)?.is_empty();
    let states = store.index().states(&plan)?;
    let overview = Overview::new(&plan, &states);
    let provenance = Provenance::read(store, &sweep, &plan, &states)?;
    let anonymizer = args.anonymity.anonymizer(store, provenance.hosts())?;
    let query = args.query.clone().into();
    let tables = map_tables(&plan, |table| {
        let title = if plan.parts.is_empty() {
            "Results"
        } else {
            &table.name
        };
        table_sections(store, table, title, &query, anonymizer.as_ref())
    })?;
    let mut report = Report {
        title: sweep.name.clone(),
        status: format!(
            "{}, as of {} ({})",
            overview.counts(),
            date(store::now()),
            overview.sweep_state(has_coordinator, false)
        ),
        tables: tables.into_iter().flatten().collect(),
        failures: failures(&overview),
        provenance,
    };
    if let Some(anonymizer) = &anonymizer {
        report.anonymize(anonymizer);
    }
    if let Some(folder) = args.out.parent() {
        fs::create_dir_all(folder).io_context("create", folder)?;
    }
    fs::write(&args.out, report.html()).io_context("write", &args.out)?;
    say(&format!("wrote {}", args.out.display()));
    Ok(())
}

/// Refuses to overwrite a file that is not HTML, such as a recipe whose name the shell completed.
fn check_output_path(path: &Path) -> anyhow::Result<()> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_html = extension == "html" || extension == "htm";
    let has_content = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0);
    if has_content && !is_html {
        let message = format!("{} would be overwritten, and is not a page", path.display());
        bail!(UsageError::new(message).hint("name a file that ends in .html"));
    }
    Ok(())
}

/// The section of a plan's table, and one of its trials once a round of the search has ended.
fn table_sections(
    store: &Store,
    plan: &Plan,
    title: &str,
    query: &Query,
    anonymizer: Option<&Anonymizer>,
) -> anyhow::Result<Vec<TableSection>> {
    let section = |plan, title, query: &Query, mut results: Vec<(&Run, RunResult)>| {
        let table = query.table(REPORTER, store, &[plan], &mut results)?;
        let runs = Vec::from_iter(results.iter().map(|(run, _)| *run));
        TableSection::new(title, table, &runs, plan, REPORTER, store, anonymizer)
    };
    let results = read_results(&mut store.index(), plan)?;
    let mut sections = vec![section(plan, title.to_owned(), query, results)?];
    if !plan.search.rounds.is_empty()
        && let Some(trials) = trials::as_plan(plan)
    {
        let mut results = read_results(&mut store.index(), &trials)?;
        trials::hide_metrics(REPORTER, &mut results);
        let title = format!("{title}: the search");
        sections.push(section(&trials, title, &Query::default(), results)?);
    }
    Ok(sections)
}

/// The entries of [`Report::failures`].
fn failures(overview: &Overview<'_>) -> Vec<(String, String)> {
    let describe = |entry: JobOverview<'_>| {
        let failure = entry.attempt?.failure()?;
        let title = overview.titles.with_id(entry.job);
        Some((
            format!("{title}: {}", failure.message),
            last_lines(&failure.tail, TAIL_LINES),
        ))
    };
    let mut failed = overview.with_status(JobStatus::Failed);
    let mut entries = Vec::from_iter(failed.by_ref().take(MAX_FAILURES).filter_map(describe));
    let omitted = failed.count();
    if omitted > 0 {
        let text = format!("and {omitted} more; `orch status --jobs` lists all");
        entries.push((text, String::new()));
    }
    entries
}
