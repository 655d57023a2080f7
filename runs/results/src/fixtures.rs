//! Small plans and results for unit tests.

use store::{JobState, Metrics, Store, Success};
use sweeps::{
    Action, Argument, COMMAND, Job, JobId, Params, Plan, Resources, Run, SEED, UserCommand, Value,
};
use tempfile::TempDir;

use crate::{RunResult, hash_key};

/// An empty store, and the folder that must outlive it.
pub fn store() -> (Store, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Store::open(folder.path()).unwrap(), folder)
}

/// The plan of a user's command over the axes `lr` and `seed`. `command` is split at spaces.
pub fn plan(command: &str, rates: &[f64], seeds: &[i64]) -> Plan {
    let mut plan = Plan::default();
    plan.table.axes = vec!["lr".into()];
    for &rate in rates {
        for &seed in seeds {
            let cell = Params::from([("lr".into(), Value::Float(rate))]);
            let mut params = cell.clone();
            params.insert(SEED.into(), Value::Int(seed));
            let job = job(command, params.clone());
            plan.table.runs.push(Run {
                label: "r".into(),
                params,
                seed: Some(Value::Int(seed)),
                cell,
                jobs: [(COMMAND.into(), job.id)].into(),
                evaluation: Params::new(),
            });
            plan.graph.jobs.push(job);
        }
    }
    plan
}

/// Turns a plan's jobs into built-in jobs with the role `fit`.
pub fn built_in(mut plan: Plan) -> Plan {
    for (job, run) in plan.graph.jobs.iter_mut().zip(&mut plan.table.runs) {
        job.action = Action::BuiltIn;
        run.jobs = [("fit".into(), job.id)].into();
    }
    plan
}

/// A finished result for each run: `acc` is the run's seed, and `loss` is 1.
pub fn results(plan: &Plan) -> Vec<(&Run, RunResult)> {
    let result = |run: &Run| {
        let seed = run.seed.as_ref().and_then(Value::as_f64);
        RunResult::Done([("acc".into(), seed), ("loss".into(), Some(1.0))].into())
    };
    plan.table
        .runs
        .iter()
        .map(|run| (run, result(run)))
        .collect()
}

/// The state of a job that has succeeded with these metrics.
pub fn done(metrics: &Metrics) -> JobState {
    let success = serde_json::json!({"attempt": 1, "at": 1.0, "seconds": 1.0, "metrics": metrics});
    JobState::Done(serde_json::from_value::<Success>(success).unwrap())
}

/// A job that runs `command`, with an id derived from the command line and the parameters.
fn job(command: &str, params: Params) -> Job {
    let template: sweeps::Template = command.split(' ').map(Argument::parse).collect();
    let digest = blake3::hash(&hash_key(&(template.expand(&params), &params)));
    Job {
        id: serde_json::from_value::<JobId>(digest.to_hex()[..32].into()).unwrap(),
        stage: COMMAND.into(),
        version: 0,
        params,
        needs: Default::default(),
        inputs: Default::default(),
        action: Action::Command(UserCommand {
            template,
            resumable: false,
            required: Vec::new(),
            unpassed: Vec::new(),
        }),
        resources: Resources::default(),
        cost: 1.0,
        gpu: false,
    }
}
