//! Recipes and input files that change during a sweep, and the record of what a job has read.

use serde_json::json;

use crate::project::{Project, assert_has};

/// Makes `data.txt` a declared input.
fn with_data(project: Project) -> Project {
    project.write(
        "r.toml",
        &project
            .read("r.toml")
            .replace("[\"job.sh\"]", "[\"job.sh\", \"data.txt\"]"),
    );
    project.write("data.txt", "1");
    project
}

#[test]
fn editing_the_recipe_changes_nothing_in_a_sweep() {
    let project = Project::new(3, "gate go; [ $seed != 3 ] || test -e fixed");
    let sweep = project.start("sweep r.toml --jobs 1");
    project.await_events("start", 1);
    project.write("r.toml", "not TOML");
    project.open_gate("go");
    sweep.ends_with(1);
    project.write("fixed", "");
    assert_eq!(project.json("resume r.toml")[0]["n"], 3);
    assert_eq!(project.started(), [1, 2, 3, 3]);
}

#[test]
fn results_of_an_old_and_a_new_input_are_never_mixed() {
    let script = r#"[ $seed = 2 ] && [ ! -e edited ] && touch edited && echo 2 > data.txt; metric x $(cat data.txt)"#;
    let project = with_data(Project::new(3, script));
    assert_has(
        &project.run("sweep r.toml --jobs 1", 1).stderr,
        &["input changed", "data.txt"],
    );
    assert_eq!(
        (project.started(), project.values("x")),
        (vec![1, 2], json!({"1": 1.0}))
    );
    assert_has(
        &project.run("resume", 2).stderr,
        &["input changed", "data.txt"],
    );

    project.run("sweep r.toml", 0);
    assert_eq!(project.values("x"), json!({"1": 2.0, "2": 2.0, "3": 2.0}));
    project.write("data.txt", "1");
    project.run("sweep r.toml", 0);
    assert_eq!(project.values("x"), json!({"1": 1.0, "2": 1.0, "3": 1.0}));
    assert_eq!(project.started(), [1, 1, 2, 2, 2, 3, 3]);
}

#[test]
fn a_checkpoint_of_a_changed_input_is_not_continued_once_the_input_is_back() {
    let script = r#"
        state="$ORCH_CHECKPOINTS/state"
        [ -e edited ] || { touch edited; echo 2 > data.txt; cp data.txt "$state"; gate never; }
        [ -e "$state" ] || cp data.txt "$state"; metric x $(cat "$state")"#;
    let project = with_data(Project::new(1, script));
    assert_has(&project.run("sweep r.toml", 1).stderr, &["input changed"]);
    project.write("data.txt", "1");
    project.run("resume", 0);
    assert_eq!(project.values("x"), json!({"1": 1.0}));
}

#[test]
fn saving_an_input_unchanged_fails_nothing() {
    let project = with_data(Project::new(
        2,
        "cp data.txt copy.$seed; mv copy.$seed data.txt",
    ));
    assert_eq!(project.json("sweep r.toml")[0]["n"], 2);
}

#[test]
fn show_gives_a_jobs_provenance() {
    let project = with_data(Project::with(1, "[params]\nlr = 1e-4", "metric x 1")).gpus(1);
    let git = |arguments: &str| {
        project
            .spawn(project.program("git").args(arguments.split(' ')))
            .ends_with(0)
            .stdout
    };
    git("init");
    git("-c user.name=test -c user.email=test@example.invalid commit --allow-empty -m start");
    project.run("sweep r.toml", 0);
    let job = project.job(1);
    let commit = git("rev-parse HEAD");
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    // The start of the BLAKE3 hash of "1".
    let digest = "d63bd9a826af91c1fea371965a64e11e";
    let parts = [
        &*job,
        "0.0001",
        digest,
        env!("CARGO_PKG_VERSION"),
        commit.trim(),
        &host,
        "GPU-fake-0",
        "started",
        "ended",
    ];
    assert_has(
        &project.run(&format!("show {}", &job[..6]), 0).stdout,
        &parts,
    );
    let shown = project.json(&format!("show {job}"));
    assert_eq!(shown["params"], json!({"lr": 0.0001, "seed": 1}));
    assert_eq!(shown["attempts"][0]["cards"][0]["uuid"], "GPU-fake-0");
    assert_has(&project.run("show zzz", 2).stderr, &["no sweep or job"]);
}
