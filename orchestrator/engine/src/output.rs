//! Messages on stderr, and quantities and excerpts formatted for people.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use store::printable;

/// Lines of text with no control character but their line ends.
pub fn clean(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

/// Tells the user something.
pub fn say(text: &str) {
    let _ = io::stderr().write_all(clean(text).as_bytes());
}

/// A length of time, in its two largest units.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        0..10 => format!("{seconds:.1}s"),
        10..60 => format!("{whole}s"),
        60..3600 => format!("{}m {}s", whole / 60, whole % 60),
        3600..86400 => format!("{}h {}m", whole / 3600, whole % 3600 / 60),
        _ => format!("{}d {}h", whole / 86400, whole % 86400 / 3600),
    }
}

/// A time of [`store::now`], in UTC.
pub fn date(time: f64) -> String {
    let since = Duration::try_from_secs_f64(time).unwrap_or_default();
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since).to_string()
}

/// A number of bytes, such as "1.5 GiB".
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// A count with its noun, such as "1 job" or "2 jobs".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The last lines of a job's output, indented. Of a progress bar, only its last state is kept.
pub fn last_lines(output: &str, count: usize) -> String {
    let lines = output
        .lines()
        .filter_map(|line| line.rsplit('\r').find(|state| !state.trim().is_empty()));
    let lines: Vec<&str> = lines.collect();
    let plain = |line: &&str| printable(&console::strip_ansi_codes(line).replace('\t', "    "));
    lines[lines.len().saturating_sub(count)..]
        .iter()
        .map(|line| format!("    {}\n", plain(line)))
        .collect()
}
