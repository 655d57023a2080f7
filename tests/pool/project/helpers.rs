//! Assertions and file helpers that need no project.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

/// How long [`eventually`] waits. Only a hung test gets that far.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The path of a file in `tests/pool`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../tests/pool")
        .join(name)
}

/// Fails the test unless `program` is on the `PATH`. Mark a test that calls this with
/// `#[ignore = "needs PROGRAM"]`, so that a plain `cargo test` reports it as ignored.
#[track_caller]
pub fn require_program(program: &str) {
    let path = env::var_os("PATH").unwrap();
    let found = env::split_paths(&path).any(|folder| folder.join(program).is_file());
    assert!(found, "this test needs `{program}` on the PATH");
}

/// Polls `condition` until it is true, and fails the test after a timeout.
#[track_caller]
pub fn eventually(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "timed out: {description}");
        thread::sleep(Duration::from_millis(3));
    }
}

/// Asserts that `text` contains each of `parts`.
#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

/// The path and content of every file below a folder, sorted by path.
pub fn read_tree(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(read_tree(&path));
        } else {
            let content = fs::read(&path).unwrap();
            files.push((path, content));
        }
    }
    files.sort();
    files
}
