//! A table as plain text in columns, which each format escapes and lays out in its own way.

/// Stands where there is no figure.
pub(crate) const NOTHING: &str = "-";

/// Columns of one length, and what is said below them.
#[derive(Debug, Default)]
pub(crate) struct Sheet {
    /// They say which row it is.
    pub keys: Vec<Column>,
    pub figures: Vec<Column>,
    /// The rows at the end that describe their columns.
    pub footer: usize,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Column {
    /// The title that it shares with its neighbours.
    pub group: String,
    pub name: String,
    pub higher_is_better: Option<bool>,
    /// Whether it means nothing without the column before it.
    pub attached: bool,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub text: String,
    pub best: bool,
}

impl Column {
    pub fn new(name: &str, texts: impl IntoIterator<Item = Option<String>>) -> Self {
        let field = |text: Option<String>| Field {
            text: text.unwrap_or_else(|| NOTHING.to_owned()),
            best: false,
        };
        Self {
            name: name.to_owned(),
            fields: texts.into_iter().map(field).collect(),
            ..Self::default()
        }
    }

    pub fn push(&mut self, text: String) {
        self.fields.push(Field { text, best: false });
    }

    /// Its name, with the direction in which its best was chosen.
    pub fn heading(&self) -> String {
        match self.higher_is_better {
            Some(true) => format!("{} ↑", self.name),
            Some(false) => format!("{} ↓", self.name),
            None => self.name.clone(),
        }
    }
}

impl Sheet {
    pub fn columns(&self) -> impl Iterator<Item = &Column> + Clone {
        self.keys.iter().chain(&self.figures)
    }

    pub fn rows(&self) -> usize {
        self.keys.first().map_or(0, |column| column.fields.len())
    }

    /// The figures, by the titles that they share.
    pub fn groups(&self) -> impl Iterator<Item = &[Column]> {
        self.figures.chunk_by(|a, b| a.group == b.group)
    }

    pub fn has_groups(&self) -> bool {
        self.figures.iter().any(|column| !column.group.is_empty())
    }
}
