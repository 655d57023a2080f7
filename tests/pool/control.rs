//! Watching, cancelling and retrying a sweep from another terminal.

use std::os::unix::process::CommandExt;

use nix::sys::signal::{Signal, killpg};
use serde_json::json;

use crate::project::{ORCH, Project, assert_has, eventually};

#[test]
fn a_detached_sweep_survives_its_terminal_and_can_be_followed_and_cancelled() {
    let project = Project::new(
        4,
        "echo hello $seed; gate go$seed; echo goodbye $seed; metric x $seed",
    );
    let mut shell = project.program("sh");
    shell
        .args([
            "-c",
            r#""$0" sweep r.toml --detach --jobs 1 && sleep 600"#,
            ORCH,
        ])
        .process_group(0);
    let terminal = project.spawn(&mut shell);
    terminal.await_text("running in the background");
    killpg(terminal.pid(), Signal::SIGHUP).unwrap();
    terminal.end();

    let logs = project.start("logs -f");
    logs.await_text("hello 1");
    project.open_gate("go1");
    assert_eq!(logs.ends_with(0).stdout, "hello 1\ngoodbye 1\n");
    project.await_events("start", 2);
    assert_has(
        &project.run("status", 0).stdout,
        &["running", "1 done, 1 running, 2 pending", "seed=2 on CPU"],
    );
    assert_has(&project.run("results", 0).stdout, &["1/4"]);

    assert_has(&project.run("cancel r", 0).stderr, &["is cancelled"]);
    assert_eq!(project.json("status")["state"], "stopped");
    eventually("nothing is left", || project.processes().is_empty());
    assert_eq!(project.started(), [1, 2]);
}

#[test]
fn a_mistake_is_reported_before_detaching() {
    let project = Project::with(1, "[resources]\ngpus = 1", "");
    assert_has(
        &project.run("sweep r.toml --detach", 2).stderr,
        &["asks for a GPU", "--devices cpu"],
    );
}

#[test]
fn cancel_reaches_jobs_whose_coordinator_is_dead() {
    let project = Project::new(1, "trap '' TERM; note ready; gate never");
    let sweep = project.start("sweep r.toml");
    project.await_events("ready", 1);
    sweep.kill();
    project.run("cancel --now", 0);
    assert!(
        project
            .processes()
            .iter()
            .all(|(_, line)| !line.contains("job.sh"))
    );
    assert_has(&project.run("cancel", 0).stderr, &["is not running"]);
}

#[test]
fn single_jobs_are_cancelled_and_the_rest_carry_on() {
    let project = Project::new(3, "[ $seed = 2 ] || gate never; metric x $seed");
    let sweep = project.start("sweep r.toml --jobs 1");
    project.await_events("start", 1);
    project.run(&format!("cancel {}", &project.job(3)[..8]), 0);
    project.run(&format!("cancel {}", &project.job(1)[..8]), 0);
    sweep.ends_with(1);
    assert_eq!(
        (project.started(), project.values("x")),
        (vec![1, 2], json!({"2": 2.0}))
    );
}

#[test]
fn retry_works_during_a_sweep_and_after_it() {
    let project = Project::new(4, "[ $seed = 4 ] && gate go || test -e mended");
    let sweep = project.start("sweep r.toml --jobs 2");
    project.await_status("1 running, 3 failed");
    project.write("mended", "");
    project.run(&format!("retry {}", project.job(1)), 0);
    project.await_status("1 done");
    project.open_gate("go");
    sweep.ends_with(1);

    project.run(&format!("retry {}", project.job(2)), 0);
    assert_eq!(project.started(), [1, 1, 2, 2, 3, 4]);
    assert_has(
        &project.run(&format!("retry {}", project.job(2)), 2).stderr,
        &["has succeeded"],
    );
    project.run("retry", 0);
    assert_eq!(project.started(), [1, 1, 2, 2, 3, 3, 4]);
}

#[test]
fn fail_fast_starts_nothing_more_but_keeps_what_is_under_way() {
    let project = Project::new(6, "[ $seed = 2 ] && exit 1; gate go; metric x $seed");
    let sweep = project.start("sweep r.toml --jobs 2 --fail-fast");
    sweep.await_text("failed");
    project.open_gate("go");
    assert_has(&sweep.ends_with(1).stderr, &["--fail-fast"]);
    assert_eq!(
        (project.started(), project.values("x")),
        (vec![1, 2], json!({"1": 1.0}))
    );
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature `paper`")]
fn doctor_reports_gpus_and_names_what_a_recipe_lacks() {
    let project = Project::with(1, "[resources]\ngpus = 3", "").gpus(2);
    project.write("nvml/GPU-fake-1.0", "20480");
    assert_has(
        &project.run("doctor", 0).stdout,
        &[
            "GPU-fake-0",
            "20.0 GiB of 24.0 GiB",
            "would wait",
            "mosi",
            "free",
        ],
    );
    assert_has(
        &project.run("doctor r.toml", 1).stdout,
        &["problem", "needs 3 GPUs"],
    );
    assert!(!project.path(".orch").exists());
}
