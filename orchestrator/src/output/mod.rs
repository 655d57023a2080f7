//! Output formats, and writing to stdout. Results go to stdout, and all other messages to stderr.
//! A closed stream must never end a sweep.

mod anonymity;
mod overview;

use std::io::{self, BufWriter, ErrorKind, Write};

use clap::ValueEnum;
use serde::Serialize;

pub use anonymity::Anonymity;
pub use engine::output::{clean, counted, date, duration, last_lines, size};
pub use overview::{JobOverview, Overview};

pub use crate::live::say;

/// The values of `--format`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Text for a terminal
    #[default]
    Table,
    /// JSON, for scripts
    Json,
}

/// The values of `--format` for commands that print a table of results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum TableFormat {
    /// Text for a terminal
    #[default]
    Table,
    /// Markdown
    #[value(alias = "markdown")]
    Md,
    /// A LaTeX tabular, for the package booktabs
    #[value(alias = "tex")]
    Latex,
    /// CSV with unrounded values
    Csv,
    /// JSON, for scripts
    Json,
}

impl TableFormat {
    /// Whether the format is for scripts. Such output is one table, without notes or headings.
    pub fn is_machine_readable(self) -> bool {
        matches!(self, Self::Csv | Self::Json)
    }
}

impl From<TableFormat> for Format {
    fn from(format: TableFormat) -> Self {
        match format {
            TableFormat::Json => Self::Json,
            _ => Self::Table,
        }
    }
}

/// The width of the terminal, if stdout is one.
pub fn terminal_width() -> Option<usize> {
    Some(console::Term::stdout().size_checked()?.1.into())
}

/// Writes to stdout. It is not an error if the reader has closed the pipe, as `head` does.
pub fn emit(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    ignore_broken_pipe(
        io::stdout()
            .write_all(bytes.as_ref())
            .and_then(|()| io::stdout().flush()),
    )
}

/// Writes one line of JSON to stdout.
pub fn emit_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let written = serde_json::to_writer(&mut out, value).map_err(io::Error::from);
    ignore_broken_pipe(
        written
            .and_then(|()| writeln!(out))
            .and_then(|()| out.flush()),
    )
}

/// Treats a write to a closed pipe as a success.
pub fn ignore_broken_pipe(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
