//! Results go to stdout and everything else to stderr. Neither may end a sweep by being closed.

mod anonymity;

use std::io::{self, BufWriter, ErrorKind, Write};

use clap::ValueEnum;
use serde::Serialize;

pub use anonymity::Anonymity;
pub use engine::output::{clean, counted, date, duration, last_lines, say, size};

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
