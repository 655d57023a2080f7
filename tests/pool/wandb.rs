//! Uploads to a mock W&B server on loopback, and offline files that the official client must
//! accept.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::project::{
    Output, Project, Running, assert_has, eventually, read_tree, require_program,
};
use crate::wandb_server::{API_KEY, Run, Server};

/// A job script that reports three rows, whose `loss` is the seed times the step.
pub const THREE_STEPS: &str =
    r#"for step in 1 2 3; do metric step "$step, \"loss\": $((seed * step))"; done"#;

/// Starts `orch` with the mock server as its W&B server, and with extra environment variables.
pub fn start(
    project: &Project,
    server: &Server,
    arguments: &str,
    variables: &[(&str, &str)],
) -> Running {
    project.spawn(
        server
            .direct(&mut project.command(arguments))
            .envs(variables.iter().copied()),
    )
}

/// Runs `orch` against the mock server, and asserts that it succeeds.
#[track_caller]
pub fn run(project: &Project, server: &Server, arguments: &str) -> Output {
    start(project, server, arguments, &[]).ends_with(0)
}

/// One metric's values in a run's history, as a JSON array.
pub fn column(run: &Run, name: &str) -> Value {
    run.history.iter().map(|row| row[name].clone()).collect()
}

#[test]
fn runs_are_grouped_by_all_but_the_seed_and_sent_only_when_asked() {
    let script = format!("{THREE_STEPS}; metric odd NaN; [ $seed = 1 ] || exit 3");
    let project = Project::with(2, "lr = [0.5, 2]", &script);
    let server = Server::start();
    start(&project, &server, "sweep r.toml", &[("WANDB_PROJECT", "p")]).ends_with(1);
    start(
        &project,
        &server,
        "sweep r.toml --wandb p",
        &[("WANDB_MODE", "disabled")],
    )
    .ends_with(1);
    assert_has(
        &start(&project, &server, "sweep r.toml --wandb a/b", &[])
            .ends_with(2)
            .stderr,
        &["WANDB_ENTITY"],
    );
    assert_eq!(server.state().requests, 0);

    let sweep = start(
        &project,
        &server,
        "sweep r.toml --wandb p",
        &[("WANDB_ENTITY", "team")],
    )
    .ends_with(1);
    assert_has(&sweep.stderr, &["4 runs sent to the project p"]);
    let runs = server.runs();
    let groups = Vec::from_iter(runs.iter().map(|run| &run.metadata["group"]));
    assert!(groups[0] == groups[1] && groups[1] != groups[2] && groups[2] == groups[3]);
    assert_eq!(
        Vec::from_iter(runs.iter().filter_map(|run| run.exit_code)),
        [0, 3, 0, 3]
    );
    assert_eq!(
        (&runs[0].metadata["name"], &runs[0].metadata["entity"]),
        (&json!("r lr=0.5 seed=1"), &json!("team"))
    );
    assert_eq!(
        runs[0].config,
        json!({"lr": {"value": 0.5}, "seed": {"value": 1}, "label": {"value": "r"}})
    );
    assert_eq!(column(&runs[1], "loss"), json!([2.0, 4.0, 6.0, null]));
    assert_eq!(
        (&runs[0].summary["loss"], &runs[0].summary["odd"]),
        (&json!(3.0), &json!("NaN"))
    );
}

#[test]
fn after_a_crash_there_is_one_run_with_each_step_once() {
    let script = r#"
        if [ -e "$ORCH_CHECKPOINTS/at" ]; then for step in 2 3 4 5; do metric step $step; done; gate end; exit; fi
        for step in 1 2 3; do metric step $step; done; touch "$ORCH_CHECKPOINTS/at"; note saved; gate never"#;
    let project = Project::with(1, "[wandb]\nproject = 'p'", script);
    let server = Server::start();
    let has_lines = |count| {
        server
            .runs()
            .first()
            .is_some_and(|run| run.history.len() == count)
    };
    let sweep = start(&project, &server, "sweep r.toml", &[]);
    project.await_events("saved", 1);
    eventually("the curve is live", || has_lines(3));
    sweep.kill();
    project.kill_all("");

    let sweep = start(&project, &server, "resume", &[]);
    eventually("the curve goes on", || has_lines(5));
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    assert!(server.runs()[0].preempted && server.runs()[0].exit_code.is_none());

    project.open_gate("end");
    run(&project, &server, "resume");
    let [only] = &server.runs()[..] else {
        panic!("not one run")
    };
    assert_eq!(column(only, "step"), json!([1.0, 2.0, 3.0, 4.0, 5.0]));
    assert_eq!(column(only, "_step"), json!([0.0, 1.0, 2.0, 3.0, 4.0]));
    assert_eq!(only.exit_code, Some(0));
}

#[test]
fn server_errors_fail_no_job_and_sync_catches_up() {
    let project = Project::new(2, THREE_STEPS);
    let server = Server::start();
    let wrong = start(
        &project,
        &server,
        "sweep r.toml --wandb p",
        &[("WANDB_API_KEY", "wrong")],
    )
    .ends_with(0);
    assert_has(
        &wrong.stderr,
        &[
            "does not accept the key from WANDB_API_KEY",
            "orch wandb sync",
        ],
    );
    assert_has(&wrong.stdout, &["4.500 ± 2.121"]);
    start(
        &project,
        &server,
        "wandb sync",
        &[("WANDB_API_KEY", "wrong")],
    )
    .ends_with(1);

    server.state().forced_statuses = [503; 9].into();
    assert_has(
        &run(&project, &server, "resume").stderr,
        &["answers 503", "Basic [key]", "orch wandb sync"],
    );
    assert!(server.runs().is_empty());

    server.state().forced_statuses = [429].into();
    server.state().lost_replies = 1;
    assert_has(
        &run(&project, &server, "wandb sync").stderr,
        &["429", "trying again in 1.0s", "2 runs sent"],
    );
    let runs = server.runs();
    assert!(
        runs.iter()
            .all(|run| run.history.len() == 3 && run.exit_code == Some(0))
    );
    assert_has(
        &run(&project, &server, "wandb sync").stderr,
        &["0 runs sent"],
    );

    let (deleted, _) = server.state().runs.pop_first().unwrap();
    server.state().deleted.push(deleted.clone());
    assert_has(
        &run(&project, &server, "wandb sync").stderr,
        &["1 run sent"],
    );
    assert!(server.runs() == runs && !server.state().runs.contains_key(&deleted));

    run(&project, &server, "report --out r.html");
    for (path, bytes) in read_tree(&project.path("")) {
        assert!(
            !String::from_utf8_lossy(&bytes).contains(API_KEY),
            "{}",
            path.display()
        );
    }
}

#[test]
fn doctor_tries_the_key_from_netrc() {
    let project = Project::new(1, "");
    let server = Server::start();
    let doctor = |status| {
        start(&project, &server, "doctor", &[("WANDB_API_KEY", "")])
            .ends_with(status)
            .stdout
    };
    assert_has(&doctor(0), &["nothing is sent"]);
    project.write("orch.toml", "[wandb]\nproject = 'p'");
    project.write(
        "home/.netrc",
        "machine 127.0.0.1 login user password other\ndefault login a password b\n",
    );
    assert_has(&doctor(1), &["there is no key", "wandb login"]);
    assert_eq!(server.state().requests, 0);
    project.write(
        "home/.netrc",
        &format!(
            "# W&B\nmachine {}\n  login user\n  password {API_KEY}\n",
            server.host()
        ),
    );
    assert_has(&doctor(0), &["accepts the key from", ".netrc, as user"]);
    project.write(
        "orch.toml",
        &format!("[wandb]\nproject = 'p'\napi_key = '{API_KEY}'"),
    );
    let error = start(&project, &server, "sweep r.toml", &[])
        .ends_with(2)
        .stderr;
    assert!(
        error.contains("api_key") && !error.contains(API_KEY),
        "{error}"
    );
}

#[test]
#[ignore = "needs wandb"]
fn the_official_client_delivers_from_our_files_what_we_upload() {
    require_program("wandb");
    // Enough rows to fill many blocks of the offline file, and a parameter longer than two blocks.
    let script = r#"
        seq 1500 | sed 's/.*/{"step": &, "train_time": 0.25, "val": {"é\\"acc": &e-7}}/' >> "$ORCH_METRICS"
        metric odd NaN; [ $seed = 1 ] || exit 3"#;
    let recipe = format!(
        "[params]\n'opt.lr' = 1e-4\nflag = true\nlong = '{}'",
        "é".repeat(40_000)
    );
    let project = Project::with(2, &recipe, script);
    let orch_server = Server::start();
    let official_server = Server::start();
    let sweep = start(
        &project,
        &official_server,
        "sweep r.toml --wandb p",
        &[("WANDB_MODE", "offline")],
    )
    .ends_with(1);
    assert_has(&sweep.stderr, &["2 offline runs written to wandb"]);
    assert_has(
        &run(&project, &official_server, "wandb export --out wandb").stderr,
        &["0 offline runs", "2 there before"],
    );
    assert_eq!(official_server.state().requests, 0);

    let folders = Vec::from_iter(
        fs::read_dir(project.path("wandb"))
            .unwrap()
            .map(|entry| entry.unwrap().path()),
    );
    for (_, file) in read_tree(&project.path("wandb")) {
        // The file ends with the empty field 20, `final`. Without it, older clients lose the exit
        // code.
        assert!(file.ends_with(b"\xa2\x01\x00"));
    }
    let mut official = project.program("wandb");
    project
        .spawn(official_server.direct(official.arg("sync").args(&folders)))
        .ends_with(0);
    for folder in &folders {
        assert!(
            read_tree(folder)
                .iter()
                .any(|(path, _)| path.extension().unwrap() == "synced")
        );
    }
    run(&project, &orch_server, "wandb sync");
    let sent = orch_server.runs();
    let synced = official_server.runs();
    assert_eq!(
        (sent.len(), sent[1].history.len(), sent[1].exit_code),
        (2, 1501, Some(3))
    );
    assert_eq!(sent, synced);

    run(&project, &official_server, "wandb sync");
    assert_eq!(official_server.runs(), synced);
}

#[test]
fn trials_are_sent_apart_from_the_winners_runs() {
    let select = "[[select]]\nsearch = { x = [1, 2] }\nseeds = [1]\nmetric = 'loss'";
    let project = Project::with(2, select, THREE_STEPS);
    let server = Server::start();
    project.write("all.toml", "include = ['r.toml']");
    run(&project, &server, "sweep all.toml --wandb p");
    let runs = server.runs();
    let names = Vec::from_iter(runs.iter().filter_map(|run| run.metadata["name"].as_str()));
    assert_eq!(names[..2], ["r (trial) x=1 seed=1", "r (trial) x=2 seed=1"]);
    assert_eq!(runs.len(), 4);
    assert_eq!(runs[2].metadata["group"], runs[3].metadata["group"]);
}
