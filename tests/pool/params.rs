//! Parameters reach the program unchanged, and orch reports those that do not reach it.

use serde_json::json;

use crate::project::{Project, assert_has};

/// A project whose `r.toml` runs `script` with the argument `{{x}}`, followed by the TOML `more`.
/// Unlike with [`Project::with`], the script does not open `ORCH_PARAMS`.
pub fn project_with_x(more: &str, script: &str) -> Project {
    let project = Project::empty();
    let command = "command = { run = ['sh', 'job.sh', '{{x}}'], inputs = ['job.sh'] }";
    project.write("r.toml", &format!("{command}\n{more}"));
    project.write("job.sh", script);
    project
}

/// A script that records the event `ran`, and reports its argument as the metric `acc`.
pub const REPORT_X: &str = r#"echo ran >> events; echo "{\"acc\": $1}" >> "$ORCH_METRICS""#;

#[test]
fn a_float_and_an_integer_stay_apart_from_the_program_to_the_table() {
    let script = format!(r#"echo "got $1 $(cat "$ORCH_PARAMS")" >> events; {REPORT_X}"#);
    let project = project_with_x("matrix.x = [1, 1.0, 2]", &script);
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
    let project = project_with_x(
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
fn an_unread_key_is_reported_even_if_its_jobs_have_finished() {
    let project = project_with_x(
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
    let project = project_with_x(more, REPORT_X);
    assert_eq!(
        project.run("sweep r.toml --format csv", 0).stdout,
        "label,params.n,params.failed,params.acc_mean,params.label,n,expected,failed,acc_mean,acc_std,acc_n\n\
         r,100,no,7,l,1,1,0,1,,1\n"
    );
}
