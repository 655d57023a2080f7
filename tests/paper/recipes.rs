//! The shipped recipes.

use serde_json::{Value, json};

use crate::project::assert_has;
use crate::support::{repository, stored, with_recipes};

const TINY: &str =
    "--set dataset=demo --set backbone=demo --set frames=5 --set epochs=1 --set seed=42";

#[test]
fn every_recipe_dry_runs_and_leaves_nothing() {
    let project = with_recipes();
    for entry in std::fs::read_dir(repository("recipes")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".toml") {
            let plan = project.json(&format!("sweep recipes/{name} --dry-run"));
            assert!(
                plan["runs"].as_u64() > Some(0)
                    && plan["jobs"]["train"]["total"].as_u64() > Some(0),
                "{name}"
            );
        }
    }
    assert!(!project.path(".orch").exists());
}

#[test]
fn the_paper_shares_its_trainings_and_says_so() {
    let project = with_recipes();
    let plan = project.json("sweep recipes/paper.toml --dry-run");
    // The trainings that each recipe adds: Tables 1 and 2, IEMOCAP, Table 3, four more
    // backbones, permanent missingness, and five methods on MR-Bench-H's two other corpora.
    let trainings = 50 + 132 + 33 + 10 + 24 + 48 + 30;
    assert_eq!(plan["jobs"]["train"]["total"], trainings);
    let runs = plan["runs"].as_u64().unwrap();
    let saved = format!("sharing saves {} of {runs} trainings", runs - trainings);
    assert_has(
        &project.run("sweep recipes/paper.toml --dry-run", 0).stdout,
        &[&saved, "mrbench_h/test.jsonl"],
    );
}

#[test]
fn the_quick_recipes_run_to_their_tables_and_the_override_trains_nothing() {
    let project = with_recipes();
    let item = |n| json!({"uid": n, "source": "demo", "source_split": "test", "source_id": format!("test_00{n}"), "category": if n < 6 { "L" } else { "V" }, "label_polarity": -1, "distractor_polarity": 1});
    project.write(
        "data/mrbench_h/test.jsonl",
        &String::from_iter((0..9).map(|n| format!("{}\n", item(n)))),
    );
    project.run(&format!("sweep recipes/table1.toml {TINY}"), 0);
    let table = project.run(&format!("sweep recipes/override.toml {TINY}"), 0);
    assert_has(&table.stderr, &["nothing to run"]);
    assert_eq!(
        project.json("results override").as_array().unwrap().len(),
        12
    );
    assert_eq!(stored(&project, "history.json").len(), 5);

    let names = [
        "table3",
        "backbones",
        "permanent",
        "diagnosis",
        "norm",
        "mrbench-h",
    ];
    project.write(
        "recipes/rest.toml",
        &format!("include = {:?}", names.map(|name| format!("{name}.toml"))),
    );
    let tables = project
        .run(&format!("sweep recipes/rest.toml {TINY}"), 0)
        .stdout;
    assert_has(&tables, &names);
    assert_has(
        &tables,
        &["auroc.state", "permanent_incomplete", "observed", "NS.acc"],
    );
    let all = project.json("results");
    for name in names {
        let own = project.json(&format!("results {name}"));
        let is_own = |cell: &&Value| cell["params"]["recipe_name"] == name;
        let metrics = |cell: &Value| cell["metrics"].clone();
        assert!(
            own.as_array().unwrap().iter().all(|cell| cell["n"] == 1),
            "{name}"
        );
        assert!(
            all.as_array()
                .unwrap()
                .iter()
                .filter(is_own)
                .map(metrics)
                .eq(own.as_array().unwrap().iter().map(metrics)),
            "{name}"
        );
    }
    project.run("report --out rest.html", 0);
    assert_has(&project.read("rest.html"), &names);
}

#[test]
fn the_papers_search_sees_validation_scores_only() {
    let project = with_recipes();
    let plan = project.json("sweep recipes/search.toml --dry-run");
    assert_eq!(
        (&plan["jobs"]["train"]["total"], &plan["pending"]),
        (&json!(4 * (18 + 2)), &json!(8 * (7 + 2)))
    );
    project.write(
        "cheat.toml",
        &project.read("recipes/search.toml").replacen(
            "metric = \"valid.Corr",
            "metric = \"Avg.Corr",
            1,
        ),
    );
    assert_has(
        &project.run("sweep cheat.toml --dry-run", 2).stderr,
        &["test split", "valid.Corr"],
    );

    let cells = project.json(&format!(
        "sweep recipes/search.toml {TINY} --set backbone_layers=1 --only LLM-Fusion"
    ));
    let choices = &project.json("status")["choices"];
    let last = choices[1]["candidates"].as_array().unwrap();
    let best = last
        .iter()
        .filter_map(|candidate| candidate["score"].as_f64())
        .fold(f64::MIN, f64::max);
    assert_eq!(
        (
            last.len(),
            cells[0]["metrics"]["valid.Corr"]["mean"].as_f64()
        ),
        (4, Some(best))
    );
    assert_eq!(stored(&project, "history.json").len(), 2 + 3);
}
