//! W&B, against a stand-in on loopback, with the official client as the judge.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::project::{
    Output, Project, Running, assert_has, eventually, read_tree, require_program,
};
use crate::wandb_server::{KEY, Run, Server};

pub const THREE_STEPS: &str =
    r#"for step in 1 2 3; do metric step "$step, \"loss\": $((seed * step))"; done"#;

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

#[track_caller]
pub fn run(project: &Project, server: &Server, arguments: &str) -> Output {
    start(project, server, arguments, &[]).ends_with(0)
}

pub fn column(run: &Run, name: &str) -> Value {
    run.history.iter().map(|row| row[name].clone()).collect()
}

#[test]
fn runs_are_grouped_by_all_but_the_seed_and_sent_only_when_asked() {
    let script = format!("{THREE_STEPS}; metric odd NaN; [ $seed = 1 ] || exit 3");
    let (project, server) = (Project::with(2, "lr = [0.5, 2]", &script), Server::start());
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
    let groups = Vec::from_iter(runs.iter().map(|run| &run.naming["group"]));
    assert!(groups[0] == groups[1] && groups[1] != groups[2] && groups[2] == groups[3]);
    assert_eq!(
        Vec::from_iter(runs.iter().filter_map(|run| run.exit_code)),
        [0, 3, 0, 3]
    );
    assert_eq!(
        (&runs[0].naming["name"], &runs[0].naming["entity"]),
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
    let (project, server) = (
        Project::with(1, "[wandb]\nproject = 'p'", script),
        Server::start(),
    );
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
fn trouble_fails_no_job_and_sync_catches_up() {
    let (project, server) = (Project::new(2, THREE_STEPS), Server::start());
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

    server.state().outages = [503; 9].into();
    assert_has(
        &run(&project, &server, "resume").stderr,
        &["answers 503", "Basic [key]", "orch wandb sync"],
    );
    assert!(server.runs().is_empty());

    server.state().outages = [429].into();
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
            !String::from_utf8_lossy(&bytes).contains(KEY),
            "{}",
            path.display()
        );
    }
}

#[test]
fn doctor_tries_the_key_from_netrc() {
    let (project, server) = (Project::new(1, ""), Server::start());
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
            "# W&B\nmachine {}\n  login user\n  password {KEY}\n",
            server.host()
        ),
    );
    assert_has(&doctor(0), &["accepts the key from", ".netrc, as user"]);
    project.write(
        "orch.toml",
        &format!("[wandb]\nproject = 'p'\napi_key = '{KEY}'"),
    );
    let refusal = start(&project, &server, "sweep r.toml", &[])
        .ends_with(2)
        .stderr;
    assert!(
        refusal.contains("api_key") && !refusal.contains(KEY),
        "{refusal}"
    );
}

#[test]
#[ignore = "needs wandb"]
fn the_official_client_delivers_from_our_files_what_we_upload() {
    require_program("wandb");
    // Enough rows for many blocks, and a parameter that is longer than two.
    let script = r#"
        seq 1500 | sed 's/.*/{"step": &, "train_time": 0.25, "val": {"é\\"acc": &e-7}}/' >> "$ORCH_METRICS"
        metric odd NaN; [ $seed = 1 ] || exit 3"#;
    let more = format!(
        "[params]\n'opt.lr' = 1e-4\nflag = true\nlong = '{}'",
        "é".repeat(40_000)
    );
    let (project, ours, theirs) = (
        Project::with(2, &more, script),
        Server::start(),
        Server::start(),
    );
    let sweep = start(
        &project,
        &theirs,
        "sweep r.toml --wandb p",
        &[("WANDB_MODE", "offline")],
    )
    .ends_with(1);
    assert_has(&sweep.stderr, &["2 offline runs written to wandb"]);
    assert_has(
        &run(&project, &theirs, "wandb export --out wandb").stderr,
        &["0 offline runs", "2 there before"],
    );
    assert_eq!(theirs.state().requests, 0);

    let folders = Vec::from_iter(
        fs::read_dir(project.path("wandb"))
            .unwrap()
            .map(|entry| entry.unwrap().path()),
    );
    for (_, file) in read_tree(&project.path("wandb")) {
        // An empty field 20, `final`, without which older releases lose the exit code.
        assert!(file.ends_with(b"\xa2\x01\x00"));
    }
    let mut official = project.program("wandb");
    project
        .spawn(theirs.direct(official.arg("sync").args(&folders)))
        .ends_with(0);
    for folder in &folders {
        assert!(
            read_tree(folder)
                .iter()
                .any(|(path, _)| path.extension().unwrap() == "synced")
        );
    }
    run(&project, &ours, "wandb sync");
    let (sent, synced) = (ours.runs(), theirs.runs());
    assert_eq!(
        (sent.len(), sent[1].history.len(), sent[1].exit_code),
        (2, 1501, Some(3))
    );
    assert_eq!(sent, synced);

    run(&project, &theirs, "wandb sync");
    assert_eq!(theirs.runs(), synced);
}

#[test]
fn trials_are_sent_apart_from_the_winners_runs() {
    let select = "[[select]]\nsearch = { x = [1, 2] }\nseeds = [1]\nmetric = 'loss'";
    let (project, server) = (Project::with(2, select, THREE_STEPS), Server::start());
    project.write("all.toml", "include = ['r.toml']");
    run(&project, &server, "sweep all.toml --wandb p");
    let runs = server.runs();
    let names = Vec::from_iter(runs.iter().filter_map(|run| run.naming["name"].as_str()));
    assert_eq!(names[..2], ["r (trial) x=1 seed=1", "r (trial) x=2 seed=1"]);
    assert_eq!(runs.len(), 4);
    assert_eq!(runs[2].naming["group"], runs[3].naming["group"]);
}
