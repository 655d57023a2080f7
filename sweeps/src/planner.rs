//! From a recipe to a plan.

use std::collections::HashSet;

use indexmap::IndexSet;

use crate::overrides::Assignment;
use crate::plan::JobIndex;
use crate::programs::Programs;
use crate::sections::unknown_label;
use crate::syntax::Result;
use crate::table::{Planner, Unread, check_read};
use crate::{
    GraphBuilder, Input, InputId, Job, Name, Overrides, Plan, PlanContext, Recipe, Workload,
    unpassed,
};

/// Plans a recipe: each row with its `command` if it has one, and otherwise with `workload`.
///
/// Missing files are no error: they are listed in [`Plan::missing`]. Nothing is downloaded while
/// there are any.
pub fn plan(
    recipe: &Recipe,
    overrides: &Overrides,
    workload: &mut dyn Workload,
    host: &PlanContext,
) -> Result<Plan> {
    let planners = planners(recipe, overrides, workload, host)?;
    let plan = combine(recipe, &planners, workload, host)?;
    if host.dry_run || !plan.preview.missing.is_empty() || plan.preview.downloads.is_empty() {
        return Ok(plan);
    }
    for name in &plan.preview.downloads {
        workload.pin_download(name)?;
    }
    combine(recipe, &planners, workload, host)
}

/// One for each table that `--only` leaves a row of.
fn planners<'a>(
    recipe: &'a Recipe,
    overrides: &'a Overrides,
    workload: &dyn Workload,
    host: &PlanContext,
) -> Result<Vec<Planner<'a>>> {
    let assignments = overrides.set.iter().map(|text| Assignment::parse(text));
    let assignments: Vec<_> = assignments.collect::<Result<_>>()?;
    let tables = match recipe.parts.is_empty() {
        true => std::slice::from_ref(recipe),
        false => &recipe.parts,
    };
    let labels: IndexSet<Name> = tables.iter().flat_map(Recipe::labels).collect();
    if let Some(stray) = overrides
        .only
        .iter()
        .find(|wanted| !labels.contains(wanted.as_str()))
    {
        return Err(unknown_label(stray, &labels).into());
    }
    let mut planners = Vec::new();
    for recipe in tables {
        let planner = Planner {
            recipe,
            programs: Programs::read(recipe, &assignments, workload, host)?,
            assignments: assignments.clone(),
            only: &overrides.only,
        };
        if recipe.labels().iter().any(|label| planner.keeps(label)) {
            planners.push(planner);
        }
    }
    // A key that one recipe's program takes is no mistake in the others.
    let taken = |assignment| {
        planners
            .iter()
            .any(|planner| planner.takes(assignment, workload))
    };
    let taken: Vec<bool> = assignments.iter().map(taken).collect();
    for planner in &mut planners {
        let kept = assignments.iter().zip(&taken);
        let kept =
            kept.filter(|&(assignment, taken)| !taken || planner.takes(assignment, workload));
        planner.assignments = kept.map(|(assignment, _)| assignment.clone()).collect();
    }
    Ok(planners)
}

/// The inputs that these jobs read. The jobs are changed to index the returned list.
fn take_own_inputs(jobs: &mut [Job], inputs: &[Input]) -> Vec<Input> {
    let mut own = IndexSet::new();
    for id in jobs.iter_mut().flat_map(|job| job.inputs.values_mut()) {
        *id = InputId(own.insert_full(id.0).0);
    }
    own.into_iter().map(|index| inputs[index].clone()).collect()
}

fn mark_unpassed(
    jobs: &mut [Job],
    inputs: &[Input],
    planners: &[Planner],
    workload: &dyn Workload,
) {
    let assignments = planners.iter().flat_map(|planner| &planner.assignments);
    let set = assignments
        .flat_map(|assignment| &assignment.keys)
        .collect();
    let matched: HashSet<&str> = planners
        .iter()
        .flat_map(Planner::matched_keys)
        .map(AsRef::as_ref)
        .collect();
    unpassed::mark(jobs, inputs, &set, |key| {
        matched.contains(key)
            || planners
                .iter()
                .any(|planner| planner.programs.uses(key, workload))
    });
}

/// Plans the tables into one graph, so that they share their jobs.
fn combine(
    recipe: &Recipe,
    planners: &[Planner],
    workload: &mut dyn Workload,
    host: &PlanContext,
) -> Result<Plan> {
    let (mut graph, mut tables, mut unread) = (GraphBuilder::new(host), Vec::new(), Vec::new());
    for planner in planners {
        let (table, idle) = planner.plan(workload, &mut graph, planners.len() == 1)?;
        tables.push(table);
        unread.push(idle);
    }
    let by_none = |key: &Name| unread.iter().all(|idle: &Unread| idle.contains_key(key));
    check_read(unread[0].iter().filter(|(key, _)| by_none(key)), workload)?;
    let mut jobs: Vec<_> = graph.jobs.into_values().collect();
    let inputs: Vec<_> = graph.inputs.into_values().map(|(input, _)| input).collect();
    mark_unpassed(&mut jobs, &inputs, planners, workload);
    let plan = if recipe.parts.is_empty() {
        tables.swap_remove(0)
    } else {
        let index = JobIndex::new(&jobs);
        for table in &mut tables {
            table.graph.jobs = index.needed_by(table.all_runs());
            table.graph.inputs = take_own_inputs(&mut table.graph.jobs, &inputs);
        }
        Plan {
            name: recipe.name.clone(),
            recipe: recipe.path.clone(),
            own: tables.iter().all(|table| table.own),
            preview: crate::Preview {
                warnings: tables
                    .iter()
                    .flat_map(|table| table.preview.warnings.clone())
                    .collect(),
                ..Default::default()
            },
            parts: tables,
            ..Plan::default()
        }
    };
    Ok(Plan {
        graph: crate::JobGraph { jobs, inputs },
        preview: crate::Preview {
            missing: graph.missing,
            downloads: graph.downloads.into_iter().collect(),
            ..plan.preview
        },
        ..plan
    })
}
