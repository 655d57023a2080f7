//! What a job has reported over time.

use std::fs;

use crate::files::if_present;
use crate::{At, JobFolder, Metrics, StoreError, read_metrics};

/// The metrics that say where in a training a row is.
pub const COUNTERS: [&str; 5] = ["step", "global_step", "iteration", "iter", "epoch"];

/// Each line's metrics. A line that is torn or has none is passed over.
pub fn rows(lines: &[u8]) -> impl Iterator<Item = Metrics> {
    let rows = lines.split(|&byte| byte == b'\n').flat_map(read_metrics);
    rows.filter(|row| !row.is_empty())
}

impl JobFolder {
    /// The rows that a user's program has appended, over all its attempts. What it reported
    /// between its last checkpoint and a crash gives way to what it reported on its second pass.
    pub fn reported(&self) -> Result<Vec<Metrics>, StoreError> {
        let last = self
            .success()?
            .map_or(self.latest_number()?, |success| success.attempt);
        let (mut history, mut earlier) = (Vec::new(), Vec::new());
        for number in 1..=last {
            let path = self.attempt(number).metrics();
            if let Some(lines) = if_present(fs::read(&path)).at("read", &path)? {
                let all: Vec<Metrics> = rows(&lines).collect();
                match all.strip_prefix(&earlier[..]) {
                    Some(new) => continue_with(&mut history, new),
                    None => history.clone_from(&all),
                }
                earlier = all;
            }
        }
        Ok(history)
    }
}

fn continue_with(history: &mut Vec<Metrics>, new: &[Metrics]) {
    let is_counted = |row: &&Metrics| COUNTERS.iter().any(|name| row.contains_key(*name));
    if let Some(first) = new.iter().find(is_counted) {
        let is_repeated = |row: &Metrics| {
            row.keys().eq(first.keys())
                && COUNTERS
                    .iter()
                    .all(|name| row.get(*name) == first.get(*name))
        };
        history.truncate(history.iter().position(is_repeated).unwrap_or(usize::MAX));
    }
    history.extend_from_slice(new);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Vec<Metrics> {
        rows(text.replace("} ", "}\n").as_bytes()).collect()
    }

    #[test]
    fn a_second_pass_replaces_the_first() {
        let mut history =
            parsed(r#"{"step":1,"a":1} {"step":2,"a":2} {"step":3,"a":3} {"step":4,"a"#);
        continue_with(&mut history, &parsed(r#"{"step":2,"a":5}"#));
        assert_eq!(history, parsed(r#"{"step":1,"a":1} {"step":2,"a":5}"#));
    }

    #[test]
    fn rows_without_a_counter_are_all_kept() {
        let mut history = parsed(r#"{"a":1} {"a":2}"#);
        continue_with(&mut history, &parsed(r#"{"a":2}"#));
        assert_eq!(history.len(), 3);
    }
}
