//! What tables know of the paper: its metrics' styles, its cases and its published figures.

use anyhow::Context as _;
use indexmap::{IndexMap, IndexSet};
use protocol::corpus::Corpus;
use protocol::settings::stage;
use protocol::{evaluate, mrbench_h, published};
use runs::{Cell, Metric, Published, Store, Table};
use sweeps::{Plan, Run, Value};

use super::stages::CORPUS;
use crate::exit::refuse;

/// The metrics that count the consensus and the conflict cases.
const COUNTS: [&str; 2] = ["n_consensus", "n_conflict"];

/// Whether a plan's metrics are the paper's.
pub fn is_paper(plan: &Plan) -> bool {
    plan.jobs.iter().any(|job| job.command.is_empty())
}

/// How the paper shows `name` in a table of the metrics `shown`.
pub fn metric(name: &str, shown: &[String]) -> Metric {
    evaluate::style(name, shown).map_or_else(
        || Metric::named(name),
        |style| Metric {
            name: name.to_owned(),
            scale: style.scale,
            decimals: Some(style.decimals),
            higher_is_better: style.higher_is_better,
        },
    )
}

/// Which of [`COUNTS`] a metric is a share of.
fn basis(metric: &str) -> Option<usize> {
    match metric {
        "Cons" => Some(0),
        "Conf" | "ShortErr" | "Conf_wo_t" | "Conf_by_v" => Some(1),
        _ => None,
    }
}

/// Says how many cases each share rests on, and whether the method saw more than the others.
pub fn qualify(cell: &mut Cell) {
    let counts = COUNTS.map(|name| {
        cell.metrics
            .get(name)?
            .finite()
            .into_iter()
            .reduce(f64::min)
    });
    for (name, statistic) in &mut cell.metrics {
        statistic.cases = basis(name).and_then(|basis| Some(counts[basis]? as usize));
    }
    if cell.params.get("hidden_features").and_then(Value::as_str) == Some("targets") {
        cell.caveat = Some("Reads the features of hidden modalities in training.");
    }
}

/// Says so if the table shows MR-Bench-H's figures, which are the same in each corpus's cell. With
/// `fold`, a table of nothing else gets one cell for all the corpora.
pub fn mark_pooled(table: &mut Table, fold: bool) {
    let is_pooled = |metric: &&Metric| mrbench_h::is_pooled(&metric.name);
    let pooled = table.metrics.iter().filter(is_pooled).count();
    if pooled > 0 {
        table.notes.push("MR-Bench-H's figures are pooled over the sweep's corpora for each seed. An unanswered item counts as wrong.".into());
    }
    if fold && pooled == table.metrics.len() && pooled > 0 {
        let mut seen = IndexSet::new();
        table.columns.retain(|key| key != "dataset");
        table.cells.retain_mut(|cell| {
            let corpus = cell.place.remove("dataset");
            let is_new = seen.insert(runs::identity(&(&cell.label, &cell.place)));
            is_new || corpus.is_none()
        });
    }
}

/// Puts the published figures beside the cells that are the paper's, and returns the notes that go
/// with them. It refuses if no cell is. `runs` are those that the cells were made of.
pub fn add_published(
    cells: &mut [Cell],
    runs: &[&Run],
    shown: &[String],
    store: &Store,
) -> anyhow::Result<Vec<String>> {
    let (mut sources, mut refused) = (IndexSet::new(), IndexMap::<String, Vec<String>>::new());
    for cell in cells.iter_mut() {
        match figures_of(cell, runs, store) {
            Ok(figures) => attach(cell, &figures),
            Err(why) => refused
                .entry(format!("{why:#}"))
                .or_default()
                .push(cell.title()),
        }
        let published = shown
            .iter()
            .filter_map(|name| cell.metrics.get(name)?.published.as_ref());
        sources.extend(published.map(|figure| figure.source.clone()));
    }
    let is_refused = refused.values().map(Vec::len).sum::<usize>() == cells.len();
    let reason = |(why, titles): (String, Vec<String>)| {
        let more = (titles.len() > 1).then(|| format!(" and {} more", titles.len() - 1));
        format!(
            "No published figure for {}{}: {why}.",
            titles[0],
            more.unwrap_or_default()
        )
    };
    let refused: Vec<String> = refused.into_iter().map(reason).collect();
    if is_refused {
        refuse!(
            "--paper needs runs with the paper's settings, backbone and data\n{}",
            refused.join("\n")
        );
    }
    let credit = match sources.is_empty() {
        true => "The paper publishes none of these metrics for these rows.".to_owned(),
        false => format!(
            "\u{201c}published\u{201d} is not ours: it is the figure of Li et al., \u{201c}Words Speak Louder?\u{201d} (2026; {}), then ours less theirs.",
            Vec::from_iter(sources).join("; ")
        ),
    };
    Ok([credit].into_iter().chain(refused).collect())
}

fn dataset(cell: &Cell) -> &str {
    cell.params
        .get("dataset")
        .and_then(Value::as_str)
        .unwrap_or_default()
}

fn figures_of(cell: &Cell, runs: &[&Run], store: &Store) -> anyhow::Result<Vec<published::Figure>> {
    anyhow::ensure!(
        cell.averaged_over.is_empty(),
        "it is an average over other settings"
    );
    let run = runs[cell.members[0].run];
    anyhow::ensure!(
        !run.jobs.contains_key(sweeps::COMMAND),
        "it is a program of your own"
    );
    let figures = published::figures(&cell.params)?;
    let prepare = store.job(
        *run.jobs
            .get(stage::PREPARE)
            .context("it waits for a selection")?,
    );
    let done = prepare
        .success()?
        .context("its corpus has not been read yet")?;
    let corpus = Corpus::open(&prepare.attempt(done.attempt).out().join(CORPUS))?;
    published::check_corpus(dataset(cell), &corpus)?;
    Ok(figures)
}

fn attach(cell: &mut Cell, figures: &[published::Figure]) {
    let cases = published::cases(dataset(cell));
    for figure in figures {
        if let Some(statistic) = cell.metrics.get_mut(figure.metric) {
            statistic.published.get_or_insert(Published {
                value: figure.value,
                distance: statistic.mean.map(|mean| mean - figure.value),
                source: format!("Table {}, {} seeds", figure.table, figure.seeds),
                cases: basis(figure.metric).and_then(|basis| Some(cases?[basis])),
            });
        }
    }
}
