//! A controller that never answers: Slurm's commands hang until orch kills them.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::project::{Project, assert_has, eventually};
use crate::site::Site;

/// Well below the 60 seconds that one of Slurm's commands may take by default.
const PROMPTLY: Duration = Duration::from_secs(40);

/// Makes Slurm's commands hang for as long as the file `silent` exists.
fn silence_controller(site: &Site) {
    for program in ["squeue", "scancel", "sbatch"] {
        site.wrap(
            program,
            r#"[ -e silent ] && { echo hanging >> events; exec sleep 600; }; real "$@""#,
        );
    }
    site.open_gate("silent");
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn running_jobs_are_stopped_through_the_store() {
    for has_coordinator in [true, false] {
        let site = Site::new(
            Project::new(1, "trap 'note saved; exit' TERM; note ready; gate never"),
            "",
        );
        let sweep = site.sweep();
        site.await_events("ready", 1);
        silence_controller(&site);
        site.await_events("hanging", 1);
        if !has_coordinator {
            sweep.signal(Signal::SIGKILL);
        }
        let started = Instant::now();
        let said = site.orch("cancel").ends_with(0).stderr + &sweep.end().stderr;
        assert!(started.elapsed() < PROMPTLY);
        assert_has(&said, &["Slurm does not answer", "is cancelled"]);
        assert_eq!(site.events("saved").len(), 1);

        std::fs::remove_file(site.path("silent")).unwrap();
        eventually("the task has ended", || site.alive().is_empty());
        assert_has(
            &site.orch("status").ends_with(0).stdout,
            &["stopped", "1 pending"],
        );
    }
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn ctrl_c_is_heard_while_sbatch_hangs() {
    let site = Site::new(Project::new(1, ""), "");
    silence_controller(&site);
    let sweep = site.sweep();
    site.await_events("hanging", 1);
    let started = Instant::now();
    sweep.signal(Signal::SIGINT);
    sweep.await_text("stopping");
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    assert!(started.elapsed() < PROMPTLY);
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["stopped", "1 pending"],
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_sweep_ends_with_its_last_job_while_squeue_hangs() {
    let site = Site::new(Project::new(2, "gate go"), "");
    let sweep = site.sweep();
    site.await_events("start", 2);
    silence_controller(&site);
    site.await_events("hanging", 1);
    let started = Instant::now();
    site.open_gate("go");
    assert_has(&sweep.ends_with(0).stderr, &["[2/2] done"]);
    assert!(started.elapsed() < PROMPTLY);
}
