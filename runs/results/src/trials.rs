//! The trials of a search. They are not in the sweep's table, but the report and W&B show them.

use std::collections::HashSet;

use indexmap::IndexSet;
use sweeps::{Name, Plan, Run};

use crate::run_result::reports_own_metrics;
use crate::{Reporter, RunResult, run_key};

/// A copy of `plan` whose table has each trial once, and shows the metrics that the search chose
/// by. The trials' labels differ from those of the winner's runs. `None` if there are no trials.
pub fn as_plan(plan: &Plan) -> Option<Plan> {
    let trials = &plan.search.trials;
    if trials.is_empty() {
        return None;
    }
    let axes: HashSet<&Name> = trials.iter().flat_map(|trial| trial.cell.keys()).collect();
    let mut seen = HashSet::new();
    let mut runs = Vec::new();
    for trial in trials.iter().filter(|trial| seen.insert(run_key(trial))) {
        let mut run = trial.clone();
        run.label = format!("{} (trial)", trial.label).into();
        run.cell = trial.params.clone();
        run.cell.retain(|key, _| axes.contains(key));
        runs.push(run);
    }
    let rounds = plan.search.rounds.iter();
    let metrics: IndexSet<_> = rounds.map(|round| round.metric.clone()).collect();
    let mut plan = plan.clone();
    plan.table.runs = runs;
    plan.table.report.metrics = Vec::from_iter(metrics);
    Some(plan)
}

/// Removes the metrics that the workload does not show for trials, such as scores on a test split.
pub fn hide_metrics(reporter: &dyn Reporter, results: &mut [(&Run, RunResult)]) {
    for (run, result) in results {
        if let RunResult::Done(metrics) = result
            && !reports_own_metrics(run)
        {
            metrics.retain(|name, _| reporter.shows_in_trials(name));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{built_in, plan, results};

    #[test]
    fn a_trial_of_two_rounds_is_listed_once() {
        let mut plan = plan("train", &[0.1, 0.2], &[1]);
        assert!(as_plan(&plan).is_none());
        plan.search.trials = [plan.table.runs.clone(), plan.table.runs.clone()].concat();
        let runs = as_plan(&plan).unwrap().table.runs;
        assert_eq!((runs.len(), &*runs[0].label), (2, "r (trial)"));
    }

    #[test]
    fn a_workload_hides_metrics_of_its_own_trials_only() {
        struct OnlyLoss;
        impl Reporter for OnlyLoss {
            fn shows_in_trials(&self, metric: &str) -> bool {
                metric == "loss"
            }
        }
        let users = plan("train", &[0.1], &[1]);
        for (plan, expected) in [(built_in(users.clone()), 1), (users, 2)] {
            let mut results = results(&plan);
            hide_metrics(&OnlyLoss, &mut results);
            assert!(matches!(&results[0].1, RunResult::Done(metrics) if metrics.len() == expected));
        }
    }
}
