//! Renders a table as GitHub-flavoured Markdown.

use diagnostic::printable;

use super::text_table::{Column, Field, TextTable};

/// The table in Markdown, followed by its notes.
pub fn render(table: &TextTable) -> String {
    let line = |texts: Vec<String>| format!("| {} |\n", texts.join(" | "));
    let heading = |column: &Column| escape(format!("{} {}", column.group, column.heading()).trim());
    let mut text = line(table.columns().map(heading).collect());
    let left_aligned = vec![":--".to_owned(); table.keys.len()];
    let right_aligned = vec!["--:".to_owned(); table.values.len()];
    text += &line([left_aligned, right_aligned].concat());
    for row in 0..table.row_count() {
        let fields = table.columns().map(|column| &column.fields[row]);
        text += &line(fields.map(render_field).collect());
    }
    for note in &table.notes {
        text += &format!("\n{}\n", escape(note));
    }
    text
}

/// A field in Markdown, bold if it is the best.
fn render_field(field: &Field) -> String {
    if field.is_best {
        format!("**{}**", escape(&field.text))
    } else {
        escape(&field.text)
    }
}

/// Escapes the characters that Markdown or HTML would take for markup.
fn escape(text: &str) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    let is_letter = |at: usize| characters.get(at).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (at, &character) in characters.iter().enumerate() {
        match character {
            // An underscore inside a word is not emphasis.
            '_' if at > 0 && is_letter(at - 1) && is_letter(at + 1) => escaped.push('_'),
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' => {
                escaped.extend(['\\', character])
            }
            _ => escaped.push(character),
        }
    }
    escaped
}
