//! `orch doctor`'s checks of the store, Slurm and the corpora.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::project::{Project, assert_has, fixture};

/// The verdict and message of each finding of one check in `orch doctor`'s JSON, a line for each.
pub fn findings_of(findings: &Value, check: &str) -> String {
    let matching = findings
        .as_array()
        .unwrap()
        .iter()
        .filter(|finding| finding["check"] == check);
    matching
        .map(|finding| format!("{} {}\n", finding["verdict"], finding["message"]))
        .collect()
}

/// Compiles a C file of this folder into a shared library in the project.
pub fn compile_library(project: &Project, source: &str, library: &str) {
    project.write(library, "");
    let mut compiler = project.program("cc");
    compiler
        .args(["-shared", "-fPIC", "-o", library])
        .arg(fixture("../install").join(source))
        .arg("-ldl");
    project.spawn(&mut compiler).ends_with(0);
}

#[test]
fn a_store_without_flock_is_a_problem_and_a_sweep_says_what_it_needs() {
    let project = Project::new(1, "");
    compile_library(&project, "fake_mounts.c", "mounts.so");
    for errno in [nix::libc::ENOSYS, nix::libc::ENOLCK] {
        let run = |arguments| {
            let mut command = project.command(arguments);
            command.env("LD_PRELOAD", "./mounts.so");
            command.env("FAKE_NO_FLOCK", errno.to_string());
            project.spawn(&mut command).ends_with(1)
        };
        let advice = ["needs a file system with flock", "--store"];
        let store = findings_of(
            &run("doctor --format json").stdout.parse().unwrap(),
            "store",
        );
        assert_has(&store, &["\"problem\""]);
        assert_has(&store, &advice);
        assert_has(&run("sweep r.toml").stderr, &advice);
    }
    assert!(project.started().is_empty());
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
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
            &findings_of(&project.json(doctor), "data"),
            &[file, "lacks the published SHA-256"],
        );
    }
    assert_eq!(findings_of(&project.json("doctor demo"), "data"), "");
}

#[test]
fn slurm_is_checked_only_if_the_settings_mention_it() {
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
        findings_of(&output.stdout.parse().unwrap(), "Slurm")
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
