//! Users' text on a terminal.

use unicode_width::UnicodeWidthStr;

/// The text with its control characters spelled out, so that it cannot move the cursor, recolour
/// the screen or reverse what follows.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control()
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Names in backquotes, separated by commas.
pub fn quoted_list(names: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let quoted: Vec<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    quoted.join(", ")
}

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
