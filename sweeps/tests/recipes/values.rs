//! How a value in a recipe or in `--set` reaches a user's program.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::time::Duration;

use sweeps::{Fingerprint, Plan};

use crate::{Project, ids, plan, values};

const COMMAND: &str = "command = { run = ['p', '{{x}}'], inputs = [] }\n";

/// Each job's `x` as `ORCH_PARAMS` has it, separated by spaces.
fn x_values(plan: &Plan) -> String {
    let values = plan
        .graph
        .jobs
        .iter()
        .map(|job| serde_json::to_string(&job.params["x"]).unwrap());
    values.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_float_stays_a_float_and_survives_the_store() {
    let matrix = "matrix.x = [1, 1.0, 0.0, -0.0, 1e-4, 0.0001, 1e20, [[2.0, 2]]]";
    let plan = plan(&format!("{COMMAND}{matrix}"), &[]);
    let arguments: Vec<_> = plan
        .graph
        .jobs
        .iter()
        .map(|job| job.argv().unwrap().remove(1))
        .collect();
    assert_eq!(
        arguments,
        [
            "1",
            "1.0",
            "0.0",
            "-0.0",
            "0.0001",
            "100000000000000000000.0",
            "[[2.0,2]]"
        ]
    );
    assert_eq!(plan.table.runs.len(), 7);
    let stored: Plan = serde_json::from_str(&serde_json::to_string(&plan).unwrap()).unwrap();
    assert_eq!(stored, plan);
}

#[test]
fn one_key_is_typed_for_the_workload_and_a_float_for_a_program() {
    let recipe = "params.epochs = 30.0\nvariant = [{ label = 'built in' }, \
                  { label = 'own', command = { run = ['p', '{{epochs}}'], inputs = [] } }]";
    assert_eq!(values(&plan(recipe, &[]), &["epochs"]), ["30", "30.0"]);
    assert_eq!(
        values(&plan(recipe, &["epochs=2.0"]), &["epochs"]),
        ["2", "2.0"]
    );
    assert_eq!(
        ids(&plan("", &["epochs=30.0"])),
        ids(&plan("", &["epochs=30"]))
    );
}

#[test]
fn set_reads_a_value_by_the_type_in_the_recipe() {
    // The recipe's values of `x`, what is typed, and the value of each job.
    for (written, typed, expected) in [
        ("'1.9'", "x=1.10", r#""1.10""#),
        ("'abc'", "x=1234e56", r#""1234e56""#),
        ("'abc'", "x=true", r#""true""#),
        (
            "'abc'",
            "x=99999999999999999999",
            r#""99999999999999999999""#,
        ),
        ("'abc'", "x=Answer: ", r#""Answer: ""#),
        ("'abc'", "x = a b ", r#""a b""#),
        ("'abc'", "x=", r#""""#),
        ("'abc'", "x='[a]'", r#""[a]""#),
        ("'abc'", "x=[a-z]+", r#""[a-z]+""#),
        ("'none'", "x=[flip,crop]", r#""flip" "crop""#),
        (
            "'none'",
            r#"x=[1.10, "a,b", it's, (1,2),]"#,
            r#""1.10" "a,b" "it's" "(1,2)""#,
        ),
        ("'none'", "x+=[007]", r#""none" "007""#),
        ("'[64,64]'", "x=[32,32]", r#""[32,32]""#),
        ("'[64,64]'", "x=[[8],[9,9]]", r#""[8]" "[9,9]""#),
        ("0.5", "x=1", "1.0"),
        ("0.5", "x=[.25,2]", "0.25 2.0"),
        ("0.5", "x=None", r#""None""#),
        ("5", "x=1e3", "1000"),
        ("5", "x=[1,1.0,0.5]", "1 1.0 0.5"),
        ("true", "x=False", "false"),
        (
            "0.5, 2, '1.10'",
            "x=[1,1.0,1.10,sqrt]",
            r#"1 1.0 "1.10" "sqrt""#,
        ),
        ("['flip']", "x=[flip,crop]", r#"["flip","crop"]"#),
        ("['flip']", "x=[]", "[]"),
        ("[0.5]", "x=1", "[1.0]"),
        ("[64]", "x=[[8],[9,9]]", "[8] [9,9]"),
        ("'abc'", "x,y=[[1.10,1],[2,2]]", r#""1.10" "2""#),
    ] {
        let plan = plan(&format!("{COMMAND}matrix.x = [{written}]"), &[typed]);
        assert_eq!(x_values(&plan), expected, "{typed} over {written}");
    }
    assert_eq!(x_values(&plan(COMMAND, &["x=[flip,1.0]"])), r#""flip" 1.0"#);
}

#[test]
fn a_mistyped_list_of_numbers_is_not_passed_as_text() {
    for typed in ["x=0.1,0.2", "x=[0.1 0.2]", "x=[0.1,0.2", "x=[1,,2]"] {
        let error = Project::new().plan(&format!("{COMMAND}params.x = 0.5"), &[typed]);
        assert!(error.unwrap_err().to_string().contains("[1, 2]"), "{typed}");
    }
}

#[test]
fn a_label_keeps_its_spelling_and_a_rule_matches_either_kind_of_number() {
    let recipe = format!(
        "{COMMAND}variant = [{{ label = 1.1, x = 1 }}, {{ label = 1.10, x = 2.0 }}]\n\
         when = [{{ match = {{ label = 1.10, x = 2 }}, set = {{ y = 5 }} }}]"
    );
    let plan = plan(&recipe, &["--only 1.10"]);
    assert_eq!(values(&plan, &["x", "y"]), ["2.0 5"]);
}

#[test]
fn a_job_lists_the_keys_that_only_its_params_file_carries() {
    let rule = "when = [{ match = { size = 'l' }, set = { x = 2 } }]";
    // More of the recipe, the flags, and the last job's required and other unpassed keys.
    for (more, flags, expected) in [
        (
            "matrix.seed = [1, 2]",
            &["seed+=[3]", "x=[1,2]"][..],
            ["", ""],
        ),
        ("params.notes = 'a'", &[], ["", "notes"]),
        ("matrix.epochs = [1, 2]", &[], ["epochs", ""]),
        (
            "variant = [{ label = 'a' }, { label = 'b', ema = true }]",
            &[],
            ["ema", ""],
        ),
        (
            "select = { search.y = [1, 2], metric = 'acc' }",
            &[],
            ["y", ""],
        ),
        ("", &["xx=2"], ["xx", ""]),
        (rule, &["size=l"], ["", ""]),
        (rule, &["size=[s,m]"], ["size", ""]),
    ] {
        let plan = plan(&format!("{COMMAND}params.x = 1\n{more}"), flags);
        let job = plan.graph.jobs.last().unwrap();
        let found = [
            job.required_params().join(" "),
            job.unpassed_params().join(" "),
        ];
        assert_eq!(found, expected, "{more} {flags:?}");
    }
}

#[test]
fn a_rule_that_matches_no_run_gives_a_warning() {
    let recipe =
        format!("{COMMAND}params.x = 'resnet'\nwhen = {{ match.x = 'resent', skip = true }}");
    let warnings = plan(&recipe, &[]).preview.warnings;
    assert!(
        warnings[0].ends_with("r.toml:3: this `when` matches no run"),
        "{warnings:?}"
    );
    assert!(
        plan(
            &recipe.replace("resent', skip = true", "resnet', set.y = 1"),
            &[]
        )
        .preview
        .warnings
        .is_empty()
    );
}

#[test]
fn a_shared_job_gets_the_most_generous_resources() {
    let shared = |first: &str, second: &str| {
        let rows = format!(
            "variant = [{{ label = 'a', resources = {{ {first} }} }}, {{ label = 'b', resources = {{ {second} }} }}]"
        );
        plan(&rows, &[]).graph.jobs[0].resources
    };
    let limits = "timeout = '1s', gpus = 0";
    assert_eq!(shared(limits, ""), Default::default());
    assert_eq!(shared("", limits), Default::default());
    let both = shared(limits, "timeout = '9s', gpus = 2");
    assert_eq!(
        (both.timeout, both.gpus),
        (Some(Duration::from_secs(9)), Some(2))
    );
}

fn pinned_files(project: &Project) -> Vec<String> {
    let plan = project.plan("command = { run = ['p'], inputs = ['data'] }", &[]);
    let Fingerprint::Folder { files, .. } = &plan.unwrap().graph.inputs[0].content else {
        panic!("a command's input is a folder");
    };
    files.keys().cloned().collect()
}

#[test]
fn folders_that_all_link_to_each_other_are_pinned() {
    let project = Project::new();
    for from in 0..12 {
        project.write(&format!("data/{from}/f"), "");
        for to in 0..12 {
            symlink(
                format!("../{to}"),
                project.path(&format!("data/{from}/to{to}")),
            )
            .unwrap();
        }
    }
    let files = pinned_files(&project);
    assert!((0..12).all(|folder| files.contains(&format!("data/{folder}/f"))));
    assert!(files.len() <= 12 + 8 * 12 * 11, "{}", files.len());
}

#[test]
fn a_second_name_for_a_folder_and_names_in_another_encoding_are_all_pinned() {
    let project = Project::new();
    project.write("data/v2/f", "");
    symlink("v2", project.path("data/latest")).unwrap();
    for name in [b"caf\xe8", b"caf\xe9"] {
        fs::write(project.path("data").join(OsStr::from_bytes(name)), "").unwrap();
    }
    assert_eq!(
        pinned_files(&project),
        [
            "data/caf\u{fffd}e8",
            "data/caf\u{fffd}e9",
            "data/latest/f",
            "data/v2/f"
        ]
    );
}
