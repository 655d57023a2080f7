//! A sheet as Markdown.

use super::sheet::{Column, Field, Sheet};
use store::printable;

pub fn render(sheet: &Sheet) -> String {
    let line = |texts: Vec<String>| format!("| {} |\n", texts.join(" | "));
    let heading = |column: &Column| escape(format!("{} {}", column.group, column.heading()).trim());
    let rules = (sheet.keys.iter().map(|_| ":--")).chain(sheet.figures.iter().map(|_| "--:"));
    let mut text = line(sheet.columns().map(heading).collect());
    text += &line(rules.map(str::to_owned).collect());
    for row in 0..sheet.rows() {
        text += &line(
            sheet
                .columns()
                .map(|column| field(&column.fields[row]))
                .collect(),
        );
    }
    text.extend(
        sheet
            .notes
            .iter()
            .map(|note| format!("\n{}\n", escape(note))),
    );
    text
}

fn field(field: &Field) -> String {
    match field.best {
        true => format!("**{}**", escape(&field.text)),
        false => escape(&field.text),
    }
}

fn escape(text: &str) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    let is_letter = |at: usize| characters.get(at).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (at, &character) in characters.iter().enumerate() {
        match character {
            // Inside a word it marks nothing.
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
