//! Recovers what it can from a line that is not valid JSON: the line's step, and the names of its
//! metrics.

use indexmap::IndexSet;

use super::line::parse_line;
use super::position::is_counter;
use super::{Entry, MetricName, MetricsRow};

/// How many characters of the line a message quotes.
const MAX_EXCERPT_CHARS: usize = 80;
/// Buffered writers split a row only once they have at least this many bytes to write.
const MIN_BUFFER_BYTES: u64 = 4096;

/// A line of a metrics file that could not be parsed.
#[derive(Clone, Debug)]
pub(super) struct UnreadableLine {
    /// The attempt that wrote the line.
    pub attempt: u32,
    /// The line's number in its file, starting at 1.
    pub number: u64,
    /// The start of the line, for messages.
    pub excerpt: String,
    pub cause: UnreadableCause,
}

/// Why a line is unreadable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UnreadableCause {
    /// The program wrote something other than JSON.
    Malformed,
    /// The line ends its file and has no newline, as when its writer was killed.
    Truncated,
    /// Several processes wrote rows in pieces at the same time, and this is part of the mix.
    Interleaved,
}

impl UnreadableCause {
    /// Classifies an unreadable line that ends with a newline. `end` is the file offset of the
    /// line's end, and `has_several_writers` is whether an earlier line had more than one writer.
    pub fn of_complete_line(text: &str, end: u64, has_several_writers: bool) -> Self {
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

/// Whether the JSON key `key` may be the last component of the dotted metric name `name`.
fn is_key_of(key: &str, name: &str) -> bool {
    let parent = name.strip_suffix(key);
    parent.is_some_and(|parent| parent.is_empty() || parent.ends_with('.'))
}

impl UnreadableLine {
    pub fn new(attempt: u32, number: u64, text: &str, cause: UnreadableCause) -> Self {
        Self {
            attempt,
            number,
            excerpt: text.trim().chars().take(MAX_EXCERPT_CHARS).collect(),
            cause,
        }
    }

    /// Builds the history entry for the line `text`. `known` holds the metrics reported before the
    /// line, and `earlier` the entries before the line, the latest first.
    pub fn into_entry<'a>(
        self,
        text: &str,
        known: &IndexSet<MetricName>,
        mut earlier: impl Iterator<Item = &'a Entry>,
    ) -> Entry {
        let mut counters = Vec::new();
        let mut keys = IndexSet::<MetricName>::new();
        let mut fields = text.split([',', '{']).peekable();
        while let Some(field) = fields.next() {
            let Some((key, value)) = field.split_once([':', '=']) else {
                continue;
            };
            let key = key.trim().trim_matches(['"', '\'']);
            let value = value.trim();
            // The last value may have lost digits.
            let is_complete = fields.peek().is_some();
            if is_counter(key) {
                let count = value.parse().ok().filter(|_| is_complete);
                counters.push((MetricName::from(key), count));
            } else if let Some(name) = known.get(key) {
                keys.insert(name.clone());
            } else if self.cause == UnreadableCause::Interleaved {
                // The key may be made of two pieces.
                continue;
            } else if !(value.starts_with(['"', '[']) || value.is_empty() && is_complete) {
                let nested = known.iter().filter(|name| is_key_of(key, name));
                let nested: Vec<MetricName> = nested.cloned().collect();
                if nested.is_empty() {
                    keys.insert(key.into());
                }
                keys.extend(nested);
            }
        }
        // The missing part of the line is assumed to have the metrics of the last row that begins
        // the same way.
        let is_truncated = self.cause == UnreadableCause::Truncated;
        if is_truncated || keys.is_empty() {
            let first = counters.iter().map(|(key, _)| key).chain(&keys).next();
            let similar = if is_truncated {
                earlier.find(|entry| {
                    let has = |key: &MetricName| entry.row.get(key).is_some();
                    first.is_none_or(has) && keys.first().is_none_or(has)
                })
            } else {
                earlier.next()
            };
            let names = similar
                .into_iter()
                .flat_map(|entry| entry.row.measurements());
            keys.extend(names.map(|(name, _)| MetricName::from(name)));
        }
        let unknown = keys.into_iter().map(|key| (key, None));
        Entry {
            row: MetricsRow {
                values: counters.into_iter().chain(unknown).collect(),
                text_hash: 0,
            },
            unreadable: Some(self.into()),
        }
    }
}
