//! The irregularities of real corpus files, and arrays of the wrong shape.

use std::fs;

use cover_protocol::corpus::{LabelRange, known};
use cover_protocol::{CoverPlanner, DataFolder, prepare};
use formats::hub::Hub;
use serde_json::{Value, json};
use sweeps::{Overrides, PlanContext, Recipe};
use tempfile::NamedTempFile;

use crate::{TestCorpus, assert_rejected};

const SAMPLES: usize = 8;

/// Appends the pickle opcodes of dicts, lists, strings and floats.
fn dump(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Object(entries) => {
            out.extend(b"}(");
            for (key, value) in entries {
                dump(&json!(key), out);
                dump(value, out);
            }
            out.push(b'u');
        }
        Value::Array(items) => {
            out.extend(b"](");
            for item in items {
                dump(item, out);
            }
            out.push(b'e');
        }
        Value::String(text) => {
            out.push(b'X');
            out.extend((text.len() as u32).to_le_bytes());
            out.extend(text.as_bytes());
        }
        number => {
            out.push(b'G');
            out.extend(number.as_f64().unwrap().to_be_bytes());
        }
    }
}

/// A pickle whose text has `steps` steps, with these fields in every split.
fn pickle(steps: usize, fields: Value) -> NamedTempFile {
    let features = Vec::from_iter((0..steps).map(|step| [step + 1, 7]));
    let mut split = json!({
        "id": Vec::from_iter((0..SAMPLES).map(|index| index.to_string())),
        "regression_labels": vec![0.5; SAMPLES],
    });
    for key in ["text", "audio", "vision"] {
        split[key] = each(&features);
    }
    for (key, value) in fields.as_object().unwrap() {
        split[key] = value.clone();
    }
    let mut bytes = b"\x80\x03".to_vec();
    dump(
        &json!({"train": split, "valid": split, "test": split}),
        &mut bytes,
    );
    bytes.push(b'.');
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

/// The same value for every sample.
fn each(value: impl serde::Serialize) -> Value {
    json!(vec![json!(value); SAMPLES])
}

fn prepared(file: &NamedTempFile, name: &str) -> anyhow::Result<TestCorpus> {
    let range = known::find(name).map_or(LabelRange::symmetric(2.0), |known| known.label_range);
    TestCorpus::write_with(|out| prepare::from_pickle(file.path(), name, range, 2, out))
}

#[test]
fn a_few_labels_just_outside_a_known_range_are_kept_unclipped() {
    let labels = [2.5, 2.5, 2.5, 2.5, 0.0, 1.0, -2.0, 2.0];
    let file = pickle(4, json!({ "regression_labels": labels }));
    let corpus = prepared(&file, "iemocap").unwrap().corpus;
    assert_eq!(corpus.train().labels(), labels);
    assert_rejected(prepared(&file, "custom"), &["is 2.5", "[-2, 2]"]);
}

#[test]
fn labels_on_another_scale_are_refused() {
    for (labels, cause) in [
        ([1.0, 2.0, 1.5, 2.5, 3.0, 5.0, 2.0, 2.0], "is 3, outside"),
        ([2.5, 2.5, 2.5, -2.5, -2.5, 0.0, 0.0, 0.0], "5 of its 8"),
    ] {
        let file = pickle(4, json!({ "regression_labels": labels }));
        assert_rejected(prepared(&file, "iemocap"), &[cause, "[-2, 2]"]);
    }
}

/// Two pickles with texts of two tokens: `text_bert` is 3 × steps in one, and steps × 3 in the other.
fn both_axis_orders(steps: usize) -> [NamedTempFile; 2] {
    let padded = |tokens: [u32; 2]| [&tokens[..], &vec![0; steps - 2]].concat();
    let rows = [padded([101, 102]), padded([1, 1]), padded([0, 0])];
    let columns = Vec::from_iter((0..steps).map(|step| rows.each_ref().map(|row| row[step])));
    [each(rows), each(columns)].map(|inputs| pickle(steps, json!({ "text_bert": inputs })))
}

#[test]
fn text_bert_gives_the_same_corpus_in_either_axis_order() {
    for steps in [2, 3, 5] {
        for file in both_axis_orders(steps) {
            let corpus = prepared(&file, "custom").unwrap().corpus;
            let text = corpus
                .test()
                .sample(cover_protocol::modality::Modality::Text, 0);
            let text = Vec::from_iter(text.iter().map(|value| value.to_f32()));
            assert_eq!(text, [1.0, 7.0, 2.0, 7.0], "{steps} steps");
        }
    }
}

#[test]
fn only_a_file_with_transposed_text_bert_gets_the_extra_job_parameter() {
    let has_parameter = both_axis_orders(5).map(|file| {
        let folder = tempfile::tempdir().unwrap();
        let recipe = folder.path().join("r.toml");
        let params = format!(
            "dataset = {:?}, label_range = [-2, 2], backbone = 'demo', batch = 2",
            file.path()
        );
        fs::write(&recipe, format!("params = {{ {params} }}")).unwrap();
        let context = PlanContext {
            store: folder.path().join("store"),
            digests: folder.path().join("digests"),
            dry_run: true,
        };
        let mut planner =
            CoverPlanner::with_hub(DataFolder::default(), true, Hub::from_variables(|_| None));
        let recipe = Recipe::load(&recipe).unwrap();
        let plan = sweeps::plan(&recipe, &Overrides::default(), &mut planner, &context).unwrap();
        plan.graph.jobs[0]
            .params
            .contains_key("transposed_text_bert")
    });
    assert_eq!(has_parameter, [false, true]);
}

#[test]
fn an_array_of_an_unexpected_shape_is_refused_by_its_key() {
    let ones = [1; 4];
    for (key, value, cause) in [
        ("text_bert", each(ones), "shape [8, 4]"),
        ("text_bert", each([ones; 2]), "shape [8, 2, 4]"),
        ("text_bert", each([ones; 4]), "shape [8, 4, 4]"),
        ("text_bert", each([[1; 6]; 3]), "6 steps, but `text` has 4"),
        ("text_bert", each([ones, [101, 5, 102, 0], ones]), "mask"),
        ("text_bert", each([ones, [0, 0, 1, 1], ones]), "mask"),
        ("text_bert", json!([[ones, ones, ones]]), "1 lengths"),
        ("text", each(ones), "shape [8, 4]"),
        ("audio", each([[ones; 2]; 2]), "nested too deeply"),
        ("audio_lengths", each([1, 2]), "shape [8, 2]"),
        ("vision_lengths", json!(3), "shape []"),
        ("regression_labels", each([0, 1]), "shape [8, 2]"),
        ("regression_labels", json!([each(0)]), "shape [1, 8]"),
        ("id", each(["video", "clip"]), "a list"),
    ] {
        let file = pickle(4, json!({ key: value }));
        assert_rejected(prepared(&file, "custom"), &[&format!("`{key}`"), cause]);
    }
}
