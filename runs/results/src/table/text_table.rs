//! A table whose values have been formatted as text, which each output format escapes and lays out.

/// The text of a field that has no value.
pub(crate) const NO_VALUE: &str = "-";

/// Columns of equal length, with notes below them.
#[derive(Debug, Default)]
pub(crate) struct TextTable {
    /// The left-hand columns, which identify each row.
    pub keys: Vec<Column>,
    /// The columns of numbers.
    pub values: Vec<Column>,
    /// Whether the last row is a footer, which describes the columns.
    pub has_footer: bool,
    pub notes: Vec<String>,
}

/// One column of a [`TextTable`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Column {
    /// The title above this column and its neighbours of the same group. It may be empty.
    pub group: String,
    pub name: String,
    pub higher_is_better: Option<bool>,
    /// Whether a narrow terminal must show this column next to the previous one.
    pub keep_with_previous: bool,
    pub fields: Vec<Field>,
}

/// One row's text in a [`Column`].
#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub text: String,
    /// Whether this is the best value among comparable rows, which is shown in bold.
    pub is_best: bool,
}

impl Column {
    /// A column with one field for each of `texts`. `None` is shown as [`NO_VALUE`].
    pub fn new(name: &str, texts: impl IntoIterator<Item = Option<String>>) -> Self {
        let mut column = Self {
            name: name.to_owned(),
            ..Self::default()
        };
        for text in texts {
            column.push(text.unwrap_or_else(|| NO_VALUE.to_owned()));
        }
        column
    }

    pub fn push(&mut self, text: String) {
        self.fields.push(Field {
            text,
            is_best: false,
        });
    }

    /// The name, with an arrow for the direction that is better.
    pub fn heading(&self) -> String {
        match self.higher_is_better {
            Some(true) => format!("{} ↑", self.name),
            Some(false) => format!("{} ↓", self.name),
            None => self.name.clone(),
        }
    }
}

impl TextTable {
    pub fn columns(&self) -> impl Iterator<Item = &Column> {
        self.keys.iter().chain(&self.values)
    }

    /// The number of rows, including the footer.
    pub fn row_count(&self) -> usize {
        self.keys.first().map_or(0, |column| column.fields.len())
    }

    pub fn is_footer(&self, row: usize) -> bool {
        self.has_footer && row + 1 == self.row_count()
    }

    /// The value columns, split into their groups.
    pub fn groups(&self) -> impl Iterator<Item = &[Column]> {
        self.values.chunk_by(|a, b| a.group == b.group)
    }

    pub fn has_groups(&self) -> bool {
        self.values.iter().any(|column| !column.group.is_empty())
    }
}
