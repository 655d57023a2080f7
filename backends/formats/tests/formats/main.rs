//! The file readers and the hub client. The pickle and JSONL readers are tested through their users.

mod backbone;
mod hub;
mod torch;

use std::path::{Path, PathBuf};

/// A file among the repository's reference vectors.
fn golden(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/golden/cover")
        .join(path)
}

#[track_caller]
fn assert_mentions<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, expected: &str) {
    let message = format!("{:#}", result.expect_err(expected));
    assert!(
        message.contains(expected),
        "expected `{expected}` in: {message}"
    );
}
