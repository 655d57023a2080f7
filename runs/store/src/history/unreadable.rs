//! What can still be learned from a line that is not JSON: its step, and which metrics it held.

use indexmap::IndexSet;
use sweeps::Key;

use super::position::is_counter;
use super::{Entry, MetricsRow};
use crate::metrics::parse_line;

/// How many characters of the line a message quotes.
const QUOTED_CHARS: usize = 80;
/// Standard libraries split a row only when they have this many bytes to write.
const MIN_BUFFER_BYTES: u64 = 4096;

#[derive(Clone, Debug)]
pub(super) struct Unreadable {
    pub attempt: u32,
    /// Counts from 1.
    pub line: u64,
    pub start: String,
    pub cause: UnreadableCause,
}

/// Why a line is unreadable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UnreadableCause {
    /// The program wrote something other than JSON.
    Malformed,
    /// The line ends its file and has no newline, as when its writer was killed.
    CutOff,
    /// Several processes wrote rows in pieces at the same time, and this is part of the mix.
    Interleaved,
}

impl UnreadableCause {
    /// The cause for a line with its newline. `end` is the offset at which the line ends in its
    /// file, and `has_several_writers` is whether an earlier line had more than one writer.
    pub fn of_whole_line(text: &str, end: u64, has_several_writers: bool) -> Self {
        let last_object = text.rfind("{\"").filter(|&start| start > 0);
        let ends_with_row =
            last_object.is_some_and(|start| parse_line(&text.as_bytes()[start..]).is_some());
        let first_key = text.split_once(':').map(|(start, _)| start);
        let has_second_start =
            first_key.is_some_and(|key| key.starts_with('{') && text[1..].contains(key));
        if end >= MIN_BUFFER_BYTES && (has_several_writers || has_second_start || ends_with_row) {
            Self::Interleaved
        } else {
            Self::Malformed
        }
    }
}

/// Whether `key`, as it stands in a line, may be the metric `name` of a nested object.
fn is_key_of(key: &str, name: &str) -> bool {
    let parent = name.strip_suffix(key);
    parent.is_some_and(|parent| parent.is_empty() || parent.ends_with('.'))
}

impl Unreadable {
    pub fn new(attempt: u32, line: u64, text: &str, cause: UnreadableCause) -> Self {
        Self {
            attempt,
            line,
            start: text.trim().chars().take(QUOTED_CHARS).collect(),
            cause,
        }
    }

    /// The entry for the line `text`. `known` has the metrics that were reported before it, and
    /// `earlier` the entries before it, the latest first.
    pub fn into_entry<'a>(
        self,
        text: &str,
        known: &IndexSet<Key>,
        mut earlier: impl Iterator<Item = &'a Entry>,
    ) -> Entry {
        let (mut counters, mut keys) = (Vec::new(), IndexSet::<Key>::new());
        let mut fields = text.split([',', '{']).peekable();
        while let Some(field) = fields.next() {
            let Some((key, value)) = field.split_once([':', '=']) else {
                continue;
            };
            let (key, value) = (key.trim().trim_matches(['"', '\'']), value.trim());
            // The last value may have lost digits.
            let is_whole = fields.peek().is_some();
            if is_counter(key) {
                let count = value.parse().ok().filter(|_| is_whole);
                counters.push((Key::from(key), count));
            } else if let Some(name) = known.get(key) {
                keys.insert(name.clone());
            } else if self.cause == UnreadableCause::Interleaved {
                // The key may be made of two pieces.
                continue;
            } else if !(value.starts_with(['"', '[']) || value.is_empty() && is_whole) {
                let nested = known.iter().filter(|name| is_key_of(key, name));
                let nested: Vec<Key> = nested.cloned().collect();
                if nested.is_empty() {
                    keys.insert(key.into());
                }
                keys.extend(nested);
            }
        }
        // What is missing of the line is taken to be like the last row that begins the same way.
        let is_cut_off = self.cause == UnreadableCause::CutOff;
        if is_cut_off || keys.is_empty() {
            let first = counters.iter().map(|(key, _)| key).chain(&keys).next();
            let similar = if is_cut_off {
                earlier.find(|entry| {
                    let has = |key: &Key| entry.row.get(key).is_some();
                    first.is_none_or(has) && keys.first().is_none_or(has)
                })
            } else {
                earlier.next()
            };
            let names = similar.into_iter().flat_map(|one| one.row.measurements());
            keys.extend(names.map(|(name, _)| Key::from(name)));
        }
        let unknown = keys.into_iter().map(|key| (key, None));
        Entry {
            row: MetricsRow {
                values: counters.into_iter().chain(unknown).collect(),
                labels: 0,
            },
            unreadable: Some(self.into()),
        }
    }
}
