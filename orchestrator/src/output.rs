//! Results go to stdout and everything else to stderr. Neither may end a sweep by being closed.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::time::{Duration, UNIX_EPOCH};

use clap::ValueEnum;
use runs::printable;
use serde::Serialize;

/// `--format`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// For people
    #[default]
    Table,
    /// For programs
    Json,
}

/// `--format`, where the result is a table of figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum TableFormat {
    /// For a terminal
    #[default]
    Table,
    /// Markdown
    #[value(alias = "markdown")]
    Md,
    /// A booktabs tabular
    #[value(alias = "tex")]
    Latex,
    /// Unrounded
    Csv,
    /// For programs
    Json,
}

impl From<TableFormat> for Format {
    fn from(format: TableFormat) -> Self {
        match format {
            TableFormat::Json => Self::Json,
            _ => Self::Table,
        }
    }
}

/// The columns of the terminal that results go to, if they go to one.
pub fn terminal_width() -> Option<usize> {
    Some(console::Term::stdout().size_checked()?.1.into())
}

/// Sends the warnings of our libraries to stderr.
pub fn show_warnings() {
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    let subscriber = subscriber
        .with_writer(io::stderr)
        .with_ansi(false)
        .without_time()
        .with_target(false)
        .log_internal_errors(false)
        .finish();
    // `init` would also pass on the `log` crate's records in some builds, such as sled's about an
    // index that is then rebuilt.
    tracing::subscriber::set_global_default(subscriber).expect("it is set once");
}

/// Lines of text with no control character but their line ends.
pub fn clean(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

/// Tells the user something.
pub fn say(text: &str) {
    let _ = io::stderr().write_all(clean(text).as_bytes());
}

/// Writes a result. A reader that has seen enough, such as `head`, is no error.
pub fn emit(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    unless_closed(
        io::stdout()
            .write_all(bytes.as_ref())
            .and_then(|()| io::stdout().flush()),
    )
}

/// Writes a result as one line of JSON.
pub fn emit_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let written = serde_json::to_writer(&mut out, value).map_err(io::Error::from);
    unless_closed(
        written
            .and_then(|()| writeln!(out))
            .and_then(|()| out.flush()),
    )
}

/// Takes a closed pipe for success.
pub fn unless_closed(written: io::Result<()>) -> io::Result<()> {
    written.or_else(|error| {
        if error.kind() == ErrorKind::BrokenPipe {
            Ok(())
        } else {
            Err(error)
        }
    })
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

/// A time of [`runs::now`], in UTC.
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
