//! The figures printed in "Words Speak Louder?" (Li et al., 2026), and the runs that they are of.
//!
//! `published.csv` holds the authors' figures as fractions. Which settings each row stands for is
//! our reading of their batch script.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use sweeps::{Params, Value};

use crate::corpus::Corpus;
use crate::parameters::{self, RunParams};

const FIGURES: &str = include_str!("published.csv");

/// Stands for the corpus of a figure that is pooled over all of them, and is a run's parameter.
const BENCHMARK: &str = "mrbench_h";

/// The parameters that change no figure of the tables, or only which draw it is.
const FREE: [&str; 6] = [
    "seed",
    "preset",
    "eval_batch",
    "share_views",
    "diagnose",
    BENCHMARK,
];

/// One published mean.
#[derive(Clone, Debug, PartialEq)]
pub struct Figure {
    /// The table's number in the paper.
    pub table: &'static str,
    pub seeds: usize,
    pub metric: &'static str,
    pub value: f64,
}

/// One of the paper's corpora, as the authors had it.
struct Shape {
    name: &'static str,
    /// `None` where the paper does not state them.
    splits: Option<[usize; 3]>,
    widths: [usize; 3],
    /// The consensus and the conflict cases of its test split.
    cases: Option<[usize; 2]>,
}

const fn shape(
    name: &'static str,
    splits: [usize; 3],
    widths: [usize; 3],
    cases: Option<[usize; 2]>,
) -> Shape {
    Shape {
        name,
        splits: Some(splits),
        widths,
        cases,
    }
}

/// A corpus that is only in MR-Bench-H. Its features are extracted as IEMOCAP's are.
const fn unstated(name: &'static str) -> Shape {
    Shape {
        name,
        splits: None,
        widths: [768, 65, 775],
        cases: None,
    }
}

const SHAPES: [Shape; 7] = [
    shape("mosi", [1284, 229, 686], [768, 5, 20], Some([187, 36])),
    shape(
        "mosei",
        [16326, 1871, 4659],
        [768, 74, 35],
        Some([1669, 20]),
    ),
    shape("sims", [1368, 456, 457], [768, 33, 709], Some([221, 31])),
    shape("simsv2", [2722, 647, 1034], [768, 25, 177], Some([457, 73])),
    shape("iemocap", [6740, 617, 2170], [768, 65, 775], None),
    unstated("meld"),
    unstated("mustardpp"),
];

fn shape_of(dataset: &str) -> Result<&'static Shape> {
    let shape = SHAPES.iter().find(|shape| shape.name == dataset);
    shape.with_context(|| format!("the paper has no table on the dataset `{dataset}`"))
}

/// The consensus and the conflict cases that the published figures on a corpus rest on.
pub fn cases(dataset: &str) -> Option<[usize; 2]> {
    shape_of(dataset).ok()?.cases
}

/// Fails unless a prepared corpus has the split sizes and the feature widths of the paper's.
pub fn check_corpus(dataset: &str, corpus: &Corpus) -> Result<()> {
    let sizes = [corpus.train(), corpus.valid(), corpus.test()].map(|split| split.len());
    check_shape(dataset, sizes, corpus.dims())
}

fn check_shape(dataset: &str, splits: [usize; 3], widths: [usize; 3]) -> Result<()> {
    let shape = shape_of(dataset)?;
    for (what, ours, theirs) in [
        ("split sizes", splits, shape.splits.unwrap_or(splits)),
        ("feature widths", widths, shape.widths),
    ] {
        ensure!(
            ours == theirs,
            "the {what} of `{dataset}` are {ours:?}, and the paper's {theirs:?}"
        );
    }
    Ok(())
}

/// Fails unless MR-Bench-H's figures are pooled as the paper's are. `corpora` are those whose runs
/// are the paper's, and `mean` looks up a metric.
pub fn check_benchmark(corpora: &[&str], mean: impl Fn(&str) -> Option<f64>) -> Result<()> {
    let mut lacking = Vec::from_iter(SHAPES.iter().map(|shape| shape.name));
    lacking.retain(|name| !corpora.contains(name));
    ensure!(
        lacking.is_empty(),
        "MR-Bench-H's figure also needs the paper's runs on {}",
        lacking.join(", ")
    );
    for (metric, theirs) in [("LS.n", 620.0), ("NS.n", 280.0), ("n_unanswered", 0.0)] {
        let ours = mean(metric).context("no seed has ended on every corpus yet")?;
        ensure!(ours == theirs, "`{metric}` is {ours} (the paper: {theirs})");
    }
    Ok(())
}

/// The published figures of a run with these parameters, or else how it differs from the nearest.
pub fn figures(params: &Params) -> Result<Vec<Figure>> {
    let dataset = shape_of(RunParams(params).dataset().unwrap_or_default())?.name;
    let (mut figures, mut nearest) = (Vec::new(), None::<Vec<String>>);
    for line in FIGURES.lines().skip(1) {
        let [table, corpus, row, seeds, metric, value] = Vec::from_iter(line.split(','))[..] else {
            bail!("a published figure is damaged: {line}");
        };
        if corpus != dataset && !(corpus == BENCHMARK && params.contains_key(BENCHMARK)) {
            continue;
        }
        let theirs = settings(table, dataset, row);
        let differences = differences(params, &theirs);
        if differences.is_empty() {
            figures.push(Figure {
                table,
                seeds: seeds.parse()?,
                metric,
                value: value.parse()?,
            });
        } else if theirs.get("method") == params.get("method")
            && nearest
                .as_ref()
                .is_none_or(|known| differences.len() < known.len())
        {
            nearest = Some(differences);
        }
    }
    match nearest {
        _ if !figures.is_empty() => Ok(figures),
        Some(differences) => bail!("{}", differences.join(", ")),
        None => bail!("the paper has no row of this method on `{dataset}`"),
    }
}

/// Every parameter of a published row. Table S3 repeats the main comparison's figures for
/// CH-SIMS, so it is taken to be of those runs.
fn settings(table: &str, dataset: &str, row: &str) -> Params {
    let (method, own): (_, &[(&str, Value)]) = match row {
        "steering" => ("llm_fusion", &[("mode", "steering".into())]),
        "override" => (
            "llm_fusion",
            &[("mode", "robust".into()), ("tau_test", 0.3.into())],
        ),
        "reweight" => ("llm_fusion", &[("conflict_weight", Value::Int(5))]),
        "no_gate" => ("cover", &[("gate", Value::Bool(false))]),
        "cover_robust" => ("cover", &[("mode", "robust".into())]),
        method => (method, &[]),
    };
    let preset = match (table, method) {
        ("1", _) | ("3", "cover") => "default",
        _ => "selected",
    };
    let named = [("dataset", dataset), ("method", method), ("preset", preset)];
    let named = named.map(|(key, name)| (key, Value::from(name)));
    let mut params: Params = (named.iter().chain(own))
        .map(|(key, value)| ((*key).into(), value.clone()))
        .collect();
    parameters::fill_defaults(&mut params, false);
    parameters::retain_read(&mut params);
    params
}

fn differences(ours: &Params, theirs: &Params) -> Vec<String> {
    let shown = |params: &Params, key: &str| match params.get(key).map(ToString::to_string) {
        // The paper names no revision of its backbone.
        Some(name) if key == "backbone" => name.split('@').next().unwrap_or_default().to_owned(),
        None if key == "valid_mode" => "robust".to_owned(),
        value => value.unwrap_or_else(|| "not set".to_owned()),
    };
    let keys: BTreeSet<&str> = ours.keys().chain(theirs.keys()).map(|key| &**key).collect();
    let difference = |key| {
        let (ours, theirs) = (shown(ours, key), shown(theirs, key));
        (ours != theirs).then(|| format!("`{key}` is {ours} (the paper: {theirs})"))
    };
    (keys.into_iter().filter(|key| !FREE.contains(key)))
        .filter_map(difference)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(params: &Params, metric: &str) -> Option<(&'static str, f64)> {
        let found = figures(params)
            .unwrap()
            .into_iter()
            .find(|figure| figure.metric == metric);
        found.map(|figure| (figure.table, figure.value))
    }

    #[test]
    fn a_preset_decides_between_the_tables() {
        let [default, selected] = ["1", "2"].map(|table| settings(table, "mosi", "llm_fusion"));
        assert_eq!(value(&default, "Avg.Corr"), Some(("1", 0.507)));
        assert_eq!(value(&default, "Avg.MAE"), None);
        assert_eq!(value(&selected, "Avg.Corr"), Some(("2", 0.504)));
        assert_eq!(value(&selected, "Conf"), Some(("S3", 0.222)));
    }

    #[test]
    fn the_benchmark_has_one_figure_for_all_corpora() {
        for shape in SHAPES {
            let mut params = settings("S5", shape.name, "cover_robust");
            params.insert(BENCHMARK.into(), Value::Bool(true));
            assert_eq!(value(&params, "LS.acc"), Some(("S5", 0.63)));
        }
        assert_eq!(value(&settings("2", "mosi", "mult"), "LS.acc"), None);
    }

    #[test]
    fn any_other_setting_is_named() {
        for (key, value, expected) in [
            ("epochs", Value::Int(2), "`epochs` is 2 (the paper: 30)"),
            (
                "backbone",
                "demo".into(),
                "`backbone` is demo (the paper: Qwen/Qwen3-0.6B)",
            ),
            (
                "backbone_layers",
                Value::Int(4),
                "`backbone_layers` is 4 (the paper: not set)",
            ),
            (
                "dataset",
                "demo".into(),
                "the paper has no table on the dataset `demo`",
            ),
        ] {
            let mut params = settings("1", "mosi", "cover");
            params.insert(key.into(), value);
            assert_eq!(figures(&params).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn another_corpus_under_the_same_name_is_refused() {
        let refusal = |splits, widths| check_shape("mosi", splits, widths).unwrap_err().to_string();
        assert!(check_shape("mosi", [1284, 229, 686], [768, 5, 20]).is_ok());
        assert!(refusal([1284, 229, 685], [768, 5, 20]).contains("split sizes"));
        assert!(refusal([1284, 229, 686], [768, 74, 47]).contains("feature widths"));
    }
}
