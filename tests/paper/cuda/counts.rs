//! Memory and launches at full size, where the kernels are compiled and counted but not executed.

use std::fs;
use std::process::Command;

use cover_protocol::baselines::BASELINES;
use serde_json::Value;

use super::{counted, gpu_logs, on_gpu, project, run};
use crate::project::{Project, assert_has};

const COUNT_ONLY: &str = "EMULATED_GPU_COUNT_ONLY";

fn bench(project: &Project, flags: &str) -> Command {
    let mut command = on_gpu(project, &format!("bench --device cuda --warmup 0 {flags}"));
    command.env(COUNT_ONLY, "1");
    command
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn a_step_keeps_within_its_memory() {
    let project = Project::empty();
    for (card_mib, max_mib, flags) in [
        (23_500, 16_384, "--complete"),
        (23_500, 16_384, "--method cover"),
        (23_500, 16_384, "--method llm_fusion"),
        (23_500, 16_384, "--method learned_gate --layers 1 --rank 8"),
        (23_500, 16_384, "--dtype f32 --layers 1"),
        (23_500, 16_384, "--backbone smollm2-135m --layers 1"),
        (
            23_500,
            22_528,
            "--backbone qwen3-1.7b --complete --memory 22GiB",
        ),
        (12_000, 12_000, "--complete"),
    ] {
        let mut command = bench(&project, &format!("--steps 7 {flags}"));
        let output = run(command.env("EMULATED_GPU_MIB", card_mib.to_string()), 0);
        let report: Value = output.stdout.parse().unwrap();
        let held = report["peak_memory_mib"].as_u64().unwrap();
        println!(
            "{flags}: {held} MiB, {} layers recomputed",
            report["recomputed_layers"]
        );
        assert!(held <= max_mib, "{flags}: {held} MiB");
    }
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn a_cover_step_makes_at_most_1300_launches() {
    let project = Project::empty();
    let launches = |steps| {
        let mut command = bench(&project, &format!("--valid-samples 0 --steps {steps}"));
        counted(&run(&mut command, 0).stderr, "launches")
    };
    let per_step = (launches(14) - launches(7)) / 7;
    println!("{per_step} launches");
    assert!((1..=1300).contains(&per_step), "{per_step}");
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn a_second_run_takes_its_kernels_from_the_cache() {
    let project = Project::empty();
    // CubeCL logs the source of each kernel that it compiles.
    let compiled = |log: &str| {
        let mut command = bench(&project, "--steps 1 --method momke");
        run(
            command
                .env_remove("XDG_CACHE_HOME")
                .env("CUBECL_DEBUG_LOG", project.path(log)),
            0,
        );
        project.read(log).matches("__global__").count()
    };
    assert!(compiled("first.log") > 0);
    assert_eq!(compiled("second.log"), 0);
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn a_training_that_ran_out_of_memory_fits_at_its_next_attempt() {
    let project = project();
    // This records a passed self-test, which needs execution.
    run(&mut on_gpu(&project, "sweep r.toml"), 0);
    let sweep = || {
        let mut command = on_gpu(&project, "sweep r.toml --set frames=200");
        command
            .env(COUNT_ONLY, "1")
            .env("EMULATED_GPU_MIB", "2000")
            .env("EMULATED_GPU_UNAVAILABLE_MIB", "1850");
        command
    };
    let output = run(&mut sweep(), 1);
    assert_has(&(output.stderr + &output.stdout), &["out of memory"]);
    run(&mut sweep(), 0);
}

/// Writes a pickle with MOSEI's steps and widths, and this many training samples.
const WRITE_CORPUS: &str = r#"
import pickle, sys, numpy as np
def split(name, count):
    widths = {"text": 768, "audio": 74, "vision": 35}
    features = {key: np.random.default_rng(0).random((count, 50, width), "f") for key, width in widths.items()}
    return {"id": [f"{name}{i}" for i in range(count)], "regression_labels": np.linspace(-3, 3, count), **features}
counts = {"train": int(sys.argv[2]), "valid": 32, "test": 8}
pickle.dump({name: split(name, count) for name, count in counts.items()}, open(sys.argv[1], "wb"))
"#;

#[test]
#[ignore = "needs tests/cuda/run, and NumPy"]
fn each_baseline_keeps_within_its_recorded_memory_on_mosei() {
    // This records a passed self-test, which needs execution.
    run(&mut on_gpu(&Project::empty(), "doctor"), 0);
    for baseline in BASELINES {
        let project = Project::empty();
        let preset = baseline.preset("mosei");
        let number = |key| {
            preset
                .get(key)
                .and_then(|value| value.as_f64())
                .map_or(1, |x| x as usize)
        };
        // Enough batches for an update, and a short last one.
        let samples = number("batch") * number("accumulate") + 3;
        fs::create_dir_all(project.path("data/raw/MOSEI")).unwrap();
        let mut python = project.program("python3");
        python.args([
            "-c",
            WRITE_CORPUS,
            "data/raw/MOSEI/aligned_50.pkl",
            &samples.to_string(),
        ]);
        run(&mut python, 0);
        // TFR-Net trains its generator only from the second epoch.
        let params = "dataset = 'mosei'\nepochs = 2\nexpert_epochs = 1\nexpert_seeds = 1";
        // IMDer's sampler repeats one computation, so more steps take time but no more memory.
        let sampler = if baseline.name == "imder" {
            "sampler_steps = 2"
        } else {
            ""
        };
        project.write(
            "r.toml",
            &format!(
                "[params]\nmethod = '{}'\n{params}\n{sampler}\n[resources]\ngpus = 1",
                baseline.name
            ),
        );
        run(on_gpu(&project, "sweep r.toml").env(COUNT_ONLY, "1"), 0);

        let [log] = gpu_logs(&project).try_into().unwrap();
        let peak = counted(&log, "MiB at the peak");
        let recorded = baseline.gpu_mib;
        println!("{}: {peak} MiB", baseline.name);
        assert!(
            (recorded * 3 / 4..=recorded).contains(&peak),
            "{}: {peak} MiB, not {recorded}",
            baseline.name
        );
    }
}
