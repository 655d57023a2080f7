//! Searches: the direction of a metric, and trials that are killed or cancelled.

use crate::params::{REPORT_X, project_with_x};
use crate::project::{Project, assert_has};

/// A search over x = 1, 2 and 3. Each trial runs `script`, and then reports x as `metric`.
fn search(metric: &str, more: &str, script: &str) -> Project {
    let select = format!("[[select]]\nsearch.x = [2, 1, 3]\nmetric = '{metric}'\n{more}");
    let report = REPORT_X.replace("acc", metric).replace("ran", "ended $1");
    project_with_x(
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
