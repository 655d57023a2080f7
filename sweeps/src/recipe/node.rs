//! A TOML document as a tree in which every key and value has a span.

use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Result, Source};
use crate::limits::{MAX_DEPTH, MAX_KEY_BYTES, MAX_KEYS};
use crate::{Diagnostic, Name, RecipeError, Span, Value, WithSpan};

/// A TOML value and its key. The items of a list have the list's key.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) key: Name,
    pub(crate) key_span: Span,
    /// The location of the value.
    pub span: Span,
    pub(crate) body: Body,
}

/// The value of a [`Node`].
#[derive(Clone, Debug)]
pub(crate) enum Body {
    Scalar(Value),
    List(Vec<Node>),
    Table(Vec<Node>),
}

/// How deeply a value is nested, for checking the limits while a document is converted.
#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    /// The total length of the enclosing tables' keys.
    key_bytes: usize,
}

impl Nesting {
    fn enter(self, table_key: &str) -> Self {
        Self {
            depth: self.depth + 1,
            key_bytes: self.key_bytes + table_key.len(),
        }
    }

    /// Fails if a value is nested too deeply, or its key is too long.
    fn check(self, key: &str, key_span: &Span, span: &Span) -> Result<()> {
        if self.depth > MAX_DEPTH {
            return Err(span.error(format!("lists and tables may nest up to {MAX_DEPTH} deep")));
        }
        if self.key_bytes + key.len() > MAX_KEY_BYTES {
            return Err(key_span.error(format!("a key may be up to {MAX_KEY_BYTES} bytes long")));
        }
        Ok(())
    }
}

/// Fails if a table has too many keys.
pub(crate) fn check_key_count(count: usize, span: &Span) -> Result<()> {
    if count > MAX_KEYS {
        return Err(span.error(format!("a table may have up to {MAX_KEYS} keys")));
    }
    Ok(())
}

/// A hint for a syntax error at `span`, if the line has a Unicode look-alike of an ASCII character,
/// as text from a word processor or a web page often does.
fn look_alike_hint(span: &Span) -> Option<String> {
    let rest = span.source.text.inner().get(span.bytes.start..)?;
    let is_look_alike =
        |&c: &char| !c.is_ascii() && (c.is_whitespace() || "“”‘’，：＝−".contains(c));
    let found = rest.lines().next()?.chars().find(is_look_alike)?;
    let code = u32::from(found);
    Some(format!(
        "the line has `{found}` (U+{code:04X}): type it again in plain ASCII"
    ))
}

/// Converts a TOML value that is not a list or a table. A date becomes its `source_text`.
pub(crate) fn scalar(key: &str, value: &DeValue, source_text: &str) -> Result<Value, Diagnostic> {
    let value = match value {
        DeValue::String(text) => Ok(text.as_ref().into()),
        DeValue::Boolean(flag) => Ok(Value::Bool(*flag)),
        DeValue::Datetime(_) => Ok(source_text.into()),
        DeValue::Integer(integer) => i64::from_str_radix(integer.as_str(), integer.radix())
            .map(Value::Int)
            .map_err(|_| "is too large for a 64-bit integer"),
        DeValue::Float(number) => match number.as_str().parse::<f64>() {
            Ok(number) if number.is_finite() => Ok(Value::Float(number)),
            _ => Err("must be a finite number"),
        },
        DeValue::Array(_) | DeValue::Table(_) => {
            Err("must be a number, a string, a boolean or a list of them")
        }
    };
    value.map_err(|problem| Diagnostic::new(format!("`{key}` {problem}")))
}

impl Node {
    /// Parses a whole file.
    pub(crate) fn parse(source: Arc<Source>) -> Result<Self> {
        let start = Span {
            source,
            bytes: 0..0,
        };
        let table = DeTable::parse(start.source.text.inner()).map_err(|error| {
            let span = start.with_range(error.span().unwrap_or_default());
            let mut diagnostic = Diagnostic::new(format!("not valid TOML: {}", error.message()));
            diagnostic.hint = look_alike_hint(&span);
            diagnostic.with_span(&span)
        })?;
        let root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        Self::from_toml(&Name::default(), &start, &root, Nesting::default())
    }

    /// Wraps a value from the command line. A list's items all get the span of the whole list.
    pub(crate) fn from_value(key: &Name, key_span: &Span, span: &Span, value: Value) -> Self {
        let item = |item: &Value| Self::from_value(key, key_span, span, item.clone());
        Self {
            key: key.clone(),
            key_span: key_span.clone(),
            span: span.clone(),
            body: match value {
                Value::List(items) => Body::List(items.iter().map(item).collect()),
                scalar => Body::Scalar(scalar),
            },
        }
    }

    /// Converts a parsed TOML value and everything in it, keeping the spans.
    fn from_toml(
        key: &Name,
        key_span: &Span,
        value: &Spanned<DeValue>,
        nesting: Nesting,
    ) -> Result<Self> {
        let span = key_span.with_range(value.span());
        nesting.check(key, key_span, &span)?;
        let body = match value.get_ref() {
            DeValue::Array(items) => {
                let item = |item| Self::from_toml(key, key_span, item, nesting.enter(""));
                Body::List(items.iter().map(item).collect::<Result<_>>()?)
            }
            DeValue::Table(table) => {
                check_key_count(table.len(), &span)?;
                let fields = table.iter().map(|(name, field)| {
                    let name_span = span.with_range(name.span());
                    let name = Name::from(name.get_ref().as_ref());
                    Self::from_toml(&name, &name_span, field, nesting.enter(key))
                });
                Body::Table(fields.collect::<Result<_>>()?)
            }
            other => Body::Scalar(scalar(key, other, span.text()).with_span(&span)?),
        };
        Ok(Self {
            key: key.clone(),
            key_span: key_span.clone(),
            span,
            body,
        })
    }

    /// The error that this value must be `what`, such as "a table".
    pub fn expected(&self, what: &str) -> RecipeError {
        self.span.error(format!("`{}` must be {what}", self.key))
    }

    /// Whether the value is neither a list nor a table.
    pub fn is_scalar(&self) -> bool {
        matches!(self.body, Body::Scalar(_))
    }

    /// A table's entries. Fails for any other value.
    pub fn fields(&self) -> Result<&[Node]> {
        match &self.body {
            Body::Table(fields) => Ok(fields),
            _ => Err(self.expected("a table")),
        }
    }

    /// The entries of the subtable `key`, or none if it is absent.
    pub(crate) fn fields_of(&self, key: &str) -> Result<&[Node]> {
        self.get(key).map_or(Ok(&[]), Node::fields)
    }

    /// Checks that this is a table with no other keys than the `known` ones.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        let is_unknown = |field: &&Node| !known.contains(&field.key.as_ref());
        let Some(unknown) = self.fields()?.iter().find(is_unknown) else {
            return Ok(());
        };
        let location = if self.key.is_empty() {
            "at the top of the recipe".into()
        } else {
            format!("in `{}`", self.key)
        };
        Err(
            Diagnostic::new(format!("unknown key `{}` {location}", unknown.key))
                .suggest(&unknown.key, known)
                .with_span(&unknown.key_span),
        )
    }

    /// A table's entry.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.fields().ok()?.iter().find(|field| *field.key == *key)
    }

    /// An empty table with this node's key and spans.
    pub(crate) fn to_empty_table(&self) -> Self {
        Self {
            key: self.key.clone(),
            key_span: self.key_span.clone(),
            span: self.span.clone(),
            body: Body::Table(Vec::new()),
        }
    }

    /// Removes a table's entry and returns it.
    pub(crate) fn remove(&mut self, key: &str) -> Option<Node> {
        let Body::Table(fields) = &mut self.body else {
            return None;
        };
        let position = fields.iter().position(|field| *field.key == *key)?;
        Some(fields.remove(position))
    }

    /// Adds or replaces a table's entry.
    pub(crate) fn insert(&mut self, field: Node) {
        self.remove(&field.key);
        if let Body::Table(fields) = &mut self.body {
            fields.push(field);
        }
    }

    /// The [items](Self::items) of the entry `key`, or none if it is absent.
    pub(crate) fn items_of(&self, key: &str) -> &[Node] {
        self.get(key).map_or(&[], Node::items)
    }

    /// A list's items. Any other value counts as a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.body {
            Body::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// Flattens nested tables into entries with dotted keys, so `opt.lr` and `"opt.lr"` are the same.
    pub(crate) fn flatten(&self) -> Vec<Node> {
        let Body::Table(fields) = &self.body else {
            return vec![self.clone()];
        };
        let prefixed = |leaf: Node| Node {
            key: format!("{}.{}", self.key, leaf.key).into(),
            ..leaf
        };
        fields
            .iter()
            .flat_map(Node::flatten)
            .map(prefixed)
            .collect()
    }

    /// The node as a parameter's value. Fails for a table.
    pub(crate) fn value(&self) -> Result<Value> {
        match &self.body {
            Body::Scalar(value) => Ok(value.clone()),
            Body::List(items) => Ok(Value::List(
                items.iter().map(Node::value).collect::<Result<_>>()?,
            )),
            Body::Table(_) => Err(self.expected("a number, a string, a boolean or a list of them")),
        }
    }

    /// Any scalar as text, so that a command's argument may be written as a number.
    pub fn text(&self) -> Result<String> {
        match &self.body {
            Body::Scalar(value) => Ok(value.to_string()),
            _ => Err(self.expected("a string")),
        }
    }

    /// The node as a variant's label. A number keeps its spelling, so `1.10` is not `1.1`.
    pub(crate) fn label(&self) -> Result<Name> {
        match &self.body {
            Body::Scalar(Value::Int(_) | Value::Float(_)) => Ok(self.span.text().into()),
            _ => Ok(self.text()?.into()),
        }
    }

    /// The node as a boolean, which may be quoted.
    pub(crate) fn boolean(&self) -> Result<bool> {
        let parsed = self.text().ok().and_then(|text| text.parse().ok());
        parsed.ok_or_else(|| self.expected("true or false"))
    }

    /// Whether a table's entry is present and true.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.get(key).map_or(Ok(false), Node::boolean)
    }

    /// The node as JSON, for a setting. Settings have declared types, so `4.0` becomes 4.
    pub(crate) fn to_json(&self) -> serde_json::Value {
        match &self.body {
            Body::Scalar(value) => serde_json::json!(value.normalized()),
            Body::List(items) => items.iter().map(Node::to_json).collect(),
            Body::Table(fields) => fields
                .iter()
                .map(|field| (field.key.to_string(), field.to_json()))
                .collect(),
        }
    }
}
