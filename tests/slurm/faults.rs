//! Refused submissions, an unreachable controller and failed tasks. Faults that a one-node cluster
//! cannot produce are simulated by wrapping Slurm's commands.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::project::{Project, assert_has, eventually};
use crate::site::Site;

/// Backdates the first job's submission, so that orch stops waiting for it to reach the queue.
fn age_submission(site: &Site) {
    let file = format!(".orch/jobs/{}/slurm.json", site.job(1));
    let mut filed: Value = serde_json::from_str(&site.read(&file)).unwrap();
    filed["submission"]["at"] = 0.into();
    site.write("aged", &filed.to_string());
    fs::rename(site.path("aged"), site.path(&file)).unwrap();
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_refusal_comes_with_slurms_reason_and_leaves_nothing_behind() {
    let site = Site::new(Project::new(2, ""), "partition = 'nowhere'");
    assert_has(
        &site.sweep().ends_with(1).stderr,
        &["Slurm refuses", "invalid partition specified: nowhere"],
    );
    site.configure("setup = ['echo no such module', 'false']");
    assert_has(
        &site.sweep().ends_with(1).stderr,
        &["its batch script failed", "no such module"],
    );
    assert_has(&site.run("logs", 0).stdout, &["no such module"]);
    site.configure("");
    site.sweep().ends_with(0);
    assert_eq!(site.started(), [1, 2]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_silent_controller_causes_no_second_submission() {
    let site = Site::new(Project::new(2, "gate go"), "");
    let silence = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1";
    site.wrap(
        "sbatch",
        &format!("echo sbatch >> events; real \"$@\" > /dev/null; {silence}"),
    );
    site.wrap(
        "squeue",
        &format!("[ -e back ] || {{ echo squeue >> events; {silence}; }}; real \"$@\""),
    );
    let sweep = site.sweep();
    site.await_events("squeue", 3);
    site.open_gate("back");
    site.await_status("2 running");
    site.open_gate("go");
    assert_has(&sweep.ends_with(0).stderr, &["Slurm does not answer"]);
    assert_eq!(
        (site.events("sbatch").len(), site.started()),
        (1, vec![1, 2])
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_lost_submission_is_repeated_and_does_nothing_if_it_turns_up() {
    let site = Site::new(Project::new(1, "gate never"), "");
    // The first submission gets another name, so that orch cannot find it in the queue.
    let lose = r#"real "$@" --hold --job-name=late > late; echo 'Connection reset' >&2; exit 1"#;
    site.wrap(
        "sbatch",
        &format!("[ -e late ] || {{ {lose}; }}; real \"$@\""),
    );
    let sweep = site.sweep();
    sweep.await_text("its submission is not confirmed");
    age_submission(&site);
    site.await_events("start", 1);
    site.orch("cancel").ends_with(0);
    assert_has(&sweep.ends_with(130).stderr, &["never arrived"]);

    site.slurm(&format!("scontrol release {}", site.read("late")));
    eventually("the late task has ended", || site.alive().is_empty());
    assert_has(
        &site.read(&format!(".orch/jobs/{}/slurm.log", site.job(1))),
        &["no longer meant for"],
    );
    assert_eq!(site.started(), [1]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_limit_on_submissions_is_waited_out_with_smaller_arrays() {
    let site = Site::new(Project::new(3, ""), "");
    let limit = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1";
    site.wrap(
        "sbatch",
        &format!("case $* in *--array=0-2*) {limit};; esac; real \"$@\""),
    );
    assert_has(
        &site.sweep().ends_with(0).stderr,
        &["no more jobs for now", "submitted 2 jobs"],
    );
    assert_eq!(site.started(), [1, 2, 3]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn lack_of_memory_and_a_failed_node_are_reported_as_such() {
    // The first job is killed as the kernel would kill it, and the second loses its runner.
    let project = Project::new(2, "[ $seed = 1 ] && kill -9 $$; kill -9 $PPID; gate never");
    let site = Site::new(project, "");
    site.wrap(
        "squeue",
        "real \"$@\" | sed 's/_0|FAILED/_0|OUT_OF_MEMORY/; s/_1|FAILED/_1|NODE_FAIL/'",
    );
    site.sweep().ends_with(1);
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["seed=1: out of memory", "seed=2: its node failed"],
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_trial_runs_again_after_its_node_failed_and_loses_after_scancel() {
    let script = r#"x=$(tr -cd 0-9 < "$ORCH_PARAMS" | tail -c 1)
        [ $x = 2 ] && mkdir once && { kill -9 $PPID; gate never; }
        [ $x = 3 ] && { note waiting; gate never; }
        metric acc $x"#;
    let select = "[[select]]\nsearch.x = [1, 2, 3]\nmetric = 'acc'";
    let site = Site::new(Project::with(1, select, script), "");
    site.wrap("squeue", "real \"$@\" | sed 's/_1|FAILED/_1|NODE_FAIL/'");
    let sweep = site.sweep();
    site.await_events("waiting", 1);
    let task = site
        .tasks("RUNNING")
        .into_iter()
        .find(|task| task.ends_with("_2"));
    site.slurm(&format!("scancel {}", task.unwrap()));
    assert_has(&sweep.ends_with(1).stdout, &["chose x=2"]);
    assert_eq!(site.started().len(), 4);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn at_the_time_limit_a_job_continues_only_if_it_has_saved() {
    let script = r#"[ -e "$ORCH_CHECKPOINTS/state" ] && exit
        trap '[ $seed = 2 ] || touch "$ORCH_CHECKPOINTS/state"; exit 0' TERM; note ready; gate never"#;
    let site = Site::new(Project::new(2, script), "time = 60");
    let sweep = site.sweep();
    site.await_events("ready", 2);
    for task in site.alive() {
        // This is the warning that Slurm would send, 58 minutes from now.
        site.slurm(&format!("scancel --batch --signal=TERM {task}"));
    }
    let output = sweep.ends_with(1).stderr;
    assert_has(
        &output,
        &[
            "seed=1 goes back to the queue: it reached its time limit",
            "without saving",
        ],
    );
    assert_eq!(site.started(), [1, 1, 2]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_second_host_says_who_has_the_store() {
    let site = Site::new(Project::new(1, "gate go"), "");
    let sweep = site.sweep();
    site.await_events("start", 1);
    sweep.kill();
    // To another host, a living coordinator is a lease with no lock.
    let mut live = fs::read_dir(site.path(".orch/live"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let path = live
        .find(|path| path.extension().is_some_and(|end| end == "lease"))
        .unwrap();
    let mut lease: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    lease["host"] = "login2".into();
    fs::write(&path, lease.to_string()).unwrap();
    for command in ["sweep r.toml --on slurm", "cancel", "gc"] {
        assert_has(
            &site.orch(command).ends_with(2).stderr,
            &["in use by", "on login2"],
        );
    }
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["1 running", "on login2"],
    );

    lease["at"] = 0.into();
    fs::write(&path, lease.to_string()).unwrap();
    site.open_gate("go");
    site.sweep().ends_with(0);
    eventually("its task has ended", || site.alive().is_empty());
    assert_eq!(site.started(), [1]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_request_that_arrives_twice_runs_once_though_no_lock_holds() {
    let site = Site::new(Project::new(1, "gate go"), "");
    site.disable_locks_on_the_node();
    site.wrap(
        "sbatch",
        r#"cat > script; real "$@" --hold < script > duplicate; real "$@" < script"#,
    );
    let sweep = site.sweep();
    site.await_events("start", 1);
    site.slurm(&format!("scontrol release {}", site.read("duplicate")));
    eventually("the duplicate has acted", || {
        site.tasks("F").len() + site.started().len() == 2
    });
    assert_eq!(site.started(), [1]);
    // The duplicate task's failure must not count as the job's.
    site.slurm(&format!("scancel {}", site.alive()[0]));
    assert_has(&sweep.ends_with(1).stderr, &["stopped", "1 pending"]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn an_adopted_retry_that_never_arrived_does_not_report_the_old_failure() {
    let site = Site::new(Project::new(1, "[ -e mended ]"), "");
    site.run("sweep r.toml", 1);
    site.open_gate("mended");
    site.wrap("sbatch", "echo 'Connection reset' >&2; exit 1");
    let sweep = site.sweep();
    sweep.await_text("Slurm does not answer");
    sweep.kill();
    site.wrap("sbatch", r#"real "$@""#);
    let sweep = site.sweep();
    sweep.await_text("its submission is not confirmed");
    age_submission(&site);
    assert_has(&sweep.ends_with(0).stderr, &["never arrived"]);
    assert_eq!(site.started(), [1, 1]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn an_exit_with_0_just_before_a_signal_is_no_success() {
    let script =
        r#"[ -e go ] && exit; touch "$ORCH_CHECKPOINTS/state"; note ready $PPID $$; gate go"#;
    let site = Site::new(Project::new(1, script), "");
    let sweep = site.sweep();
    site.await_events("ready", 1);
    let noted = site.events("ready").remove(0);
    let (runner, job) = noted.split_once(' ').unwrap();
    let runner = Pid::from_raw(runner.parse().unwrap());
    kill(runner, Signal::SIGSTOP).unwrap();
    site.open_gate("go");
    eventually("the program has exited", || {
        site.processes()
            .iter()
            .all(|(pid, _)| pid.to_string() != job)
    });
    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
        kill(runner, signal).unwrap();
    }
    sweep.ends_with(0);
    assert_eq!(site.started(), [1, 1]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_program_in_a_shell_has_time_to_save_when_it_is_requeued() {
    // The shell dies of Slurm's signal at once, and its program saves only after that.
    let project = Project::new(
        1,
        r#"[ -e "$ORCH_CHECKPOINTS/state" ] && exit; sh inner.sh; exit 1"#,
    );
    let save = r#"sleep 2; touch "$ORCH_CHECKPOINTS/state"; exit"#;
    let inner = format!(
        "trap '{save}' TERM; echo ready >> events; while [ -e job.sh ]; do sleep 0.1; done"
    );
    project.write("inner.sh", &inner);
    let site = Site::new(project, "");
    let sweep = site.sweep();
    site.await_events("ready", 1);
    site.slurm(&format!("scontrol requeue {}", site.alive()[0]));
    sweep.ends_with(0);
    assert_eq!(
        (site.started(), site.events("ready").len()),
        (vec![1, 1], 1)
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn neither_a_variable_nor_a_flag_can_hide_a_task() {
    let site = Site::new(Project::new(1, "gate go"), "flags = ['--job=mine']");
    assert_has(
        &site.sweep().ends_with(2).stderr,
        &["cannot work with `--job`"],
    );
    site.configure("");
    let mut command = site.on_cluster(site.command("sweep r.toml --on slurm --devices cpu"));
    let sweep = site.spawn(command.envs([
        ("SBATCH_WAIT", "1"),
        ("SBATCH_ARRAY_INX", "1-2"),
        ("SBATCH_CLUSTERS", "elsewhere"),
        ("SBATCH_JOB_NAME", "mine"),
        ("SQUEUE_PARTITION", "urgent"),
        ("SCANCEL_PARTITION", "urgent"),
        ("SLURM_ARRAY_TASK_ID", "3"),
    ]));
    sweep.await_text("submitted 1 job");
    site.await_events("start", 1);
    assert_eq!(site.tasks("all").len(), 1);
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    assert!(site.alive().is_empty());
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn the_doctor_asks_the_cluster_and_submits_nothing() {
    let site = Site::new(Project::new(1, ""), "partition = 'nowhere'");
    site.write("home/.config/orch/config.toml", "on = 'slurm'");
    let findings = |status| site.orch("doctor r.toml").ends_with(status).stdout;
    assert_has(&findings(1), &["invalid partition specified: nowhere"]);
    site.configure("gpu_type = 'other'");
    assert_has(&findings(1), &["Slurm refuses"]);
    site.configure("gpu_type = 'fake'");
    assert_has(
        &findings(0),
        &["would take a job; it has GPUs, and arrays of up to 4"],
    );
    assert!(site.tasks("all").is_empty());
}
