//! TOML as a tree in which everything knows where it was written.

use std::ops::Range;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Place, Source};
use crate::{Diagnostic, Name, RecipeError, Value, limits};

pub(crate) type Result<T> = std::result::Result<T, RecipeError>;

/// A value, and the key that it was written under. A list's items have the list's key.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub key: Name,
    pub key_place: Place,
    pub place: Place,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub(crate) enum Body {
    Scalar(Value),
    List(Vec<Node>),
    Table(Vec<Node>),
}

/// What lies around a value that is being read.
#[derive(Clone, Copy, Default)]
struct Within {
    depth: usize,
    /// The length of the enclosing tables' keys.
    key_bytes: usize,
}

impl Within {
    fn deeper(self, table: &str) -> Self {
        Self {
            depth: self.depth + 1,
            key_bytes: self.key_bytes + table.len(),
        }
    }

    fn check(self, key: &str, key_place: &Place, place: &Place) -> Result<()> {
        use limits::{DEPTH, KEY_BYTES};
        if self.depth > DEPTH {
            Err(place.error(format!("lists and tables may nest up to {DEPTH} deep")))
        } else if self.key_bytes + key.len() > KEY_BYTES {
            Err(key_place.error(format!("a key may be up to {KEY_BYTES} bytes long")))
        } else {
            Ok(())
        }
    }
}

/// Names a character at this place that a word processor or a web page put for a plain one.
fn look_alike(place: &Place) -> Option<String> {
    let rest = place.source.text.inner().get(place.bytes.start..)?;
    let is_odd = |&c: &char| !c.is_ascii() && (c.is_whitespace() || "“”‘’，：＝−".contains(c));
    let odd = rest.lines().next()?.chars().find(is_odd)?;
    Some(format!(
        "the line has `{odd}` (U+{:04X}): type it again in plain ASCII",
        u32::from(odd)
    ))
}

/// Converts a TOML value that is no list or table. A date stays the text that was `written`.
pub(crate) fn scalar(
    key: &str,
    value: &DeValue,
    written: &str,
) -> std::result::Result<Value, String> {
    match value {
        DeValue::String(text) => Ok((&**text).into()),
        DeValue::Boolean(flag) => Ok(Value::Bool(*flag)),
        DeValue::Datetime(_) => Ok(written.into()),
        DeValue::Integer(whole) => i64::from_str_radix(whole.as_str(), whole.radix())
            .map(Value::Int)
            .map_err(|_| format!("`{key}` is too large for a 64-bit integer")),
        DeValue::Float(number) => match number.as_str().parse::<f64>() {
            Ok(number) if number.is_finite() => Ok(Value::Float(number)),
            _ => Err(format!("`{key}` must be a finite number")),
        },
        DeValue::Array(_) | DeValue::Table(_) => Err(format!(
            "`{key}` must be a number, a string, a boolean or a list of them"
        )),
    }
}

impl Node {
    /// Parses a whole file.
    pub fn document(source: Arc<Source>) -> Result<Self> {
        let start = Place {
            source,
            bytes: 0..0,
        };
        let table = DeTable::parse(start.source.text.inner()).map_err(|error| {
            let place = start.moved_to(error.span().unwrap_or_default());
            place.blame(Diagnostic {
                hint: look_alike(&place),
                ..Diagnostic::new(format!("not valid TOML: {}", error.message()))
            })
        })?;
        let root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        Self::convert(&Name::default(), &start, &root, Within::default())
    }

    /// A value that was given on the command line.
    pub fn from_value(key: &Name, key_place: &Place, place: &Place, value: Value) -> Self {
        let item = |item: &Value| Self::from_value(key, key_place, place, item.clone());
        Self {
            key: key.clone(),
            key_place: key_place.clone(),
            place: place.clone(),
            body: match value {
                Value::List(items) => Body::List(items.iter().map(item).collect()),
                scalar => Body::Scalar(scalar),
            },
        }
    }

    fn convert(
        key: &Name,
        key_place: &Place,
        value: &Spanned<DeValue>,
        within: Within,
    ) -> Result<Self> {
        let at = |span: Range<usize>| key_place.moved_to(span);
        let place = at(value.span());
        within.check(key, key_place, &place)?;
        let body = match value.get_ref() {
            DeValue::Array(items) => {
                let items = items
                    .iter()
                    .map(|item| Self::convert(key, key_place, item, within.deeper("")));
                Body::List(items.collect::<Result<_>>()?)
            }
            DeValue::Table(table) if table.len() > limits::KEYS => {
                return Err(place.error(format!("a table may have up to {} keys", limits::KEYS)));
            }
            DeValue::Table(table) => {
                let fields = (table.iter()).map(|(name, field)| {
                    let own = Name::from(&**name.get_ref());
                    Self::convert(&own, &at(name.span()), field, within.deeper(key))
                });
                Body::Table(fields.collect::<Result<_>>()?)
            }
            other => {
                Body::Scalar(scalar(key, other, place.text()).map_err(|why| place.error(why))?)
            }
        };
        Ok(Self {
            key: key.clone(),
            key_place: key_place.clone(),
            place,
            body,
        })
    }

    /// The error for a value that is not `what` it should be.
    pub fn expected(&self, what: &str) -> RecipeError {
        self.place.error(format!("`{}` must be {what}", self.key))
    }

    /// A table's entries.
    pub fn fields(&self) -> Result<&[Node]> {
        match &self.body {
            Body::Table(fields) => Ok(fields),
            _ => Err(self.expected("a table")),
        }
    }

    /// Checks that this is a table with no other keys than these.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        let Some(stray) = self
            .fields()?
            .iter()
            .find(|field| !known.contains(&&*field.key))
        else {
            return Ok(());
        };
        let table = if self.key.is_empty() {
            "at the top of the recipe".into()
        } else {
            format!("in `{}`", self.key)
        };
        let fault = Diagnostic::new(format!("unknown key `{}` {table}", stray.key));
        Err(stray.key_place.blame(fault.suggest(&stray.key, known)))
    }

    /// A table's entry of this name.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.fields().ok()?.iter().find(|field| *field.key == *key)
    }

    /// A table without entries, in this node's place.
    pub fn emptied(&self) -> Self {
        Self {
            key: self.key.clone(),
            key_place: self.key_place.clone(),
            place: self.place.clone(),
            body: Body::Table(Vec::new()),
        }
    }

    /// Removes a table's entry.
    pub fn take(&mut self, key: &str) -> Option<Node> {
        let Body::Table(fields) = &mut self.body else {
            return None;
        };
        Some(fields.remove(fields.iter().position(|field| *field.key == *key)?))
    }

    /// Adds or replaces a table's entry.
    pub fn put(&mut self, field: Node) {
        self.take(&field.key);
        if let Body::Table(fields) = &mut self.body {
            fields.push(field);
        }
    }

    /// The items of a table's entry, or none if it lacks the entry.
    pub fn list(&self, key: &str) -> &[Node] {
        self.get(key).map_or(&[], Node::items)
    }

    /// A list's items, or the node itself: people write a single value for a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.body {
            Body::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// The entries that are not tables, at any depth. `opt.lr` and `"opt.lr"` come out alike.
    pub fn leaves(&self) -> Vec<Node> {
        let Body::Table(fields) = &self.body else {
            return vec![self.clone()];
        };
        let prefixed = |leaf: Node| Node {
            key: format!("{}.{}", self.key, leaf.key).into(),
            ..leaf
        };
        fields.iter().flat_map(Node::leaves).map(prefixed).collect()
    }

    pub fn value(&self) -> Result<Value> {
        match &self.body {
            Body::Scalar(value) => Ok(value.clone()),
            Body::List(items) => items
                .iter()
                .map(Node::value)
                .collect::<Result<_>>()
                .map(Value::List),
            Body::Table(_) => Err(self.expected("a number, a string, a boolean or a list of them")),
        }
    }

    /// A single value as text, so that an argument may be written as a number.
    pub fn text(&self) -> Result<String> {
        match &self.body {
            Body::Scalar(value) => Ok(value.to_string()),
            _ => Err(self.expected("a string")),
        }
    }

    /// A row's label. One that is written as a number keeps its spelling, so `1.10` is not `1.1`.
    pub fn label(&self) -> Result<Name> {
        match &self.body {
            Body::Scalar(Value::Int(_) | Value::Float(_)) => Ok(self.place.text().into()),
            _ => Ok(self.text()?.into()),
        }
    }

    /// Whether a table's entry is there and true.
    pub fn flag(&self, key: &str) -> Result<bool> {
        let parse = |node: &Node| {
            node.text()
                .ok()
                .and_then(|text| text.parse().ok())
                .ok_or_else(|| node.expected("true or false"))
        };
        self.get(key).map_or(Ok(false), parse)
    }

    /// A setting as JSON. Settings have declared types, so `4.0` may stand for 4.
    pub fn json(&self) -> serde_json::Value {
        match &self.body {
            Body::Scalar(value) => serde_json::json!(value.normalized()),
            Body::List(items) => items.iter().map(Node::json).collect(),
            Body::Table(fields) => fields
                .iter()
                .map(|field| (field.key.to_string(), field.json()))
                .collect(),
        }
    }
}
