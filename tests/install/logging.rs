//! Tests of `-v` and `ORCH_LOG`.

use crate::project::{Project, assert_has};

#[test]
fn without_a_filter_a_log_holds_only_the_output_of_its_job() {
    let project = Project::new(1, "echo hello");
    assert!(!project.run("sweep r.toml", 0).stderr.contains("DEBUG"));
    assert_eq!(project.run("logs", 0).stdout, "hello\n");
}

#[test]
fn a_runner_inherits_the_flag_and_logs_to_its_job() {
    let project = Project::new(1, "echo hello");
    project.run("sweep r.toml -v", 0);
    let span = format!("job{{id={}}}", &project.job(1)[..10]);
    assert_has(
        &project.run("logs", 0).stdout,
        &[
            "DEBUG",
            &span,
            "starting the job",
            "hello",
            "exit status: 0",
        ],
    );
}

#[test]
fn the_variable_selects_modules() {
    let log_with = |filter: &str| {
        let project = Project::new(1, "");
        let mut sweep = project.command("sweep r.toml");
        project.spawn(sweep.env("ORCH_LOG", filter)).ends_with(0);
        project.run("logs", 0).stdout
    };
    assert_has(&log_with("engine::runner=debug"), &["starting the job"]);
    assert!(!log_with("wandb=debug").contains("starting the job"));
}

#[test]
fn debug_events_do_not_hide_an_out_of_memory_error() {
    let project = Project::new(1, "echo 'CUDA out of memory'; exit 1");
    let output = project.run("sweep r.toml -v", 1);
    assert_has(&output.stderr, &["out of memory (exit status 1)"]);
}

#[test]
fn a_bad_filter_is_a_usage_error() {
    let project = Project::empty();
    let mut schema = project.command("schema");
    let output = project
        .spawn(schema.env("ORCH_LOG", "engine=loud"))
        .ends_with(2);
    assert_has(&output.stderr, &["ORCH_LOG", "engine=loud", "hint"]);
}
