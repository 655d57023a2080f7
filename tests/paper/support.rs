//! What the paper's tests share.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::project::Project;

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A folder with a copy of the shipped recipes.
pub fn with_recipes() -> Project {
    let project = Project::empty();
    for entry in std::fs::read_dir(repository("recipes")).unwrap() {
        let path = entry.unwrap().path();
        if let (Some(name), Ok(text)) = (path.file_name(), std::fs::read_to_string(&path)) {
            project.write(&format!("recipes/{}", name.display()), &text);
        }
    }
    project
}

/// A file that Python wrote, with its bare `NaN`s as `null`.
pub fn python_json(path: &Path) -> Value {
    serde_json::from_str(
        &std::fs::read_to_string(path)
            .unwrap()
            .replace("NaN", "null"),
    )
    .unwrap()
}

/// The two have the same keys throughout, and numbers within `tolerance`.
#[track_caller]
pub fn assert_same(at: &str, found: &Value, expected: &Value, tolerance: f64) {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => {
            assert_eq!(found.len(), expected.len(), "{at}: {found:?}");
            for (key, expected) in expected {
                assert_same(&format!("{at}.{key}"), &found[key], expected, tolerance);
            }
        }
        (Value::Array(found), Value::Array(expected)) => {
            assert_eq!(found.len(), expected.len(), "{at}");
            for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
                assert_same(&format!("{at}[{index}]"), found, expected, tolerance);
            }
        }
        (Value::Number(a), Value::Number(b)) => {
            let difference = a.as_f64().unwrap() - b.as_f64().unwrap();
            assert!(difference.abs() <= tolerance, "{at} is {a}, not {b}");
        }
        _ => assert_eq!(found, expected, "{at}"),
    }
}

/// The files of this name in the store's jobs.
pub fn stored(project: &Project, name: &str) -> Vec<PathBuf> {
    fn walk(folder: &Path, name: &str) -> Vec<PathBuf> {
        let paths = std::fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        paths
            .flat_map(|path| {
                if path.ends_with(name) {
                    vec![path]
                } else {
                    walk(&path, name)
                }
            })
            .collect()
    }
    walk(&project.path(".orch/jobs"), name)
}

/// A folder with the reference corpora as its `data`, MR-Bench-H's made-up items as `items.jsonl`,
/// and this recipe as `r.toml`.
pub fn with_corpora(recipe: &str) -> Project {
    let project = with_recipes();
    for (from, to) in [("data", "data"), ("mrbench_h/test.jsonl", "items.jsonl")] {
        let from = repository("tests/golden/cover/e2e").join(from);
        std::os::unix::fs::symlink(from, project.path(to)).unwrap();
    }
    project.write("r.toml", recipe);
    project
}

/// The mean of a metric in the first cell with this label.
#[track_caller]
pub fn mean(cells: &Value, label: &str, metric: &str) -> f64 {
    let cell = cells
        .as_array()
        .unwrap()
        .iter()
        .find(|cell| cell["label"] == label);
    let mean = cell.and_then(|cell| cell["metrics"][metric]["mean"].as_f64());
    mean.unwrap_or_else(|| panic!("`{label}` has no `{metric}`"))
}

/// The rows of a JSONL text, as one array.
pub fn rows(text: &str) -> Value {
    text.lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .collect()
}
