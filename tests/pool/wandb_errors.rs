//! W&B uploads under rate limits and server errors, and after a rollback.

use serde_json::json;

use crate::project::{Project, assert_has};
use crate::wandb::{THREE_STEPS, column, run, start};
use crate::wandb_server::Server;

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_server_says() {
    let project = Project::new(1, THREE_STEPS);
    let server = Server::start();
    project.run("sweep r.toml", 0);
    server.state().headers = Some("RateLimit-Remaining: 7\r\nRateLimit-Reset: 2");
    server.state().forced_statuses = [429].into();
    assert_has(
        &run(&project, &server, "wandb sync --wandb p").stderr,
        &["trying again in 2.0s", "1 run sent"],
    );
}

#[test]
fn a_run_that_the_server_fails_on_holds_up_no_other() {
    for status in [409, 500] {
        let project = Project::new(3, THREE_STEPS);
        let server = Server::start();
        project.run("sweep r.toml", 0);
        server.state().broken_run = Some(("r seed=1".to_owned(), status));
        let sync = start(&project, &server, "wandb sync --wandb p", &[]).ends_with(1);
        assert_has(&sync.stderr, &[&format!("answers {status}")]);
        let codes = Vec::from_iter(server.runs().iter().map(|run| run.exit_code));
        assert_eq!(codes, [None, Some(0), Some(0)]);
    }
}

#[test]
fn a_conflict_in_creating_a_run_is_retried() {
    let project = Project::new(1, THREE_STEPS);
    let server = Server::start();
    server.state().forced_statuses = [409].into();
    run(&project, &server, "sweep r.toml --wandb p");
    assert_eq!(server.runs()[0].exit_code, Some(0));
}

#[test]
fn rows_of_an_attempt_that_was_rolled_back_leave_the_group() {
    let script = "[ -e mended ] || { metric loss 9; metric loss 9; exit 1; }
        for loss in 3 2 1; do metric loss $loss; done";
    let project = Project::new(1, script);
    let server = Server::start();
    start(&project, &server, "sweep r.toml --wandb p", &[]).ends_with(1);
    project.open_gate("mended");
    run(&project, &server, "resume");
    run(&project, &server, "wandb sync");
    let (old, new): (Vec<_>, Vec<_>) =
        (server.runs().into_iter()).partition(|run| run.metadata["group"] == "superseded");
    assert_eq!((old.len(), new.len()), (1, 1));
    assert_eq!(column(&new[0], "loss"), json!([3.0, 2.0, 1.0]));
    assert_eq!((old[0].exit_code, new[0].exit_code), (Some(1), Some(0)));
}
