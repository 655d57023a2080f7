//! The notes below a table that apply to any workload.

use diagnostic::Diagnostic;
use indexmap::IndexSet;
use sweeps::Plan;

/// The plans' own notes. With several plans, each note starts with its recipe's name.
pub(crate) fn from_plans(plans: &[&Plan]) -> IndexSet<String> {
    let mut notes = IndexSet::new();
    for plan in plans {
        for note in &plan.table.notes {
            if plans.len() == 1 {
                notes.insert(note.clone());
            } else {
                notes.insert(format!("{}: {note}", plan.name));
            }
        }
    }
    notes
}

/// A note for each metric that is `shown` but not `reported`, once any metric has been reported.
pub(crate) fn unreported_metrics(shown: &[String], reported: &IndexSet<&String>) -> Vec<String> {
    if reported.is_empty() {
        return Vec::new();
    }
    let note = |name: &String| {
        let error = Diagnostic::new(format!("No finished run reports `{name}`"));
        error.suggest(name, reported).to_string().replace('\n', " ") + "."
    };
    let missing = shown.iter().filter(|name| !reported.contains(name));
    missing.map(note).collect()
}

/// A note for each metric that a stored search maximized although lower is better, unless the
/// recipe asked for that. Earlier versions of orch made such searches.
pub(crate) fn wrong_search_directions(plans: &[&Plan]) -> IndexSet<String> {
    let mut notes = IndexSet::new();
    for plan in plans {
        let stated = &plan.table.report.higher_is_better;
        for round in &plan.search.rounds {
            let metric = &round.metric;
            let is_intended = round.minimize || stated.contains_key(metric);
            if !is_intended && sweeps::higher_is_better(metric) == Some(false) {
                notes.insert(format!(
                    "This search took the highest `{metric}`, though lower is better. `orch sweep` chooses again from the stored trials."
                ));
            }
        }
    }
    notes
}

/// A note for each of a recipe's `columns` that is not among the table's `columns`.
pub(crate) fn dropped_columns(plan: &Plan, columns: &[String]) -> Vec<String> {
    let requested = plan.table.report.columns.iter();
    requested
        .filter(|key| !columns.contains(key))
        .map(|key| format!("`{key}` makes no columns, since no row has a single value of it."))
        .collect()
}
