//! Predictions and benchmark items as people's scripts write them.

use std::fs;
use std::path::PathBuf;

use cover_protocol::corpus::SplitName;
use cover_protocol::mrbench_h::{Answer, Item, Scores};
use cover_protocol::{annotations, user_predictions};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{TestCorpus, assert_rejected};

const CASES: &str = r#"{"id": 1, "case_type": "conflict", "label_polarity": 1, "shortcut_polarity": -1}
{"id": 2, "case_type": "conflict", "label_polarity": -1, "shortcut_polarity": 1}"#;
const PREDICTIONS: &str = "{\"id\": 1, \"pred\": 0.5}\n{\"id\": 2, \"pred\": 0.25}";
const ITEMS: &str = r#"{"uid": 1, "source": "mosi", "source_id": "a", "source_split": "test", "category": "L", "label_polarity": 1, "distractor_polarity": -1}
{"uid": 2, "source": "mosi", "source_id": "b", "source_split": "test", "category": "L", "label_polarity": -1, "distractor_polarity": 1}"#;
const ANSWERS: &str = r#"{"uid": 1, "model": "m", "view": "full", "seed": 1, "polarity": 1}
{"uid": 2, "model": "m", "view": "full", "seed": 1, "polarity": 1}"#;

/// Edits that must not change any score. Each replaces the first match in a file.
const RESPELLINGS: &[(&str, &str)] = &[
    ("", ""),
    ("{", "\u{feff}{"),
    ("\n", "\r\n\r\n \t\r\n"),
    ("id\": 1,", "id\": 1.0,"),
    ("id\": 1,", "id\": \"1\","),
    ("polarity\": 1", "polarity\": 1.0"),
    ("polarity\": -1", "polarity\": \"-1\""),
    ("0.5", "\"5e-1\""),
    ("\"seed\": 1", "\"seed\": \"1\""),
    ("\"full\"", "\" Full\""),
    ("\"mosi\"", "\"CMU-MOSI\""),
    ("\"test\"", "null"),
    ("}", ", \"loss\": NaN}"),
];

/// Writes two files, and replaces the first `from` in each with `to`.
fn edited(texts: [&str; 2], (from, to): (&str, &str)) -> (TempDir, [PathBuf; 2]) {
    let folder = TempDir::new().unwrap();
    let paths = ["first.jsonl", "second.jsonl"].map(|name| folder.path().join(name));
    for (path, text) in paths.iter().zip(texts) {
        fs::write(path, text.replacen(from, to, 1)).unwrap();
    }
    (folder, paths)
}

fn mrbench_a(edit: (&str, &str)) -> anyhow::Result<[f64; 2]> {
    let (_folder, [cases, predictions]) = edited([CASES, PREDICTIONS], edit);
    let scores = annotations::score(&cases, &predictions)?;
    Ok([scores.conf, scores.short_err])
}

fn mrbench_h(edit: (&str, &str)) -> anyhow::Result<Value> {
    let (_folder, [items, answers]) = edited([ITEMS, ANSWERS], edit);
    let items = Item::read_all(&items)?;
    let answers = Answer::read_all(&answers)?;
    Ok(Scores::new(&items, &answers).results().into())
}

#[test]
fn respelled_rows_give_the_same_scores() {
    for &edit in RESPELLINGS {
        assert_eq!(mrbench_a(edit).unwrap(), [0.5, 0.5], "{edit:?}");
        let results = mrbench_h(edit).unwrap();
        assert_eq!(results.as_object().unwrap().len(), 1, "{edit:?}");
        let entry = &results["m|full"];
        assert_eq!(entry["LS"]["by_source"], json!({"mosi": 50.0}), "{edit:?}");
        assert_eq!(
            (&entry["missing"], &entry["seeds"]),
            (&json!(0), &json!([1]))
        );
    }
}

#[test]
fn a_prediction_that_is_no_number_is_refused_with_its_line() {
    for (written, cause) in [
        ("NaN", "null, NaN or an infinity"),
        ("-Infinity", "null, NaN or an infinity"),
        ("null", "null, NaN or an infinity"),
        ("\"nan\"", "\"nan\" is not a finite number"),
        ("\"0,25\"", "\"0,25\" is not a finite number"),
        ("[0.25]", "[0.25] is not a finite number"),
    ] {
        assert_rejected(
            mrbench_a(("0.25", written)),
            &["second.jsonl", "line 2", cause],
        );
    }
}

#[test]
fn a_polarity_that_is_no_sign_is_refused_with_its_line() {
    for written in ["2", "0.4", "\"positive\"", "true"] {
        let cause = format!("{written} is not a polarity");
        let label = format!("\"label_polarity\": {written}");
        let edit = ("\"label_polarity\": -1", &*label);
        assert_rejected(mrbench_a(edit), &["first.jsonl", "line 2", &cause]);
        assert_rejected(mrbench_h(edit), &["first.jsonl", "line 2", &cause]);
        let answer = format!("\"polarity\": {written}");
        assert_rejected(
            mrbench_h(("\"polarity\": 1", &answer)),
            &["second.jsonl", "line 1", &cause],
        );
    }
}

#[test]
fn an_answer_without_a_polarity_is_wrong() {
    for written in ["\"polarity\": null", "\"polarity\": NaN", "\"note\": 1"] {
        let results = mrbench_h(("\"polarity\": 1", written)).unwrap();
        assert_eq!(results["m|full"]["LS"]["acc"], 0.0);
    }
}

#[test]
fn an_item_without_a_distractor_counts_but_is_no_shortcut_error() {
    let edit = (
        "\"distractor_polarity\": 1",
        "\"distractor_polarity\": null",
    );
    for (edit, shortcut_errors) in [(("", ""), 50.0), (edit, 0.0)] {
        let scores = &mrbench_h(edit).unwrap()["m|full"]["LS"];
        assert_eq!(scores["acc"], 50.0);
        assert_eq!(scores["ShortErr"], shortcut_errors);
    }
}

#[test]
fn an_item_without_a_split_is_in_the_pool_of_a_corpus_that_has_one() {
    let split = |source: &str| {
        let items = ITEMS.replace("mosi", source);
        let (_folder, [items, _]) = edited([&items, ""], ("\"test\"", "null"));
        Item::read_all(&items).unwrap()[0].split()
    };
    for source in ["iemocap", "meld", "mustardpp"] {
        assert_eq!(split(source).unwrap(), SplitName::Pool);
    }
    assert_rejected(split("mosi"), &["`source_split`", "null", "mosi"]);
}

#[test]
fn a_json_list_is_named() {
    assert_rejected(mrbench_a(("{", "[{")), &["line 1", "no list around them"]);
}

#[test]
fn a_programs_predictions_may_be_quoted_but_must_be_finite() {
    let TestCorpus { folder, corpus, .. } = TestCorpus::reference("sims");
    let read = |pred: &str| {
        let mut text = String::new();
        for split in [corpus.valid(), corpus.test()] {
            for id in split.ids() {
                for pattern in cover_protocol::modality::ModalityMask::PATTERNS {
                    let split = split.name();
                    text += &format!(
                        "{{\"split\": \"{split}\", \"id\": {id:?}, \"pattern\": \"{pattern}\", \"pred\": {pred}}}\n"
                    );
                }
            }
        }
        let path = folder.path().join("predictions.jsonl");
        fs::write(&path, text).unwrap();
        user_predictions::read(&path, &corpus)
    };
    let table = read("\"0.5\"").unwrap();
    assert_eq!(table.test.patterns[6], vec![0.75; corpus.test().len()]);
    assert_rejected(read("NaN"), &["line 1", "NaN"]);
    assert_rejected(read("1e39"), &["line 1", "is not a finite number"]);
}
