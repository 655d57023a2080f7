//! Failed jobs: how each cause is reported, and what happens to the other jobs.

use serde_json::json;

use crate::params::project_with_x;
use crate::project::{ORCH, Project, assert_has, fixture};

#[test]
fn other_jobs_continue_and_the_next_sweep_retries_the_failed_job() {
    let script = "if [ $seed = 2 ] && [ ! -e fixed ]; then metric stale 1; seq 1000; echo bad shape >&2; exit 7; fi; metric x $seed";
    let project = Project::new(3, script);
    project.run("sweep r.toml", 1);
    let status = project.run("status", 0).stdout;
    assert_has(
        &status,
        &[
            "2 done, 1 failed",
            "seed=2: exit status 7",
            "1000\n    bad shape",
        ],
    );
    assert!(project.run("logs", 0).stdout.starts_with("1\n2\n"));
    project.write("fixed", "");
    let cells = project.json("sweep r.toml");
    assert_eq!(
        (project.started(), &cells[0]["n"]),
        (vec![1, 2, 2, 3], &json!(3))
    );
    assert!(cells[0]["metrics"].get("stale").is_none());
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn a_failed_jobs_dependants_are_blocked() {
    let project = Project::empty();
    // The prepared corpus is larger than a file may be.
    let limit =
        r#"trap '' XFSZ; ulimit -f 64; exec "$0" sweep --set seed=42 --only LLM-Fusion "$1""#;
    let mut sweep = project.program("sh");
    sweep.args(["-c", limit, ORCH]);
    let output = project
        .spawn(sweep.arg(fixture("../../recipes/demo.toml")))
        .ends_with(1);
    assert_has(&output.stdout, &["0/1 (1 failed)"]);
    assert_has(
        &project.run("status", 0).stdout,
        &[
            "1 failed, 2 blocked",
            "prepare: exit status 1\n    error:",
            "train LLM-Fusion",
        ],
    );
}

#[test]
fn each_cause_of_failure_is_reported() {
    for (more, script, cause, launches) in [
        (
            "[resources]\ntimeout = \"1s\"",
            "trap 'exit 0' TERM; gate never",
            "timed out after 1s",
            1,
        ),
        (
            "[resources]\nretries = 2",
            "kill -9 $$",
            "killed by signal 9",
            3,
        ),
        (
            "",
            r#"metric x 1; printf '{"x": 0.' >> "$ORCH_METRICS""#,
            "line 2 is not one JSON object",
            1,
        ),
    ] {
        let project = Project::with(1, more, script);
        assert_has(&project.run("sweep r.toml", 1).stderr, &[cause]);
        assert_eq!(project.started().len(), launches, "{cause}");
    }
    let project = Project::new(1, "");
    project.write(
        "r.toml",
        &project.read("r.toml").replace("\"sh\"", "\"./absent\""),
    );
    assert_has(
        &project.run("sweep r.toml", 1).stderr,
        &["cannot start `./absent`"],
    );
}

#[test]
fn another_sweeps_timeout_does_not_fail_a_shared_job() {
    let script = "echo ran >> events; until [ -e go ] || [ ! -e job.sh ]; do sleep 0.03; done";
    let project = project_with_x("params.x = 1", script);
    project.write("hasty.toml", "extends = 'r.toml'\nresources.timeout = '3s'");
    let hasty = project.start("sweep hasty.toml");
    project.await_events("ran", 1);
    let patient = project.start("sweep r.toml");
    hasty.ends_with(1);
    project.open_gate("go");
    patient.ends_with(0);
}

#[test]
fn only_the_error_that_ended_the_program_can_be_out_of_memory() {
    let traceback = "Traceback (most recent call last):\n  File \"t.py\", line 1\n";
    let in_destructor = format!("Exception ignored in: <function __del__>\n{traceback}");
    let torch = "torch.OutOfMemoryError: CUDA out of memory.\n";
    for (log, is_memory) in [
        (
            format!("{traceback}{torch}{in_destructor}AttributeError: x\n"),
            true,
        ),
        (
            format!("{traceback}ValueError: x\n{in_destructor}{torch}"),
            false,
        ),
        (
            format!("{traceback}FileNotFoundError: 'out of memory.txt'\n"),
            false,
        ),
    ] {
        let project = project_with_x("params.x = 1", "cat log; exit 1");
        project.write("log", &log);
        let stderr = project.run("sweep r.toml", 1).stderr;
        assert_eq!(
            stderr.contains("out of memory (exit status 1)"),
            is_memory,
            "{stderr}"
        );
    }
}
