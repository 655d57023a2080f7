//! `orch sweep` in ordinary use, from a recipe and settings to a table.

use serde_json::json;

use crate::project::{Project, assert_has, fixture};

#[test]
fn a_sweep_prints_means_and_runs_only_what_is_new() {
    let project = Project::new(3, "metric score 99; metric score $((seed * 2))");
    assert_has(
        &project.run("sweep r.toml", 0).stdout,
        &["score", "3  4.000 ± 2.000"],
    );
    assert_has(&project.run("sweep r.toml", 0).stderr, &["nothing to run"]);
    assert_eq!(project.started(), [1, 2, 3]);

    let cells = project.json("sweep r.toml --set seed+=[4]");
    assert_eq!(project.started(), [1, 2, 3, 4]);
    assert_eq!(
        (&cells[0]["n"], &cells[0]["expected"]),
        (&json!(4), &json!(4))
    );
    let score = &cells[0]["metrics"]["score"];
    assert_eq!(score["mean"], 5.0);
    assert!((score["std"].as_f64().unwrap() - (20.0_f64 / 3.0).sqrt()).abs() < 1e-12);
    assert_eq!(
        score["values"],
        json!({"1": 2.0, "2": 4.0, "3": 6.0, "4": 8.0})
    );
}

#[test]
fn a_command_gets_its_parameters_as_text_and_its_share_of_the_cores() {
    let more = "[params]\nname = '$(touch pwned) \"x\"'\nsize = 1e3";
    let project = Project::with(
        1,
        more,
        r#"cp "$ORCH_PARAMS" params; metric threads "$OMP_NUM_THREADS""#,
    );
    project.run("sweep r.toml", 0);
    let params: serde_json::Value = serde_json::from_str(&project.read("params")).unwrap();
    assert_eq!(
        params,
        json!({"name": "$(touch pwned) \"x\"", "seed": 1, "size": 1000.0})
    );
    let cores = std::thread::available_parallelism().unwrap().get();
    assert_eq!(project.values("threads")["1"], cores as f64);
}

#[test]
fn a_dry_run_counts_and_changes_nothing() {
    let project = Project::new(3, "");
    let plan = project.json("sweep r.toml --dry-run");
    assert_eq!((&plan["runs"], &plan["missing"]), (&json!(3), &json!([])));
    assert!(!project.path(".orch").exists());
    project.run("sweep r.toml --set seed=2", 0);
    assert_eq!(
        project.json("sweep r.toml --dry-run")["jobs"],
        json!({"command": {"total": 3, "done": 1}})
    );
}

#[test]
fn a_recipes_name_finds_the_sweep_without_overrides() {
    let project = Project::new(3, "");
    project.run("sweep r.toml", 0);
    project.run("sweep r.toml --set seed=9", 0);
    assert_eq!(project.json("results")[0]["n"], 1);
    let own = project.json("status r")["sweep"].as_str().unwrap()[..8].to_owned();
    for name in ["r", "r.toml", "./r.toml", &own] {
        assert_eq!(
            project.json(&format!("results {name}"))[0]["n"],
            3,
            "{name}"
        );
    }
    assert_has(
        &project.run("status", 0).stdout,
        &[&own, "with --set or --only"],
    );
    assert_has(
        &project.run("results other", 2).stderr,
        &["no sweep is called `other`"],
    );
}

#[test]
fn missing_values_are_marked_and_no_control_code_reaches_the_terminal() {
    let script = r#"case $seed in 1) metric x 1;; 2) metric x NaN;; 3) printf '\033[2Jboom\007\n'; exit 1;; esac"#;
    let project = Project::with(3, "[[variant]]\nlabel = \"a\\u001b[31m\"", script);
    let sweep = project.run("sweep r.toml", 1);
    let status = project.run("status --jobs", 0);
    assert_has(&sweep.stdout, &["2/3 (1 failed)", "1.000 (1/3)"]);
    assert!(
        ![sweep.stdout, sweep.stderr, status.stdout]
            .concat()
            .contains(['\u{1b}', '\u{7}'])
    );
    let expected = json!({"mean": 1.0, "std": null, "n": 1, "values": {"1": 1.0, "2": null}});
    assert_eq!(project.json("results")[0]["metrics"]["x"], expected);
}

#[test]
fn mistakes_exit_with_2_before_anything_runs() {
    let project = Project::new(1, "");
    project.write("typo.toml", "[matrx]\nseed = [1]\n");
    let axis: Vec<_> = (0..1001).collect();
    project.write(
        "huge.toml",
        &format!("extends = \"r.toml\"\n[matrix]\na = {axis:?}\nb = {axis:?}\n"),
    );
    for (arguments, cause) in [
        ("sweep typo.toml", "did you mean `matrix`"),
        ("sweep absent.toml", "absent.toml"),
        ("sweep huge.toml", "runs"),
        ("sweep r.toml --jobs 0", "--jobs"),
        ("sweep r.toml --devices 0", "reports no GPU"),
        ("resume", "holds no sweep"),
    ] {
        assert_has(&project.run(arguments, 2).stderr, &[cause]);
    }
    assert!(project.started().is_empty() && !project.path(".orch").exists());
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn missing_corpora_are_named_with_their_source() {
    let project = Project::empty();
    let sweep = || {
        let mut command = project.command("sweep");
        command.arg(fixture("../../recipes/table1.toml"));
        command
    };
    let error = project.spawn(&mut sweep()).ends_with(2).stderr;
    assert_has(
        &error,
        &[
            "data/raw/MOSI/aligned_50.pkl",
            "CMU-MOSI",
            "SIMS",
            "github.com/thuiar/MMSA",
        ],
    );
    let plan = project
        .spawn(sweep().args(["--dry-run", "--format", "json"]))
        .ends_with(0)
        .stdout;
    let plan: serde_json::Value = serde_json::from_str(&plan).unwrap();
    assert_eq!(
        (&plan["runs"], &plan["jobs"]["train"]),
        (&json!(80), &json!({"total": 50, "done": 0}))
    );
    assert_eq!(plan["missing"].as_array().unwrap().len(), 2);
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn a_bf16_plan_does_not_start_on_the_cpu() {
    let mut cases = vec![(0, "reports no GPU")];
    if !cfg!(feature = "cuda") {
        cases.push((1, "without the `cuda` feature"));
    }
    for (gpus, reason) in cases {
        let project = Project::empty().gpus(gpus);
        let mut sweep = project.command("sweep --set precision=bf16");
        let error = project
            .spawn(sweep.arg(fixture("../../recipes/demo.toml")))
            .ends_with(2)
            .stderr;
        assert_has(&error, &[reason, "--devices cpu"]);
    }
}

#[test]
fn later_settings_win() {
    let project = Project::new(1, "").gpus(5);
    let gpu_of = |seed: usize, variable: Option<&str>, flags: &str| {
        let mut sweep = project.command(&format!("sweep r.toml --set seed={seed} {flags}"));
        project
            .spawn(sweep.envs(variable.map(|value| ("ORCH_DEVICES", value))))
            .ends_with(0);
        project.events(&format!("start {seed}")).remove(0)
    };
    project.write("home/.config/orch/config.toml", "devices = 4");
    assert_eq!(gpu_of(1, None, ""), "4");
    project.write("orch.toml", "devices = [3]");
    assert_eq!(gpu_of(2, None, ""), "3");
    project.write(
        "r.toml",
        &format!("devices = \"2\"\n{}", project.read("r.toml")),
    );
    assert_eq!(gpu_of(3, None, ""), "2");
    assert_eq!(gpu_of(4, Some("1,0"), "--jobs 1"), "0");
    assert_eq!(gpu_of(5, Some("0"), "--devices 1"), "1");
    project.write("orch.toml", "device = 3");
    assert_has(
        &project.run("sweep r.toml", 2).stderr,
        &["`device`", "orch.toml"],
    );
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn a_corpus_path_is_relative_to_the_file_that_holds_it() {
    let project = Project::empty();
    project.write(
        "home/.config/orch/config.toml",
        "[data]\nmosi = \"a.pkl\"\nsims = \"~/b.pkl\"",
    );
    project.write("orch.toml", "[data]\nsimsv2 = \"c.pkl\"");
    let files = ["home/.config/orch/a.pkl", "home/b.pkl", "c.pkl"];
    for file in files {
        project.write(file, "");
    }
    assert_has(&project.run("doctor", 1).stdout, &files);
}

#[test]
fn a_closed_pipe_does_not_stop_the_sweep() {
    let project = Project::new(3, "");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut sweep = project.command("sweep r.toml");
    assert!(
        sweep
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(project.started(), [1, 2, 3]);
}

#[test]
fn a_program_may_be_in_the_home_folder() {
    let project = Project::new(1, "");
    project.write(
        "r.toml",
        &project.read("r.toml").replace("\"sh\"", "\"~/shell\""),
    );
    std::fs::create_dir(project.path("home")).unwrap();
    std::os::unix::fs::symlink("/bin/sh", project.path("home/shell")).unwrap();
    project.run("sweep r.toml", 0);
    assert_eq!(project.started(), [1]);
}
