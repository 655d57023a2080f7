//! `orch eval` against the result files that the authors' code wrote.

use std::path::PathBuf;

use crate::project::{Output, Project, assert_has};
use crate::support::{assert_same, python_json, repository};

pub fn authors(path: &str) -> PathBuf {
    repository("tests/golden/cover/e2e").join(path)
}

/// Runs `orch eval` on the CPU, where the authors ran: the paths in a config.json start there.
pub fn eval(run: PathBuf, flags: &str) -> Output {
    let project = Project::empty();
    let mut command = project.command(&format!("eval {flags}"));
    command
        .arg(run)
        .current_dir(authors(""))
        .env("CUDA_VISIBLE_DEVICES", "");
    project.spawn(&mut command).end()
}

#[track_caller]
fn assert_reproduces(run: PathBuf, flags: &str, file: PathBuf) {
    let output = eval(run, flags);
    assert_eq!(output.status, Some(0), "{}", output.stderr);
    let found = serde_json::from_str(&output.stdout).unwrap();
    assert_same(
        &file.display().to_string(),
        &found,
        &python_json(&file),
        1e-5,
    );
}

#[test]
fn every_results_file_comes_out_of_its_checkpoint() {
    for run in [
        "sims/cover_s42",
        "sims/learned_gate_s42",
        "mosi/cover_s42",
        "mosi/llm_fusion_default_s42",
        "meld/llm_fusion_s42",
    ] {
        let run = authors("results/runs").join(run);
        assert_reproduces(run.clone(), "", run.join("results.json"));
    }
}

#[test]
fn the_override_and_steering_files_are_reproduced() {
    let run = authors("results/runs/mosi/llm_fusion_default_s42");
    let strong = "--steering --set steering_alpha=0.5 --set steering_tau=0.06572";
    for (flags, file) in [
        ("--tau-test 0.3", "override"),
        ("--steering", "steering"),
        (strong, "steering_strong"),
    ] {
        assert_reproduces(run.clone(), flags, run.join(format!("results_{file}.json")));
    }
}

#[test]
fn a_checkpoint_with_a_bf16_embedding_table_gives_the_same() {
    let run = authors("results/runs/mosi/cover_s42");
    let copy = tempfile::tempdir().unwrap();
    for (from, to) in [
        ("config.json", "config.json"),
        ("best_bf16_embed.pt", "best.pt"),
    ] {
        std::fs::copy(run.join(from), copy.path().join(to)).unwrap();
    }
    assert_reproduces(copy.path().into(), "", run.join("results.json"));
}

#[test]
fn what_does_not_fit_is_refused_with_its_cause() {
    let cases = [
        ("--set llm_path=../backbones/qwen3", "another backbone"),
        ("--set lora_r=5", "lora_A"),
        ("--set data_dir=nowhere --data nowhere", "nowhere/mosi.pt"),
        ("--tau-test high", "tau_test"),
    ];
    for (flags, cause) in cases {
        let output = eval(authors("results/runs/mosi/cover_s42"), flags);
        assert_eq!(output.status, Some(2), "{flags}: {}", output.stderr);
        assert_has(&output.stderr, &[cause]);
    }
}
