//! `orch score`: the two benchmarks' figures for predictions from anywhere.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use protocol::annotations;
use protocol::corpus::{SplitName, known};
use protocol::mrbench_h::{Answer, Category, Item, Scores};
use runs::grid;
use serde_json::{Map, Value};

use crate::exit::refusal;
use crate::output::{clean, counted, emit, emit_json, say};
use crate::settings::Folders;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// A table, or the authors' JSON
    #[arg(long, global = true, default_value = "table", value_parser = ["table", "json"])]
    format: String,
}

#[derive(Debug, clap::Subcommand)]
enum Benchmark {
    /// Accuracy on consensus and conflict cases, from rows {"id", "pred"} on the label scale
    MrbenchA {
        /// The split's annotations, such as mosi_test.jsonl
        #[arg(long, visible_alias = "annotations", value_name = "FILE")]
        items: Option<PathBuf>,
        /// Or take this corpus's test annotations from the data folder
        #[arg(long, required_unless_present = "items", conflicts_with = "items")]
        dataset: Option<String>,
        /// A JSONL file with a row for each sample
        predictions: PathBuf,
    },
    /// Accuracy on the clips, from rows {"uid", "model", "view", "seed", "polarity"}
    MrbenchH {
        /// The benchmark's test.jsonl
        #[arg(long, value_name = "FILE")]
        items: PathBuf,
        /// JSONL files, which are pooled
        #[arg(required = true)]
        predictions: Vec<PathBuf>,
    },
}

pub fn run(args: &Args, folders: &Folders) -> Result<()> {
    let scored = match &args.benchmark {
        Benchmark::MrbenchA {
            items,
            dataset,
            predictions,
        } => {
            let file = items.clone().unwrap_or_else(|| {
                let name = dataset.as_deref().unwrap_or_default();
                let name = known::find(name).map_or(name, |known| known.name);
                annotations::file(&folders.data.join("mrbench_a"), name, SplitName::Test)
            });
            mrbench_a(&file, predictions)
        }
        Benchmark::MrbenchH { items, predictions } => mrbench_h(items, predictions, &args.format),
    };
    let (json, table) = scored.map_err(refusal)?;
    Ok(match &*args.format {
        "json" => emit_json(&json),
        _ => emit(clean(&table)),
    }?)
}

fn one_decimal(value: Option<f64>) -> String {
    let finite = value.filter(|value| value.is_finite());
    finite.map_or("-".into(), |value| format!("{value:.1}"))
}

fn mrbench_a(annotations: &Path, predictions: &Path) -> Result<(Value, String)> {
    let scores = annotations::score(annotations, predictions)?;
    let rows = [
        ("Cons", scores.cons, scores.n_consensus),
        ("Conf", scores.conf, scores.n_conflict),
        ("ShortErr", scores.short_err, scores.n_conflict),
    ];
    let rows = rows.map(|(name, share, cases)| {
        vec![
            name.into(),
            one_decimal(Some(100.0 * share)),
            format!("of {}", counted(cases, "case")),
        ]
    });
    Ok((serde_json::to_value(scores)?, grid(rows)))
}

fn mrbench_h(items: &Path, files: &[PathBuf], format: &str) -> Result<(Value, String)> {
    let items = Item::read_all(items)?;
    let answers = files.iter().map(|file| Answer::read_all(file));
    let answers = answers.collect::<Result<Vec<_>>>()?.concat();
    let scores = Scores::new(&items, &answers);
    ensure!(
        scores.unknown < answers.len(),
        "no prediction has the uid of an item"
    );
    if scores.unknown > 0 {
        say(&format!(
            "left out, for a uid that no item has: {}",
            counted(scores.unknown, "row")
        ));
    }
    let floors =
        Category::ALL.map(|category| one_decimal(Some(100.0 * category.always_negative(&items))));
    if format == "json" {
        say(&format!(
            "always answering negative scores {} on LS and {} on NS",
            floors[0], floors[1]
        ));
    }
    let results = scores.results();
    let table = clips_table(&results, floors).context("the scores are incomplete")?;
    Ok((results.into(), table))
}

/// `floors` are the accuracies of always answering negative.
fn clips_table(results: &Map<String, Value>, [ls, ns]: [String; 2]) -> Option<String> {
    let header = [
        "model",
        "view",
        "seeds",
        "LS.acc",
        "95% interval",
        "NS.acc",
        "LS.ShortErr",
        "missing",
        "text override",
    ];
    let mut rows = vec![header.map(String::from).to_vec()];
    for (name, entry) in results
        .iter()
        .filter(|(_, entry)| entry.get("LS").is_some())
    {
        let (model, view) = name.rsplit_once('|')?;
        let seeds = entry["seeds"].as_array()?.len();
        let figure = |value: &Value| one_decimal(value.as_f64());
        let accuracy = |part: &Value| match seeds {
            1 => figure(&part["acc"]),
            _ => format!("{} ± {}", figure(&part["acc"]), figure(&part["std"])),
        };
        let end = |end: usize| one_decimal(entry["LS"]["ci95"][end].as_f64().map(f64::abs));
        let overridden = results
            .get(&format!("{model}|text_override"))
            .filter(|_| view == "full");
        rows.push(vec![
            model.into(),
            view.into(),
            seeds.to_string(),
            accuracy(&entry["LS"]),
            format!("{} to {}", end(0), end(1)),
            accuracy(&entry["NS"]),
            figure(&entry["LS"]["ShortErr"]),
            entry["missing"].to_string(),
            overridden
                .map(|entry| figure(&entry["rate"]))
                .unwrap_or_default(),
        ]);
    }
    rows.push(
        ["always negative", "", "", &ls, "", &ns]
            .map(String::from)
            .to_vec(),
    );
    Some(grid(rows))
}
