//! A job's id must change whenever its arithmetic does, and only then.
//!
//! `versions.txt` records some figures of tiny runs under the ids of their jobs. If the figures of
//! a recorded id change, a store would mix old results with new ones: raise `TRAINER_VERSION`, or
//! the method's or the stage's own version, and record the new ids. Never edit a line's figures.

use std::path::PathBuf;

use serde_json::Value;

use crate::project::Project;
use crate::support::{mean, python_json, repository, stored, with_corpora};

/// One epoch, so that rounding cannot change which one is kept. The rates and decays are high, so
/// that a few steps show a change in the optimiser.
const RECIPE: &str = r#"
[params]
dataset = "data/raw/MOSI/aligned_50.pkl"
label_range = [-3, 3]
frames = 10
expert_epochs = 1
expert_seeds = 1
backbone = "demo"
epochs = 1
batch = 8
lr = 3e-3
warmup_epochs = 0.5
weight_decay = 0.5
accumulate = 2
width = 12
heads = 2
levels = 1
refiner_blocks = 1
refiner_reduction = 4

[[variant]]
label = "cover"
ema = 0.5

[[variant]]
label = "steering"
method = "llm_fusion"
mode = "steering"
ema = 0

[[variant]]
label = "learned_gate"
method = "learned_gate"
missing = "permanent"

[[variant]]
label = "mult"
method = "mult"

[[variant]]
label = "misa"
method = "misa"

[[variant]]
label = "mmin"
method = "mmin"
text_channels = 10
block_width_1 = 18
block_width_2 = 12
block_width_3 = 6
blocks = 2

[[variant]]
label = "tfr_net"
method = "tfr_net"
temporal_heads = 2

[[variant]]
label = "imder"
method = "imder"
width = 8
score_width2 = 8
score_width3 = 8
score_width4 = 8
score_heads = 2
score_first_groups = 2
score_groups = 2
time_width = 12
sampler_steps = 2

[[variant]]
label = "dicmor"
method = "dicmor"
flow_steps = 2
flow_hidden = 10

[[variant]]
label = "momke"
method = "momke"

[[variant]]
label = "lnln"
method = "lnln"

[[variant]]
label = "mplmm"
method = "mplmm"
prompt_length = 4
"#;

const METRICS: [&str; 4] = ["TAV.MAE", "T.MAE", "AV.MAE", "Avg.MAE"];
/// Relative. Rounding moves the loss by under 1e-6, and a learning rate 1% higher by over 3e-4.
const LOSS_TOLERANCE: f64 = 5e-5;
/// A bias in front of a batch norm has only rounding errors as its gradient. Adam magnifies them, which
/// leaves the training loss alone but moves the decoders' test metrics by about 1e-4.
const METRIC_TOLERANCE: f64 = 1e-3;

/// The mean loss of a training's last epoch.
fn training_loss(project: &Project, job: &str) -> f64 {
    let is_own = |path: &PathBuf| path.iter().any(|part| part == job);
    let path = stored(project, "history.json")
        .into_iter()
        .find(is_own)
        .unwrap();
    let history = python_json(&path);
    history.as_array().unwrap().last().unwrap()["train"]["total"]
        .as_f64()
        .unwrap()
}

/// The runs of the project's only sweep.
fn planned_runs(project: &Project) -> Vec<Value> {
    let mut sweeps = std::fs::read_dir(project.path(".orch/sweeps")).unwrap();
    let plan = std::fs::read(sweeps.next().unwrap().unwrap().path().join("plan.json"));
    let plan: Value = serde_json::from_slice(&plan.unwrap()).unwrap();
    plan["runs"].as_array().unwrap().clone()
}

#[test]
fn the_same_job_id_gives_the_same_figures() {
    let recorded = std::fs::read_to_string(repository("tests/paper/versions.txt")).unwrap();
    let project = with_corpora(RECIPE);
    let cells = project.json("sweep r.toml");
    let runs = planned_runs(&project);
    for baseline in cover_protocol::baselines::BASELINES {
        assert!(
            runs.iter().any(|run| run["label"] == baseline.name),
            "{}",
            baseline.name
        );
    }
    let mut problems = Vec::new();
    for run in runs {
        let label = run["label"].as_str().unwrap();
        let jobs = &run["jobs"];
        let job = jobs
            .get("predict")
            .unwrap_or(&jobs["train"])
            .as_str()
            .unwrap();
        let key = format!("{label} {} ", &job[..16]);
        let mut found = vec![training_loss(&project, jobs["train"].as_str().unwrap())];
        found.extend(METRICS.map(|metric| mean(&cells, label, metric)));
        let shown = Vec::from_iter(found.iter().map(|figure| format!("{figure:.7}"))).join(" ");
        let Some(expected) = recorded.lines().find_map(|line| line.strip_prefix(&key)) else {
            problems.push(format!(
                "a new job id; if that is meant, record:\n{key}{shown}"
            ));
            continue;
        };
        let figures = Vec::from_iter(
            expected
                .split(' ')
                .map(|figure| figure.parse::<f64>().unwrap()),
        );
        assert_eq!(figures.len(), found.len());
        let loss_differs = (found[0] / figures[0] - 1.0).abs() > LOSS_TOLERANCE;
        let metric_differs =
            (1..found.len()).any(|i| (found[i] - figures[i]).abs() > METRIC_TOLERANCE);
        if loss_differs || metric_differs {
            problems.push(format!(
                "{key}gives {shown}, not {expected}: raise its version"
            ));
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}
