//! Formats durations, dates, sizes and counts for people.

use std::time::{Duration, UNIX_EPOCH};

/// Formats a duration in its two largest units, such as "3m 20s".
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

/// Formats seconds since the Unix epoch as an RFC 3339 time in UTC.
pub fn date(time: f64) -> String {
    let since_epoch = Duration::try_from_secs_f64(time).unwrap_or_default();
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string()
}

/// Formats a number of bytes, such as "1.5 GiB".
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// Formats a count with its noun, such as "1 job" or "2 jobs".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
