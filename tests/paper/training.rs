//! A training that is stopped, killed or goes wrong.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::project::{Project, assert_has, eventually};
use crate::support::{python_json, stored};

const RECIPE: &str = r#"
[params]
method = "cover"
dataset = "demo"
backbone = "demo"
frames = 4
epochs = 8
"#;

fn project() -> Project {
    let project = Project::empty();
    project.write("r.toml", RECIPE);
    project
}

/// The best weights, the predictions, and the history without its times.
pub fn result(project: &Project) -> (Vec<Vec<u8>>, Value) {
    let only = |name| {
        let [path] = stored(project, name).try_into().unwrap();
        path
    };
    let mut history = python_json(&only("history.json"));
    for epoch in history.as_array_mut().unwrap() {
        epoch["train_time"].take();
    }
    (
        ["best.safetensors", "predictions.safetensors"]
            .map(|name| fs::read(only(name)).unwrap())
            .into(),
        history,
    )
}

#[test]
fn after_an_interrupt_and_a_kill_the_result_is_bit_for_bit_the_same() {
    let uninterrupted = project();
    let resumed = project();
    uninterrupted.run("sweep r.toml", 0);
    let checkpoint = || {
        stored(&resumed, "training.safetensors")
            .first()
            .and_then(|path| fs::read(path).ok())
    };

    let sweep = resumed.start("sweep r.toml");
    eventually("there is a checkpoint", || checkpoint().is_some());
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    let interrupted = checkpoint().unwrap();

    let sweep = resumed.start("sweep r.toml");
    eventually("there is another checkpoint", || {
        checkpoint().is_some_and(|now| now != interrupted)
    });
    resumed.kill_all("");
    sweep.kill();
    assert!(
        stored(&resumed, "best.safetensors").is_empty(),
        "it ended before it was killed"
    );

    resumed.run("sweep r.toml", 0);
    assert_eq!(result(&resumed), result(&uninterrupted));
    assert_eq!(result(&resumed).1.as_array().unwrap().len(), 8);
    assert!(
        checkpoint().is_none(),
        "a finished job keeps no optimiser state"
    );
}

#[test]
fn a_loss_that_is_not_finite_fails_the_job_and_names_the_step() {
    let project = project();
    project.run("sweep r.toml --set lr=1e30 --set grad_clip=0", 1);
    assert_has(
        &project.run("status", 0).stdout,
        &["not finite", "at step 2 of epoch 1"],
    );
}
