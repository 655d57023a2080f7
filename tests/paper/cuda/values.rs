//! What `eval` and a resumed training compute on the GPU.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::{counted, gpu_logs, on_gpu, project, run};
use crate::benchmarks::assert_is_the_authors_diagnosis;
use crate::eval::authors;
use crate::project::Project;
use crate::support::{assert_same, python_json, stored};
use crate::training::result;

const PLAIN: &str = "mosi/llm_fusion_default_s42";

/// What `orch eval` prints for one of the authors' runs, which they evaluated in f32.
fn eval(run_name: &str, flags: &str) -> serde_json::Value {
    let project = Project::empty();
    let mut command = on_gpu(
        &project,
        &format!("eval results/runs/{run_name} --set precision=f32 {flags}"),
    );
    let output = run(command.current_dir(authors("")), 0);
    assert!(counted(&output.stderr, "launches") > 0);
    output.stdout.parse().unwrap()
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn eval_gives_the_authors_results_with_and_without_steering() {
    for (run_name, flags, file) in [
        ("sims/cover_s42", "", "results.json"),
        (PLAIN, "--steering", "results_steering.json"),
    ] {
        let expected = python_json(&authors("results/runs").join(run_name).join(file));
        assert_same(file, &eval(run_name, flags), &expected, 1e-5);
    }
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn eval_gives_the_authors_diagnosis() {
    assert_is_the_authors_diagnosis(eval(PLAIN, "--diagnose TV"), PLAIN, "TV");
}

fn assert_resumes_exactly(recipe: Option<&str>) {
    let uninterrupted = project();
    let resumed = project();
    if let Some(recipe) = recipe {
        uninterrupted.write("r.toml", recipe);
        resumed.write("r.toml", recipe);
    }
    run(&mut on_gpu(&uninterrupted, "sweep r.toml"), 0);
    assert_eq!(gpu_logs(&uninterrupted).len(), 1);

    // A training reports its progress after its first step.
    let mut sweep = resumed.spawn(&mut on_gpu(&resumed, "sweep r.toml"));
    let has_progress = || {
        // `status` fails until the sweep has been stored.
        let status = resumed.command("status").output().unwrap();
        String::from_utf8_lossy(&status.stdout).contains("loss")
    };
    while !has_progress() {
        assert!(
            !sweep.has_ended(),
            "the sweep ended before it was interrupted"
        );
        sleep(Duration::from_millis(100));
    }
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    let [checkpoint] = stored(&resumed, "training.safetensors").try_into().unwrap();
    assert!(fs::metadata(checkpoint).unwrap().len() > 0);

    run(&mut on_gpu(&resumed, "sweep r.toml"), 0);
    assert!(result(&resumed) == result(&uninterrupted));
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn cover_in_bf16_resumes_bit_for_bit() {
    assert_resumes_exactly(None);
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn a_baseline_resumes_bit_for_bit() {
    let params = "method = 'mult'\ndataset = 'demo'\nframes = 5\nepochs = 1\nlevels = 1\nwidth = 10\nbatch = 32";
    assert_resumes_exactly(Some(&format!("[params]\n{params}\n[resources]\ngpus = 1")));
}
