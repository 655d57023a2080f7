//! Whatever is given to one of the paper's commands is used, refused or named.

use crate::eval::{authors, eval};
use crate::project::{Project, assert_has};
use crate::support::with_corpora;

const RUN: &str = "results/runs/mosi/cover_s42";

#[test]
fn eval_refuses_a_key_that_it_would_not_use() {
    for (flags, cause) in [
        ("--set corpus_file=/no/such.pkl", "/no/such.pkl"),
        ("--set data_dir=nowhere", "nowhere/mosi.pt"),
        ("--set mrbench_dir=nowhere", "nowhere/mosi_test.jsonl"),
        ("--set llm_revision=main", "no backbone from the hub"),
        ("--set precision=bf16", "f32 only"),
        ("--set label_range=[-1,1]", "its own range"),
        ("--set mode=steering", "use --steering"),
        ("--set mode=robust --set tau=null", "use --tau-test"),
        ("--set steering_alpha=0.5", "add --steering"),
        ("--set diagnose=TAV", "use --diagnose"),
        ("--set mrbench_h=items.jsonl", "use --mrbench-h"),
        ("--steering --set tau_test=0.2", "no robust mode"),
        (
            "--steering --set steering=calibrated --set steering_tau=1",
            "calibration",
        ),
    ] {
        let output = eval(authors(RUN), flags);
        assert_eq!(output.status, Some(2), "{flags}: {}", output.stderr);
        assert_has(&output.stderr, &[cause]);
    }
}

#[test]
fn eval_reads_the_corpus_that_is_set_and_names_keys_without_effect() {
    let flags = "--set corpus_file=data/raw/MOSI/aligned_50.pkl --set frames=8 --set dataset=mosi \
                 --set lr=1 --set lambda_uni=3 --set name=x --set gate_alpha=1 --set data_dir=nowhere";
    let output = eval(authors(RUN), flags);
    assert_eq!(output.status, Some(0), "{}", output.stderr);
    assert_has(&output.stderr, &["data/raw/MOSI/aligned_50.pkl"]);
    let named = output
        .stderr
        .lines()
        .filter(|line| line.contains("no effect"));
    let mut named = Vec::from_iter(named.map(|line| line.split('`').nth(1).unwrap()));
    named.sort_unstable();
    assert_eq!(
        named,
        ["data_dir", "gate_alpha", "lambda_uni", "lr", "name"]
    );
}

#[test]
fn score_counts_the_rows_that_it_leaves_out() {
    let project = Project::empty();
    project.write(
        "cases.jsonl",
        r#"{"id": 1, "case_type": "conflict", "label_polarity": 1, "shortcut_polarity": -1}"#,
    );
    project.write(
        "a.jsonl",
        "{\"id\": 1, \"pred\": 1}\n{\"id\": 2, \"pred\": 1}",
    );
    let output = project.run("score mrbench-a --items cases.jsonl a.jsonl", 0);
    assert_has(&output.stderr, &["no annotation: 1 row"]);

    project.write("items.jsonl", r#"{"uid": 1, "source": "meld", "source_id": 1, "source_split": null, "category": "L", "label_polarity": 1, "distractor_polarity": null}"#);
    project.write(
        "h.jsonl",
        r#"{"uid": 1, "model": "m", "view": "full", "polarity": 1}"#,
    );
    let output = project.run("score mrbench-h --items items.jsonl h.jsonl h.jsonl", 0);
    assert_has(&output.stderr, &["a later row", "1 row"]);
}

#[test]
fn bench_refuses_a_flag_that_does_not_apply() {
    let project = Project::empty();
    for (flags, cause) in [
        ("--method misa --backbone qwen3-1.7b", "--backbone"),
        ("--method misa --mode unshared", "--mode"),
        ("--expert audio --batch 2", "--batch"),
        ("--expert audio --device cuda", "on the CPU"),
    ] {
        assert_has(&project.run(&format!("bench {flags}"), 2).stderr, &[cause]);
    }
    let flags = "--method misa --batch 2 --steps 1 --warmup 0 --valid-samples 0 --compile";
    let output = project.run(&format!("bench --device cpu {flags}"), 0);
    assert_has(&output.stderr, &["--compile has no effect"]);
}

#[test]
fn a_table_names_the_parameters_that_changed_nothing() {
    let project = with_corpora(
        r#"
params = { dataset = "mosi", method = "learned_gate", backbone = "demo", epochs = 1, batch = 8, frames = 4, eval_batch = 8, expert_seeds = 1 }
matrix = { preset = ["default", "selected"] }
"#,
    );
    let table = project.run("sweep r.toml", 0).stdout;
    assert_has(
        &table,
        &[
            "eval_batch has no effect",
            "expert_seeds has no effect on runs that read supplied annotations",
            "differ only in preset show the same runs",
        ],
    );
    assert!(!table.contains("expert_epochs"), "{table}");

    project.write(
        "r.toml",
        "params = { dataset = 'mosi', method = 'momke', width = 12, levels = 1, missing = 'permanent', hidden_features = 'targets' }",
    );
    project.run("sweep r.toml --set epochs=1 --set frames=5", 0);
    assert_has(
        &project.run("results", 0).stdout,
        &["hidden_features is always never"],
    );
}
