//! Expands a recipe into a plan.
//!
//! For each recipe, [`grid`] gives every run's parameters, [`runs`] and [`searches`] have the
//! workload add the runs' jobs, and [`table`] ties these steps together.

mod duplicates;
mod grid;
mod row;
mod rules;
mod runs;
mod searches;
mod table;

use indexmap::IndexSet;

use self::table::{TablePlanner, reject_unread};
use crate::graph::JobIndex;
use crate::recipe::error::Result;
use crate::recipe::overrides::Assignment;
use crate::recipe::sections::unknown_label;
use crate::{GraphBuilder, JobGraph, Name, Overrides, Plan, PlanContext, Recipe, Workload};

/// Expands a recipe, changed by `overrides`, into runs and the workload's jobs for them.
///
/// A missing input file is not an error: it is listed in [`crate::Preview::missing`]. Nothing is
/// downloaded while any file is missing.
pub fn plan(
    recipe: &Recipe,
    overrides: &Overrides,
    workload: &mut dyn Workload,
    context: &PlanContext,
) -> Result<Plan> {
    let planners = table_planners(recipe, overrides, workload, context)?;
    let plan = plan_tables(recipe, &planners, workload, context)?;
    if context.dry_run || !plan.preview.missing.is_empty() || plan.preview.downloads.is_empty() {
        return Ok(plan);
    }
    for name in &plan.preview.downloads {
        workload.pin_download(name)?;
    }
    plan_tables(recipe, &planners, workload, context)
}

/// A planner for the recipe, or for each included recipe of which `--only` keeps a variant.
fn table_planners<'a>(
    recipe: &'a Recipe,
    overrides: &'a Overrides,
    workload: &mut dyn Workload,
    context: &PlanContext,
) -> Result<Vec<TablePlanner<'a>>> {
    let assignments = overrides.set.iter().map(|text| Assignment::parse(text));
    let assignments: Vec<_> = assignments.collect::<Result<_>>()?;
    let set_keys: Vec<Name> = assignments
        .iter()
        .flat_map(|set| set.keys.clone())
        .collect();
    let variants = recipe
        .parts
        .iter()
        .chain([recipe])
        .flat_map(Recipe::variants);
    let labels: IndexSet<&Name> = variants.map(|variant| &variant.label).collect();
    for wanted in &overrides.only {
        if !labels.contains(&Name::from(wanted.as_str())) {
            return Err(unknown_label(wanted, labels).into());
        }
    }
    let new_planner = |recipe| TablePlanner {
        recipe,
        assignments: assignments.clone(),
        set_keys: set_keys.clone(),
        only: &overrides.only,
    };
    if recipe.parts.is_empty() {
        return Ok(vec![new_planner(recipe)]);
    }

    let mut planners = Vec::new();
    // For each planner, which of the `set_keys` its recipe accepts.
    let mut accepted_keys: Vec<IndexSet<&Name>> = Vec::new();
    for part in &recipe.parts {
        workload.load_recipe(part, &set_keys, context)?;
        let planner = new_planner(part);
        if part
            .variants
            .iter()
            .any(|variant| planner.keeps(&variant.label))
        {
            planners.push(planner);
            let accepted = set_keys
                .iter()
                .filter(|key| workload.check_key(key).is_ok());
            accepted_keys.push(accepted.collect());
        }
    }
    // A `--set` applies to the recipes that accept it. If none does, it stays, to be reported.
    let accepts = |accepted: &IndexSet<&Name>, assignment: &Assignment| {
        assignment.keys.iter().all(|key| accepted.contains(key))
    };
    for (planner, accepted) in planners.iter_mut().zip(&accepted_keys) {
        planner.assignments.retain(|assignment| {
            accepts(accepted, assignment)
                || !accepted_keys.iter().any(|other| accepts(other, assignment))
        });
    }
    Ok(planners)
}

/// Plans all the tables into one graph, so that they share their jobs.
fn plan_tables(
    recipe: &Recipe,
    planners: &[TablePlanner],
    workload: &mut dyn Workload,
    context: &PlanContext,
) -> Result<Plan> {
    let mut builder = GraphBuilder::new(context);
    let mut tables = Vec::new();
    let mut unread_by_table = Vec::new();
    for planner in planners {
        workload.load_recipe(planner.recipe, &planner.set_keys, context)?;
        let (table, unread) = planner.plan(workload, &mut builder, planners.len() == 1)?;
        tables.push(table);
        unread_by_table.push(unread);
    }
    let unread_by_all = unread_by_table[0].iter().filter(|(key, _)| {
        unread_by_table
            .iter()
            .all(|unread| unread.contains_key(*key))
    });
    reject_unread(unread_by_all, workload)?;

    let (mut graph, preview) = builder.finish();
    let recipes: Vec<_> = planners.iter().map(|planner| planner.recipe).collect();
    workload.finish(&mut graph, &recipes);
    let mut plan = if recipe.parts.is_empty() {
        tables.swap_remove(0)
    } else {
        combine_parts(recipe, tables, &graph)
    };
    plan.graph = graph;
    plan.preview.missing = preview.missing;
    plan.preview.downloads = preview.downloads;
    Ok(plan)
}

/// The plan of a recipe with `include`. Each part gets a copy of its share of `graph`.
fn combine_parts(recipe: &Recipe, mut parts: Vec<Plan>, graph: &JobGraph) -> Plan {
    let mut plan = Plan {
        name: recipe.name.clone(),
        recipe: recipe.path.clone(),
        own: parts.iter().all(|part| part.own),
        ..Plan::default()
    };
    let index = JobIndex::new(&graph.jobs);
    for part in &mut parts {
        part.graph = graph.subgraph(index.needed_by(part.all_runs()));
        plan.preview
            .warnings
            .extend_from_slice(&part.preview.warnings);
    }
    plan.parts = parts;
    plan
}
