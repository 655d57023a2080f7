//! The authors' result files must be reproduced from their prediction tables.

use cover_protocol::annotations::{self, Case};
use cover_protocol::evaluate::{self, Scorer};
use cover_protocol::metrics::RegressionMetrics;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::prediction_table::{PredictionTable, Predictions};
use cover_protocol::settings::{EvalSettings, Mode, Steering};
use serde_json::{Value, json};

use crate::{TestCorpus, assert_close, assert_rejected, field, golden, read_json};

const TOLERANCE: f64 = 1e-5;

/// One of the authors' runs among the reference vectors, with its test predictions.
struct ReferenceRun {
    name: &'static str,
    config: Value,
    prepared: TestCorpus,
    cases: Option<Vec<Case>>,
    test: Predictions,
}

fn run_file(run: &str, name: &str) -> Value {
    read_json(&golden(&format!("e2e/results/runs/{run}_s42/{name}.json")))
}

impl ReferenceRun {
    fn open(name: &'static str) -> Self {
        let config = run_file(name, "config");
        let views = run_file(name, "test_views");
        let prepared = TestCorpus::reference(config["dataset"].as_str().unwrap());
        let corpus = &prepared.corpus;
        let cases = (corpus.name() != "meld").then(|| {
            annotations::cases(&golden("e2e/data/mrbench_a"), corpus, corpus.test()).unwrap()
        });
        let (keys, rows): (Vec<usize>, Vec<Vec<f32>>) = (field(&views, "keys"), field(&views, "y"));
        let row = |key: ModalityMask| {
            Some(rows[keys.iter().position(|&number| number == key.index())?].clone())
        };
        let test = Predictions {
            empty: row(ModalityMask::EMPTY).map(|row| row[0]),
            ..Predictions::from_fn(|key| row(key).unwrap())
        };
        Self {
            name,
            config,
            prepared,
            cases,
            test,
        }
    }

    fn scorer(&self) -> Scorer<'_> {
        let corpus = &self.prepared.corpus;
        Scorer {
            range: corpus.label_range(),
            labels: corpus.test().labels(),
            cases: self.cases.as_deref(),
        }
    }

    fn results(&self, tau: Option<f64>) -> Value {
        self.scorer()
            .results(&self.test, tau, Some(field(&self.config, "num_workers")))
            .unwrap()
    }

    /// The run's table, with the first test predictions standing in for the validation split's.
    fn table(&self) -> PredictionTable {
        let count = self.prepared.corpus.valid().len();
        let valid = Predictions {
            patterns: self.test.patterns.clone().map(|row| row[..count].to_vec()),
            ..self.test.clone()
        };
        PredictionTable {
            valid,
            test: self.test.clone(),
            tau: field(&self.config, "tau"),
            ..PredictionTable::default()
        }
    }

    fn metrics(
        &self,
        table: &PredictionTable,
        mode: Mode,
        tau_test: Option<f64>,
    ) -> anyhow::Result<Value> {
        let path = self.prepared.folder.path().join("table.safetensors");
        table.save(&path)?;
        assert_eq!(PredictionTable::load(&path)?, *table);
        let evaluation = EvalSettings {
            mode,
            tau_test,
            rate_streams: 2,
        };
        let metrics = evaluate::run_metrics(
            &self.prepared.path,
            &path,
            Some(&golden("e2e/data/mrbench_a")),
            &evaluation,
        )?;
        Ok(metrics.into_iter().collect())
    }
}

#[test]
fn result_files_match_the_authors() {
    for run in [
        "sims/cover",
        "mosi/cover",
        "mosi/llm_fusion_default",
        "meld/llm_fusion",
    ]
    .map(ReferenceRun::open)
    {
        assert_close(
            &run.results(field(&run.config, "tau")),
            &run_file(run.name, "results"),
            TOLERANCE,
            run.name,
        );
    }
    let run = ReferenceRun::open("mosi/llm_fusion_default");
    assert_close(
        &run.results(Some(0.3)),
        &run_file(run.name, "results_override"),
        TOLERANCE,
        "override",
    );
}

#[test]
fn the_learned_gate_is_scored_by_its_ungated_visual_view() {
    let mut run = ReferenceRun::open("sims/learned_gate");
    // The vectors lack the ungated views. With these stand-ins, the visual view is wrong on every
    // conflict.
    let opposite: Vec<_> = run
        .scorer()
        .labels
        .iter()
        .map(|label| 0.5 - label / 2.0)
        .collect();
    run.test.singles = Some(Modality::ALL.map(|_| opposite.clone()));
    let mut expected = run_file(run.name, "results");
    expected["accuracy"]["mrbench_a"]["Conf_by_v"] = json!(0.0);
    assert_close(&run.results(None), &expected, TOLERANCE, run.name);
    assert_rejected(
        run.scorer().results(&run.test, Some(0.3), None),
        &["empty view"],
    );
}

#[test]
fn steering_reports_its_text_gate_over_the_patterns_with_text() {
    let mut run = ReferenceRun::open("mosi/llm_fusion_default");
    let mut table = run.table();
    run.test.text_gate = Some(
        ModalityMask::PATTERNS
            .map(|key| vec![key == ModalityMask::TV || key == ModalityMask::A; 75]),
    );
    let steering = Steering {
        alpha: 0.1,
        tau_d: 0.15,
        text_only: false,
    };
    // Steered predictions need hidden states, so the unsteered ones stand in for them.
    let mut expected = run_file(run.name, "results_steering");
    let plain = &run_file(run.name, "results")["accuracy"];
    expected["patterns"] = plain["patterns"].clone();
    for (key, value) in expected["mrbench_a"].as_object_mut().unwrap() {
        *value = plain["mrbench_a"][key].clone();
    }
    expected["text_gate_rate"] = json!(0.25);
    assert_close(
        &run.scorer().steering_results(&run.test, steering).unwrap(),
        &expected,
        TOLERANCE,
        "steering",
    );

    assert_rejected(run.metrics(&table, Mode::Steering, None), &["steered"]);
    table.test = run.test.clone();
    table.steering = Some(steering);
    assert_eq!(
        run.metrics(&table, Mode::Steering, None).unwrap()["text_gate_rate"],
        0.25
    );
}

#[test]
fn flat_metrics_are_those_of_the_result_file() {
    let run = ReferenceRun::open("sims/cover");
    let from_other_jobs =
        cover_protocol::diagnosis::metric_names().chain(cover_protocol::mrbench_h::metric_names());
    let from_other_jobs: Vec<_> = from_other_jobs.collect();
    for (mode, section) in [(Mode::Accuracy, "accuracy"), (Mode::Robust, "robust")] {
        let metrics = run.metrics(&run.table(), mode, None).unwrap();
        let file = &run_file(run.name, "results")[section];
        for name in evaluate::metric_names() {
            assert!(evaluate::metric_format(&name, &[&name]).is_some(), "{name}");
            let expected = match name.rsplit_once('.') {
                _ if from_other_jobs.contains(&name) => continue,
                Some(("valid", _)) => continue,
                Some((group, metric)) => {
                    &file["patterns"].get(group).unwrap_or(&file["rates"][group])[metric]
                }
                None => &file["mrbench_a"][&name],
            };
            assert_close(&metrics[&name], expected, TOLERANCE, &name);
        }
    }
}

#[test]
fn the_validation_score_is_robust_whenever_training_had_a_tau() {
    let run = ReferenceRun::open("sims/cover");
    let corpus = &run.prepared.corpus;
    let scorer = Scorer::new(corpus.label_range(), corpus.valid().labels());
    let mut table = run.table();
    let score = |tau| scorer.patterns(&table.valid, tau).unwrap().average.corr;
    let reported = |table: &PredictionTable, mode, tau| {
        run.metrics(table, mode, tau).unwrap()["valid.Corr"].clone()
    };
    assert_ne!(score(table.tau), score(None));
    assert_eq!(reported(&table, Mode::Accuracy, None), score(table.tau));
    assert_eq!(reported(&table, Mode::Robust, Some(0.4)), score(Some(0.4)));

    table.tau = None;
    table.valid_masks = Some(vec![ModalityMask::A; corpus.valid().len()]);
    let audio: Vec<_> = table
        .valid
        .single(Modality::Audio)
        .iter()
        .map(|unit| 2.0 * unit - 1.0)
        .collect();
    assert_eq!(
        reported(&table, Mode::Accuracy, None),
        RegressionMetrics::compute(&audio, scorer.labels).corr
    );
}

#[test]
fn a_table_that_cannot_be_scored_is_refused() {
    let run = ReferenceRun::open("mosi/llm_fusion_default");
    let mut table = run.table();
    assert_rejected(
        run.metrics(&table, Mode::Robust, None),
        &["needs `tau_test`"],
    );
    table.test = table.valid.clone();
    assert_rejected(
        run.metrics(&table, Mode::Accuracy, None),
        &["20 predictions for 75 samples"],
    );
    table.test.patterns[3][0] = f32::NAN;
    assert_rejected(run.metrics(&table, Mode::Accuracy, None), &["diverged"]);
}

#[test]
fn a_group_without_cases_is_null() {
    let mut run = ReferenceRun::open("sims/cover");
    for case in run.cases.iter_mut().flatten() {
        case.case_type = annotations::CaseType::Other;
    }
    let expected =
        json!({ "n_consensus": 0, "n_conflict": 0, "Cons": null, "Conf": null, "ShortErr": null });
    assert_eq!(run.results(None)["accuracy"]["mrbench_a"], expected);
}

#[test]
fn a_correlation_is_a_percentage_only_beside_the_cases() {
    let shown = |metrics: &[&str]| {
        evaluate::metric_format("Avg.Corr", metrics).map(|style| (style.scale, style.decimals))
    };
    assert_eq!(shown(&["Avg.Corr", "Conf"]), Some((100.0, 1)));
    assert_eq!(shown(&["Avg.Corr", "Avg.F1"]), Some((1.0, 3)));
}
