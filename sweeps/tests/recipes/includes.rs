//! `include`, and variants with commands of their own.

use crate::{Project, plan, values};

fn project() -> Project {
    let project = Project::new();
    project
        .write("a.toml", "matrix = { seed = [1, 2] }\nreport = { metrics = ['x'] }")
        .write("sub/b.toml", "matrix = { seed = [2, 3] }\nvariant = [{ label = 'Flat' }, { label = 'Deep', model = 'deep' }]")
        .write("both.toml", "include = ['a.toml', 'sub/b.toml']");
    project
}

#[test]
fn included_recipes_keep_their_plans_and_share_their_jobs() {
    let project = project();
    let plan = project
        .plan("include = ['both.toml', 'a.toml']", &[])
        .unwrap();
    assert_eq!((plan.table_runs().count(), plan.graph.jobs.len()), (6, 5));
    let alone = ["a.toml", "sub/b.toml"].map(|name| project.plan_file(name, &[]).unwrap().id());
    assert_eq!(
        Vec::from_iter(plan.parts.iter().map(|part| part.id())),
        alone
    );
}

#[test]
fn a_flag_applies_to_the_included_recipes_that_accept_it() {
    let project = project();
    let deep = project.plan_file("both.toml", &["depth=3"]).unwrap();
    assert_eq!(values(&deep.parts[1], &["depth"]), ["-", "-", "3", "3"]);
    let only = project.plan_file("both.toml", &["--only Deep"]).unwrap();
    assert_eq!(
        (only.parts.len(), only.graph.jobs.len(), only.own),
        (1, 2, false)
    );
    for (flags, cause) in [
        (&["--only Deap"][..], "did you mean `Deep`"),
        (
            &["depth=3", "model=linear", "--only a", "--only Flat"],
            "no run reads `depth`",
        ),
    ] {
        let error = project.plan_file("both.toml", flags).unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    }
}

#[test]
fn conflicting_includes_are_refused() {
    let project = project();
    project
        .write("sub/a.toml", "devices = 'cpu'")
        .write("gpu.toml", "devices = 0")
        .write("loop.toml", "include = 'r.toml'");
    for (recipe, cause) in [
        ("include = 'loop.toml'", "cycle"),
        ("include = []", "empty list"),
        ("include = ['a.toml', 'sub/a.toml']", "the name `a`"),
        (
            "include = ['gpu.toml', 'sub/a.toml']",
            "disagree on `devices`",
        ),
        ("include = 'a.toml'\nparams = { lr = 1 }", "of its own"),
    ] {
        let error = project.plan(recipe, &[]).unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    }
    project
        .plan("include = ['gpu.toml', 'sub/a.toml']\ndevices = 1", &[])
        .unwrap();
}

#[test]
fn a_rows_program_has_its_own_keys_and_its_own_inputs() {
    let recipe = r#"
        variant = [
            { label = "Built in" },
            { label = "Mine", lr = "fast", width = 2, command = { run = ["x", "{{width}}"], inputs = [] } },
            { label = "Yours", command = { run = ["y"], inputs = ["r.toml"] } },
        ]
    "#;
    let plan = plan(recipe, &["width=3"]);
    assert_eq!(
        values(&plan, &["model", "lr", "width"]),
        ["linear - -", "- fast 3", "- - 3"]
    );
    assert_eq!(plan.graph.jobs[1].argv().unwrap(), ["x", "3"]);
    assert_ne!(plan.graph.jobs[1].inputs, plan.graph.jobs[2].inputs);
}

#[test]
fn a_recipe_that_is_included_many_times_is_read_once() {
    let project = Project::new();
    project.write("0.toml", "[matrix]\nseed = [1, 2]");
    for level in 1..=64 {
        let below = format!("'{}.toml'", level - 1);
        project.write(
            &format!("{level}.toml"),
            format!("include = [{below}, {below}]"),
        );
    }
    let plan = project.plan_file("64.toml", &[]).unwrap();
    assert_eq!((plan.parts.len(), plan.graph.jobs.len()), (1, 2));
}
