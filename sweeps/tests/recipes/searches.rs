//! `[[select]]`: the rounds of a search, and the choice of winners.

use sweeps::{Plan, Run, Value};

use crate::{Project, plan, values};

const RECIPE: &str = r#"
matrix = { corpus = ["a", "b"], seed = [1, 2, 3] }
variant = [{ label = "Deep", model = "deep" }, { label = "Linear" }]
select = [
    { search = { lr = [1, 2, 3], depth = [4, 5] }, seeds = [1], metric = "score" },
    { search = { epochs = [10, 30] }, seeds = [1, 7], metric = "loss", minimize = true },
]
"#;

fn number(run: &Run, key: &str) -> f64 {
    run.params
        .get(key)
        .and_then(Value::as_f64)
        .unwrap_or_default()
}

fn decide(plan: &Plan, score: impl Fn(&Run, &str) -> Option<f64>) -> Plan {
    plan.decide::<()>(&mut |run, metric| Ok(score(run, metric)))
        .unwrap()
}

/// `score` favours high values on corpus `a` and low ones on `b`. `loss` falls with `epochs`.
fn toy_score(run: &Run, metric: &str) -> Option<f64> {
    let sign = if run.params["corpus"] == "a".into() {
        1.0
    } else {
        -1.0
    };
    Some(match metric {
        "score" => sign * (number(run, "lr") + number(run, "depth")),
        _ => -number(run, "epochs"),
    })
}

/// The winning values of each cell.
fn winners(plan: &Plan) -> Vec<String> {
    let mut winners = values(plan, &["corpus", "lr", "depth", "epochs"]);
    winners.dedup();
    winners
}

#[test]
fn only_the_first_round_has_jobs_until_it_has_ended() {
    let whole = plan(RECIPE, &[]);
    let first = decide(&whole, |_, _| None);
    // The linear row does not read `depth`.
    assert_eq!(
        (first.graph.jobs.len(), first.table.runs.len()),
        (2 * (6 + 3), 12)
    );
    assert!(
        first.table.runs.iter().all(|run| run.jobs.is_empty()) && first.search.rounds.is_empty()
    );
    assert!(first.search.pending["fit"] > 0);
    let all_but_one = decide(&whole, |run, metric| {
        toy_score(run, metric).filter(|_| number(run, "lr") != 2.0)
    });
    assert_eq!(all_but_one, first);
    assert_eq!(first.id(), whole.id());
}

#[test]
fn each_cell_has_its_own_winners_and_the_last_runs_on_all_seeds() {
    let done = decide(&plan(RECIPE, &[]), toy_score);
    assert_eq!(
        winners(&done),
        ["a 3 5 30", "b 1 4 30", "a 3 - 30", "b 1 - 30"]
    );
    assert_eq!(values(&done, &["seed"])[..3], ["1", "2", "3"]);
    // In each cell, one trial of round 2 and one final run reuse the job of an earlier winner.
    assert_eq!(
        (done.graph.jobs.len(), done.search.pending.len()),
        (18 + 4 * (3 + 2), 0)
    );
    assert_eq!(
        done.search.rounds[0].to_string(),
        "Deep corpus=a, round 1: chose depth=5 lr=3 (score 8, the highest of 6)"
    );
}

#[test]
fn the_first_candidate_wins_a_tie_and_a_score_that_is_not_finite_never_wins() {
    let whole = plan(RECIPE, &["corpus=a", "--only Deep"]);
    assert_eq!(winners(&decide(&whole, |_, _| Some(0.0))), ["a 1 4 10"]);
    for bad in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        let is_bad = |run: &Run| {
            number(run, "lr") == 3.0
                || (number(run, "seed"), number(run, "epochs")) == (7.0, 30.0)
                    && number(run, "lr") == 2.0
        };
        let done = decide(&whole, |run, metric| {
            if is_bad(run) {
                Some(bad)
            } else {
                toy_score(run, metric)
            }
        });
        assert_eq!(winners(&done), ["a 2 5 10"]);
    }
    let none = decide(&whole, |_, _| Some(f64::NAN));
    assert!(none.table.runs.iter().all(|run| run.jobs.is_empty()));
    assert!(
        none.search.rounds[0]
            .to_string()
            .contains("none of the 6 candidates")
    );
}

#[test]
fn a_variant_a_rule_and_a_set_each_win_over_the_search() {
    let recipe = RECIPE.replace(r#""Linear""#, r#""Linear", lr = 9"#)
        + "when = [{ match = { corpus = 'b', epochs = 30 }, set = { epochs = 15 } }]";
    let done = decide(&plan(&recipe, &["depth=8"]), toy_score);
    assert_eq!(
        winners(&done),
        ["a 3 8 30", "b 1 8 15", "a 9 - 30", "b 9 - 15"]
    );
    assert_eq!(done.search.rounds.len(), 6);
}

#[test]
fn the_metric_and_direction_are_part_of_the_plans_id() {
    let project = Project::new();
    let id = |recipe: &str| project.plan(recipe, &[]).unwrap().id();
    assert_eq!(id(RECIPE), id(RECIPE));
    assert_ne!(id(RECIPE), id(&RECIPE.replace("true", "false")));
    assert_ne!(id(RECIPE), id(&RECIPE.replace("loss", "error")));
}

#[test]
fn a_child_replaces_appends_to_or_unsets_the_rounds() {
    let project = Project::new();
    project.write("base.toml", RECIPE);
    let round = "select = [{ search = { cutoff = [1, 2] }, metric = 'loss' }]";
    for (child, rounds) in [
        (round.to_owned(), 1),
        (format!("keep_variants = true\n{round}"), 3),
        ("unset = 'select'".into(), 0),
    ] {
        let whole = project
            .plan(&format!("extends = 'base.toml'\n{child}"), &[])
            .unwrap();
        assert_eq!(
            decide(&whole, toy_score).search.rounds.len(),
            4 * rounds,
            "{child}"
        );
    }
}

#[test]
fn a_mistake_in_any_round_is_found_at_once() {
    let many = format!("cutoff = {:?}, epochs = {0:?}", Vec::from_iter(100..1100));
    for (from, to, cause) in [
        ("[10, 30]", "[10, 13]", "r.toml:6: unlucky"),
        ("epochs = [10, 30]", "epoch = [1]", "did you mean `epochs`"),
        (
            "epochs = [10, 30]",
            "seed = [1, 2]",
            "`seed` cannot be searched",
        ),
        (
            "epochs = [10, 30]",
            "corpus = ['a', 'c']",
            "both searched and an axis",
        ),
        ("epochs = [10, 30]", &many, "rounds multiply"),
        (r#"model = "deep""#, "lr = 1", "no row searches `depth`"),
        (r#", metric = "score""#, "", "has no `metric`"),
        ("seeds = [1]", "seeds = []", "empty list"),
    ] {
        let error = Project::new()
            .plan(&RECIPE.replace(from, to), &[])
            .unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    }
}
