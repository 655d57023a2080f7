//! The self-test, on an emulated GPU that is sound and on one that miscomputes a kernel.

use std::collections::BTreeSet;

use cover_protocol::baselines::BASELINES;

use super::{counted, gpu_logs, on_gpu, project, run};
use crate::project::{Project, assert_has};
use crate::support::stored;

/// A kernel's name without the types, vector sizes and hash that CubeCL appends.
fn family(kernel: &str) -> String {
    let is_hash = |word: &str| word.len() == 8 && word.chars().all(|c| c.is_ascii_hexdigit());
    let words = kernel
        .split('_')
        .take_while(|&word| word.len() > 1 && word != "in" && !is_hash(word));
    Vec::from_iter(words).join("_")
}

/// The families of the kernels that a training step of any method launches.
fn launched_families(project: &Project) -> BTreeSet<String> {
    let mut methods = vec!["cover --layers 1", "learned_gate --layers 1 --rank 8"];
    methods.extend(BASELINES.iter().map(|baseline| baseline.name));
    let mut families = BTreeSet::new();
    for method in methods {
        let flags = "--device cuda --warmup 0 --steps 1 --valid-samples 0";
        let mut command = on_gpu(project, &format!("bench {flags} --method {method}"));
        command
            .env("EMULATED_GPU_COUNT_ONLY", "1")
            .env("EMULATED_GPU_PROFILE", "1");
        for line in run(&mut command, 0).stderr.lines() {
            if let Some(rest) = line.strip_prefix("emulated kernel ") {
                families.insert(family(rest.split(':').next().unwrap()));
            }
        }
    }
    families
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn doctor_passes_a_sound_gpu_and_names_a_fault_in_any_kernel_that_a_training_launches() {
    let project = Project::empty();
    let families = launched_families(&project);
    assert!(
        families.contains("attend") && families.contains("cublas_gemm_tn"),
        "{families:?}"
    );
    // A failure cancels the recorded passes, which other tests rely on.
    let doctor = || {
        let mut command = on_gpu(&project, "doctor");
        command.env_remove("XDG_CACHE_HOME");
        command
    };
    assert_has(
        &run(&mut doctor(), 0).stdout,
        &["RTX 4090", "comparisons with the CPU agree"],
    );
    for family in families {
        let findings = run(doctor().env("EMULATED_GPU_FAULTY", &family), 1).stdout;
        assert_has(
            &findings,
            &["self-test failed in", family.trim_start_matches("cublas_")],
        );
    }
}

#[test]
#[ignore = "needs tests/cuda/run"]
fn a_mismatch_stops_the_job_and_a_pass_is_not_repeated() {
    let project = project();
    let sweep = |flags: &str| {
        let mut command = on_gpu(&project, &format!("sweep r.toml {flags}"));
        command.env_remove("XDG_CACHE_HOME");
        command
    };
    let output = run(sweep("").env("EMULATED_GPU_FAULTY", "swiglu_backward"), 1);
    assert_has(
        &(output.stderr + &output.stdout),
        &["self-test failed in swiglu_backward"],
    );
    assert!(stored(&project, "predictions.safetensors").is_empty());

    // Without execution every kernel is wrong, until an executed self-test has been recorded.
    run(sweep("--set seed=1").env("EMULATED_GPU_COUNT_ONLY", "1"), 1);
    run(&mut sweep("--set seed=2"), 0);
    run(sweep("--set seed=3").env("EMULATED_GPU_COUNT_ONLY", "1"), 0);
    let tested = |log: &String| log.contains("self-test failed");
    assert_eq!(gpu_logs(&project).into_iter().filter(tested).count(), 2);

    // Another driver is tested anew.
    let mut newer = sweep("--set seed=4");
    run(
        newer
            .env("EMULATED_GPU_COUNT_ONLY", "1")
            .env("EMULATED_GPU_DRIVER", "13.9"),
        1,
    );
    assert!(
        gpu_logs(&project)
            .iter()
            .all(|log| counted(log, "launches") > 0)
    );
}
