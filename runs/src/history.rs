//! What a job has reported over time.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use sweeps::Key;

use crate::files::if_present;
use crate::{At, JobFolder, Metrics, StoreError, read_metrics};

/// The metrics that say where in a training a report is.
pub(crate) const COUNTERS: [&str; 5] = ["step", "global_step", "iteration", "iter", "epoch"];

/// Each line's metrics. A line that is torn or has none is passed over.
pub fn rows(lines: &[u8]) -> impl Iterator<Item = Metrics> {
    let rows = lines.split(|&byte| byte == b'\n').flat_map(read_metrics);
    rows.filter(|row| !row.is_empty())
}

/// One line of a history. There may be millions, so they share their names and are cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading(Arc<[(Key, Option<f64>)]>);

impl Reading {
    /// Its metrics. `None` is not finite.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    pub(crate) fn get(&self, name: &str) -> Option<Option<f64>> {
        Some(self.iter().find(|(own, _)| *own == name)?.1)
    }
}

impl From<Metrics> for Reading {
    fn from(metrics: Metrics) -> Self {
        Self(
            metrics
                .into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect(),
        )
    }
}

impl Hash for Reading {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.iter()
            .for_each(|(name, value)| (name, value.map(f64::to_bits)).hash(state));
    }
}

/// Reads what a user's program has appended. Each call reads only the lines that are new.
#[derive(Debug, Default)]
pub struct Journal {
    names: HashSet<Key>,
    attempts: Vec<Appended>,
}

/// The part of one attempt's file that has been read.
#[derive(Debug, Default)]
struct Appended {
    bytes: u64,
    readings: Vec<Reading>,
}

impl Journal {
    /// The job's history over all its attempts. What it reported between its last checkpoint and a
    /// crash gives way to what it reported on its second pass.
    pub fn read(&mut self, job: &JobFolder) -> Result<Vec<Reading>, StoreError> {
        let last = job
            .success()?
            .map_or(job.latest_number()?, |success| success.attempt);
        self.attempts.resize_with(last as usize, Appended::default);
        let (mut history, mut earlier) = (Vec::new(), &[][..]);
        for (number, attempt) in (1..).zip(&mut self.attempts) {
            let path = job.attempt(number).metrics();
            if if_present(attempt.catch_up(&path, &mut self.names))
                .at("read", &path)?
                .is_some()
            {
                match attempt.readings.strip_prefix(earlier) {
                    Some(new) => continue_with(&mut history, new),
                    None => history.clone_from(&attempt.readings),
                }
                earlier = &attempt.readings;
            }
        }
        Ok(history)
    }
}

impl Appended {
    fn catch_up(&mut self, path: &Path, names: &mut HashSet<Key>) -> io::Result<()> {
        let mut file = BufReader::new(File::open(path)?);
        if file.get_ref().metadata()?.len() < self.bytes {
            *self = Self::default();
        }
        file.seek(SeekFrom::Start(self.bytes))?;
        let mut line = Vec::new();
        while file.read_until(b'\n', &mut line)? > 0 {
            let row = rows(&line).next();
            if row.is_none() && !line.ends_with(b"\n") {
                // The rest of it is still to come.
                break;
            }
            let share = |(name, value): (String, _)| (shared(names, &name), value);
            self.readings
                .extend(row.map(|row| Reading(row.into_iter().map(share).collect())));
            self.bytes += line.len() as u64;
            line.clear();
        }
        Ok(())
    }
}

fn shared(names: &mut HashSet<Key>, name: &str) -> Key {
    names.get(name).cloned().unwrap_or_else(|| {
        let name = Key::from(name);
        names.insert(name.clone());
        name
    })
}

fn continue_with(history: &mut Vec<Reading>, new: &[Reading]) {
    let is_counted = |row: &&Reading| row.names().any(|name| COUNTERS.contains(&name));
    if let Some(first) = new.iter().find(is_counted) {
        let is_repeated = |row: &Reading| {
            row.names().eq(first.names())
                && COUNTERS.iter().all(|name| row.get(name) == first.get(name))
        };
        history.truncate(history.iter().position(is_repeated).unwrap_or(usize::MAX));
    }
    history.extend_from_slice(new);
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Lines that are written with a space between them.
    pub fn parsed(text: &str) -> Vec<Reading> {
        rows(text.replace("} ", "}\n").as_bytes())
            .map(Reading::from)
            .collect()
    }

    #[test]
    fn a_file_that_grows_gives_each_line_once() {
        let folder = tempfile::tempdir().unwrap();
        let (path, text) = (
            folder.path().join("m"),
            "{\"a\":1}\nbad\n{\"a\":23}\n{\"a\":4}",
        );
        let (mut read, mut names) = (Appended::default(), HashSet::new());
        for length in 0..=text.len() {
            std::fs::write(&path, &text[..length]).unwrap();
            read.catch_up(&path, &mut names).unwrap();
            assert_eq!(read.readings, parsed(&text[..length]));
        }
        assert_eq!(read.readings.len(), 3);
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
