//! `--paper`: puts the paper's published figures beside the cells that reproduce them.

use std::collections::HashMap;

use crate::corpus::Corpus;
use crate::mrbench_h::is_pooled;
use crate::published::{self, Figure};
use crate::settings::stage;
use anyhow::{Context as _, ensure};
use diagnostic::UsageError;
use indexmap::{IndexMap, IndexSet};
use results::{Cell, Published, hash_key};
use store::Store;
use sweeps::{Run, Value};

use super::DATASET;
use super::tables::case_type;
use crate::annotations::CaseType;
use crate::outputs::CORPUS;

/// The published figures of a cell, or the reason why the cell cannot be compared with the paper.
type FigureLookup = anyhow::Result<Vec<Figure>>;

/// Adds the published figures to the cells that reproduce the paper, and returns the notes about
/// them. Fails if no cell does. `runs` are the runs that the cells index, and `shown` is the table's
/// metrics.
pub fn add(
    cells: &mut [Cell],
    runs: &[&Run],
    shown: &[String],
    store: &Store,
) -> Result<Vec<String>, UsageError> {
    let mut lookups = Vec::from_iter(cells.iter().map(|cell| look_up(cell, runs, store)));
    let shows_pooled = shown.iter().any(|name| is_pooled(name));
    check_pooled_figures(cells, &mut lookups, shows_pooled);
    let any_comparable = lookups.iter().any(Result::is_ok);

    let mut sources = IndexSet::new();
    let mut titles_by_reason: IndexMap<String, Vec<String>> = IndexMap::new();
    for (cell, lookup) in cells.iter_mut().zip(lookups) {
        match lookup {
            Ok(figures) => attach(cell, &figures),
            Err(reason) => titles_by_reason
                .entry(format!("{reason:#}"))
                .or_default()
                .push(cell.title()),
        }
        let published = shown
            .iter()
            .filter_map(|name| cell.metrics.get(name)?.published.as_ref());
        sources.extend(published.map(|figure| figure.source.clone()));
    }

    let mut notes = Vec::new();
    for (reason, titles) in titles_by_reason {
        let others = match titles.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        notes.push(format!(
            "No published figure for {}{others}: {reason}.",
            titles[0]
        ));
    }
    if !any_comparable {
        return Err(UsageError::new(format!(
            "--paper needs runs with the paper's settings, backbone and data\n{}",
            notes.join("\n")
        )));
    }
    let credit = if sources.is_empty() {
        "The paper publishes none of these metrics for these rows.".to_owned()
    } else {
        format!(
            "\u{201c}published\u{201d} is not ours: it is the figure of Li et al., \u{201c}Words Speak Louder?\u{201d} (2026; {}), then ours less theirs.",
            Vec::from_iter(sources).join("; ")
        )
    };
    notes.insert(0, credit);
    Ok(notes)
}

/// Withdraws MR-Bench-H's figures, which are pooled over the corpora, from the cells whose row does
/// not reproduce the paper on every corpus. Unless the table `shows_pooled` metrics, such a cell keeps
/// its other figures.
fn check_pooled_figures(cells: &[Cell], lookups: &mut [FigureLookup], shows_pooled: bool) {
    let mut rows: HashMap<_, Vec<usize>> = HashMap::new();
    for (index, cell) in cells.iter().enumerate() {
        if lookups[index]
            .iter()
            .flatten()
            .any(|figure| is_pooled(figure.metric))
        {
            let mut coords = cell.coords.clone();
            coords.remove(DATASET);
            rows.entry(hash_key(&(&cell.label, coords)))
                .or_default()
                .push(index);
        }
    }
    for row in rows.into_values() {
        let corpora = Vec::from_iter(row.iter().map(|&index| dataset(&cells[index])));
        for index in row {
            let mean = |name: &str| cells[index].metrics.get(name)?.mean;
            let Err(reason) = published::check_benchmark(&corpora, mean) else {
                continue;
            };
            if shows_pooled {
                lookups[index] = Err(reason);
            } else if let Ok(figures) = &mut lookups[index] {
                figures.retain(|figure| !is_pooled(figure.metric));
            }
        }
    }
}

fn dataset(cell: &Cell) -> &str {
    cell.params
        .get(DATASET)
        .and_then(Value::as_str)
        .unwrap_or_default()
}

/// Finds a cell's published figures, provided that its settings and its corpus are the paper's.
fn look_up(cell: &Cell, runs: &[&Run], store: &Store) -> FigureLookup {
    ensure!(
        cell.averaged_over.is_empty(),
        "it is an average over other settings"
    );
    let run = runs[cell.runs[0].index];
    ensure!(
        !run.jobs.contains_key(sweeps::COMMAND),
        "it is a program of your own"
    );
    let figures = published::figures(&cell.params)?;
    let prepare = run
        .jobs
        .get(stage::PREPARE)
        .context("it waits for a selection")?;
    let corpus = store.job(*prepare).finished_file(CORPUS)?;
    let corpus = Corpus::open(&corpus.context("its corpus has not been read yet")?)?;
    published::check_corpus(dataset(cell), &corpus)?;
    Ok(figures)
}

/// Stores each figure beside the cell's own value of the same metric. The first figure wins.
fn attach(cell: &mut Cell, figures: &[Figure]) {
    let cases = published::cases(dataset(cell));
    let case_count = |metric| {
        let [consensus, conflict] = cases?;
        Some(if case_type(metric)? == CaseType::Consensus {
            consensus
        } else {
            conflict
        })
    };
    for figure in figures {
        if let Some(statistic) = cell.metrics.get_mut(figure.metric) {
            statistic.published.get_or_insert(Published {
                value: figure.value,
                distance: statistic.mean.map(|mean| mean - figure.value),
                source: format!("Table {}, {} seeds", figure.table, figure.seeds),
                cases: case_count(figure.metric),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::corpus::known::CORPORA;
    use results::RunResult;
    use sweeps::Params;

    use super::*;

    /// A cell that was scored on a benchmark with this many LS clips.
    fn cell(label: &str, dataset: &str, clips: f64) -> Cell {
        let place = Params::from([(DATASET.into(), dataset.into())]);
        let run = Run {
            label: label.into(),
            params: place.clone(),
            seed: None,
            cell: place,
            jobs: Default::default(),
            evaluation: Params::new(),
        };
        let metrics = [
            ("LS.acc", 0.5),
            ("LS.n", clips),
            ("NS.n", 280.0),
            ("n_unanswered", 0.0),
        ];
        let metrics = metrics.map(|(name, value)| (name.to_owned(), Some(value)));
        results::aggregate(&[(&run, RunResult::Done(metrics.into()))]).remove(0)
    }

    #[test]
    fn a_pooled_figure_needs_every_corpus_and_the_whole_benchmark() {
        let row = |label, clips| CORPORA.map(|corpus| cell(label, corpus.name, clips));
        let cells = [row("whole", 620.0), row("gap", 620.0), row("small", 9.0)].concat();
        let first_cells = |shows_pooled| {
            let figure = |metric| Figure {
                table: "",
                seeds: 3,
                metric,
                value: 0.5,
            };
            let figures = |_| Ok(vec![figure("Avg.Corr"), figure("LS.acc")]);
            let mut lookups = Vec::from_iter(cells.iter().map(figures));
            lookups[8] = Err(anyhow::anyhow!("other settings"));
            check_pooled_figures(&cells, &mut lookups, shows_pooled);
            [0, 7, 14].map(|at| {
                lookups[at]
                    .as_ref()
                    .map(Vec::len)
                    .map_err(ToString::to_string)
            })
        };
        assert_eq!(first_cells(false), [Ok(2), Ok(1), Ok(1)]);
        assert_eq!(
            first_cells(true),
            [
                Ok(2),
                Err("MR-Bench-H's figure also needs the paper's runs on mosei".into()),
                Err("`LS.n` is 9 (the paper: 620)".into()),
            ]
        );
    }
}
