//! The trials of a search, which are in no table, for the report and for W&B.

use cover_protocol::settings::stage;
use indexmap::IndexSet;
use results::{RunResult, identity};
use sweeps::{Key, Plan, Run};

/// What a run is known by, in every sweep and round that has it.
pub fn run_key(run: &Run) -> Vec<u8> {
    identity(&(&run.label, &run.jobs, &run.evaluation))
}

/// A plan whose runs are this one's trials, each once, and whose table shows what they were chosen
/// by. Their labels keep them apart from the winner's runs.
pub fn as_plan(plan: &Plan) -> Option<Plan> {
    let keys: IndexSet<&Key> = plan
        .search
        .trials
        .iter()
        .flat_map(|trial| trial.cell.keys())
        .collect();
    let mut seen = IndexSet::new();
    let distinct = (plan.search.trials.iter()).filter(|trial| seen.insert(run_key(trial)));
    let run = |trial: &Run| Run {
        label: format!("{} (trial)", trial.label).into(),
        cell: (keys
            .iter()
            .filter_map(|&key| Some((key.clone(), trial.params.get(key)?.clone()))))
        .collect(),
        ..trial.clone()
    };
    let metrics: IndexSet<_> = plan
        .search
        .rounds
        .iter()
        .map(|choice| choice.metric.clone())
        .collect();
    let runs: Vec<Run> = distinct.map(run).collect();
    if runs.is_empty() {
        return None;
    }
    let mut plan = plan.clone();
    plan.table.runs = runs;
    plan.table.report.metrics = metrics.into_iter().collect();
    Some(plan)
}

/// Leaves the paper's trials only their validation scores: nobody should choose by the test split.
pub fn hide_test_scores(results: &mut [(&Run, RunResult)]) {
    for (run, result) in results {
        if let (true, RunResult::Done(metrics)) = (run.jobs.contains_key(stage::PREPARE), result) {
            metrics.retain(|name, _| name.starts_with("valid."));
        }
    }
}
