//! `--paper`: the published figures, beside the cells that are the paper's.

use std::collections::HashMap;

use anyhow::{Context as _, ensure};
use cover_protocol::corpus::Corpus;
use cover_protocol::mrbench_h::is_pooled;
use cover_protocol::published::{self, Figure};
use cover_protocol::settings::stage;
use diagnostic::UsageError;
use indexmap::{IndexMap, IndexSet};
use results::{Cell, Published, hash_key};
use store::Store;
use sweeps::{Run, Value};

use super::stages::CORPUS;
use super::tables::basis;

const DATASET: &str = "dataset";

/// A cell's published figures, or why it has none.
type Verdict = anyhow::Result<Vec<Figure>>;

/// Gives the cells their figures, and returns the notes that go with them. It refuses if no cell is
/// the paper's. `runs` are those that the cells were made of, and `shown` the table's metrics.
pub fn add(
    cells: &mut [Cell],
    runs: &[&Run],
    shown: &[String],
    store: &Store,
) -> Result<Vec<String>, UsageError> {
    let mut verdicts = Vec::from_iter(cells.iter().map(|cell| figures_of(cell, runs, store)));
    check_pools(
        cells,
        &mut verdicts,
        shown.iter().any(|name| is_pooled(name)),
    );
    let is_refused = verdicts.iter().all(Result::is_err);
    let (mut sources, mut refused) = (IndexSet::new(), IndexMap::<String, Vec<String>>::new());
    for (cell, verdict) in cells.iter_mut().zip(verdicts) {
        match verdict {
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
        return Err(UsageError::new(format!(
            "--paper needs runs with the paper's settings, backbone and data\n{}",
            refused.join("\n")
        )));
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

/// MR-Bench-H's figures are pooled, so a cell has one only if its row is the paper's on every corpus.
/// Unless the table shows one (`are_shown`), the cell keeps its other figures.
fn check_pools(cells: &[Cell], verdicts: &mut [Verdict], are_shown: bool) {
    let row = |cell: &Cell| {
        let place = cell.coords.iter().filter(|(key, _)| &***key != DATASET);
        hash_key(&(&cell.label, Vec::from_iter(place)))
    };
    let has_pooled = |verdict: &Verdict| {
        verdict
            .iter()
            .flatten()
            .any(|figure| is_pooled(figure.metric))
    };
    let mut rows: HashMap<_, Vec<usize>> = HashMap::new();
    for at in (0..cells.len()).filter(|&at| has_pooled(&verdicts[at])) {
        rows.entry(row(&cells[at])).or_default().push(at);
    }
    for row in rows.into_values() {
        let corpora = Vec::from_iter(row.iter().map(|&at| dataset(&cells[at])));
        for at in row {
            let checked =
                published::check_benchmark(&corpora, |name| cells[at].metrics.get(name)?.mean);
            match (checked, &mut verdicts[at]) {
                (Ok(()), _) => {}
                (Err(_), Ok(figures)) if !are_shown => {
                    figures.retain(|figure| !is_pooled(figure.metric))
                }
                (Err(why), verdict) => *verdict = Err(why),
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

fn figures_of(cell: &Cell, runs: &[&Run], store: &Store) -> anyhow::Result<Vec<Figure>> {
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
    let prepare = store.job(
        *run.jobs
            .get(stage::PREPARE)
            .context("it waits for a selection")?,
    );
    let done = prepare
        .success()?
        .context("its corpus has not been read yet")?;
    let corpus = Corpus::open(&prepare.output_file(&done, CORPUS)?)?;
    published::check_corpus(dataset(cell), &corpus)?;
    Ok(figures)
}

fn attach(cell: &mut Cell, figures: &[Figure]) {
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

#[cfg(test)]
mod tests {
    use cover_protocol::corpus::known::CORPORA;
    use results::RunResult;
    use sweeps::Params;

    use super::*;

    /// A cell on a benchmark of so many LS clips.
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
        let first_cells = |are_shown| {
            let figure = |metric| Figure {
                table: "",
                seeds: 3,
                metric,
                value: 0.5,
            };
            let figures = |_| Ok(vec![figure("Avg.Corr"), figure("LS.acc")]);
            let mut verdicts = Vec::from_iter(cells.iter().map(figures));
            verdicts[8] = Err(anyhow::anyhow!("other settings"));
            check_pools(&cells, &mut verdicts, are_shown);
            [0, 7, 14].map(|at| {
                verdicts[at]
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
