//! The paper's additions to tables: the formats of its metrics, case counts, caveats and notes.

use std::collections::HashMap;

use super::DATASET;
use crate::annotations::CaseType;
use crate::settings::stage;
use crate::{evaluate, mrbench_h};
use indexmap::{IndexMap, IndexSet};
use results::{Cell, Metric, RunResult, Table};
use sweeps::{Run, Value};

/// The scale, precision and direction of the metric `name` in a table of the metrics `shown`.
pub fn metric(name: &str, shown: &[String]) -> Metric {
    evaluate::metric_format(name, shown).map_or_else(
        || Metric::named(name),
        |style| Metric {
            name: name.to_owned(),
            scale: style.scale,
            decimals: Some(style.decimals),
            higher_is_better: style.higher_is_better,
        },
    )
}

/// The type of the MR-Bench-A cases that a metric is a fraction of, if it is such a metric.
pub fn case_type(metric: &str) -> Option<CaseType> {
    match metric {
        "Cons" => Some(CaseType::Consensus),
        "Conf" | "ShortErr" | "Conf_wo_t" | "Conf_by_v" => Some(CaseType::Conflict),
        _ => None,
    }
}

/// Records how many cases each of a cell's MR-Bench-A metrics is based on, and adds a caveat if the
/// cell's method sees more data in training than the others.
pub fn annotate_cell(cell: &mut Cell) {
    let fewest_cases = |count: &str| {
        let counts = cell.metrics.get(count)?.finite();
        Some(counts.into_iter().reduce(f64::min)? as usize)
    };
    let consensus_cases = fewest_cases("n_consensus");
    let conflict_cases = fewest_cases("n_conflict");
    for (name, statistic) in &mut cell.metrics {
        statistic.cases = match case_type(name) {
            Some(CaseType::Consensus) => consensus_cases,
            Some(CaseType::Conflict) => conflict_cases,
            _ => None,
        };
    }
    if cell.params.get("hidden_features").and_then(Value::as_str) == Some("targets") {
        cell.caveat = Some("Reads the features of hidden modalities in training.");
    }
}

/// The notes below a table of these runs.
pub fn notes(results: &[(&Run, RunResult)]) -> Vec<String> {
    let mut notes = repeated_run_notes(results);
    notes.extend(warmup_note(results));
    notes
}

/// A note for each row in which different values of an axis give the same run.
fn repeated_run_notes(results: &[(&Run, RunResult)]) -> Vec<String> {
    let mut first_cells = HashMap::new();
    let mut notes = IndexSet::new();
    for (run, _) in results {
        if !run.jobs.contains_key(stage::TRAIN) {
            continue;
        }
        let first = *first_cells
            .entry(results::run_key(run))
            .or_insert(&run.cell);
        let differing = run
            .cell
            .iter()
            .filter(|(key, value)| first.get(*key) != Some(value));
        let keys = Vec::from_iter(differing.map(|(key, _)| key.to_string()));
        if !keys.is_empty() {
            notes.insert(format!(
                "Cells of {} that differ only in {} show the same runs.",
                run.label,
                keys.join(", ")
            ));
        }
    }
    notes.into_iter().collect()
}

/// A note that names the rows in which a training's best epoch was one of its warm-up epochs.
fn warmup_note(results: &[(&Run, RunResult)]) -> Option<String> {
    #[derive(Default)]
    struct Counts {
        in_warmup: usize,
        trained: usize,
    }

    let mut rows: IndexMap<&str, Counts> = IndexMap::new();
    let mut validated_with_gate = false;
    for (run, result) in results {
        // A user's program may report a `best_epoch` that means something else.
        if let RunResult::Done(metrics) = result
            && run.jobs.contains_key(stage::TRAIN)
            && let Some(&Some(epoch)) = metrics.get(evaluate::BEST_EPOCH)
        {
            let counts = rows.entry(&run.label).or_default();
            counts.trained += 1;
            if epoch <= evaluate::warmup_epochs(&run.params) {
                counts.in_warmup += 1;
                let valid_mode = run.params.get("valid_mode").and_then(Value::as_str);
                validated_with_gate |=
                    run.params.contains_key("tau") && valid_mode != Some("accuracy");
            }
        }
    }
    rows.retain(|_, counts| counts.in_warmup > 0);
    if rows.is_empty() {
        return None;
    }
    let rows =
        Vec::from_iter(rows.iter().map(|(label, counts)| {
            format!("{label} ({} of {})", counts.in_warmup, counts.trained)
        }));
    let mut note = format!(
        "The kept epoch (best_epoch) lies in the warm-up in runs of {}.",
        rows.join("; ")
    );
    if validated_with_gate {
        note += " Runs with a gate are validated in robust mode, unless valid_mode is accuracy.";
    }
    Some(note)
}

/// Adds a note if the table shows MR-Bench-H's metrics, which are equal in the cells of all corpora.
/// With `merge_cells`, a table of only such metrics keeps one cell for all the corpora.
pub fn mark_pooled_metrics(table: &mut Table, merge_cells: bool) {
    let is_pooled = |metric: &Metric| mrbench_h::is_pooled(&metric.name);
    if !table.metrics.iter().any(is_pooled) {
        return;
    }
    table.notes.push("MR-Bench-H's figures are pooled over the sweep's corpora for each seed. An unanswered item counts as wrong.".into());
    if merge_cells && table.metrics.iter().all(is_pooled) {
        let mut seen = IndexSet::new();
        table.columns.retain(|key| key != DATASET);
        table.cells.retain_mut(|cell| {
            let corpus = cell.coords.remove(DATASET);
            let is_new = seen.insert(results::hash_key(&(&cell.label, &cell.coords)));
            is_new || corpus.is_none()
        });
    }
}
