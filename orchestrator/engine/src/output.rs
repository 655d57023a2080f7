//! Formats text for a terminal.

use diagnostic::printable;
pub use results::units::{counted, date, duration, size};

/// Escapes every control character but line breaks, and ends each line with a line break.
pub fn clean(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

/// The last `count` lines of a job's output, indented and without colours. Blank lines are skipped,
/// and a line that a progress bar has redrawn is shown in its last state.
pub fn last_lines(output: &str, count: usize) -> String {
    let lines: Vec<&str> = output
        .lines()
        .filter_map(|line| line.rsplit('\r').find(|state| !state.trim().is_empty()))
        .collect();
    let mut text = String::new();
    for line in &lines[lines.len().saturating_sub(count)..] {
        let line = console::strip_ansi_codes(line).replace('\t', "    ");
        text += &format!("    {}\n", printable(&line));
    }
    text
}
