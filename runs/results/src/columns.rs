//! Aligns text in columns. Every table that orch prints on a terminal is laid out here.

use diagnostic::printable;
use unicode_width::UnicodeWidthStr;

/// The number of spaces between two columns.
const GAP: usize = 2;

/// Formats rows as left-aligned columns. Control characters are escaped.
pub fn grid(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let escape = |row: Vec<String>| row.iter().map(|text| printable(text)).collect();
    let rows: Vec<Vec<String>> = rows.into_iter().map(escape).collect();
    let widths = column_widths(&rows);
    let mut output = String::new();
    for row in &rows {
        // The last column is not padded, so that one long value does not cost time in every row.
        let mut padding = 0;
        for (text, width) in row.iter().zip(&widths) {
            output.extend(std::iter::repeat_n(' ', padding));
            output.push_str(text);
            padding = width - text.width() + GAP;
        }
        output.truncate(output.trim_end_matches(' ').len());
        output.push('\n');
    }
    output
}

/// The display width of each column's widest text.
pub fn column_widths(rows: &[Vec<String>]) -> Vec<usize> {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in rows {
        for (width, text) in widths.iter_mut().zip(row) {
            *width = text.width().max(*width);
        }
    }
    widths
}

/// The width of a [`grid`] whose columns have these widths.
pub fn total_width(widths: &[usize]) -> usize {
    widths.iter().sum::<usize>() + GAP * widths.len().saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_display_width_and_lines_have_no_trailing_spaces() {
        let rows = [["中文", "a", ""], ["x\n", "bcd", "e"]];
        let text = grid(rows.map(|row| row.map(String::from).to_vec()));
        assert_eq!(text, "中文  a\nx\\n   bcd  e\n");
        assert_eq!(total_width(&[4, 3, 1]), 12);
    }
}
