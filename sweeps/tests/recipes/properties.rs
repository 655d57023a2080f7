//! Property tests on generated recipes.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{Project, ids, plan};

/// Axes with distinct keys and distinct values.
fn axes() -> impl Strategy<Value = Vec<(String, Vec<i32>)>> {
    let values = prop::collection::btree_set(-50..50, 1..4).prop_map(Vec::from_iter);
    prop::collection::btree_map("[a-e]{1,2}", values, 1..5).prop_map(Vec::from_iter)
}

/// A recipe with these axes, in which `spell` formats each value.
fn recipe<'a>(
    axes: impl IntoIterator<Item = &'a (String, Vec<i32>)>,
    spell: fn(&i32) -> String,
) -> String {
    let line = |(key, values): &(String, Vec<i32>)| {
        format!(
            "{key} = [{}]\n",
            values.iter().map(spell).collect::<Vec<_>>().join(", ")
        )
    };
    let lines: String = axes.into_iter().map(line).collect();
    format!("[command]\nrun = ['x']\ninputs = []\n[matrix]\n{lines}")
}

/// Lines that are valid TOML one by one, so that a random sequence often gets past the parser.
fn random_lines() -> impl Strategy<Value = Vec<String>> {
    let tables = [
        "[params]",
        "[matrix]",
        "[[variant]]",
        "[[when]]",
        "[report]",
        "[resources]",
        "[command]",
        "[data]",
    ];
    prop::collection::vec(
        prop_oneof![1 => select(tables.to_vec()).prop_map(String::from), 2 => entry()],
        0..7,
    )
}

/// A random `key=value`.
fn entry() -> impl Strategy<Value = String> {
    let keys = "lr seed range label match set skip matrix 'lr,seed' ',' '' run inputs unset gpus columns resources é";
    let values = "1|0.5|true|'深'|'{{lr}}'|''|[]|[1,2]|[[1,2]]|[[]]|{}|{lr=1}|{label=[]}|[{}]|1979-05-27|'params.lr'";
    (
        select(Vec::from_iter(keys.split(' '))),
        select(Vec::from_iter(values.split('|'))),
    )
        .prop_map(|(key, value)| format!("{key}={value}"))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_combination_is_one_run_with_its_own_job(axes in axes()) {
        let plan = plan(&recipe(&axes, i32::to_string), &[]);
        let product: usize = axes.iter().map(|(_, values)| values.len()).product();
        let cells: BTreeSet<_> = plan.table.runs.iter().map(|run| format!("{:?}", run.cell)).collect();
        prop_assert_eq!([plan.table.runs.len(), plan.graph.jobs.len(), cells.len()], [product; 3]);
    }

    #[test]
    fn order_spelling_and_labels_are_in_no_id(axes in axes()) {
        let respelled = recipe(axes.iter().rev(), |value| format!("{value}e0")) + "[[variant]]\nlabel = '甲'";
        prop_assert_eq!(ids(&plan(&respelled, &[])), ids(&plan(&recipe(&axes, |value| format!("{value}.0")), &[])));
    }

    #[test]
    fn extending_an_axis_keeps_every_job_and_pinning_it_adds_none(axes in axes()) {
        let (recipe, (key, values)) = (recipe(&axes, i32::to_string), &axes[0]);
        let before = ids(&plan(&recipe, &[]));
        let extended = ids(&plan(&recipe, &[&format!("{key}+=[99]")]));
        prop_assert!(extended.is_superset(&before));
        prop_assert_eq!(extended.len(), before.len() / values.len() * (values.len() + 1));
        let pinned = ids(&plan(&recipe, &[&format!("{key}={}", values[0])]));
        prop_assert!(pinned.is_subset(&before));
    }

    #[test]
    fn a_run_takes_the_last_rule_that_matches_it(rules in prop::collection::vec(any::<[Option<[bool; 2]>; 3]>(), 0..6)) {
        // Each rule accepts 0 or 1 or both, if it looks at the key at all.
        let accepted = |pair: [bool; 2]| pair.map(u8::from);
        let mut recipe = "[command]\nrun = ['x']\ninputs = []\n[params]\nlast = -1\n[matrix]\na = [0, 1]\nb = [0, 1]\n\
                          [[variant]]\nlabel = 0\n[[variant]]\nlabel = 1\n".to_owned();
        for (number, rule) in rules.iter().enumerate() {
            let condition = |(key, pair): (&str, &Option<_>)| Some(format!("{key} = {:?}", accepted((*pair)?)));
            let conditions = Vec::from_iter(["a", "b", "label"].into_iter().zip(rule).filter_map(condition));
            recipe += &format!("[[when]]\nmatch = {{ {} }}\nset = {{ last = {number} }}\n", conditions.join(", "));
        }
        for run in plan(&recipe, &[]).table.runs {
            let actual = [run.params["a"].to_string(), run.params["b"].to_string(), run.label.to_string()];
            let passes = |(pair, value): (&Option<_>, &String)| pair.is_none_or(|pair| accepted(pair).contains(&value.parse().unwrap()));
            let last = rules.iter().rposition(|rule| rule.iter().zip(&actual).all(passes));
            prop_assert_eq!(&run.params["last"], &sweeps::Value::Int(last.map_or(-1, |last| last as i64)));
        }
    }

    #[test]
    fn any_recipe_gives_a_plan_or_an_error_that_can_be_shown(lines in random_lines(), set in prop::option::of(prop_oneof![entry(), "\\PC{0,8}"])) {
        match Project::new().plan(&lines.join("\n"), set.as_deref().as_slice()) {
            Ok(plan) => prop_assert!(plan.table.runs.iter().flat_map(|run| run.jobs.values()).all(|id| ids(&plan).contains(id))),
            Err(error) => {
                let mut shown = String::new();
                prop_assert!(miette::GraphicalReportHandler::new().render_report(&mut shown, &error).is_ok());
                prop_assert!(!shown.contains("Failed to read"), "{}", shown);
            }
        }
    }
}
