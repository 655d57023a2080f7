//! Which epoch a training kept, and the mode in which it was chosen.

use serde_json::Value;

use crate::project::{Project, assert_has};
use crate::support::{mean, python_json, stored, with_corpora};

const NOTE: &str = "lies in the warm-up";

/// The validation scores of each epoch of the stored training for which `wanted` holds.
fn curve(project: &Project, wanted: impl Fn(&[f64]) -> bool) -> Vec<f64> {
    let scores = |history: Value| {
        let epochs = history.as_array().unwrap().iter();
        Vec::from_iter(epochs.map(|epoch| epoch["valid"]["Avg"]["Corr"].as_f64().unwrap()))
    };
    stored(project, "history.json")
        .iter()
        .map(|path| scores(python_json(path)))
        .find(|scores| wanted(scores))
        .expect("no training has such validation scores")
}

#[test]
fn best_epoch_is_the_epoch_whose_weights_were_tested() {
    let project = with_corpora(
        r#"
params = { dataset = "sims", backbone = "demo", epochs = 3, batch = 8, frames = 4, preset = "default", tau = 0.01, lr = 3e-3, warmup_epochs = 0 }
variant = [
    { label = "Default" },
    { label = "Robust", valid_mode = "robust" },
    { label = "Accuracy", valid_mode = "accuracy" },
    { label = "Two stages", method = "mplmm", epochs = 2 },
]
"#,
    );
    let cells = project.json("sweep r.toml");
    assert_eq!(stored(&project, "history.json").len(), 3);
    for (label, earlier_epochs) in [("Default", 0), ("Accuracy", 0), ("Two stages", 2)] {
        // `valid.Corr` is computed from the kept weights' predictions, not from the history.
        let kept_score = mean(&cells, label, "valid.Corr");
        let is_kept = |score: &f64| (score - kept_score).abs() < 1e-12;
        let scores = curve(&project, |scores| scores.iter().any(is_kept));
        let epoch = mean(&cells, label, "best_epoch") as usize;
        assert!(epoch > earlier_epochs, "{label}");
        assert!(is_kept(&scores[epoch - 1]), "{label}: {epoch} {scores:?}");
    }
    let score = |label| mean(&cells, label, "valid.Corr");
    assert_eq!(score("Default"), score("Robust"));
    let epoch = |label| mean(&cells, label, "best_epoch");
    assert_ne!(epoch("Default"), epoch("Accuracy"));
}

#[test]
fn every_format_says_when_a_kept_epoch_lies_in_the_warm_up() {
    let project = with_corpora(
        r#"
params = { dataset = "sims", backbone = "demo", epochs = 1, batch = 8, frames = 4 }
variant = [
    { label = "Gated", warmup_epochs = 0 },
    { label = "Warm", method = "llm_fusion" },
    { label = "Cold", method = "llm_fusion", warmup_epochs = 0 },
]
"#,
    );
    let rows = "Gated (1 of 1); Warm (1 of 1).";
    assert_has(&project.run("sweep r.toml", 0).stdout, &[NOTE, rows]);
    for format in ["md", "latex"] {
        let output = project.run(&format!("results --format {format}"), 0);
        assert_has(&output.stdout, &[NOTE, "Gated", "robust mode"]);
    }
    for format in ["csv", "json"] {
        let output = project.run(&format!("results --format {format}"), 0);
        assert_has(&output.stderr, &[NOTE, rows]);
    }
    project.run("report --out report.html", 0);
    assert_has(&project.read("report.html"), &[NOTE, rows]);
    let cold = project.run("results --where label=Cold --metrics best_epoch", 0);
    assert!(!cold.stdout.contains(NOTE), "{}", cold.stdout);
}
