//! The diagnosis, calibrated steering and the two benchmarks.

use std::fs;

use serde_json::{Value, json};

use crate::eval::{authors, eval};
use crate::project::{Project, assert_has};
use crate::support::{assert_same, mean, python_json, repository, rows, with_corpora};

/// What `orch eval` prints for one of the authors' runs.
fn printed(run: &str, flags: &str) -> String {
    let output = eval(authors("results/runs").join(run), flags);
    assert_eq!(output.status, Some(0), "{}", output.stderr);
    output.stdout
}

fn lines(rows: &Value) -> String {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| format!("{row}\n"))
        .collect()
}

#[track_caller]
pub fn assert_is_the_authors_diagnosis(mut found: Value, run: &str, pattern: &str) {
    let mut wanted = python_json(&authors(&format!(
        "results/runs/{run}/diagnosis_{pattern}.json"
    )));
    assert_same(
        run,
        &found["reliance"].take(),
        &wanted["reliance"].take(),
        1.1e-4,
    );
    assert_same(run, &found, &wanted, 1e-5);
}

#[test]
fn the_diagnoses_are_the_authors() {
    let plain = "mosi/llm_fusion_default_s42";
    for (run, pattern) in [("sims/cover_s42", "TAV"), (plain, "TAV"), (plain, "TV")] {
        let found = printed(run, &format!("--diagnose {pattern}"))
            .parse()
            .unwrap();
        assert_is_the_authors_diagnosis(found, run, pattern);
    }
    let refused = eval(
        authors("results/runs/sims/learned_gate_s42"),
        "--diagnose TAV",
    );
    assert_eq!(refused.status, Some(2));
    assert_has(&refused.stderr, &["cannot be diagnosed"]);
}

#[test]
fn the_calibration_matches_the_authors() {
    let run = "mosi/llm_fusion_default_s42";
    let found: Value = printed(run, "--steering --set steering=calibrated")
        .parse()
        .unwrap();
    let wanted = python_json(&authors(&format!(
        "results/runs/{run}/steering_calibration.json"
    )));
    assert_same(
        run,
        &json!({"tau_d": found["tau_d"], "alpha": found["alpha"]}),
        &wanted,
        1e-5,
    );
}

#[test]
fn the_clips_and_their_pooled_scores_match_the_authors() {
    let project = with_corpora("");
    let mut files = String::new();
    for (run, flags, file) in [
        ("mosi/cover", "", "cover_mosi"),
        ("sims/cover", "", "cover_sims"),
        ("mosi/llm_fusion_default", "", "llm_fusion_mosi"),
        (
            "mosi/llm_fusion_default",
            "--steering",
            "llm_fusion-steering_mosi",
        ),
        ("meld/llm_fusion", "", "llm_fusion_meld"),
    ] {
        let found = printed(
            &format!("{run}_s42"),
            &format!("--mrbench-h mrbench_h/test.jsonl {flags}"),
        );
        let wanted =
            fs::read_to_string(authors(&format!("results/mrbench_h/{file}_s42.jsonl"))).unwrap();
        assert_same(file, &rows(&found), &rows(&wanted), 1.1e-4);
        project.write(file, &found);
        files += &format!(" {file}");
    }
    let score = format!("score mrbench-h --items items.jsonl {files}");
    assert_same(
        "scores",
        &project.json(&score),
        &python_json(&authors("results/mrbench_h.json")),
        1e-9,
    );
    assert_has(
        &project.run(&score, 0).stdout,
        &["cover-robust", "LS.acc", "NS.acc", "always negative"],
    );
    let accuracy = project.json(&score)["llm_fusion|full"]["LS"]["acc"]
        .as_f64()
        .unwrap();
    for (format, row) in [
        ("md", format!("| llm_fusion | full | 1 | {accuracy:.1} |")),
        (
            "latex",
            format!("llm\\_fusion & full & 1 & {accuracy:.1} &"),
        ),
        ("csv", format!("llm_fusion,full,1,{accuracy},")),
    ] {
        assert_has(
            &project.run(&format!("{score} --format {format}"), 0).stdout,
            &[&row],
        );
    }
}

#[test]
fn gaps_wrong_answers_and_seeds_are_scored_as_by_the_authors() {
    let vectors = python_json(&repository("tests/golden/cover/functions/mrbench_h.json"));
    let project = Project::empty();
    project.write("items", &lines(&vectors["items"]));
    project.write(
        "answers",
        &format!(
            "\u{feff}{}",
            lines(&vectors["predictions"]).replace('\n', "\r\n\n")
        ),
    );
    assert!(
        project
            .program("gzip")
            .arg("answers")
            .status()
            .unwrap()
            .success()
    );
    let scores = project.json("score mrbench-h --items items answers.gz");
    assert_same("scores", &scores, &vectors["expected"], 1e-9);

    let items = cover_protocol::mrbench_h::Item::read_all(&project.path("items")).unwrap();
    let splits = items.iter().map(|item| item.split().unwrap().as_str());
    assert_eq!(splits.collect::<Value>(), vectors["processed_split"]);

    project.write(
        "unknown_uid",
        r#"{"uid": "x", "model": "m", "view": "full", "polarity": 1}"#,
    );
    project.write(
        "words",
        r#"{"uid": "u01", "model": "m", "view": "full", "polarity": "negative"}"#,
    );
    for (file, cause) in [
        ("unknown_uid", "uid of an item"),
        ("words", "line 1"),
        ("absent", "absent"),
    ] {
        assert_has(
            &project
                .run(&format!("score mrbench-h --items items {file}"), 2)
                .stderr,
            &[cause],
        );
    }
}

#[test]
fn any_models_predictions_get_mrbench_as_figures() {
    let project = with_corpora("");
    let run = authors("results/runs/sims/cover_s42");
    let corpus = cover_protocol::corpus::known::find("sims").unwrap();
    let annotations = rows(&project.read("data/mrbench_a/sims_test.jsonl"));
    let views = python_json(&run.join("test_views.json"));
    let pairs = annotations
        .as_array()
        .unwrap()
        .iter()
        .zip(views["y"][7].as_array().unwrap());
    let row = |(row, y): (&Value, &Value)| json!({"id": row["id"], "pred": corpus.label_range.to_label(y.as_f64().unwrap() as f32)});
    let predictions = lines(&pairs.rev().map(row).collect());
    project.write("all", &predictions);
    let mut wanted = python_json(&run.join("results.json"))["accuracy"]["mrbench_a"].take();
    wanted
        .as_object_mut()
        .unwrap()
        .retain(|key, _| !key.starts_with("Conf_"));
    assert_same(
        "scores",
        &project.json("score mrbench-a --dataset sims all"),
        &wanted,
        1e-9,
    );

    let row = format!(
        "Conf,{},{}\n",
        100.0 * wanted["Conf"].as_f64().unwrap(),
        wanted["n_conflict"]
    );
    let csv = project.run("score mrbench-a --dataset sims all --format csv", 0);
    assert_has(&csv.stdout, &["metric,percent,cases\n", &row]);
    for flags in ["", "--dataset meld"] {
        assert_has(
            &project
                .run(&format!("score mrbench-a {flags} all"), 2)
                .stderr,
            &["--items"],
        );
    }

    let (first, rest) = predictions.split_once('\n').unwrap();
    let id = rows(first)[0]["id"].to_string();
    for (text, cause) in [
        (rest.to_owned(), "no row"),
        (format!("{predictions}{first}"), "repeats"),
    ] {
        project.write("bad", &text);
        let refusal = project.run(
            "score mrbench-a --items data/mrbench_a/sims_test.jsonl bad",
            2,
        );
        assert_has(&refusal.stderr, &[cause, &id]);
    }
}

const SWEEP: &str = r#"
params = { backbone = "demo", epochs = 1, batch = 8, frames = 4, expert_epochs = 1, expert_seeds = 1, mrbench_h = "items.jsonl" }
matrix = { dataset = ["sims", "meld"] }
report = { metrics = ["LS.acc"] }
variant = [
    { label = "Plain", method = "llm_fusion", diagnose = "tv" },
    { label = "Steered", method = "llm_fusion", mode = "steering", steering = "calibrated" },
    { label = "Robust", method = "llm_fusion", mode = "robust", tau_test = 0.01 },
    { label = "Baseline", method = "misa" },
]
"#;

#[test]
fn a_sweep_pools_its_corpora_as_the_scorer_does_and_shows_ls_with_its_companions() {
    let project = with_corpora(SWEEP);
    let table = project.run("sweep r.toml", 0).stdout;
    assert_has(&table, &["LS.acc", "NS.acc", "always_negative", "pooled"]);
    let rows = table.lines().filter(|line| line.starts_with("Plain"));
    assert_eq!(rows.count(), 1, "{table}");
    assert_has(
        &project
            .run("results --metrics LS.acc,Conf --format csv", 0)
            .stdout,
        &["NS.acc", "always_negative"],
    );

    let cells = project.json("results");
    project.run("export --out out", 0);
    let files = fs::read_dir(project.path("out/mrbench_h")).unwrap();
    let files = files.map(|file| format!(" out/mrbench_h/{}", file.unwrap().file_name().display()));
    let scores = project.json(&format!(
        "score mrbench-h --items items.jsonl {}",
        String::from_iter(files)
    ));
    for (label, model) in [
        ("Plain", "llm_fusion"),
        ("Steered", "llm_fusion-steering"),
        ("Robust", "llm_fusion_tau0.01-robust"),
        ("Baseline", "misa"),
    ] {
        let entry = &scores[format!("{model}|full")];
        for (category, figure) in [("LS", "acc"), ("NS", "acc"), ("LS", "ShortErr")] {
            let ours = json!(100.0 * mean(&cells, label, &format!("{category}.{figure}")));
            assert_same(label, &ours, &entry[category][figure], 1e-9);
        }
        assert_eq!(mean(&cells, label, "n_unanswered"), entry["missing"]);
    }

    let run = "out/sims/llm_fusion_s42";
    let diagnosis = project.stdout_json(&format!("eval {run} --diagnose TV"));
    assert_same(
        run,
        &diagnosis,
        &python_json(&project.path(run).join("diagnosis_TV.json")),
        1e-9,
    );
    assert_eq!(
        mean(&cells, "Plain", "auroc.state"),
        diagnosis["auroc"]["state"]
    );
    let curve: Vec<f64> =
        serde_json::from_value(diagnosis["reliance"]["all"]["t"].clone()).unwrap();
    assert_eq!(
        mean(&cells, "Plain", "reliance.t.late"),
        cover_protocol::metrics::early_late(&curve)[1]
    );
    let steered = project.stdout_json(&format!("eval {run} --steering --set steering=calibrated"));
    assert_same(
        run,
        &steered,
        &python_json(&project.path(run).join("results_steering.json")),
        1e-9,
    );
}
