//! Figures that are not means over a sweep's runs, in the same formats.

use super::sheet::{Column, Sheet};
use super::{csv, latex, markdown, terminal};

/// One field of a [`Plain`] table.
#[derive(Clone, Debug)]
pub enum Entry {
    /// Users' text.
    Text(String),
    /// A figure, and the decimals that people are shown.
    Number(f64, usize),
    Empty,
}

/// Rows under a header. The columns of text come first.
#[derive(Clone, Debug)]
pub struct Plain {
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<Entry>>,
}

impl Plain {
    /// Aligned text. Columns that do not fit in `width` go below.
    pub fn terminal(&self, width: Option<usize>) -> String {
        terminal::render(&self.sheet(), width)
    }

    /// GitHub's Markdown.
    pub fn markdown(&self) -> String {
        markdown::render(&self.sheet())
    }

    /// A `tabular` that needs the package booktabs.
    pub fn latex(&self) -> String {
        latex::render(&self.sheet())
    }

    /// The figures unrounded.
    pub fn csv(&self) -> String {
        let field = |entry: &Entry| match entry {
            Entry::Text(text) => csv::text(text),
            Entry::Number(figure, _) if figure.is_finite() => figure.to_string(),
            _ => String::new(),
        };
        let column = |(at, name): (usize, &&str)| {
            let fields = self.rows.iter().map(|row| field(&row[at]));
            (name.to_string(), fields.collect())
        };
        csv::write(&Vec::from_iter(self.header.iter().enumerate().map(column)))
    }

    fn sheet(&self) -> Sheet {
        let shown = |entry: &Entry| match entry {
            Entry::Text(text) => Some(text.clone()),
            Entry::Number(figure, decimals) => {
                figure.is_finite().then(|| format!("{figure:.decimals$}"))
            }
            Entry::Empty => None,
        };
        let column = |(at, name): (usize, &&str)| {
            Column::new(name, self.rows.iter().map(|row| shown(&row[at])))
        };
        let mut keys: Vec<_> = self.header.iter().enumerate().map(column).collect();
        let first = self.rows.iter().take(1).flatten();
        let texts = first.take_while(|entry| matches!(entry, Entry::Text(_)));
        Sheet {
            figures: keys.split_off(texts.count()),
            keys,
            ..Sheet::default()
        }
    }
}
