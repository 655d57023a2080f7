//! Sweeps on a machine that has a driver and NVIDIA's wheels, but no toolkit.

use std::{env, fs};

use super::{counted, gpu_logs, on_gpu, project, run};
use crate::project::assert_has;
use crate::support::mean;

/// `.ci/install` makes a virtualenv for each release, in the folder that this variable names.
const VIRTUALENVS: &str = "ORCH_TEST_CUDA_WHEELS";

fn assert_trains_with_the_wheels_of(release: &str) {
    let project = project();
    let folder = env::var(VIRTUALENVS).unwrap_or_else(|_| panic!("{VIRTUALENVS} is not set"));
    let virtualenv = fs::canonicalize(format!("{folder}/cuda-{release}")).unwrap();
    let orch = |arguments| {
        let mut command = on_gpu(&project, arguments);
        command
            .env_remove("CUDA_PATH")
            .env(
                "LD_LIBRARY_PATH",
                env::var_os("EMULATED_GPU_LIBRARIES").unwrap(),
            )
            .env("EMULATED_GPU_DRIVER", release)
            .env("VIRTUAL_ENV", &virtualenv);
        command
    };
    run(&mut orch("sweep r.toml"), 0);
    let [log] = gpu_logs(&project).try_into().unwrap();
    assert!(counted(&log, "mma") > 0);
    assert!(mean(&project.json("results"), "r", "Avg.MAE").is_finite());

    let findings = run(&mut orch("doctor"), 0).stdout;
    for check in ["NVRTC", "headers", "cuBLAS"] {
        let line = findings.lines().find(|line| line.contains(check)).unwrap();
        assert_has(line, &["ok", release, virtualenv.to_str().unwrap()]);
    }
}

#[test]
#[ignore = "needs tests/cuda/run, and the wheels of .ci/install"]
fn the_wheels_of_cuda_12_4_are_enough() {
    assert_trains_with_the_wheels_of("12.4");
}

#[test]
#[ignore = "needs tests/cuda/run, and the wheels of .ci/install"]
fn the_wheels_of_cuda_13_are_enough() {
    assert_trains_with_the_wheels_of("13.0");
}
