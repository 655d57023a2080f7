//! Jobs that `squeue` does not list, alive or not.

use serde_json::Value;

use crate::project::{Project, Running, assert_has, eventually};
use crate::site::Site;

/// A site on which no lock reaches the login host, and whose `squeue` lists nothing while the file
/// `blind` exists. Returns once the sweep's one job has started.
fn site_with_a_running_job(script: &str) -> (Site, Running) {
    let site = Site::new(Project::new(1, script), "");
    site.disable_locks_on_the_node();
    site.wrap(
        "squeue",
        r#"[ -e blind ] && { echo blind >> events; exit; }; real "$@""#,
    );
    let sweep = site.sweep();
    site.await_events("start", 1);
    (site, sweep)
}

fn edit_submission(site: &Site, key: &str, value: Value) {
    let file = format!(".orch/jobs/{}/slurm.json", site.job(1));
    let mut filed: Value = serde_json::from_str(&site.read(&file)).unwrap();
    filed["submission"][key] = value;
    site.write(&file, &filed.to_string());
}

/// Backdates the time at which `squeue` first lacked the job.
fn age_absence(site: &Site, job: &str) {
    let file = format!(".orch/jobs/{job}/slurm.missing");
    let mut missing: Value = serde_json::from_str(&site.read(&file)).unwrap();
    missing["since"] = 0.into();
    site.write(&file, &missing.to_string());
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_running_job_that_squeue_lacks_is_not_failed_and_runs_once() {
    let (site, sweep) = site_with_a_running_job("gate go; metric score 1");
    let job = site.job(1);
    site.open_gate("blind");
    site.await_events("blind", 3);
    sweep.kill();
    // However long the job has been missing, a new heartbeat shows that it lives.
    age_absence(&site, &job);
    let heartbeat = || site.read(&format!(".orch/jobs/{job}/slurm.heartbeat"));
    let before = heartbeat();
    eventually("a heartbeat", || heartbeat() != before);
    assert_has(&site.orch("status").ends_with(0).stdout, &["1 running"]);

    let sweep = site.sweep();
    sweep.await_text("1 job to run");
    site.open_gate("go");
    assert!(!sweep.ends_with(0).stderr.contains("submitted 1 job"));
    assert_eq!(site.started(), [1]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_pending_job_that_squeue_lacks_keeps_its_place() {
    let site = Site::new(Project::new(1, ""), "flags = ['--hold']");
    let sweep = site.sweep();
    site.await_status("1 pending in Slurm: JobHeld");
    let task = site.alive().remove(0);
    sweep.kill();
    edit_submission(&site, "at", 0.into());
    site.wrap("squeue", "");
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["1 pending in Slurm: `squeue` does not list it"],
    );
    site.wrap("squeue", r#"real "$@""#);
    let sweep = site.sweep();
    sweep.await_text("1 job to run");
    site.slurm(&format!("scontrol release {task}"));
    sweep.ends_with(0);
    assert_eq!((site.started(), site.tasks("all").len()), (vec![1], 1));
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_dead_job_that_slurm_has_forgotten_is_tried_again_by_the_next_sweep() {
    let script = "[ -e go ] && exit; gate die; kill -9 $PPID $$";
    let (site, sweep) = site_with_a_running_job(script);
    let job = site.job(1);
    sweep.kill();
    site.open_gate("die");
    eventually("the task has ended", || site.alive().is_empty());
    site.open_gate("blind");
    site.open_gate("go");
    let sweep = site.sweep();
    sweep.await_text("waiting up to 30s for a sign of life");
    age_absence(&site, &job);
    sweep.ends_with(0);
    assert_eq!(site.started(), [1, 1]);
    assert_has(
        &site.run(&format!("show {job}"), 0).stdout,
        &["left Slurm's queue without an outcome"],
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_job_of_another_cluster_or_of_a_hidden_user_is_left_alone_until_it_is_cancelled() {
    let script = "trap 'note saved; exit' TERM; gate never";
    let (site, sweep) = site_with_a_running_job(script);
    sweep.kill();
    site.open_gate("blind");
    site.wrap(
        "scontrol",
        r#"real "$@" | sed '/^ClusterName/s/local/south/'"#,
    );
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["submitted to the cluster `local`, and this is `south`"],
    );
    site.wrap(
        "scontrol",
        r#"real "$@" | sed '/^PrivateData/s/none/jobs/'"#,
    );
    edit_submission(&site, "user", 54321.into());
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["the user 54321, whose jobs Slurm hides"],
    );
    site.orch("cancel").ends_with(0);
    assert_eq!((site.events("saved").len(), site.started()), (1, vec![1]));
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_task_whose_job_was_taken_back_kills_it() {
    let (site, sweep) = site_with_a_running_job("gate never");
    sweep.kill();
    edit_submission(&site, "name", "orch-another".into());
    eventually("the task has ended", || site.alive().is_empty());
    let is_job = |(_, line): &(_, String)| line.contains("job.sh");
    assert!(!site.processes().iter().any(is_job));
}
