//! Plans as JSON, including those of store format 1, which have no templates.

use serde_json::Value as Json;
use sweeps::{Job, Plan};

use crate::plan;

/// A plan that orch wrote before it stored templates: `sh job.sh {{seed}}` on three seeds.
const FORMAT_1: &str = include_str!(
    "../../../tests/pool/format-1/store/sweeps/010febcb03be5e7131bb68e1bacc361f/plan.json"
);

/// Plans a command whose arguments are separated by spaces.
fn command_plan(line: &str, seeds: &str) -> Plan {
    let run: Vec<_> = line.split(' ').collect();
    let recipe = format!("command = {{ run = {run:?}, inputs = [] }}\nparams.fold = 1");
    plan(&recipe, &[&format!("seed={seeds}")])
}

fn json_without_templates(plan: &Plan) -> Json {
    let mut json = serde_json::to_value(plan).unwrap();
    json.as_object_mut().unwrap().remove("templates");
    for job in json["jobs"].as_array_mut().unwrap() {
        job.as_object_mut().unwrap().remove("template");
    }
    json
}

/// The plan as it is read from a store of format 1.
fn via_format_1(plan: &Plan) -> Plan {
    serde_json::from_value(json_without_templates(plan)).unwrap()
}

#[test]
fn a_plan_of_format_1_keeps_its_id_and_its_fields() {
    let plan: Plan = serde_json::from_str(FORMAT_1).unwrap();
    // Format 1 gives this id too. The folder has another name, since the id depends on the
    // recipe's path, which the fixture has as `/project`.
    assert_eq!(plan.id().to_string(), "ce5a781d3de907bf788ab7467f371b86");
    let mut original: Json = serde_json::from_str(FORMAT_1).unwrap();
    // The fixture is older than the field `version`, which defaults to 0.
    for job in original["jobs"].as_array_mut().unwrap() {
        job["version"] = 0.into();
    }
    assert_eq!(json_without_templates(&plan), original);
    let jobs = &plan.graph.jobs;
    assert_eq!(jobs[1].argv().unwrap(), ["sh", "job.sh", "2"]);
    assert_eq!(jobs[0].seedless_digest(), jobs[2].seedless_digest());
}

#[test]
fn seeds_of_old_and_new_plans_are_recognised_as_one_experiment() {
    let line = "p --fold {{fold}} --gpu 0 --seed {{seed}} run{{seed}} 0.1";
    for (seeds, other_seeds) in [("1", "0"), ("[0, 1]", "10"), ("1", "[11, 12]")] {
        let [first, second] = [seeds, other_seeds].map(|seeds| command_plan(line, seeds));
        for a in [&first, &via_format_1(&first)] {
            for b in [&second, &via_format_1(&second)] {
                let is_repeat = a.graph.jobs[0].differs_only_by_seed(&b.graph.jobs[0]);
                assert!(is_repeat, "{seeds} and {other_seeds}");
            }
        }
    }
}

#[test]
fn other_digits_in_a_command_make_another_experiment() {
    let small = command_plan("p resnet18 {{seed}}", "1");
    let large = command_plan("p resnet152 {{seed}}", "2");
    for small in [&small, &via_format_1(&small)] {
        let [small, large] = [small, &large].map(|plan| &plan.graph.jobs[0]);
        assert!(!small.differs_only_by_seed(large));
        assert!(!small.differs_only_by_seed(small));
        assert_ne!(small.seedless_digest(), large.seedless_digest());
    }
}

#[test]
fn a_job_can_be_stored_without_its_plan() {
    let plan = command_plan("p {{seed}}", "1");
    let job = &plan.graph.jobs[0];
    let mut json = serde_json::to_value(job).unwrap();
    assert_eq!(serde_json::from_value::<Job>(json.clone()).unwrap(), *job);
    json.as_object_mut().unwrap().remove("template");
    assert_eq!(
        serde_json::from_value::<Job>(json).unwrap().argv(),
        job.argv()
    );
}

#[test]
fn a_job_with_an_unknown_template_is_an_error() {
    let mut json = serde_json::to_value(command_plan("p", "1")).unwrap();
    json["jobs"][0]["template"] = 7.into();
    let error = serde_json::from_value::<Plan>(json).unwrap_err();
    assert!(error.to_string().contains("unknown template"), "{error}");
}
