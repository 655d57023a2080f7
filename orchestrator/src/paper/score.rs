//! `orch score`: scores any model's predictions on MR-Bench-A or MR-Bench-H.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use cover_protocol::annotations;
use cover_protocol::corpus::{SplitName, known};
use cover_protocol::mrbench_h::{Answer, Category, Item, Scores};
use diagnostic::UsageError;
use results::{SimpleTable, TableValue};
use serde_json::{Value, json};

use crate::output::{Anonymity, TableFormat, counted, emit, emit_json, say, terminal_width};
use crate::settings::{Flags, Folders, Settings};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// How to print the figures; `json` is the authors' format
    #[arg(long, global = true, value_enum, default_value_t)]
    format: TableFormat,
    #[command(flatten)]
    anonymity: Anonymity,
}

#[derive(Debug, clap::Subcommand)]
enum Benchmark {
    /// Accuracy on consensus and conflict cases, from rows {"id", "pred"} on the label scale
    #[command(group = ArgGroup::new("source").args(["items", "dataset"]).required(true))]
    MrbenchA {
        /// The split's annotations, such as mosi_test.jsonl
        #[arg(long, visible_alias = "annotations", value_name = "FILE")]
        items: Option<PathBuf>,
        /// Or take this corpus's test annotations from the data folder
        #[arg(long)]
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

/// A benchmark's scores, as the authors' JSON and as a table.
type Scored = (Value, SimpleTable);

/// Scores the predictions, and prints the scores in the requested format.
pub fn run(args: &Args, folders: &Folders) -> Result<()> {
    let (json, mut table) = score(args, folders)?;
    args.anonymity.apply(None, args.format, |anonymizer| {
        anonymizer.simple_table(&mut table)
    })?;
    Ok(match args.format {
        TableFormat::Table => emit(table.terminal(terminal_width())),
        TableFormat::Md => emit(table.markdown()),
        TableFormat::Latex => emit(table.latex()),
        TableFormat::Csv => emit(table.csv()),
        TableFormat::Json => emit_json(&json),
    }?)
}

/// Reads and scores the user's files.
fn score(args: &Args, folders: &Folders) -> Result<Scored, UsageError> {
    Ok(match &args.benchmark {
        Benchmark::MrbenchA {
            items,
            dataset,
            predictions,
        } => {
            let annotations = match items {
                Some(file) => file.clone(),
                None => test_annotations(dataset.as_deref().unwrap_or_default(), folders)?,
            };
            mrbench_a(&annotations, predictions)?
        }
        Benchmark::MrbenchH { items, predictions } => mrbench_h(items, predictions, args.format)?,
    })
}

/// The file in the data folder that annotates a corpus's test split.
fn test_annotations(dataset: &str, folders: &Folders) -> Result<PathBuf, UsageError> {
    let name = known::find_by_spelling(dataset).map_or(dataset, |known| known.name);
    let settings = Settings::load(&[], &Flags::default())?;
    let folder = super::data_folder(&settings, folders).annotations();
    let file = annotations::file(&folder, name, SplitName::Test);
    if !file.exists() {
        return Err(UsageError::new(format!("{} is missing", file.display())).hint(
            "name the annotations with --items; `orch export` writes those that a sweep was scored with",
        ));
    }
    Ok(file)
}

fn percent(figure: Option<f64>) -> TableValue {
    figure.map_or(TableValue::Empty, |figure| TableValue::Number(figure, 1))
}

fn count(count: usize) -> TableValue {
    TableValue::Number(count as f64, 0)
}

/// Scores a predictions file on MR-Bench-A, as JSON and as a table.
fn mrbench_a(annotations: &Path, predictions: &Path) -> Result<Scored> {
    let scores = annotations::score(annotations, predictions)?;
    let unannotated = annotations::count_unannotated(annotations, predictions)?;
    if unannotated > 0 {
        let rows = counted(unannotated, "row");
        say(&format!(
            "left out, for an id that has no annotation: {rows}"
        ));
    }
    let rows = [
        ("Cons", scores.cons, scores.n_consensus),
        ("Conf", scores.conf, scores.n_conflict),
        ("ShortErr", scores.short_err, scores.n_conflict),
    ];
    let row = |(name, fraction, cases): (&str, f64, _)| {
        vec![
            TableValue::Text(name.into()),
            percent(Some(100.0 * fraction)),
            count(cases),
        ]
    };
    let table = SimpleTable {
        header: vec!["metric", "percent", "cases"],
        rows: rows.map(row).into(),
    };
    Ok((serde_json::to_value(scores)?, table))
}

/// Scores the pooled answers of `files` on MR-Bench-H, as JSON and as a table.
fn mrbench_h(items: &Path, files: &[PathBuf], format: TableFormat) -> Result<Scored> {
    let items = Item::read_all(items)?;
    let mut answers = Vec::new();
    for file in files {
        answers.append(&mut Answer::read_all(file)?);
    }
    let scores = Scores::new(&items, &answers);
    ensure!(
        scores.unknown < answers.len(),
        "no prediction has the uid of an item"
    );
    if scores.unknown > 0 {
        let rows = counted(scores.unknown, "row");
        say(&format!("left out, for a uid that no item has: {rows}"));
    }
    if scores.replaced > 0 {
        let rows = counted(scores.replaced, "row");
        say(&format!(
            "left out, for a later row with the same model, view, seed and uid: {rows}"
        ));
    }
    let [ls, ns] = Category::ALL.map(|category| 100.0 * category.always_negative(&items));
    if format == TableFormat::Json {
        say(&format!(
            "always answering negative scores {ls:.1} on LS and {ns:.1} on NS"
        ));
    }
    let results = scores.results();
    let always_negative = json!({"LS": {"acc": ls}, "NS": {"acc": ns}});
    let mut rows = Vec::new();
    for (name, entry) in results
        .iter()
        .filter(|(_, entry)| entry.get("LS").is_some())
    {
        let (model, view) = name.rsplit_once('|').context("a result has no view")?;
        let text_override = results.get(&format!("{model}|text_override"));
        rows.push(mrbench_h_row(
            model,
            view,
            entry,
            text_override.filter(|_| view == "full"),
        ));
    }
    rows.push(mrbench_h_row("always negative", "", &always_negative, None));
    let figures = MRBENCH_H_COLUMNS.map(|(name, _)| name);
    let header = [
        &["model", "view", "seeds"][..],
        &figures,
        &["missing", "text override"],
    ]
    .concat();
    Ok((results.into(), SimpleTable { header, rows }))
}

/// The columns of MR-Bench-H's table, each with its JSON pointer into an entry of the authors' results.
const MRBENCH_H_COLUMNS: [(&str, &str); 7] = [
    ("LS.acc", "/LS/acc"),
    ("LS.std", "/LS/std"),
    ("LS.low", "/LS/ci95/0"),
    ("LS.high", "/LS/ci95/1"),
    ("NS.acc", "/NS/acc"),
    ("NS.std", "/NS/std"),
    ("LS.ShortErr", "/LS/ShortErr"),
];

/// The table row for one `entry` of the authors' results. `text_override` is the model's entry for
/// how often the text overrides the other modalities.
fn mrbench_h_row(
    model: &str,
    view: &str,
    entry: &Value,
    text_override: Option<&Value>,
) -> Vec<TableValue> {
    let seeds = entry["seeds"].as_array().map(Vec::len);
    let figure = |(name, pointer): (&str, &str)| {
        let found = entry
            .pointer(pointer)
            .filter(|_| !name.ends_with("std") || seeds > Some(1));
        // The interval's lower end can be a rounding error below 0.
        percent(found.and_then(Value::as_f64).map(f64::abs))
    };
    let mut row = Vec::from([model, view].map(|text| TableValue::Text(text.into())));
    row.push(seeds.map_or(TableValue::Empty, count));
    row.extend(MRBENCH_H_COLUMNS.map(figure));
    row.push(
        (entry["missing"].as_f64())
            .map_or(TableValue::Empty, |missing| TableValue::Number(missing, 0)),
    );
    row.push(percent(
        text_override.and_then(|entry| entry["rate"].as_f64()),
    ));
    row
}
