//! `select` on a user's program.

use serde_json::{Value, json};

use crate::project::{Project, assert_has};

/// The score is x + y, except that x = 3 fails while `broken` exists and x = 4 diverges. A job
/// waits while there is a file `hold-<x><y><seed>`.
const SCRIPT: &str = r#"
note ran "$2$3$1"
while [ -e "hold-$2$3$1" ] && [ -e job.sh ]; do sleep 0.03; done
[ "$2" = 3 ] && [ -e broken ] && exit 1
if [ "$2" = 4 ]; then metric score NaN; else metric score $(($2 + $3)); fi
"#;

const RECIPE: &str = r#"
command = { run = ["sh", "job.sh", "{{seed}}", "{{x}}", "{{y}}"], inputs = ["job.sh"] }
params = { y = 0 }
matrix = { seed = [1, 2] }
select = [
    { search = { x = [4, 2, 3] }, seeds = [1], metric = "score" },
    { search = { y = [0, 5] }, seeds = [1], metric = "score" },
]
"#;

fn project() -> Project {
    let project = Project::new(1, SCRIPT);
    project.write("search.toml", RECIPE);
    project
}

/// The `<x><y><seed>` of every job that has started, sorted.
fn ran(project: &Project) -> Vec<String> {
    let mut ran = project.events("ran");
    ran.sort();
    ran
}

/// The first cell's `x` and `y`, and its numbers of finished and expected runs.
fn winner(project: &Project) -> Value {
    let cell = &project.json("results")[0];
    json!([
        cell["params"]["x"],
        cell["params"]["y"],
        cell["n"],
        cell["expected"]
    ])
}

#[test]
fn a_killed_search_goes_on_without_its_recipe_and_repeats_nothing() {
    let project = project();
    let plan = project.json("sweep search.toml --dry-run");
    assert_eq!(
        json!([
            plan["runs"],
            plan["jobs"]["command"]["total"],
            plan["pending"]
        ]),
        json!([2, 3, 2])
    );
    let mut command = "sweep search.toml";
    // In each round, the last job ends while no coordinator lives.
    for (held, started) in [("301", 3), ("351", 4), ("352", 5)] {
        project.write(&format!("hold-{held}"), "");
        let sweep = project.start(&format!("{command} --jobs 3"));
        project.await_events("ran", started);
        sweep.kill();
        std::fs::remove_file(project.path(&format!("hold-{held}"))).unwrap();
        project.await_status(&format!("{started} done"));
        if started < 5 {
            assert_eq!(winner(&project), json!([null, null, 0, 2]));
            project.await_status("stopped");
        }
        project.write("search.toml", "gone");
        command = "resume";
    }
    let table = project.run("resume", 0).stdout;
    assert_has(
        &table,
        &[
            "round 1: chose x=3",
            "1 without a score",
            "round 2: chose y=5",
        ],
    );
    assert_has(&project.run("status", 0).stdout, &["done", "chose y=5"]);
    assert_eq!(winner(&project), json!([3, 5, 2, 2]));
    assert_eq!(ran(&project), ["201", "301", "351", "352", "401"]);
    assert_eq!(
        project.json("status")["sweeps"].as_array().unwrap().len(),
        1
    );
}

#[test]
fn a_failed_candidate_loses_until_it_succeeds() {
    let project = project();
    project.write("broken", "");
    assert_has(
        &project.run("sweep search.toml", 1).stdout,
        &["chose x=2", "2 without a score"],
    );
    assert_eq!(winner(&project), json!([2, 5, 2, 2]));
    assert_eq!(ran(&project), ["201", "251", "252", "301", "401"]);
    std::fs::remove_file(project.path("broken")).unwrap();
    project.run("sweep search.toml", 0);
    assert_eq!(winner(&project), json!([3, 5, 2, 2]));
}

#[test]
fn a_search_without_a_score_fails_and_says_why() {
    let project = project();
    project.write("search.toml", &RECIPE.replace(r#""score""#, r#""scor""#));
    for _ in 0..2 {
        let sweep = project.run("sweep search.toml", 1);
        assert_has(
            &sweep.stdout,
            &["none of the 3 candidates has a finite `scor`"],
        );
        assert_has(&sweep.stderr, &["did you mean `score`?"]);
    }
    assert_eq!(project.json("status")["state"], "failed");
    assert_eq!(ran(&project).len(), 3);
}

#[test]
fn a_gpu_that_was_removed_stays_out_in_later_rounds() {
    let project = project().gpus(2);
    for held in ["201", "301", "401"] {
        project.write(&format!("hold-{held}"), "");
    }
    project.write("search.toml", &RECIPE.replace("[0, 5]", "[0, 5, 6, 7]"));
    let sweep = project.start("sweep search.toml");
    project.await_events("ran", 2);
    project.run("devices remove 0", 0);
    for held in ["201", "301", "401"] {
        std::fs::remove_file(project.path(&format!("hold-{held}"))).unwrap();
    }
    sweep.ends_with(0);
    let later = &project.events("start")[2..];
    assert!(
        later.len() == 5 && later.iter().all(|line| line.ends_with(" 1")),
        "{later:?}"
    );
}
