//! The results printed in "Words Speak Louder?" (Li et al., 2026), and the runs that they belong
//! to.
//!
//! `published.csv` holds the authors' figures as fractions. Which settings each row stands for is
//! our reading of their batch script.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use sweeps::{Params, Value};

use crate::corpus::Corpus;
use crate::parameters::{self, RunParams};

const FIGURES: &str = include_str!("published.csv");

/// The parameter `mrbench_h`. In the CSV's corpus column, it marks a figure that is pooled over all
/// corpora.
const BENCHMARK: &str = "mrbench_h";

/// The parameters in which a run may differ from a published one, because they change no published
/// metric, or only its random draw.
const IGNORED_PARAMETERS: [&str; 6] = [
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
struct PublishedCorpus {
    name: &'static str,
    /// The sizes of the training, validation and test splits; `None` where the paper does not state
    /// them.
    splits: Option<[usize; 3]>,
    widths: [usize; 3],
    /// The numbers of consensus and conflict cases in the test split.
    cases: Option<[usize; 2]>,
}

/// A corpus whose split sizes are published.
const fn corpus(
    name: &'static str,
    splits: [usize; 3],
    widths: [usize; 3],
    cases: Option<[usize; 2]>,
) -> PublishedCorpus {
    PublishedCorpus {
        name,
        splits: Some(splits),
        widths,
        cases,
    }
}

/// A corpus that the paper uses only for MR-Bench-H. Its features are extracted like IEMOCAP's.
const fn benchmark_only(name: &'static str) -> PublishedCorpus {
    PublishedCorpus {
        name,
        splits: None,
        widths: [768, 65, 775],
        cases: None,
    }
}

const PUBLISHED_CORPORA: [PublishedCorpus; 7] = [
    corpus("mosi", [1284, 229, 686], [768, 5, 20], Some([187, 36])),
    corpus(
        "mosei",
        [16326, 1871, 4659],
        [768, 74, 35],
        Some([1669, 20]),
    ),
    corpus("sims", [1368, 456, 457], [768, 33, 709], Some([221, 31])),
    corpus("simsv2", [2722, 647, 1034], [768, 25, 177], Some([457, 73])),
    corpus("iemocap", [6740, 617, 2170], [768, 65, 775], None),
    benchmark_only("meld"),
    benchmark_only("mustardpp"),
];

fn find_corpus(dataset: &str) -> Result<&'static PublishedCorpus> {
    let known = PUBLISHED_CORPORA.iter().find(|known| known.name == dataset);
    known.with_context(|| format!("the paper has no table on the dataset `{dataset}`"))
}

/// The numbers of consensus and conflict cases behind the published figures on a corpus.
pub fn cases(dataset: &str) -> Option<[usize; 2]> {
    find_corpus(dataset).ok()?.cases
}

/// Fails unless a prepared corpus has the split sizes and the feature widths of the paper's.
pub fn check_corpus(dataset: &str, corpus: &Corpus) -> Result<()> {
    let sizes = [corpus.train(), corpus.valid(), corpus.test()].map(|split| split.len());
    check_shape(dataset, sizes, corpus.dims())
}

/// Checks a corpus's split sizes and feature widths against the published ones.
fn check_shape(dataset: &str, splits: [usize; 3], widths: [usize; 3]) -> Result<()> {
    let known = find_corpus(dataset)?;
    for (what, ours, published) in [
        ("split sizes", splits, known.splits.unwrap_or(splits)),
        ("feature widths", widths, known.widths),
    ] {
        ensure!(
            ours == published,
            "the {what} of `{dataset}` are {ours:?}, and the paper's {published:?}"
        );
    }
    Ok(())
}

/// Fails unless MR-Bench-H's figures are pooled as in the paper. `corpora` lists the corpora whose
/// runs match the paper's, and `mean` looks up a metric's mean over seeds.
pub fn check_benchmark(corpora: &[&str], mean: impl Fn(&str) -> Option<f64>) -> Result<()> {
    let mut missing = Vec::from_iter(PUBLISHED_CORPORA.iter().map(|known| known.name));
    missing.retain(|name| !corpora.contains(name));
    ensure!(
        missing.is_empty(),
        "MR-Bench-H's figure also needs the paper's runs on {}",
        missing.join(", ")
    );
    for (metric, published) in [("LS.n", 620.0), ("NS.n", 280.0), ("n_unanswered", 0.0)] {
        let ours = mean(metric).context("no seed has ended on every corpus yet")?;
        ensure!(
            ours == published,
            "`{metric}` is {ours} (the paper: {published})"
        );
    }
    Ok(())
}

/// The published figures of a run with these parameters. If there are none, the error says how the
/// run differs from the nearest published row.
pub fn figures(params: &Params) -> Result<Vec<Figure>> {
    let dataset = find_corpus(RunParams(params).dataset().unwrap_or_default())?.name;
    let mut figures = Vec::new();
    let mut nearest: Option<Vec<String>> = None;
    for line in FIGURES.lines().skip(1) {
        let [table, corpus, row, seeds, metric, value] = Vec::from_iter(line.split(','))[..] else {
            bail!("a published figure is damaged: {line}");
        };
        if corpus != dataset && !(corpus == BENCHMARK && params.contains_key(BENCHMARK)) {
            continue;
        }
        let published = row_params(table, dataset, row);
        let differences = differences(params, &published);
        if differences.is_empty() {
            figures.push(Figure {
                table,
                seeds: seeds.parse()?,
                metric,
                value: value.parse()?,
            });
        } else if published.get("method") == params.get("method")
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

/// Every parameter of a published row. Table S3 repeats the main comparison's figures for CH-SIMS,
/// so it is assumed to report the same runs.
fn row_params(table: &str, dataset: &str, row: &str) -> Params {
    let (method, extra): (_, &[(&str, Value)]) = match row {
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
    let mut params: Params = (named.iter().chain(extra))
        .map(|(key, value)| ((*key).into(), value.clone()))
        .collect();
    parameters::fill_defaults(&mut params, false);
    parameters::retain_read(&mut params);
    params
}

/// Describes each parameter in which a run differs from a published row.
fn differences(ours: &Params, published: &Params) -> Vec<String> {
    let shown = |params: &Params, key: &str| match params.get(key).map(ToString::to_string) {
        // The paper names no revision of its backbone.
        Some(name) if key == "backbone" => name.split('@').next().unwrap_or_default().to_owned(),
        None if key == "valid_mode" => "robust".to_owned(),
        value => value.unwrap_or_else(|| "not set".to_owned()),
    };
    let keys: BTreeSet<&str> = ours
        .keys()
        .chain(published.keys())
        .map(|key| key.as_ref())
        .collect();
    let difference = |key| {
        let ours = shown(ours, key);
        let published = shown(published, key);
        (ours != published).then(|| format!("`{key}` is {ours} (the paper: {published})"))
    };
    (keys
        .into_iter()
        .filter(|key| !IGNORED_PARAMETERS.contains(key)))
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
        let [default, selected] = ["1", "2"].map(|table| row_params(table, "mosi", "llm_fusion"));
        assert_eq!(value(&default, "Avg.Corr"), Some(("1", 0.507)));
        assert_eq!(value(&default, "Avg.MAE"), None);
        assert_eq!(value(&selected, "Avg.Corr"), Some(("2", 0.504)));
        assert_eq!(value(&selected, "Conf"), Some(("S3", 0.222)));
    }

    #[test]
    fn the_benchmark_has_one_figure_for_all_corpora() {
        for known in PUBLISHED_CORPORA {
            let mut params = row_params("S5", known.name, "cover_robust");
            params.insert(BENCHMARK.into(), Value::Bool(true));
            assert_eq!(value(&params, "LS.acc"), Some(("S5", 0.63)));
        }
        assert_eq!(value(&row_params("2", "mosi", "mult"), "LS.acc"), None);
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
            let mut params = row_params("1", "mosi", "cover");
            params.insert(key.into(), value);
            assert_eq!(figures(&params).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn another_corpus_under_the_same_name_is_refused() {
        let error = |splits, widths| check_shape("mosi", splits, widths).unwrap_err().to_string();
        assert!(check_shape("mosi", [1284, 229, 686], [768, 5, 20]).is_ok());
        assert!(error([1284, 229, 685], [768, 5, 20]).contains("split sizes"));
        assert!(error([1284, 229, 686], [768, 74, 47]).contains("feature widths"));
    }
}
