//! Reads the metrics files of a job's attempts into one history.
//!
//! The file of a resuming attempt begins with a copy of the previous attempt's lines, so only the
//! lines after that copy are new.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::mem;
use std::path::Path;

use indexmap::IndexSet;

use super::line::{FlatObject, parse_line};
use super::position::Position;
use super::rollback::Rollback;
use super::unreadable::{UnreadableCause, UnreadableLine};
use super::{Entry, MetricName, MetricsRow};
use crate::files::if_present;
use crate::{IoContext, JobFolder, Metrics, StartMode, StoreError};

/// An incremental reader of the history of a user's program. Each call reads only the lines that
/// are new.
#[derive(Debug, Default)]
pub struct HistoryReader {
    /// The current attempt, whose file is being read; 0 before the first.
    pub(super) attempt: u32,
    /// How many bytes of the current file have been read, including `partial_line`.
    offset: u64,
    /// The number of complete lines read, for line numbers in messages.
    newlines: u64,
    /// The bytes read since the last complete line.
    partial_line: Vec<u8>,
    /// The rows that earlier attempts wrote.
    inherited: Vec<Entry>,
    /// The rows that the current attempt has written.
    current: Vec<Entry>,
    /// `None` once it is known which inherited rows are kept.
    rollback: Option<Rollback>,
    /// Whether the program has overwritten the inherited rows in its file, and has not yet reported
    /// a step that shows which of them to keep.
    hides_inherited: bool,
    /// Whether any line has been [`UnreadableCause::Interleaved`].
    pub(super) has_interleaved: bool,
    /// Whether any line has held pieces of two rows, or two whole rows.
    has_several_writers: bool,
    /// The name of every metric that has been reported.
    pub(super) names: IndexSet<MetricName>,
    /// The name of every field that was a string or a list.
    pub(super) non_numeric: IndexSet<String>,
    /// How many rows of `current` [`Self::take_new`] has returned. `None` if the next call must
    /// return the whole history.
    returned_rows: Option<usize>,
}

/// The rows that were added since the last call of [`HistoryReader::take_new`].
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

    /// Reads up to `max_bytes` more of a running attempt's history, and returns the new rows. The
    /// reader drops the rows that can no longer change, so use it for this attempt only, and do not
    /// call [`Self::read`] on it.
    pub fn take_new(
        &mut self,
        job: &JobFolder,
        attempt: u32,
        max_bytes: u64,
    ) -> Result<NewRows, StoreError> {
        self.update(job, attempt, max_bytes)?;
        let returned_rows = self
            .returned_rows
            .map(|current| self.inherited.len() + current);
        let new = self
            .inherited
            .iter()
            .chain(&self.current)
            .skip(returned_rows.unwrap_or(0));
        let metrics = |entry: &Entry| {
            let values = entry.row.iter();
            values.map(|(name, value)| (name.into(), value)).collect()
        };
        let readable = new.filter(|entry| entry.unreadable.is_none());
        let rows = readable.map(metrics).collect();
        if self.attempt == attempt && self.rollback.is_none() {
            self.inherited = Vec::new();
            self.current.clear();
        }
        self.returned_rows = Some(self.current.len());
        Ok(NewRows {
            replace_earlier: returned_rows.is_none(),
            rows,
        })
    }

    /// The rows and the unreadable lines of the history, oldest first.
    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        let inherited = if self.hides_inherited {
            &[][..]
        } else {
            &self.inherited
        };
        inherited.iter().chain(&self.current)
    }

    /// The readable rows of the history, oldest first.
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

    /// Switches to the `file` of attempt `number`. `previous` is the path of the file read so far.
    /// `start` is `None` for records of release 0.1.0.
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
            && prefix_digest(File::open(previous)?, copied)? == prefix_digest(file, copied)?;
        self.end_file(UnreadableCause::Truncated);
        let mut inherited = mem::take(&mut self.inherited);
        if mem::take(&mut self.hides_inherited) {
            inherited.clear();
        }
        inherited.append(&mut self.current);
        let saved_last = start == Some(StartMode::Continued { saved_last: true });
        // The copy has been replaced by a program that opens its file for writing, or by an edit.
        let is_rewritten = !has_copy && matches!(start, Some(StartMode::Continued { .. }));
        self.rollback = Rollback::new(&inherited, saved_last && has_copy);
        if has_copy {
            self.inherited = inherited;
            self.offset = copied;
        } else if is_rewritten && self.rollback.is_some() {
            inherited.retain(|entry| entry.unreadable.is_none());
            self.inherited = inherited;
            self.hides_inherited = true;
            self.offset = 0;
            self.newlines = 0;
        } else {
            *self = Self::default();
        }
        self.attempt = number;
        self.returned_rows = None;
        Ok(())
    }

    /// Records the text after the file's last newline as an unreadable line.
    pub(super) fn end_file(&mut self, cause: UnreadableCause) {
        let line = mem::take(&mut self.partial_line);
        if !line.is_empty() {
            self.add_unreadable(&String::from_utf8_lossy(&line), cause);
        }
    }

    /// Reads and parses up to `max_bytes` more of the current file. Returns the number of bytes
    /// read.
    fn read_lines(&mut self, mut file: BufReader<File>, max_bytes: u64) -> io::Result<u64> {
        file.seek(SeekFrom::Start(self.offset))?;
        let start = self.offset;
        let mut file = file.take(max_bytes);
        let mut line = mem::take(&mut self.partial_line);
        while let read @ 1.. = file.read_until(b'\n', &mut line)? {
            self.offset += read as u64;
            let is_complete = line.ends_with(b"\n");
            if !is_complete && !line.trim_ascii_end().ends_with(b"}") {
                break;
            }
            match parse_line(&line) {
                Some(objects) => {
                    self.has_several_writers |= objects.len() > 1;
                    for object in objects {
                        self.add(object);
                    }
                }
                None if is_complete => {
                    let text = String::from_utf8_lossy(&line);
                    let cause = UnreadableCause::of_complete_line(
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
            self.newlines += u64::from(is_complete);
            line.clear();
        }
        self.partial_line = line;
        Ok(self.offset - start)
    }

    /// Appends a row, after removing the inherited rows that it replaces.
    fn add(&mut self, object: FlatObject) {
        let mut values = Vec::with_capacity(object.metrics.len());
        for (name, value) in object.metrics {
            let known = self.names.get_index_of(name.as_str());
            let index = known.unwrap_or_else(|| self.names.insert_full(name.into()).0);
            values.push((self.names[index].clone(), value));
        }
        let mut text_hasher = None;
        for (name, value) in object.non_numeric {
            if let Some(text) = value.as_str() {
                (&name, text).hash(text_hasher.get_or_insert_with(DefaultHasher::new));
            }
            // A metric that is now reported as text no longer has its earlier number as its last
            // value.
            if let Some(metric) = self.names.get(name.as_str()) {
                values.push((metric.clone(), None));
            }
            self.non_numeric.insert(name);
        }
        if values.is_empty() {
            return;
        }
        let row = MetricsRow {
            values: values.into(),
            text_hash: text_hasher.map_or(0, |hasher| hasher.finish()),
        };
        if let Some(rollback) = &mut self.rollback {
            self.hides_inherited &= !Position::of(&row).is_known();
            if rollback.shows_resume_point(&row) {
                self.returned_rows = None;
                if rollback.apply(&mut self.inherited, &row) {
                    self.rollback = None;
                }
            }
        }
        self.current.push(Entry {
            row,
            unreadable: None,
        });
    }

    fn add_unreadable(&mut self, text: &str, cause: UnreadableCause) {
        let unreadable = UnreadableLine::new(self.attempt, self.newlines + 1, text, cause);
        let earlier = self.inherited.iter().chain(&self.current).rev();
        let entry = unreadable.into_entry(text, &self.names, earlier);
        self.current.push(entry);
    }
}

/// The hash of the first `length` bytes.
fn prefix_digest(file: impl Read, length: u64) -> io::Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    Ok(hasher.update_reader(file.take(length))?.finalize())
}
