//! What survives when the coordinator, its runners or its jobs are killed or signalled.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::project::{ORCH, Project, Running, assert_has, eventually};

/// Shell functions. `stray` starts a grandchild that ignores SIGTERM, in a session of its own, with no
/// environment and no inherited files. `check` notes `survivor` if an earlier one is still alive.
const STRAY: &str = r#"
stray() {
    (env -i setsid /bin/sh -c 'trap "" TERM; echo $$ > stray; while :; do sleep 1; done' > /dev/null 2>&1 &)
    until [ -s stray ]; do sleep 0.01; done
}
check() { [ -s stray ] && [ -e "/proc/$(cat stray)/cwd" ] && note survivor; rm -f stray; }
"#;

/// Stops the coordinator first, so that it cannot tidy up after its runners.
fn kill_coordinator_and_runners(project: &Project, sweep: Running) {
    sweep.signal(Signal::SIGSTOP);
    project.kill_all("orch runner");
    sweep.kill();
}

/// The processes that a test kills.
#[derive(Clone, Copy, Debug, PartialEq)]
enum KillTarget {
    Coordinator,
    Runners,
    Jobs,
    Everything,
}

#[test]
fn a_hundred_kills_lose_and_repeat_nothing() {
    let targets = [
        KillTarget::Coordinator,
        KillTarget::Runners,
        KillTarget::Jobs,
        KillTarget::Everything,
    ];
    for (seed, target) in (0..20).zip(targets.into_iter().cycle()) {
        survives_five_kills(target, &mut StdRng::seed_from_u64(seed));
    }
}

fn survives_five_kills(target: KillTarget, random: &mut StdRng) {
    const SEEDS: usize = 24;
    let project = Project::new(SEEDS, "metric seed $seed; sleep 0.01; metric process $$");
    let launches = |seed: &str| {
        project
            .started()
            .iter()
            .filter(|started| started.to_string() == seed)
            .count()
    };
    let mut finished = BTreeMap::new();
    for _ in 0..5 {
        // With no launch to wait for, the kill hits planning, storing or the opening of the index.
        let launched = project.started().len() + random.random_range(0..4);
        let mut sweep = project.start("sweep r.toml --jobs 2 --fail-fast");
        eventually("the moment comes", || {
            project.started().len() >= launched || sweep.has_ended()
        });
        thread::sleep(Duration::from_micros(random.random_range(0..25_000)));
        match target {
            KillTarget::Coordinator => {}
            KillTarget::Runners => project.kill_all("orch runner"),
            KillTarget::Jobs => project.kill_all("job.sh"),
            KillTarget::Everything => project.kill_all(""),
        }
        if matches!(target, KillTarget::Runners | KillTarget::Jobs) {
            // The coordinator gets to handle the kill, and is then killed too, to leave jobs for later.
            eventually("it goes on", || {
                project.started().len() > launched + 1 || sweep.has_ended()
            });
        }
        sweep.kill();
        let results = project.start("results --format json").end().stdout;
        let cells: serde_json::Value = serde_json::from_str(&results).unwrap_or_default();
        for (seed, process) in cells[0]["metrics"]["process"]["values"]
            .as_object()
            .into_iter()
            .flatten()
        {
            finished
                .entry(seed.clone())
                .or_insert_with(|| (process.clone(), launches(seed)));
        }
    }
    eventually("the last runners exit", || project.processes().is_empty());
    project.run("sweep r.toml --jobs 2", 0);
    let seeds = project.values("seed");
    let processes = project.values("process");
    for seed in 1..=SEEDS {
        assert_eq!(seeds[seed.to_string()], seed as f64, "{target:?}");
    }
    for (seed, then) in finished {
        assert_eq!(
            (processes[&seed].clone(), launches(&seed)),
            then,
            "{target:?}, seed {seed}"
        );
    }
    if target == KillTarget::Coordinator {
        assert_eq!(project.started(), Vec::from_iter(1..=SEEDS));
    }
    assert_eq!(project.processes(), []);
}

#[test]
fn jobs_that_outlive_the_coordinator_are_adopted_and_keep_their_slots() {
    let project = Project::new(4, "gate go; metric x $seed; note end");
    let first = project.start("sweep r.toml --jobs 2");
    project.await_events("start", 2);
    first.kill();
    assert_has(
        &project.run("status", 0).stdout,
        &["2 running", "No coordinator"],
    );
    let second = project.start("sweep r.toml --jobs 2");
    project.await_status("2 waiting for a free slot");
    project.open_gate("go");
    second.ends_with(0);
    assert_eq!(
        (project.started(), project.max_concurrency()),
        (vec![1, 2, 3, 4], 2)
    );
}

#[test]
fn a_stray_grandchild_is_gone_before_the_gpu_is_used_again() {
    let project = Project::new(3, &format!("{STRAY} check; stray")).gpus(1);
    project.run("sweep r.toml", 0);
    assert_eq!(
        (project.started().len(), project.events("survivor").len()),
        (3, 0)
    );
    assert_eq!(project.processes(), []);
}

#[test]
fn a_stray_is_found_after_its_runner_was_killed_and_a_bystander_is_spared() {
    // A sweep in another store finds the stray only through its GPU's reservation.
    for (gpus, next) in [
        (0, None),
        (0, Some("sweep r.toml")),
        (1, Some("sweep r.toml --store other")),
    ] {
        let script = format!(
            r#"{STRAY} check; [ -e second ] && exit; stray; env > environment; note ready; gate never"#
        );
        let project = Project::new(1, &script).gpus(gpus);
        let sweep = project.start("sweep r.toml");
        project.await_events("ready", 1);
        let environment = project.read("environment");
        let copied = environment.lines().filter_map(|line| line.split_once('='));
        let mut bystander = project.spawn(project.program("sleep").arg("600").envs(copied));
        project.open_gate("second");
        match next {
            None => {
                project.kill_all("orch runner");
                assert_has(&sweep.ends_with(0).stderr, &["its runner was killed"]);
            }
            Some(next) => {
                kill_coordinator_and_runners(&project, sweep);
                assert!(
                    project
                        .processes()
                        .iter()
                        .any(|(_, line)| line.contains("trap"))
                );
                project.run(next, 0);
            }
        }
        assert_eq!(
            (project.started().len(), project.events("survivor").len()),
            (2, 0),
            "{next:?}"
        );
        assert!(!bystander.has_ended());
        bystander.kill();
        assert_eq!(project.processes(), []);
    }
}

#[test]
fn a_late_writer_cannot_change_a_result() {
    let project = Project::new(
        1,
        r#"metric x 1; echo "$ORCH_METRICS" > file; (gate late; metric x 2) &"#,
    );
    project.run("sweep r.toml", 0);
    assert_eq!(project.processes(), []);
    fs::write(project.read("file").trim(), "{\"x\": 3}\n").unwrap();
    fs::remove_dir_all(project.path(".orch/index")).unwrap();
    assert_eq!(project.values("x"), json!({"1": 1.0}));
}

#[test]
fn a_job_that_saves_and_exits_with_0_on_a_signal_continues_later() {
    let script = r#"
        [ -e "$ORCH_CHECKPOINTS/half" ] && { metric step 10; exit; }
        trap 'touch "$ORCH_CHECKPOINTS/half"; exit 0' TERM
        metric step 5; metric best 0.5; note ready; gate never"#;
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let project = Project::new(1, script);
        let sweep = project.spawn(project.command("sweep r.toml").process_group(0));
        project.await_events("ready", 1);
        killpg(sweep.pid(), signal).unwrap();
        sweep.ends_with(130);
        assert_eq!(project.json("results")[0]["n"], 0);
        project.run("resume", 0);
        assert_eq!(
            (project.values("step"), project.values("best")),
            (json!({"1": 10.0}), json!({"1": 0.5}))
        );
    }
}

#[test]
fn a_shutdown_that_signals_every_process_commits_no_half_result() {
    let project = Project::new(
        1,
        "trap 'exit 0' TERM; metric step 5; note ready $$ $PPID; gate never",
    );
    let sweep = project.start("sweep r.toml");
    project.await_events("ready", 1);
    let pids: Vec<_> = project.events("ready")[0]
        .split(' ')
        .map(|pid| Pid::from_raw(pid.parse().unwrap()))
        .collect();
    let job = pids[0];
    let runner = pids[1];
    // The job is quicker to act on its signal than the runner.
    for (pid, signal) in [
        (runner, Signal::SIGSTOP),
        (runner, Signal::SIGTERM),
        (job, Signal::SIGTERM),
    ] {
        kill(pid, signal).unwrap();
    }
    eventually("the job exits", || {
        project.processes().iter().all(|(pid, _)| *pid != job)
    });
    kill(runner, Signal::SIGCONT).unwrap();
    sweep.ends_with(1);
    assert_eq!(project.json("results")[0]["n"], 0);
}

#[test]
fn a_program_behind_a_wrapper_gets_its_time_to_save() {
    let script =
        r#"(trap 'note saving; gate saved; note done; exit' TERM; note ready; gate never) & wait"#;
    let project = Project::new(1, script);
    let sweep = project.start("sweep r.toml");
    project.await_events("ready", 1);
    sweep.signal(Signal::SIGINT);
    project.await_events("saving", 1);
    assert_has(&project.run("status", 0).stdout, &["1 running"]);
    project.open_gate("saved");
    sweep.ends_with(130);
    assert_eq!(project.events("done").len(), 1);
}

#[test]
fn a_second_ctrl_c_stops_at_once() {
    let project = Project::new(2, "trap 'note ignored' TERM; note ready; gate never");
    let sweep = project.start("sweep r.toml --jobs 1");
    project.await_events("ready", 1);
    sweep.signal(Signal::SIGINT);
    project.await_events("ignored", 1);
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    assert_eq!((project.started(), project.processes()), (vec![1], vec![]));
}

#[test]
fn a_sweep_goes_on_with_its_own_program_when_orch_is_replaced() {
    let project = Project::new(2, "gate go");
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let installed = folder.path().join("orch");
    fs::hard_link(ORCH, &installed).unwrap();
    let sweep = project.spawn(
        project
            .program(&installed)
            .args(["sweep", "r.toml", "--jobs", "1"]),
    );
    project.await_events("start", 1);
    fs::remove_file(&installed).unwrap();
    std::os::unix::fs::symlink("/bin/false", &installed).unwrap();
    project.kill_all("orch runner");
    project.await_events("start", 2);
    project.open_gate("go");
    sweep.ends_with(0);
}
