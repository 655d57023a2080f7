//! What `orch doctor` says of CUDA, Slurm and the corpora.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::project::{Project, assert_has, fixture};

/// The verdict and the message of each finding of this check.
fn of(findings: &Value, check: &str) -> String {
    let own = findings
        .as_array()
        .unwrap()
        .iter()
        .filter(|finding| finding["check"] == check);
    own.map(|finding| format!("{} {}\n", finding["verdict"], finding["message"]))
        .collect()
}

#[test]
fn each_part_of_cuda_that_does_not_fit_is_named() {
    let project = Project::empty();
    project.write(
        "cuda/include/cuda_runtime_api.h",
        "#define CUDART_VERSION  13000\n",
    );
    project.write(
        "old/include/cuda_runtime_api.h",
        "#define CUDART_VERSION  12040\n",
    );
    let mut compiler = project.program("cc");
    compiler
        .args(["-shared", "-fPIC", "-o", "libcuda.so"])
        .arg(fixture("../install/fake_cuda.c"));
    project.spawn(&mut compiler).ends_with(0);
    for name in ["libnvrtc.so", "libcublas.so"] {
        fs::copy(project.path("libcuda.so"), project.path(name)).unwrap();
    }
    let doctor = |(variable, value)| -> Value {
        let mut command = project.command("doctor --format json");
        command.env("ORCH_DEVICES", "cpu");
        command
            .env("LD_LIBRARY_PATH", project.path(""))
            .env("CUDA_PATH", "cuda")
            .env(variable, value);
        project
            .spawn(&mut command)
            .ends_with(0)
            .stdout
            .parse()
            .unwrap()
    };
    let sound = doctor(("FAKE_INIT", "0"));
    for part in ["driver", "NVRTC", "cuBLAS", "headers"] {
        assert_has(&of(&sound, part), &["\"ok\"", "13.0"]);
    }
    for (setting, part, cause) in [
        (
            ("FAKE_DRIVER", "12040"),
            "driver",
            "12.4, and orch needs 12.8",
        ),
        (("FAKE_INIT", "803"), "driver", "CUDA error 803"),
        (("FAKE_INIT", "100"), "driver", "no visible GPU"),
        (("FAKE_NVRTC", "13020"), "NVRTC", "13.2 is too new"),
        (("FAKE_DRIVER", "12080"), "cuBLAS", "13.0 is too new"),
        (("CUDA_PATH", "old"), "headers", "of CUDA 12.4"),
        (("CUDA_PATH", "gone"), "headers", "gone/include"),
        (("FAKE_LOG", "error: no crt/mma.h"), "headers", "crt/mma.h"),
    ] {
        assert_has(&of(&doctor(setting), part), &["\"note\"", cause, "hint"]);
    }
}

#[test]
fn a_corpus_is_compared_with_its_published_sum_and_a_broken_one_is_a_problem() {
    let project = Project::empty();
    let file = "data/raw/MOSI/aligned_50.pkl";
    project.write(file, "<!DOCTYPE html><html>Quota exceeded</html>");
    for doctor in ["doctor", "doctor table1"] {
        assert_has(&project.run(doctor, 1).stdout, &["problem", file, "HTML"]);
    }
    fs::copy(
        fixture("../golden/cover/e2e").join(file),
        project.path(file),
    )
    .unwrap();
    project.write(
        "mosi.toml",
        "params = { dataset = 'mosi', backbone = 'demo' }",
    );
    for doctor in ["doctor", "doctor mosi"] {
        assert_has(
            &of(&project.json(doctor), "data"),
            &[file, "lacks the published SHA-256"],
        );
    }
    assert_eq!(of(&project.json("doctor demo"), "data"), "");
}

#[test]
fn slurm_is_asked_only_by_those_who_use_it() {
    let project = Project::with(1, "[resources]\ngpus = 1", "");
    let script = r#"#!/bin/sh
        case "$*" in
            "show config") echo "GresTypes = gpu" ;;
            *--partition=gone*) echo "invalid partition" >&2; exit 1 ;;
        esac"#;
    for program in ["sbatch", "squeue", "scancel", "scontrol"].map(|name| format!("bin/{name}")) {
        project.write(&program, script);
        fs::set_permissions(project.path(&program), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let slurm = |flags: &str, status| {
        let mut command = project.command(&format!("doctor {flags} --format json"));
        let output = project
            .spawn(command.env("PATH", project.path("bin")))
            .ends_with(status);
        of(&output.stdout.parse().unwrap(), "Slurm")
    };
    // The recipe wants a GPU, which only the cluster has.
    assert_eq!(slurm("r.toml", 1), "");
    assert_has(&slurm("r.toml --on slurm", 0), &["\"ok\"", "has GPUs"]);
    project.write("orch.toml", "slurm.partition = 'gone'");
    assert_has(&slurm("", 0), &["\"note\"", "invalid partition"]);
    assert_has(
        &slurm("--on slurm", 1),
        &["\"problem\"", "invalid partition"],
    );
}
