//! A resumed job inherits the right metrics and output from its earlier attempts.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::project::{Project, assert_has, eventually};

const RETRY: &str = "[resources]\nretries = 3";
/// Shell definitions: `row TEXT` appends a line to the metrics file, and `$attempt` is the number
/// of launches so far.
const HELPERS: &str = r#"row() { echo "$1" >> "$ORCH_METRICS"; }; attempt=$(grep -c start events)"#;

/// A project with one seed, whose script can use [`HELPERS`].
fn project(extra_recipe: &str, script: &str) -> Project {
    Project::with(1, extra_recipe, &format!("{HELPERS}\n{script}"))
}

fn edit_recipe(project: Project, from: &str, to: &str) -> Project {
    project.write("r.toml", &project.read("r.toml").replace(from, to));
    project
}

fn resumable(project: Project) -> Project {
    edit_recipe(project, "[command]", "[command]\nresumable = true")
}

/// The output folder of the finished job, as `orch show` reports it.
fn output_folder(project: &Project) -> PathBuf {
    let shown = project.json(&format!("show {}", project.job(1)));
    shown["output"].as_str().unwrap().into()
}

#[test]
fn the_best_model_survives_stops_kills_and_gc() {
    let script = r#"
        note out "$ORCH_OUT"
        if [ $attempt = 1 ]; then
            echo weights > "$ORCH_OUT/epoch-1"; ln -s "$ORCH_OUT/epoch-1" "$ORCH_OUT/best"
            touch "$ORCH_CHECKPOINTS/last"
        fi
        note ready; gate go; metric x 1"#;
    let project = project("", script);
    let sweep = project.start("sweep r.toml");
    project.await_events("ready", 1);
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    project.run("gc --yes", 0);

    let sweep = project.start("resume");
    project.await_events("ready", 2);
    project.kill_all("orch runner");
    project.await_events("ready", 3);
    project.open_gate("go");
    sweep.ends_with(0);
    project.run("gc --checkpoints --yes", 0);

    // A checkpoint may hold the best model's path, so every attempt must get the same one.
    let folders = project.events("out");
    assert_eq!(folders, vec![folders[0].clone(); 3]);
    let output_folder = output_folder(&project);
    assert!(output_folder.ends_with("attempt-3") && !output_folder.is_symlink());
    assert_eq!(fs::read(output_folder.join("best")).unwrap(), b"weights\n");
}

#[test]
fn only_checkpoints_or_resumable_make_an_attempt_continue() {
    let script = r#"
        metric found $(ls "$ORCH_OUT" | wc -l); metric inherited $(($(wc -l < "$ORCH_METRICS") - 1))
        touch "$ORCH_OUT/$attempt"; [ $attempt = 3 ]"#;
    for (project, found, inherited) in [
        (project(RETRY, script), 0.0, 0.0),
        (resumable(project(RETRY, script)), 2.0, 4.0),
    ] {
        project.run("sweep r.toml", 0);
        assert_eq!(project.values("found"), json!({"1": found}));
        assert_eq!(project.values("inherited"), json!({"1": inherited}));
    }
}

#[test]
fn declaring_a_command_resumable_keeps_its_unfinished_work() {
    let script = r#"[ -e "$ORCH_OUT/state" ] || { touch "$ORCH_OUT/state"; exit 1; }"#;
    let project = project("", script);
    project.run("sweep r.toml", 1);
    resumable(project).run("sweep r.toml", 0);
}

#[test]
fn a_kill_between_renaming_the_output_and_writing_the_result_loses_nothing() {
    let script = r#"
        [ $attempt = 1 ] && { echo weights > "$ORCH_OUT/best"; touch "$ORCH_CHECKPOINTS/last"; exit 1; }
        test -e "$ORCH_OUT/best""#;
    let project = project(RETRY, script);
    project.run("sweep r.toml", 0);
    let job = project.path(&format!(".orch/jobs/{}", project.job(1)));
    for written_later in ["result.json", "attempt-1", "attempt-2.checksums"] {
        fs::remove_file(job.join(written_later)).unwrap();
    }
    project.run("gc --yes", 0);
    project.run("sweep r.toml", 0);
    assert_eq!(fs::read(job.join("attempt-3/best")).unwrap(), b"weights\n");
}

#[test]
fn output_that_was_made_from_a_changed_input_is_not_inherited() {
    let script = r#"
        [ $attempt = 1 ] && { echo 2 > data.txt; cp data.txt "$ORCH_OUT/model"; gate never; }
        [ -e "$ORCH_OUT/model" ] || cp data.txt "$ORCH_OUT/model"; metric x $(cat "$ORCH_OUT/model")"#;
    let project = resumable(project("", script));
    let project = edit_recipe(project, r#"["job.sh"]"#, r#"["job.sh", "data.txt"]"#);
    project.write("data.txt", "1");
    assert_has(&project.run("sweep r.toml", 1).stderr, &["input changed"]);
    project.write("data.txt", "1");
    project.run("resume", 0);
    assert_eq!(project.values("x"), json!({"1": 1.0}));
}

#[test]
fn a_metric_of_a_step_that_was_rolled_back_is_not_a_result() {
    let script = r#"
        if [ $attempt = 1 ]; then
            row '{"epoch": 1, "val_acc": 0.6, "best": 0.6}'; touch "$ORCH_CHECKPOINTS/last"
            row '{"epoch": 2, "val_acc": 0.9, "best": 0.9}'; kill -9 $$
        fi
        row '{"epoch": 2, "val_acc": 0.5}'"#;
    let project = project(RETRY, script);
    project.run("sweep r.toml", 0);
    assert_eq!(project.values("best"), json!({"1": 0.6}));
    assert_eq!(project.values("val_acc"), json!({"1": 0.5}));
}

#[test]
fn a_bad_line_fails_every_attempt_until_it_is_corrected() {
    let script = r#"
        [ $attempt = 1 ] || exit 0
        row '{"epoch": 1, "acc": 0.5}'; row '{"epoch": 2, "acc": tensor(0.9)}'; touch "$ORCH_CHECKPOINTS/last""#;
    let project = project("", script);
    project.run("sweep r.toml", 1);
    assert_has(
        &project.run("sweep r.toml", 1).stderr,
        &["line 2 is not one JSON object", "attempt-2.metrics"],
    );
    let file = format!(".orch/jobs/{}/attempt-2.metrics", project.job(1));
    project.write(&file, &project.read(&file).replace("tensor(0.9)", "0.9"));
    project.run("sweep r.toml", 0);
    assert_eq!(project.values("acc"), json!({"1": 0.9}));
}

#[test]
fn killing_the_runner_while_it_copies_the_metrics_changes_no_result() {
    let script = r#"
        [ $attempt = 1 ] || { gate go; exit 0; }
        seq 200 | sed "s/.*/{\"step\": &, \"note\": \"$(printf %0100000d 0)\"}/" >> "$ORCH_METRICS"
        touch "$ORCH_CHECKPOINTS/last"; exit 1"#;
    let project = project("", script);
    project.run("sweep r.toml", 1);
    let record = project.path(&format!(".orch/jobs/{}/attempt-2.json", project.job(1)));
    let sweep = project.start("sweep r.toml");
    eventually("the second attempt begins", || record.exists());
    project.kill_all("orch runner");
    project.open_gate("go");
    sweep.ends_with(0);
    assert_eq!(project.values("step"), json!({"1": 200.0}));
}

#[test]
fn ranks_give_the_same_result_whichever_is_slower() {
    // The runner looks for ranks four times a second.
    let script = r#"
        rank() { WORLD_SIZE=2 sh -c 'sleep $1; echo "{\"epoch\": 0, \"acc\": $0}" >> "$ORCH_METRICS"' $1 $2; }
        rank 0.75 $((seed + 1)) & rank 0.25 $((4 - seed)) & wait"#;
    let project = Project::new(2, script);
    assert_has(
        &project.run("sweep r.toml --jobs 2", 0).stderr,
        &[
            "note: `acc`: the ranks report different values",
            "and 1 more",
        ],
    );
    assert_eq!(project.values("acc"), json!({"1": 0.5, "2": 0.5}));
}

#[test]
fn objects_whose_newlines_came_late_are_all_read() {
    let project = project("", r#"printf '{"a": 1}{"b": 2}\n\n' >> "$ORCH_METRICS""#);
    project.run("sweep r.toml", 0);
    assert_eq!(project.values("a"), json!({"1": 1.0}));
    assert_eq!(project.values("b"), json!({"1": 2.0}));
}

#[test]
fn a_non_numeric_value_is_named_in_a_note() {
    let project = project("", r#"row '{"loss": 1, "acc": "75%"}'"#);
    let note = "`acc`: reported as text or as a list";
    assert_has(&project.run("sweep r.toml", 0).stderr, &[note]);
    assert_has(&project.run("results", 0).stderr, &[note]);
    let shown = project.run(&format!("show {}", project.job(1)), 0);
    assert_has(&shown.stdout, &[note]);
}

#[test]
fn a_file_that_a_background_process_is_writing_is_finished_or_named() {
    let script = r#"
        { touch opened; for part in 1 2 3; do echo $part; sleep 0.1; done; } > "$ORCH_OUT/model" &
        { touch stuck; gate never; } > "$ORCH_OUT/monitor" &
        gate opened; gate stuck"#;
    let project = project("", script);
    assert_has(
        &project.run("sweep r.toml", 0).stderr,
        &["note: `monitor`: a background process"],
    );
    assert_eq!(
        fs::read(output_folder(&project).join("model")).unwrap(),
        b"1\n2\n3\n"
    );
    assert_eq!(project.processes(), []);
}
