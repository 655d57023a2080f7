//! Users' text on a terminal.

use diagnostic::printable;
use unicode_width::UnicodeWidthStr;

/// Rows of text in aligned columns, with no control character left in them.
pub fn grid(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let clean = |row: Vec<String>| row.iter().map(|text| printable(text)).collect();
    let rows: Vec<Vec<String>> = rows.into_iter().map(clean).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        widths
            .iter_mut()
            .zip(row)
            .for_each(|(width, text)| *width = text.width().max(*width));
    }
    let mut lines = String::new();
    for row in &rows {
        // The last text is not padded: one long value must not cost time in every row.
        let mut padding = 0;
        for (text, width) in row.iter().zip(&widths) {
            lines.extend(std::iter::repeat_n(' ', padding));
            lines.push_str(text);
            padding = width - text.width() + 2;
        }
        lines.truncate(lines.trim_end_matches(' ').len());
        lines.push('\n');
    }
    lines
}
