//! A table of given values, such as the scores of `orch score`, in the same formats as a sweep's.

use super::text_table::{Column, TextTable};
use super::{csv, latex, markdown, terminal};

/// One field of a [`SimpleTable`].
#[derive(Clone, Debug)]
pub enum TableValue {
    Text(String),
    /// A number, and the number of decimals to show. CSV does not round.
    Number(f64, usize),
    Empty,
}

/// Rows under a header. Columns of text must come before columns of numbers.
#[derive(Clone, Debug)]
pub struct SimpleTable {
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<TableValue>>,
}

impl SimpleTable {
    /// Renders aligned text. Columns beyond `width` continue below.
    pub fn terminal(&self, width: Option<usize>) -> String {
        terminal::render(&self.text_table(), width)
    }

    /// Renders GitHub-flavoured Markdown.
    pub fn markdown(&self) -> String {
        markdown::render(&self.text_table())
    }

    /// Renders a LaTeX `tabular`, which needs the package booktabs.
    pub fn latex(&self) -> String {
        latex::render(&self.text_table())
    }

    /// Renders CSV with unrounded numbers.
    pub fn csv(&self) -> String {
        let field = |value: &TableValue| match value {
            TableValue::Text(text) => csv::escape(text),
            TableValue::Number(number, _) if number.is_finite() => number.to_string(),
            _ => String::new(),
        };
        let columns = self.header.iter().enumerate().map(|(index, name)| {
            let fields = self.rows.iter().map(|row| field(&row[index]));
            (name.to_string(), fields.collect())
        });
        csv::write(&Vec::from_iter(columns))
    }

    /// Formats the values. The leading text columns become the keys.
    fn text_table(&self) -> TextTable {
        let field = |value: &TableValue| match value {
            TableValue::Text(text) => Some(text.clone()),
            TableValue::Number(number, decimals) if number.is_finite() => {
                Some(format!("{number:.decimals$}"))
            }
            _ => None,
        };
        let mut keys = Vec::new();
        for (index, name) in self.header.iter().enumerate() {
            let fields = self.rows.iter().map(|row| field(&row[index]));
            keys.push(Column::new(name, fields));
        }
        let first_row = self.rows.first().into_iter().flatten();
        let texts = first_row.take_while(|value| matches!(value, TableValue::Text(_)));
        TextTable {
            values: keys.split_off(texts.count()),
            keys,
            ..TextTable::default()
        }
    }
}
