//! A user's own method as one more row.

use cover_protocol::corpus::Corpus;
use cover_protocol::modality::ModalityMask;
use cover_protocol::prediction_table::PredictionTable;
use serde_json::{Value, json};

use crate::project::{Project, assert_has};
use crate::support::{assert_same, mean, stored, with_recipes};

const RECIPE: &str = r#"
params = { dataset = "demo", backbone = "demo", backbone_layers = 1, frames = 2, epochs = 1 }

[[variant]]
label = "Ours"
method = "llm_fusion"

[[variant]]
label = "Theirs"
method = "mine"
command = { run = ["sh", "-c", 'cp rows "$ORCH_PREDICTIONS"'], inputs = ["rows"], scored = true }
"#;

/// The predictions of the one training in the store, as a program would write them.
fn rows(project: &Project) -> Vec<Value> {
    let corpus = Corpus::open(&stored(project, "corpus.safetensors")[0]).unwrap();
    let table = PredictionTable::load(&stored(project, "predictions.safetensors")[0]).unwrap();
    let mut rows = Vec::new();
    for (split, predictions) in [(corpus.test(), table.test), (corpus.valid(), table.valid)] {
        for (key, row) in ModalityMask::PATTERNS.iter().zip(predictions.patterns) {
            for (id, unit) in split.ids().iter().zip(row).rev() {
                let pred = corpus.label_range().to_label(unit);
                rows.push(
                    json!({"split": split.name(), "id": id, "pattern": key.name(), "pred": pred}),
                );
            }
        }
    }
    rows
}

#[test]
fn the_same_predictions_get_the_same_metrics_and_bad_ones_name_their_sample() {
    let project = Project::empty();
    project.write("r.toml", RECIPE);
    project.run("sweep r.toml --only Ours", 0);
    let good = String::from_iter(rows(&project).iter().map(|row| format!("{row}\n")));
    project.write("rows", &good);
    let mut cells = project.json("sweep r.toml");
    // Only a built-in training has epochs that orch chooses among.
    let trained = cells[0]["metrics"].as_object_mut().unwrap();
    assert!(trained.remove("best_epoch").is_some());
    assert_same("metrics", &cells[1]["metrics"], &cells[0]["metrics"], 1e-6);

    let (first, rest) = good.split_once('\n').unwrap();
    let not_finite = r#"{"split": "test", "id": "test_199", "pattern": "TAV", "pred": NaN}"#;
    for (text, cause) in [
        (
            rest.to_owned(),
            r#"no prediction for the sample "test_199" of `test` under TAV"#,
        ),
        (format!("{good}{first}"), r#"repeats the sample "test_199""#),
        (format!("{not_finite}\n{rest}"), "test_199"),
        (
            format!("{good}{}", first.replace("199", "200")),
            r#""test_200" of `test` under TAV, which the corpus lacks"#,
        ),
    ] {
        project.write("rows", &text);
        assert_has(
            &project.run("sweep r.toml", 1).stderr,
            &["ORCH_PREDICTIONS", cause],
        );
    }
}

#[test]
#[ignore = "needs python3 with NumPy"]
fn the_numpy_example_gets_its_row() {
    let project = with_recipes();
    let mut python = project.program("python3");
    project
        .spawn(python.args(["-c", "import numpy"]))
        .ends_with(0);
    let sweep = "sweep recipes/own-method.toml --set seed=42 --set frames=2 --set epochs=1";
    let cells = project.json(sweep);
    assert!(mean(&cells, "Ridge", "Avg.Corr") > 0.4);
    assert_eq!(
        mean(&cells, "Ridge", "n_conflict"),
        mean(&cells, "LLM-Fusion", "n_conflict")
    );
    let hidden = project.json(&format!(
        "{sweep} --only Ridge --set missing=permanent_incomplete"
    ));
    assert_ne!(
        mean(&hidden, "Ridge", "Avg.MAE"),
        mean(&cells, "Ridge", "Avg.MAE")
    );
}
