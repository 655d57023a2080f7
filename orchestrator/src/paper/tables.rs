//! What tables know of the paper: its metrics' styles, its cases and its caveats.

use std::collections::HashMap;

use cover_protocol::settings::stage;
use cover_protocol::{evaluate, mrbench_h};
use indexmap::{IndexMap, IndexSet};
use results::{Cell, Metric, RunResult, Table};
use sweeps::{Run, Value};

/// The metrics that count the consensus and the conflict cases.
const COUNTS: [&str; 2] = ["n_consensus", "n_conflict"];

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
pub(super) fn basis(metric: &str) -> Option<usize> {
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

/// What a reader must know of how the paper's runs in a table came about.
pub fn notes(results: &[(&Run, RunResult)]) -> Vec<String> {
    let mut notes = repeated_run_notes(results);
    notes.extend(warmup_note(results));
    notes
}

/// A note for each row in which different values of an axis give the very same run.
fn repeated_run_notes(results: &[(&Run, RunResult)]) -> Vec<String> {
    let mut first_cells = HashMap::new();
    let mut notes = IndexSet::new();
    for (run, _) in results {
        if !run.jobs.contains_key(stage::TRAIN) {
            continue;
        }
        let identity = results::run_key(run);
        let first = *first_cells.entry(identity).or_insert(&run.cell);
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

/// A note that names the rows in which a training kept an epoch of its warm-up.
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
            let corpus = cell.coords.remove("dataset");
            let is_new = seen.insert(results::hash_key(&(&cell.label, &cell.coords)));
            is_new || corpus.is_none()
        });
    }
}
