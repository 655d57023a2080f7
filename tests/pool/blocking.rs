//! Nothing outside may block a coordinator or hang `orch cancel`.

use std::fs::File;
use std::io::{self, Write};
use std::process::Stdio;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};

use crate::project::{Project, assert_has, eventually};

/// A script that notes its runner's pid, runs until it is stopped, and notes that it has saved.
const SAVES_WHEN_STOPPED: &str = "trap 'note saved; exit' TERM; note ready $PPID; gate never";

fn runner(project: &Project) -> Pid {
    Pid::from_raw(project.events("ready")[0].parse().unwrap())
}

fn has_job_process(project: &Project) -> bool {
    project
        .processes()
        .iter()
        .any(|(_, line)| line.contains("job.sh"))
}

#[test]
fn cancel_resumes_a_suspended_coordinator_and_runner() {
    let project = Project::new(2, SAVES_WHEN_STOPPED);
    let sweep = project.start("sweep r.toml --jobs 1");
    project.await_events("ready", 1);
    sweep.signal(Signal::SIGSTOP);
    kill(runner(&project), Signal::SIGSTOP).unwrap();
    assert_has(&project.run("cancel", 0).stderr, &["is cancelled"]);
    sweep.ends_with(130);
    assert_eq!(project.events("saved").len(), 1);
    assert_eq!(project.started(), [1]);
}

#[test]
fn cancel_bypasses_a_coordinator_that_does_not_respond() {
    let project = Project::new(1, SAVES_WHEN_STOPPED);
    let sweep = project.start("sweep r.toml");
    project.await_events("ready", 1);
    sweep.kill();
    kill(runner(&project), Signal::SIGSTOP).unwrap();
    // To other processes, a stuck coordinator is a locked file whose requests nobody reads.
    let id = project.json("status")["sweep"].as_str().unwrap().to_owned();
    let session = File::create(project.path(&format!(".orch/live/{id}-1-1.requests"))).unwrap();
    session.lock().unwrap();
    assert_has(
        &project.run("cancel", 0).stderr,
        &["does not respond", "is cancelled"],
    );
    assert_eq!(project.events("saved").len(), 1);
    assert!(!has_job_process(&project));
}

#[test]
fn a_job_is_killed_though_its_runner_is_stuck() {
    // The runner blocks when it next looks for a request to stop.
    let script = r#"mkfifo "${ORCH_METRICS%.metrics}.stop"; sleep 1; note ready; gate never"#;
    for has_coordinator in [true, false] {
        let project = Project::new(1, script);
        let sweep = project.start("sweep r.toml");
        project.await_events("ready", 1);
        if !has_coordinator {
            sweep.signal(Signal::SIGKILL);
        }
        let said = project.run("cancel --now", 0).stderr + &sweep.end().stderr;
        assert_has(&said, &["did not respond"]);
        assert!(!has_job_process(&project));
        assert_eq!(project.json("status")["state"], "stopped");
    }
}

#[test]
fn a_sweep_runs_and_is_cancelled_while_nobody_reads_its_output() {
    let project = Project::new(6, "[ $seed != 6 ] || gate never");
    let (_reader, mut writer) = io::pipe().unwrap();
    let capacity = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![0; capacity as usize]).unwrap();
    let mut command = project.command("sweep r.toml --jobs 2 -v");
    let mut sweep = command
        .stdout(Stdio::null())
        .stderr(writer)
        .spawn()
        .unwrap();
    project.await_status("5 done, 1 running");
    let said = project.run("cancel", 0).stderr;
    assert!(!said.contains("warning"), "{said}");
    eventually("the sweep ends", || sweep.try_wait().unwrap().is_some());
    assert_eq!(sweep.wait().unwrap().code(), Some(130));
}

#[test]
fn a_sweep_is_cancelled_while_nvml_hangs() {
    let project = Project::new(2, SAVES_WHEN_STOPPED).gpus(1);
    let sweep = project.start("sweep r.toml");
    project.await_events("ready", 1);
    // The fake NVML blocks when it opens this file.
    mkfifo(&project.path("nvml/GPU-fake-0.0"), Mode::S_IRWXU).unwrap();
    project.await_status("cannot be read");
    project.run("cancel --now", 0);
    sweep.ends_with(130);
    assert!(!has_job_process(&project));
}

#[test]
fn a_metrics_file_that_blocks_its_reader_does_not_block_the_sweep() {
    let script = r#"[ $seed = 1 ] || exit 0
        rm "$ORCH_METRICS"; mkfifo "$ORCH_METRICS"; sleep 1.5; note ready; gate never"#;
    let project = Project::new(2, script);
    let sweep = project.start("sweep r.toml --jobs 1");
    project.await_events("ready", 1);
    project.run(&format!("cancel {}", project.job(1)), 0);
    project.await_events("start", 2);
    sweep.ends_with(1);
}
