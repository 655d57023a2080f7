//! MR-Bench-A's files, read and written.

use std::fs;
use std::path::{Path, PathBuf};

use cover_protocol::annotations;
use cover_protocol::corpus::SplitName;
use serde_json::{Value, json};

use crate::{TestCorpus, assert_rejected, golden, read_json};

fn authors() -> PathBuf {
    golden("e2e/data/mrbench_a")
}

fn rows_by_id(folder: &Path, name: &str, split: SplitName) -> Vec<Value> {
    let text = fs::read_to_string(annotations::file(folder, name, split)).unwrap();
    let mut rows: Vec<Value> = text
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    rows.sort_by_key(|row| row["id"].to_string());
    rows
}

fn assert_authors_rows(folder: &Path, name: &str) {
    for split in SplitName::REQUIRED {
        assert_eq!(
            rows_by_id(folder, name, split),
            rows_by_id(&authors(), name, split)
        );
    }
}

#[test]
fn human_labels_give_the_authors_files() {
    let TestCorpus { folder, corpus, .. } = TestCorpus::reference("sims");
    annotations::from_human_labels(&corpus, folder.path()).unwrap();
    assert_authors_rows(folder.path(), "sims");
    assert_eq!(
        read_json(&folder.path().join("sims_stats.json")),
        read_json(&authors().join("sims_stats.json"))
    );
}

#[test]
fn experts_judgments_give_the_authors_files() {
    let TestCorpus { folder, corpus, .. } = TestCorpus::reference("mosi");
    let judgments = [corpus.train(), corpus.valid(), corpus.test()]
        .map(|split| annotations::judgments(&authors(), &corpus, split).unwrap());
    annotations::from_experts(&corpus, &judgments, folder.path()).unwrap();
    assert_authors_rows(folder.path(), "mosi");
    assert_eq!(
        read_json(&folder.path().join("mosi_stats.json")),
        read_json(&authors().join("mosi_stats.json"))
    );
    assert_rejected(
        annotations::from_human_labels(&corpus, folder.path()),
        &["no human unimodal labels"],
    );
}

#[test]
fn supplied_annotations_are_copied() {
    let TestCorpus { folder, corpus, .. } = TestCorpus::reference("mosi");
    assert_rejected(
        annotations::from_supplied(&corpus, folder.path(), folder.path()),
        &["mosi_train.jsonl"],
    );
    annotations::from_supplied(&corpus, &authors(), folder.path()).unwrap();
    assert_authors_rows(folder.path(), "mosi");
    assert_eq!(
        read_json(&folder.path().join("mosi_stats.json"))["test"],
        read_json(&authors().join("mosi_stats.json"))["test"]
    );
}

#[test]
fn training_judgments_are_rounded_and_have_no_types() {
    let TestCorpus { folder, corpus, .. } = TestCorpus::reference("mosi");
    let write = |values: [f32; 3]| {
        annotations::training_judgments(
            &corpus,
            &values.map(|value| vec![value; 70]),
            folder.path(),
        )
    };
    write([0.123_456, -0.031_25, 0.0]).unwrap();
    let row = &rows_by_id(folder.path(), "mosi", SplitName::Train)[0];
    assert_eq!(
        *row,
        json!({ "id": row["id"], "unimodal": { "t": 0.1235, "a": -0.0312, "v": 0.0 } })
    );
    assert_rejected(write([0.0, f32::NAN, 0.0]), &["not finite"]);
    assert_eq!(
        annotations::judgments(folder.path(), &corpus, corpus.train()).unwrap()[0],
        [0.1235; 70]
    );
}

#[test]
fn rows_are_matched_by_id_however_the_file_is_saved() {
    let TestCorpus { folder, corpus, .. } = TestCorpus::reference("sims");
    let clean =
        fs::read_to_string(annotations::file(&authors(), "sims", SplitName::Valid)).unwrap();
    let lines: Vec<_> = clean.lines().rev().collect();
    let read = |text: String| {
        fs::write(
            annotations::file(folder.path(), "sims", SplitName::Valid),
            text,
        )
        .unwrap();
        annotations::cases(folder.path(), &corpus, corpus.valid())
    };
    let untidy = format!("\u{feff}{}\r\n{{\"id\": 7}}\r\n", lines.join("\r\n \r\n"));
    assert_eq!(
        read(untidy).unwrap(),
        annotations::cases(&authors(), &corpus, corpus.valid()).unwrap()
    );
    assert_rejected(
        read(lines[1..].join("\n")),
        &["sims_valid.jsonl", "no row for", &corpus.valid().ids()[19]],
    );
    assert_rejected(
        read(format!("{clean}{}", lines[0])),
        &["line 21 repeats the id"],
    );
    assert_rejected(
        read(clean.replacen("other", "odd", 1)),
        &["on line 1", "odd"],
    );
    assert_rejected(
        annotations::judgments(&authors(), &corpus, corpus.train()),
        &["unimodal"],
    );
}
