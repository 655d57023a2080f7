//! The binary on CUDA. These tests are ignored unless asked for, and run under `tests/cuda/run`.

mod counts;
mod libraries;
mod self_test;
mod values;

use std::env;
use std::path::Path;
use std::process::Command;

use crate::project::{Output, Project};
use crate::support::stored;

/// A short bf16 training of CoVeR with the demo's backbone.
const RECIPE: &str = r#"
[params]
method = "cover"
dataset = "demo"
backbone = "demo"
precision = "bf16"
frames = 2
epochs = 1
"#;

fn project() -> Project {
    let project = Project::empty();
    project.write("r.toml", RECIPE);
    project
}

/// `orch` with the emulated GPU that this process was given. All tests share one kernel cache.
fn on_gpu(project: &Project, arguments: &str) -> Command {
    let mut command = project.command(arguments);
    for name in [
        "LD_LIBRARY_PATH",
        "LD_PRELOAD",
        "CUDA_PATH",
        "EMULATED_GPU_DRIVER",
    ] {
        let value = env::var_os(name).unwrap_or_else(|| panic!("no {name}: use tests/cuda/run"));
        command.env(name, value);
    }
    command.env(
        "XDG_CACHE_HOME",
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-cache"),
    );
    command
}

/// Runs a command to its end, which must be with this status. Emulation is too slow for a deadline.
#[track_caller]
fn run(command: &mut Command, status: i32) -> Output {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{stderr}{stdout}");
    Output {
        status: Some(status),
        stdout,
        stderr,
    }
}

/// The number before `unit` in the line that the emulated GPU prints at exit.
#[track_caller]
fn counted(log: &str, unit: &str) -> u64 {
    let line = log
        .lines()
        .find_map(|line| line.strip_prefix("emulated GPU: "));
    let mut counts = line
        .unwrap_or_else(|| panic!("no counts in:\n{log}"))
        .split(", ");
    let number = counts.find_map(|count| count.strip_suffix(unit));
    number.unwrap().trim().parse().unwrap()
}

/// The output of the first attempt of each job that used the GPU.
fn gpu_logs(project: &Project) -> Vec<String> {
    let logs = stored(project, "attempt-1.log").into_iter();
    let logs = logs.map(|path| std::fs::read_to_string(path).unwrap());
    logs.filter(|log| log.contains("emulated GPU: ")).collect()
}
