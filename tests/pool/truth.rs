//! Failures are told as they are, and results say what they were computed from.

use serde_json::json;

use crate::project::{ORCH, Project, assert_has, fixture};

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
fn the_rest_carry_on_and_running_again_tries_the_failed_job_again() {
    let script = "if [ $seed = 2 ] && [ ! -e mended ]; then metric stale 1; seq 1000; echo bad shape >&2; exit 7; fi; metric x $seed";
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
    project.write("mended", "");
    let cells = project.json("sweep r.toml");
    assert_eq!(
        (project.started(), &cells[0]["n"]),
        (vec![1, 2, 2, 3], &json!(3))
    );
    assert!(cells[0]["metrics"].get("stale").is_none());
}

#[test]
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
fn each_way_of_failing_is_named() {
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
fn editing_the_recipe_changes_nothing_in_a_sweep() {
    let project = Project::new(3, "gate go; [ $seed != 3 ] || test -e mended");
    let sweep = project.start("sweep r.toml --jobs 1");
    project.await_events("start", 1);
    project.write("r.toml", "not TOML");
    project.open_gate("go");
    sweep.ends_with(1);
    project.write("mended", "");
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
    let (job, commit) = (project.job(1), git("rev-parse HEAD"));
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
