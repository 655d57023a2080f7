//! A new user's first commands: the demo, and Table 1 before its corpora have been downloaded.

use serde_json::Value;

use crate::project::assert_has;
use crate::support::{repository, stored, with_recipes};

#[test]
fn the_demo_shows_the_shortcut_and_never_trains_twice() {
    let project = with_recipes();
    let trainings = || stored(&project, "history.json").len();
    // Seed by seed, so that no one command is long.
    for (done, seed) in (42..=46).enumerate() {
        project.run(&format!("sweep recipes/demo.toml --set seed={seed}"), 0);
        assert_eq!(trainings(), 5 * (done + 1));
    }
    let again = project.run("sweep recipes/demo.toml", 0);
    assert_has(&again.stderr, &["nothing to run"]);
    assert_has(
        &again.stdout,
        &["synthetic", "Steering", "Learned gate", "CoVeR, robust"],
    );

    let cells = project.json("results");
    let cells = cells.as_array().unwrap();
    assert_eq!(cells.len(), 8);
    assert!(cells.iter().all(|cell| cell["n"] == 5));
    let mean = |label: &str, metric: &str| {
        let cell: &Value = cells.iter().find(|cell| cell["label"] == label).unwrap();
        cell["metrics"][metric]["mean"].as_f64().unwrap()
    };
    assert!(mean("LLM-Fusion", "Avg.Corr") > 0.5);
    assert!(mean("LLM-Fusion", "ShortErr") > 0.5);
    for robust in ["Test-time override", "CoVeR, robust"] {
        assert!(mean(robust, "ShortErr") < mean("LLM-Fusion", "ShortErr"));
    }

    project.run(
        "sweep recipes/demo.toml --set seed+=[47] --only LLM-Fusion",
        0,
    );
    assert_eq!(trainings(), 26);
}

#[test]
fn table_1_plans_80_runs_and_names_what_it_lacks() {
    let project = with_recipes();
    let plan = project.json("sweep recipes/table1.toml --dry-run");
    assert_eq!(
        (&plan["runs"], &plan["jobs"]["train"]["total"]),
        (&80.into(), &50.into())
    );
    let refusal = project.run("sweep recipes/table1.toml", 2).stderr;
    assert_has(
        &refusal,
        &[
            "data/raw/MOSI/aligned_50.pkl",
            "data/raw/SIMSv2/sims_unaligned.pkl",
            "MMSA",
        ],
    );
}

#[test]
fn bf16_without_a_gpu_is_refused_and_the_cpu_goes_ahead() {
    let project = with_recipes();
    for (from, to) in [("e2e/data", "data"), ("backbones/qwen3_deep", "model")] {
        std::os::unix::fs::symlink(
            repository("tests/golden/cover").join(from),
            project.path(to),
        )
        .unwrap();
    }
    let sweep = "sweep recipes/table1.toml --set dataset=mosi --set backbone=./model --set frames=8 --set epochs=1 --set batch=8 --set seed=1";
    assert_has(
        &project.run(sweep, 2).stderr,
        &["bf16", "GPU", "--devices cpu"],
    );
    assert_eq!(
        project
            .json(&format!("{sweep} --devices cpu"))
            .as_array()
            .unwrap()
            .len(),
        8
    );
}
