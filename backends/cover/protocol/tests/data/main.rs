//! Corpora and evaluation, tested against the reference vectors and against files that Python
//! wrote.

mod annotations;
mod demo;
mod functions;
mod jsonl;
mod prepare;
mod real_corpora;
mod results;

use std::path::{Path, PathBuf};

use cover_protocol::corpus::{Corpus, known};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

fn golden(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../../tests/golden/cover")
        .join(path)
}

/// A file that `files/make.py` wrote.
fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/files")
        .join(path)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn field<T: DeserializeOwned>(object: &Value, key: &str) -> T {
    T::deserialize(&object[key]).unwrap_or_else(|error| panic!("`{key}`: {error}"))
}

/// Asserts the same keys and strings, and numbers within `tolerance`.
#[track_caller]
fn assert_close(actual: &Value, expected: &Value, tolerance: f64, place: &str) {
    match (actual, expected) {
        (Value::Number(a), Value::Number(b)) => {
            assert!(
                (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() <= tolerance,
                "{place}: {a} is not {b}"
            );
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            for (index, (a, b)) in a.iter().zip(b).enumerate() {
                assert_close(a, b, tolerance, &format!("{place}[{index}]"));
            }
        }
        (Value::Object(a), Value::Object(b)) if a.keys().eq(b.keys()) => {
            for (key, a) in a {
                assert_close(a, &b[key], tolerance, &format!("{place}.{key}"));
            }
        }
        _ => assert_eq!(actual, expected, "{place}"),
    }
}

/// Asserts an error whose message and causes contain all of `words`.
#[track_caller]
fn assert_rejected<T>(result: anyhow::Result<T>, words: &[&str]) {
    let Err(error) = result else {
        panic!("accepted, though {words:?} was expected")
    };
    let message = format!("{error:#}");
    assert!(
        words.iter().all(|word| message.contains(word)),
        "{words:?} is not in: {message}"
    );
}

/// A prepared corpus in a folder of its own.
struct TestCorpus {
    folder: TempDir,
    path: PathBuf,
    corpus: Corpus,
}

impl TestCorpus {
    fn write_with(write: impl FnOnce(&Path) -> anyhow::Result<()>) -> anyhow::Result<Self> {
        let folder = TempDir::new()?;
        let path = folder.path().join("corpus.safetensors");
        write(&path)?;
        Ok(Self {
            corpus: Corpus::open(&path)?,
            folder,
            path,
        })
    }

    /// One of the reference corpora, from the authors' processed file.
    fn reference(name: &str) -> Self {
        let input = golden(&format!("e2e/data/processed/{name}.pt"));
        let range = known::find(name).unwrap().label_range;
        let frames = cover_protocol::prepare::processed_frames(&input).unwrap();
        Self::write_with(|out| {
            cover_protocol::prepare::from_processed(&input, name, range, frames, out)
        })
        .unwrap()
    }
}
