//! Reads the metrics files of a job's attempts into one history.
//!
//! The file of an attempt that continues begins with a copy of the previous attempt's lines, so
//! only the lines after that copy are new.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::mem;
use std::path::Path;

use indexmap::IndexSet;
use sweeps::Key;

use super::position::Position;
use super::rollback::Rollback;
use super::unreadable::{Unreadable, UnreadableCause};
use super::{Entry, MetricsRow};
use crate::files::if_present;
use crate::metrics::{Object, parse_line};
use crate::{IoContext, JobFolder, Metrics, StartMode, StoreError};

/// The history of a user's program. Each call reads only the lines that are new.
#[derive(Debug, Default)]
pub struct HistoryReader {
    /// The attempt whose file is being read; 0 before the first.
    pub(super) attempt: u32,
    /// The bytes of that file that have been read, with `partial_line`.
    offset: u64,
    newlines: u64,
    partial_line: Vec<u8>,
    /// The rows of earlier attempts, and those of this one.
    past: Vec<Entry>,
    own: Vec<Entry>,
    /// `None` once it is known which rows of `past` stay.
    rollback: Option<Rollback>,
    /// Whether the program has replaced the copy of `past` in its file, and has yet to report a step.
    replaces_past: bool,
    /// Whether any line has been [`UnreadableCause::Interleaved`].
    pub(super) has_interleaved: bool,
    /// Whether any line has held pieces of two rows, or two whole rows.
    has_several_writers: bool,
    /// Every metric that has been reported, and every field that was text or a list.
    pub(super) names: IndexSet<Key>,
    pub(super) others: IndexSet<String>,
    /// How many rows of `own` [`Self::take_new`] has returned. `None` if it must start over.
    taken: Option<usize>,
}

/// What [`HistoryReader::take_new`] returns.
#[derive(Debug)]
pub struct NewRows {
    /// Whether `rows` replace those of earlier calls, as after a rollback.
    pub replace_earlier: bool,
    /// The rows, oldest first.
    pub rows: Vec<Metrics>,
}

impl HistoryReader {
    /// The job's history over all its attempts, without the steps that were rolled back.
    pub fn read(&mut self, job: &JobFolder) -> Result<Vec<MetricsRow>, StoreError> {
        let last = match job.success()? {
            Some(success) => success.attempt,
            None => job.latest_attempt_number()?,
        };
        self.update(job, last, u64::MAX)?;
        Ok(self.rows().collect())
    }

    /// Reads up to `max_bytes` more of the history of a running attempt, and returns the new rows.
    /// The journal forgets the rows that can no longer change, so it serves this attempt only.
    pub fn take_new(
        &mut self,
        job: &JobFolder,
        attempt: u32,
        max_bytes: u64,
    ) -> Result<NewRows, StoreError> {
        self.update(job, attempt, max_bytes)?;
        let taken = self.taken.map(|own| self.past.len() + own);
        let new = self.past.iter().chain(&self.own).skip(taken.unwrap_or(0));
        let metrics = |entry: &Entry| {
            let values = entry.row.iter();
            values.map(|(name, value)| (name.into(), value)).collect()
        };
        let readable = new.filter(|entry| entry.unreadable.is_none());
        let rows = readable.map(metrics).collect();
        if self.attempt == attempt && self.rollback.is_none() {
            self.past = Vec::new();
            self.own.clear();
        }
        self.taken = Some(self.own.len());
        Ok(NewRows {
            replace_earlier: taken.is_none(),
            rows,
        })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        let past = if self.replaces_past {
            &[][..]
        } else {
            &self.past
        };
        past.iter().chain(&self.own)
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = MetricsRow> {
        let readable = self.entries().filter(|entry| entry.unreadable.is_none());
        readable.map(|entry| entry.row.clone())
    }

    /// Reads up to `max_bytes` more of the files of the attempts up to `last`.
    pub fn update(
        &mut self,
        job: &JobFolder,
        last: u32,
        mut max_bytes: u64,
    ) -> Result<(), StoreError> {
        let length = job.attempt(self.attempt).metrics().metadata();
        if last < self.attempt || length.map_or(0, |file| file.len()) < self.offset {
            // The program has rewritten its file, or the job's folder has been deleted.
            *self = Self::default();
        }
        let first = match self.attempt {
            0 => job.last_fresh_start(last)?,
            current => current,
        };
        for number in first..=last {
            let path = job.attempt(number).metrics();
            let Some(file) = if_present(File::open(&path)).io_context("read", &path)? else {
                continue;
            };
            let mut file = BufReader::new(file);
            if number != self.attempt {
                let start = job.read_attempt(number)?.and_then(|attempt| attempt.start);
                let previous = job.attempt(self.attempt).metrics();
                self.begin_file(number, start, &previous, &mut file)
                    .io_context("read", &path)?;
            }
            max_bytes -= self.read_lines(file, max_bytes).io_context("read", &path)?;
            if max_bytes == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Moves on to the `file` of attempt `number`. Records from before `start` existed have none.
    fn begin_file(
        &mut self,
        number: u32,
        start: Option<StartMode>,
        previous: &Path,
        file: &mut impl Read,
    ) -> io::Result<()> {
        let copied = self.offset - self.partial_line.len() as u64;
        let has_copy = self.attempt > 0
            && start != Some(StartMode::Fresh)
            && digest(File::open(previous)?, copied)? == digest(file, copied)?;
        self.end_file(UnreadableCause::CutOff);
        let mut past = mem::take(&mut self.past);
        if mem::take(&mut self.replaces_past) {
            past.clear();
        }
        past.append(&mut self.own);
        let saved_last = start == Some(StartMode::Continued { saved_last: true });
        // The copy has been replaced by a program that opens its file for writing, or by an edit.
        let is_rewritten = !has_copy && matches!(start, Some(StartMode::Continued { .. }));
        self.rollback = Rollback::new(&past, saved_last && has_copy);
        if has_copy {
            (self.past, self.offset) = (past, copied);
        } else if is_rewritten && self.rollback.is_some() {
            past.retain(|entry| entry.unreadable.is_none());
            (self.past, self.replaces_past) = (past, true);
            (self.offset, self.newlines) = (0, 0);
        } else {
            *self = Self::default();
        }
        (self.attempt, self.taken) = (number, None);
        Ok(())
    }

    /// Takes the text after the file's last newline as a line that will never be completed.
    pub(super) fn end_file(&mut self, cause: UnreadableCause) {
        let line = mem::take(&mut self.partial_line);
        if !line.is_empty() {
            self.add_unreadable(&String::from_utf8_lossy(&line), cause);
        }
    }

    /// Returns the number of bytes read.
    fn read_lines(&mut self, mut file: BufReader<File>, max_bytes: u64) -> io::Result<u64> {
        file.seek(SeekFrom::Start(self.offset))?;
        let (mut file, start) = (file.take(max_bytes), self.offset);
        let mut line = mem::take(&mut self.partial_line);
        while let read @ 1.. = file.read_until(b'\n', &mut line)? {
            self.offset += read as u64;
            let is_whole = line.ends_with(b"\n");
            if !is_whole && !line.trim_ascii_end().ends_with(b"}") {
                break;
            }
            match parse_line(&line) {
                Some(objects) => {
                    self.has_several_writers |= objects.len() > 1;
                    objects.into_iter().for_each(|object| self.add(object));
                }
                None if is_whole => {
                    let text = String::from_utf8_lossy(&line);
                    let cause = UnreadableCause::of_whole_line(
                        &text,
                        self.offset,
                        self.has_several_writers,
                    );
                    self.has_interleaved |= cause == UnreadableCause::Interleaved;
                    self.has_several_writers |= self.has_interleaved;
                    self.add_unreadable(&text, cause);
                }
                None => break,
            }
            self.newlines += u64::from(is_whole);
            line.clear();
        }
        self.partial_line = line;
        Ok(self.offset - start)
    }

    fn add(&mut self, object: Object) {
        let mut values = Vec::with_capacity(object.metrics.len());
        for (name, value) in object.metrics {
            let known = self.names.get_index_of(name.as_str());
            let index = known.unwrap_or_else(|| self.names.insert_full(name.into()).0);
            values.push((self.names[index].clone(), value));
        }
        let mut labels = None;
        for (name, value) in object.others {
            if let Some(text) = value.as_str() {
                (&name, text).hash(labels.get_or_insert_with(DefaultHasher::new));
            }
            // An earlier number is no longer this metric's last value.
            if let Some(metric) = self.names.get(name.as_str()) {
                values.push((metric.clone(), None));
            }
            self.others.insert(name);
        }
        if values.is_empty() {
            return;
        }
        let row = MetricsRow {
            values: values.into(),
            labels: labels.map_or(0, |hasher| hasher.finish()),
        };
        if let Some(rollback) = &mut self.rollback {
            self.replaces_past &= !Position::of(&row).is_known();
            if rollback.is_evidence(&row) {
                self.taken = None;
                if rollback.apply(&mut self.past, &row) {
                    self.rollback = None;
                }
            }
        }
        self.own.push(Entry {
            row,
            unreadable: None,
        });
    }

    fn add_unreadable(&mut self, text: &str, cause: UnreadableCause) {
        let unreadable = Unreadable::new(self.attempt, self.newlines + 1, text, cause);
        let earlier = self.past.iter().chain(&self.own).rev();
        let entry = unreadable.into_entry(text, &self.names, earlier);
        self.own.push(entry);
    }
}

/// The hash of the first `length` bytes.
fn digest(file: impl Read, length: u64) -> io::Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    Ok(hasher.update_reader(file.take(length))?.finalize())
}
