//! The matrix, variants, rules, inheritance, `--set` and `--only`.

use std::time::Duration;

use sweeps::{Plan, Recipe, Resources};

use crate::{Project, ids, plan, values};

const TWO_ROWS: &str = r#"
[matrix]
corpus = ["a", "b"]
seed = [1, 2]
[[variant]]
label = "Linear"
[[variant]]
label = "Deep"
model = "deep"
"#;

#[test]
fn the_matrix_is_a_product_in_the_files_order() {
    let plan = plan(
        "[matrix]\nseed = [2, 1]\n'lr, epochs' = [[0.1, 5], [0.2, 6]]",
        &[],
    );
    assert_eq!(
        values(&plan, &["seed", "lr", "epochs"]),
        ["2 0.1 5", "2 0.2 6", "1 0.1 5", "1 0.2 6"]
    );
    assert_eq!(plan.table.axes.join(" "), "lr epochs");
    assert_eq!(&*plan.table.runs[0].label, "r");
    assert_eq!(plan.table.runs[0].cell, plan.table.runs[2].cell);
}

#[test]
fn more_specific_tables_override_general_ones() {
    let mut recipe = String::new();
    for (layer, expected) in [
        ("", "10"),
        ("[params]\nepochs = 1\n", "1"),
        ("[matrix]\nepochs = [2]\n", "2"),
        ("[[variant]]\nlabel = 'x'\nepochs = 3\n", "3"),
        ("matrix = { epochs = [4] }\n", "4"),
        (
            "[[when]]\nmatch = { label = 'x' }\nset = { epochs = 5 }\n",
            "5",
        ),
    ] {
        recipe += layer;
        assert_eq!(values(&plan(&recipe, &[]), &["epochs"]), [expected]);
        assert_eq!(values(&plan(&recipe, &["epochs=6"]), &["epochs"]), ["6"]);
    }
}

#[test]
fn a_key_that_a_run_does_not_read_does_not_multiply_it() {
    let plan = plan("[matrix]\nmodel = ['linear', 'deep']\ndepth = [2, 3]", &[]);
    assert_eq!(
        values(&plan, &["model", "depth"]),
        ["linear -", "deep 2", "deep 3"]
    );
    assert_eq!(plan.table.runs[0].cell.len(), 1);
}

#[test]
fn runs_that_differ_only_in_scoring_share_a_job() {
    let plan = plan("[matrix]\ncutoff = [0.1, 0.2]", &[]);
    assert_eq!((plan.table.runs.len(), plan.graph.jobs.len()), (2, 1));
    assert_eq!(plan.table.runs[1].evaluation["cutoff"], 0.2.into());
}

#[test]
fn rules_match_in_one_pass_on_defaults_and_set_values() {
    let recipe = r#"
        [matrix]
        corpus = ["a", "b", "c"]
        [[when]]
        match = { epochs = 10, corpus = ["a", "b"] }
        set = { model = "deep" }
        [[when]]
        match = { model = "deep" }
        set = { lr = 0.5 }
        [[when]]
        match = { corpus = "b" }
        skip = true
    "#;
    let keys = ["corpus", "model", "epochs", "lr"];
    assert_eq!(
        values(&plan(recipe, &[]), &keys),
        ["a deep 30 -", "c linear 10 -"]
    );
    assert_eq!(
        values(&plan(recipe, &["model=deep"]), &keys),
        ["a deep 30 0.5", "c deep 30 0.5"]
    );
}

#[test]
fn set_pins_replaces_or_extends_an_axis() {
    let seeds = |flags: &[&str]| {
        let plan = plan("[matrix]\nseed = [1, 2]", flags);
        (values(&plan, &["seed"]).join(" "), plan.own)
    };
    assert_eq!(seeds(&[]), ("1 2".into(), true));
    assert_eq!(seeds(&["seed=7"]), ("7".into(), false));
    assert_eq!(seeds(&["seed = [7, 8]"]), ("7 8".into(), false));
    assert_eq!(
        seeds(&["seed+=[2, 3]", "seed+=4"]),
        ("1 2 3 4".into(), true)
    );
    assert_eq!(seeds(&["seed=7", "seed+=[8]"]), ("7 8".into(), false));
}

#[test]
fn set_takes_one_key_out_of_a_linked_axis() {
    let recipe = "[matrix]\n'lr,epochs' = [[0.1, 5], [0.2, 6]]";
    assert_eq!(
        values(&plan(recipe, &["lr=0.3"]), &["lr", "epochs"]),
        ["0.3 5", "0.3 6"]
    );
    assert_eq!(plan(recipe, &["lr,epochs+=[[0.3, 7]]"]).table.runs.len(), 3);
}

#[test]
fn a_list_can_be_one_value() {
    for one in [
        plan("", &["range=[-1, 1]"]),
        plan("[matrix]\nrange = [-1.0, 1]", &[]),
        plan("[params]\nrange = [-1, 1]", &[]),
    ] {
        assert_eq!(values(&one, &["range"]), ["[-1,1]"]);
        assert!(one.table.axes.is_empty());
    }
    assert_eq!(plan("", &["range=[[-1, 1], [-3, 3]]"]).table.runs.len(), 2);
}

#[test]
fn only_keeps_rows_without_changing_their_job_ids() {
    let recipe = format!("[params]\ndepth = 2\n{TWO_ROWS}");
    let all = plan(&recipe, &[]);
    let linear = plan(&recipe, &["--only Linear"]);
    assert_eq!(
        (all.table.runs.len(), linear.table.runs.len(), linear.own),
        (8, 4, false)
    );
    assert!(ids(&linear).is_subset(&ids(&all)));
    assert_eq!(
        plan(&recipe, &["--only Linear", "model=deep"])
            .table
            .runs
            .len(),
        4
    );
}

#[test]
fn set_may_leave_a_recipes_key_unread() {
    let plan = plan("[params]\nmodel = 'deep'\ndepth = 2", &["model=linear"]);
    assert_eq!(values(&plan, &["depth"]), ["-"]);
}

#[test]
fn a_child_replaces_a_key_wherever_its_parent_had_it() {
    let project = Project::new();
    project.write(
        "base/b.toml",
        "[params]\nlr = 0.1\n[matrix]\ncorpus = ['a', 'b']\nseed = [1]",
    );
    let child = "extends = 'base/b.toml'\n[params]\ncorpus = 'c'\n[matrix]\nlr = [0.2, 0.3]";
    let plan = project.plan(child, &[]).unwrap();
    assert_eq!(
        values(&plan, &["corpus", "lr", "seed"]),
        ["c 0.2 1", "c 0.3 1"]
    );
}

#[test]
fn a_child_replaces_appends_or_unsets_lists() {
    let project = Project::new();
    let rule = "[[when]]\nmatch = { label = 'Deep' }\nskip = true\n";
    project.write(
        "b.toml",
        format!("{TWO_ROWS}{rule}[[select]]\nmetric = 'x'\nsearch = {{ lr = [1, 2] }}"),
    );
    let labels = |head: &str, tail: &str| {
        let child =
            format!("extends = 'b.toml'\n{head}\n[[variant]]\nlabel = 'New'\nlr = 1\n{tail}");
        let plan = project.plan(&child, &["corpus=a"]).unwrap();
        plan.table
            .runs
            .iter()
            .map(|run| &*run.label)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(labels("unset = 'select'", ""), "New New");
    let keep = "keep_variants = true\nunset = ['select', 'matrix.seed'";
    assert_eq!(labels(&format!("{keep}]"), ""), "Linear New");
    assert_eq!(labels(&format!("{keep}, 'when']"), ""), "Linear Deep New");
    assert_eq!(
        labels(&format!("{keep}]"), &rule.replace("Deep", "Linear")),
        "New"
    );
}

#[test]
fn settings_and_report_merge_by_key() {
    let project = Project::new();
    project.write("base/b.toml", "[data]\nx = 'x.pkl'\ny = 'y.pkl'\n[slurm]\npartition = 'gpu'\n[report]\ncolumns = 'corpus'\nmetrics = 'a'");
    let child = "extends = 'base/b.toml'\ndevices = [0, 2]\n[data]\ny = '~/y.pkl'\n[report]\nmetrics = ['b', 'c']";
    let report = project.plan(child, &[]).unwrap().table.report;
    assert_eq!(
        (report.columns.concat(), report.metrics.concat()),
        ("corpus".into(), "bc".into())
    );
    let recipe = Recipe::load(&project.path("r.toml")).unwrap();
    let expected = serde_json::json!({
        "data": { "x": project.path("base/x.pkl"), "y": std::env::home_dir().unwrap().join("y.pkl") },
        "slurm": { "partition": "gpu" },
        "devices": [0, 2],
    });
    assert_eq!(Some(recipe.settings()), expected.as_object());
}

#[test]
fn resources_override_each_other_and_stay_out_of_job_ids() {
    let recipe = format!(
        "[resources]\ngpus = 1\ntimeout = '6h'\n{TWO_ROWS}resources = {{ gpu_memory = '8GiB' }}\n\
         [[when]]\nmatch = {{ corpus = 'b' }}\nresources = {{ gpus = 0, retries = 2.0 }}"
    );
    let plan_with = plan(&recipe, &[]);
    let base = Resources {
        gpus: Some(1),
        timeout: Some(Duration::from_secs(6 * 3600)),
        ..Resources::default()
    };
    assert_eq!(plan_with.graph.jobs[0].resources, base);
    assert_eq!(
        plan_with.graph.jobs[7].resources,
        Resources {
            gpus: Some(0),
            gpu_memory: Some(8 << 30),
            retries: Some(2),
            ..base
        }
    );
    assert_eq!(ids(&plan_with), ids(&plan(TWO_ROWS, &[])));
}

#[test]
fn a_recipe_saved_on_windows_has_the_same_jobs() {
    let saved = format!(
        "\u{feff}{}",
        TWO_ROWS.replace('\n', "\r\n").replace("Deep", "深度 é")
    );
    assert_eq!(ids(&plan(&saved, &[])), ids(&plan(TWO_ROWS, &[])));
    assert_eq!(plan(&saved, &["--only 深度 é"]).table.runs.len(), 4);
}

#[test]
fn a_plan_survives_json_and_its_id_follows_its_content() {
    let project = Project::new();
    let plan = project
        .plan(TWO_ROWS, &["lr=1e-30", "range=[-1.5, 1.5]"])
        .unwrap();
    let read: Plan = serde_json::from_str(&serde_json::to_string(&plan).unwrap()).unwrap();
    assert_eq!(read, plan);
    let id = |recipe: &str| project.plan(recipe, &[]).unwrap().id();
    assert_eq!(id(TWO_ROWS), id(&format!("# a comment\n{TWO_ROWS}")));
    assert_ne!(id(TWO_ROWS), id(&TWO_ROWS.replace("Deep", "Deeper")));
}

#[test]
fn cpus_and_memory_change_the_plans_id_but_no_jobs_id() {
    let project = Project::new();
    let without = project.plan(TWO_ROWS, &[]).unwrap();
    let recipe =
        format!("resources = {{ cpus = 8, memory = '32GiB' }}\n{TWO_ROWS}resources.cpus = 2");
    let with = project.plan(&recipe, &[]).unwrap();
    let requests = [0, 7].map(|job| with.graph.jobs[job].resources);
    assert_eq!(requests.map(|request| request.cpus), [Some(8), Some(2)]);
    assert_eq!(requests.map(|request| request.memory), [Some(32 << 30); 2]);
    assert_eq!(ids(&with), ids(&without));
    assert_ne!(with.id(), without.id());
}
