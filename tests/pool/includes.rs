//! Commands that name a part of a sweep: a recipe that another recipe includes.

use crate::project::{Project, assert_has};

/// `all.toml` includes `r.toml`, with the seed 1, and `s.toml`, with the seed 2.
fn project(script: &str) -> Project {
    let project = Project::new(1, script);
    project.write("s.toml", &project.read("r.toml").replace("[1]", "[2]"));
    project.write("all.toml", "include = ['r.toml', 's.toml']");
    project
}

#[test]
fn status_and_cancel_accept_the_name_of_a_part() {
    let project = project("gate go");
    let sweep = project.start("sweep all.toml --jobs 2");
    project.await_events("start", 2);
    let status = |name: &str| project.run(&format!("status {name}"), 0).stdout;
    assert_has(&status(""), &["sweep all", "2 jobs: 2 running"]);
    assert_has(&status("r"), &["sweep r", "): running", "1 job: 1 running"]);
    assert_has(&project.run("cancel r", 2).stderr, &["as part of a sweep"]);

    sweep.kill();
    assert_has(&project.run("gc --forget all --yes", 2).stderr, &["still"]);
    assert_has(&project.run("cancel r", 0).stderr, &["is cancelled"]);
    assert_has(&status("r"), &["): stopped"]);
    assert_has(&status("s"), &["): finishing"]);
    project.run("cancel all", 0);
    assert_has(&status("all"), &["2 jobs: 2 pending"]);
}

#[test]
fn retrying_a_part_leaves_the_others_alone() {
    let project = project("[ $seed = 3 ] && gate go; [ -e fixed ]");
    project.write("s.toml", &project.read("s.toml").replace("[2]", "[2, 3]"));
    let sweep = project.start("sweep all.toml --jobs 3");
    sweep.await_text("seed=1: exit status 1");
    sweep.await_text("seed=2: exit status 1");
    project.open_gate("fixed");
    project.run("retry r", 0);
    project.await_status("1 done");
    project.open_gate("go");
    sweep.ends_with(1);
    assert_eq!(project.started(), [1, 1, 2, 3]);
}

#[test]
fn a_part_keeps_its_results_until_the_whole_is_forgotten() {
    let project = project("metric acc $seed");
    project.run("sweep all.toml", 0);
    project.run("gc --forget r --yes", 0);
    assert_eq!(project.json("status all")["counts"]["done"], 2);
    project.run("gc --forget all --yes", 0);
    assert_has(&project.run("status", 2).stderr, &["holds no sweep"]);
    assert_eq!(project.path(".orch/jobs").read_dir().unwrap().count(), 0);
}
