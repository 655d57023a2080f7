//! The pure functions, against `functions/` of the reference vectors.

use cover_protocol::annotations::{Case, CaseCounts};
use cover_protocol::corpus::LabelRange;
use cover_protocol::evaluate::CaseScores;
use cover_protocol::masks::{self, RandomState};
use cover_protocol::metrics::{self, RegressionMetrics};
use cover_protocol::modality::ModalityMask;
use cover_protocol::schedule::Schedule;
use cover_protocol::{gate, prepare};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{assert_close, field, golden, read_json};

fn vectors(name: &str) -> Value {
    read_json(&golden(&format!("functions/{name}.json")))
}

/// Compares what `compute` gives for each case with the case's field `key`.
#[track_caller]
fn check<T: Serialize>(cases: &Value, key: &str, tolerance: f64, compute: impl Fn(&Value) -> T) {
    let cases = cases.as_array().unwrap();
    assert!(!cases.is_empty());
    for (index, case) in cases.iter().enumerate() {
        assert_close(
            &json!(compute(case)),
            &case[key],
            tolerance,
            &format!("case {index}: {key}"),
        );
    }
}

fn numbers(case: &Value, key: &str) -> Vec<f64> {
    field(case, key)
}

fn digits(masks: Vec<ModalityMask>) -> String {
    masks.iter().map(|mask| mask.index().to_string()).collect()
}

#[test]
fn regression_metrics_and_their_averages() {
    let all = vectors("metrics");
    check(&all["regression"], "expected", 1e-9, |case| {
        RegressionMetrics::compute(&numbers(case, "pred"), &numbers(case, "label"))
    });
    check(&all["average"], "expected", 1e-9, |case| {
        let row = |row: &Value| {
            let [mae, corr, acc2, f1] =
                RegressionMetrics::NAMES.map(|name| row[name].as_f64().unwrap_or(f64::NAN));
            RegressionMetrics {
                mae,
                corr,
                acc2,
                f1,
            }
        };
        RegressionMetrics::average(
            &case["rows"]
                .as_array()
                .unwrap()
                .iter()
                .map(row)
                .collect::<Vec<_>>(),
        )
    });
    check(&all["fisher_mean"], "expected", 1e-9, |case| {
        metrics::fisher_mean(numbers(case, "r"))
    });
}

#[test]
fn statistics() {
    let all = vectors("metrics");
    check(&all["auroc"], "expected", 1e-9, |case| {
        let positive: Vec<_> = numbers(case, "positive")
            .iter()
            .map(|&flag| flag == 1.0)
            .collect();
        metrics::auroc(&numbers(case, "scores"), &positive)
    });
    check(&all["wilson"], "expected", 1e-9, |case| {
        metrics::wilson(field(case, "k"), field(case, "n"))
    });
    check(&all["quantile"], "expected", 1e-9, |case| {
        metrics::quantile(&numbers(case, "values"), field(case, "q"))
    });
    check(&all["early_late"], "expected", 1e-9, |case| {
        let [early, late] = metrics::early_late(&numbers(case, "values"));
        json!({ "early": early, "late": late })
    });
    check(&json!([all["polarity"]]), "expected", 0.0, |case| {
        numbers(case, "x")
            .into_iter()
            .map(metrics::polarity)
            .collect::<Vec<_>>()
    });
}

#[test]
fn the_generator_is_numpys() {
    let cases = &vectors("masks")["mt19937"];
    let fresh = |case: &Value| RandomState::new(field(case, "seed"));
    let words = |case: &Value| {
        let mut random = fresh(case);
        [(); 630].map(|()| random.next_u32())
    };
    check(cases, "words_0_to_5", 0.0, |case| words(case)[..6].to_vec());
    check(cases, "words_622_to_629", 0.0, |case| {
        words(case)[622..].to_vec()
    });
    check(cases, "doubles", 0.0, |case| {
        let mut random = fresh(case);
        [(); 4].map(|()| random.next_f64())
    });
    check(cases, "permutation_of_10", 0.0, |case| {
        fresh(case).permutation(10)
    });
}

#[test]
fn masks_and_folds() {
    let all = vectors("masks");
    check(&all["rate"], "keys", 0.0, |case| {
        digits(masks::at_rate(
            field(case, "n"),
            field(case, "rate"),
            field(case, "streams"),
        ))
    });
    check(&all["permanent"], "keys", 0.0, |case| {
        digits(masks::permanent(
            field(case, "n"),
            field(case, "split"),
            field(case, "mask_seed"),
            field(case, "incomplete_only"),
        ))
    });
    check(&all["dynamic"], "keys", 0.0, |case| {
        digits(masks::dynamic(
            64,
            field(case, "seed"),
            field(case, "epoch"),
            field(case, "worker"),
        ))
    });
    check(&all["folds"], "folds", 0.0, |case| {
        masks::folds(field(case, "n"), field(case, "seed"))
    });
}

#[test]
fn schedules() {
    let at_every_step = |case: &Value, value: fn(&Schedule, usize, usize) -> f64| -> Vec<f64> {
        let schedule = Schedule {
            samples: field(case, "n_train"),
            batch: field(case, "batch"),
            epochs: field(case, "epochs"),
            lr: field(case, "base_lr"),
            warmup_epochs: field(case, "warmup_epochs"),
            lr_floor: field(case, "lr_floor"),
            gate_warmup: field(case, "gate_warmup"),
        };
        let steps = schedule.steps_per_epoch();
        (0..schedule.epochs * steps)
            .map(|step| value(&schedule, step / steps, step % steps))
            .collect()
    };
    let cases = vectors("schedule");
    check(&cases, "lr", 1e-12, |case| {
        at_every_step(case, Schedule::lr)
    });
    check(&cases, "gate_scale", 1e-12, |case| {
        at_every_step(case, Schedule::gate_scale)
    });
}

#[test]
fn case_typing() {
    let all = vectors("case_typing");
    check(&all["kappa"], "expected", 0.0, |case| {
        let [lo, hi] = field(case, "label_range");
        LabelRange { lo, hi }.kappa()
    });
    let cases = |grid: &Value| -> Vec<Case> {
        let [y, t, a, v] = ["y", "u_t", "u_a", "u_v"].map(|key| numbers(grid, key));
        (0..y.len())
            .map(|i| Case::from_judgments(y[i], [t[i], a[i], v[i]], field(grid, "kappa")))
            .collect()
    };
    let grids = &all["grids"];
    check(grids, "case_type", 0.0, |grid| {
        cases(grid)
            .iter()
            .map(|case| case.case_type)
            .collect::<Vec<_>>()
    });
    check(grids, "counts", 0.0, |grid| CaseCounts::count(&cases(grid)));
    check(grids, "metrics", 1e-9, |grid| {
        CaseScores::compute(&cases(grid), &numbers(grid, "pred"))
    });
}

#[test]
fn gate_weights() {
    let grid = vectors("gate");
    let [t, a, v, w_a, w_v] =
        ["y_t", "y_a", "y_v", "w_a", "w_v"].map(|key| field::<Vec<f32>>(&grid, key));
    for (i, key) in field::<Vec<usize>>(&grid, "key").into_iter().enumerate() {
        let weights = gate::weights(
            ModalityMask::new(key).unwrap(),
            [t[i], a[i], v[i]],
            field(&grid, "tau"),
        );
        assert_eq!(weights, [w_a[i], w_v[i]], "point {i}");
    }
}

#[test]
fn resampling() {
    check(&vectors("resample"), "expected", 1e-6, |case| {
        let rows: Vec<f32> = field(case, "x");
        let mut out = vec![0.0; field(case, "T")];
        prepare::resample(
            &rows[..field::<usize>(case, "length").clamp(1, rows.len())],
            1,
            &mut out,
        );
        out
    });
}

#[test]
fn patterns_are_parsed_by_name() {
    assert_eq!(
        ModalityMask::PATTERNS.map(ModalityMask::name),
        ["TAV", "TA", "TV", "AV", "T", "A", "V"]
    );
    assert_eq!(
        "tv".parse::<ModalityMask>().unwrap().to_array(),
        [true, false, true]
    );
    crate::assert_rejected("empty".parse::<ModalityMask>(), &["TAV, TA"]);
}
