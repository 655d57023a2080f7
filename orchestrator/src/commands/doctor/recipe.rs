//! Checks that a recipe can be planned, and that its inputs are there.

use diagnostic::Diagnostic;
use engine::machine;
use engine::settings::{Folders, Settings};
use store::Store;
use sweeps::{MissingInput, Overrides, Plan, Recipe};

use super::Findings;
use crate::output::counted;
use crate::{built_in, recipes};

/// Plans the recipe as a dry run would. Returns the plan, unless the recipe has an error.
pub fn check(
    findings: &mut Findings,
    recipe: &Recipe,
    store: &Store,
    settings: &Settings,
    folders: &Folders,
) -> Option<Plan> {
    let mut planner = built_in::planner(settings, folders);
    let context = machine::planning_host(store, true);
    let plan = recipes::plan(recipe, &Overrides::default(), &mut planner, &context);
    let plan = findings.value_or_problem("recipe", plan)?;
    let decided = findings.value_or_problem(
        "recipe",
        engine::search::decide(store, &plan, crate::REPORTER),
    )?;
    let runs = counted(decided.table_runs().count(), "run");
    let jobs = counted(decided.graph.jobs.len(), "job");
    findings.ok("recipe", format!("{runs} from {jobs}"));

    built_in::doctor::check_plan_inputs(findings, &plan, settings, folders);
    for MissingInput { path, source } in &plan.preview.missing {
        let message = format!("{} is missing", path.display());
        findings.problem("data", Diagnostic::new(message).hint(source));
    }
    for name in &plan.preview.downloads {
        findings.note("backbone", format!("{name} will be downloaded"));
    }
    Some(plan)
}
