//! What the user gives reaches the program unchanged, or is named.

use serde_json::json;

use crate::project::{Project, assert_has};

/// `r.toml` runs `script` with the argument `{{x}}`. The script opens no file of its own accord.
fn project(more: &str, script: &str) -> Project {
    let project = Project::empty();
    let command = "command = { run = ['sh', 'job.sh', '{{x}}'], inputs = ['job.sh'] }";
    project.write("r.toml", &format!("{command}\n{more}"));
    project.write("job.sh", script);
    project
}

const REPORT_X: &str = r#"echo ran >> events; echo "{\"acc\": $1}" >> "$ORCH_METRICS""#;

#[test]
fn a_float_and_an_integer_stay_apart_from_the_program_to_the_table() {
    let script = format!(r#"echo "got $1 $(cat "$ORCH_PARAMS")" >> events; {REPORT_X}"#);
    let project = project("matrix.x = [1, 1.0, 2]", &script);
    let csv = project.run("sweep r.toml --jobs 1 --format csv", 0).stdout;
    assert_has(&csv, &["\nr,1,1,", "\nr,1.0,1,"]);
    let mut got = project.events("got");
    got.sort();
    assert_eq!(got, [r#"1 {"x":1}"#, r#"1.0 {"x":1.0}"#, r#"2 {"x":2}"#]);
    for flags in ["--where x=1", "--all --where x=1.0"] {
        let cells = project.json(&format!("results {flags}"));
        let values = cells
            .as_array()
            .unwrap()
            .iter()
            .map(|cell| cell["params"]["x"].to_string());
        assert_eq!(values.collect::<Vec<_>>(), ["1", "1.0"]);
    }
    let compared = project.json("results --against x=1.0");
    assert_eq!(compared[2]["metrics"]["acc"]["against"], "r x=1.0");
}

#[test]
fn a_key_that_never_reaches_the_program_fails_the_job_once() {
    let project = project(
        "params.x = 1\nmatrix.epochs = [10, 20]\nresources.retries = 2",
        REPORT_X,
    );
    assert_has(
        &project.run("sweep r.toml --dry-run", 0).stdout,
        &["no argument passes `epochs`"],
    );
    assert_has(
        &project.run("sweep r.toml", 1).stderr,
        &["`epochs` never reached the program"],
    );
    assert_eq!(project.events("ran").len(), 2);
    let typo = project.run("sweep r.toml --set epochs=10 --set xx=2", 1);
    assert_has(&typo.stderr, &["`xx` never reached the program"]);

    // One runner checks job after job, and a child process may be the reader.
    project.write("job.sh", r#"[ "$1" = 2 ] || sh -c 'cat "$ORCH_PARAMS"'"#);
    project.run("sweep r.toml --set x=[1,2,3] --jobs 1", 1);
    let cells = project.json("results --by x");
    assert_eq!(
        json!([cells[0]["n"], cells[1]["failed"], cells[2]["n"]]),
        json!([2, 2, 2])
    );
}

#[test]
fn a_key_without_effect_is_named_even_if_its_jobs_have_finished() {
    let project = project(
        "params = { x = 1, epochs = 10 }\nmatrix.seed = [1, 2]",
        REPORT_X,
    );
    let recipe = project.read("r.toml");
    for epochs in ["10", "20"] {
        project.write("r.toml", &recipe.replace("10", epochs));
        assert_has(
            &project.run("sweep r.toml", 0).stderr,
            &["warning: no argument passes `epochs`"],
        );
    }
    let both = project.run("sweep r.toml --set epochs=[10,20]", 0);
    assert_has(&both.stdout, &["do not depend on `epochs`"]);
}

#[test]
fn no_two_columns_have_one_name() {
    let more =
        "params.x = 1\nmatrix = { n = [100], failed = ['no'], acc_mean = [7], label = ['l'] }";
    let project = project(more, REPORT_X);
    assert_eq!(
        project.run("sweep r.toml --format csv", 0).stdout,
        "label,params.n,params.failed,params.acc_mean,params.label,n,expected,failed,acc_mean,acc_std,acc_n\n\
         r,100,no,7,l,1,1,0,1,,1\n"
    );
}

#[test]
fn a_store_works_again_once_its_damaged_format_file_is_deleted() {
    let project = project("params.x = 1", REPORT_X);
    project.run("sweep r.toml", 0);
    project.write(".orch/format.json", "");
    assert_has(&project.start("sweep r.toml").end().stderr, &["delete it"]);
    std::fs::remove_file(project.path(".orch/format.json")).unwrap();
    project.run("sweep r.toml", 0);
    assert_eq!(project.events("ran").len(), 1);
    assert_has(&project.read(".orch/format.json"), &["format"]);
}

#[test]
fn another_sweeps_timeout_does_not_fail_a_shared_job() {
    let script = "echo ran >> events; until [ -e go ] || [ ! -e job.sh ]; do sleep 0.03; done";
    let project = project("params.x = 1", script);
    project.write("hasty.toml", "extends = 'r.toml'\nresources.timeout = '3s'");
    let hasty = project.start("sweep hasty.toml");
    project.await_events("ran", 1);
    let patient = project.start("sweep r.toml");
    hasty.ends_with(1);
    project.open_gate("go");
    patient.ends_with(0);
}

/// A search over x = 1, 2 and 3, whose score is x, in a metric of this name.
fn search(metric: &str, more: &str, script: &str) -> Project {
    let select = format!("[[select]]\nsearch.x = [2, 1, 3]\nmetric = '{metric}'\n{more}");
    let report = REPORT_X.replace("acc", metric).replace("ran", "ended $1");
    project(
        &select,
        &format!("echo ran $1 >> events\n{script}\n{report}"),
    )
}

fn winner(project: &Project) -> serde_json::Value {
    project.json("results")[0]["params"]["x"].clone()
}

#[test]
fn a_search_and_its_table_agree_on_the_direction() {
    for (metric, more, best, heading) in [
        ("train_loss", "", 1, "train_loss ↓"),
        ("val_acc", "", 3, "val_acc ↑"),
        ("train_loss", "minimize = false", 3, "train_loss ↑"),
        ("energy", "minimize = true", 1, "energy ↓"),
    ] {
        let project = search(metric, more, "");
        let sweep = project.run("sweep r.toml --format md", 0);
        assert_has(&sweep.stdout, &[heading]);
        assert!(!sweep.stdout.contains("minimize"), "{}", sweep.stdout);
        assert_eq!(winner(&project), best, "{metric} {more}");
    }
    let unknown = search("energy", "", "").run("sweep r.toml", 0);
    for text in [unknown.stderr, unknown.stdout] {
        assert_has(&text, &["`energy` does not say which way is better"]);
    }
}

#[test]
fn a_search_on_a_kind_of_loss_takes_the_lowest_and_says_so() {
    for (metric, best, choice) in [
        ("loss_ce", 1, "takes the lowest"),
        ("val/nll_per_token", 1, "takes the lowest"),
        ("neg_loss", 3, "takes the highest"),
        ("error_reduction", 3, "takes the highest"),
        ("tokens_per_error", 3, "takes the highest"),
    ] {
        let project = search(metric, "", "");
        assert_has(&project.run("sweep r.toml", 0).stderr, &[choice]);
        assert_eq!(winner(&project), best, "{metric}");
    }
}

#[test]
fn a_changed_digit_in_a_stored_plan_is_noticed_and_mended_by_the_sweep() {
    let project = project("matrix.x = [0.125, 0.5]", REPORT_X);
    let table = project.run("sweep r.toml", 0).stdout;
    let mut sweeps = std::fs::read_dir(project.path(".orch/sweeps")).unwrap();
    let plan = sweeps.next().unwrap().unwrap().path().join("plan.json");
    let changed = std::fs::read_to_string(&plan)
        .unwrap()
        .replace("0.125", "0.135");
    std::fs::write(&plan, changed).unwrap();
    let results = project.start("results").end();
    assert_has(&results.stderr, &["plan.json is damaged"]);
    assert_eq!(results.stdout, "");
    assert_eq!(project.run("sweep r.toml", 0).stdout, table);
    assert_eq!(project.run("results", 0).stdout, table);
    assert_eq!(project.events("ran").len(), 2);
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
        let project = project("params.x = 1", "cat log; exit 1");
        project.write("log", &log);
        let said = project.run("sweep r.toml", 1).stderr;
        assert_eq!(
            said.contains("out of memory (exit status 1)"),
            is_memory,
            "{said}"
        );
    }
}

#[test]
fn a_trial_that_is_killed_from_outside_runs_again_before_the_next_round() {
    for signal in ["KILL", "TERM"] {
        let kill = format!("[ $1 = 3 ] && mkdir once && kill -{signal} $$");
        let project = search(
            "acc",
            "[[select]]\nsearch.y = [1, 2]\nmetric = 'acc'",
            &format!(": < \"$ORCH_PARAMS\"; {kill}"),
        );
        project.run("sweep r.toml", 0);
        assert_eq!(winner(&project), 3);
        let mut ran = project.events("ran");
        ran.sort();
        assert_eq!(ran, ["1", "2", "3", "3", "3", "3"]);
    }
}

#[test]
fn a_trial_that_is_killed_every_time_loses() {
    let project = search("acc", "", "[ $1 = 3 ] && kill -KILL $$");
    project.run("sweep r.toml", 1);
    assert_eq!(winner(&project), 2);
    assert_eq!(project.events("ran 3").len(), 4);
}

#[test]
fn a_cancelled_trial_loses_until_it_is_run() {
    let wait = r#"[ $1 = 3 ] && echo "job $ORCH_JOB" >> events
                  until [ $1 != 3 ] || [ -e go ] || [ ! -e job.sh ]; do sleep 0.03; done"#;
    let project = search("acc", "", wait);
    let sweep = project.start("sweep r.toml --jobs 3");
    project.await_events("job", 1);
    project.run(&format!("cancel {}", project.events("job")[0]), 0);
    assert_has(&sweep.ends_with(1).stdout, &["chose x=2"]);
    project.open_gate("go");
    project.run("sweep r.toml", 0);
    assert_eq!(winner(&project), 3);
}
