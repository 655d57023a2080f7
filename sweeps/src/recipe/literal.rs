//! A value as it is typed after `KEY=` in `--set`, `--where` and `--against`.
//!
//! The shell removes quotes, so the text alone does not say whether `1.10` is a number or a
//! version. A literal therefore stays text until the type that it should have is known.

use toml::de::DeValue;

use super::node;
use crate::limits::MAX_DEPTH;
use crate::{Diagnostic, Value};

/// The text of a value on the command line.
#[derive(Clone, Debug, PartialEq)]
pub struct Literal {
    text: String,
    /// The items, if the text has the form `[a, b]`. Text items need no quotes.
    items: Option<Vec<Literal>>,
}

impl Literal {
    /// Splits lists into their items. Any text is a valid literal.
    pub fn parse(text: &str) -> Self {
        Self::parse_nested(text, MAX_DEPTH)
    }

    /// Parses `text`, splitting lists down to `levels_left` levels of nesting.
    fn parse_nested(text: &str, levels_left: usize) -> Self {
        let items = split_list(text.trim()).filter(|_| levels_left > 0);
        let parse_item = |item| Self::parse_nested(item, levels_left - 1);
        Self {
            text: text.to_owned(),
            items: items.map(|items| items.into_iter().map(parse_item).collect()),
        }
    }

    /// The text as it was typed.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The items of a list, or `None` for any other literal.
    pub fn items(&self) -> Option<&[Literal]> {
        self.items.as_deref()
    }

    /// Whether the literal is a spelling of `value`. Both `1` and `1.0` match either number.
    pub fn matches(&self, value: &Value) -> bool {
        match value {
            Value::Text(text) => self.text == **text || self.unquoted().as_deref() == Some(text),
            Value::Bool(flag) => self.boolean() == Some(*flag),
            Value::Int(_) | Value::Float(_) => self
                .number()
                .is_some_and(|number| number.normalized() == value.normalized()),
            Value::List(values) => self.items().is_some_and(|items| {
                let mut pairs = items.iter().zip(values.iter());
                items.len() == values.len() && pairs.all(|(item, value)| item.matches(value))
            }),
        }
    }

    /// Whether the literal is an axis (several values) for a key whose values in the recipe are
    /// `examples`. A list is a single value if the examples are lists of the same depth.
    pub(crate) fn is_axis(&self, examples: &[Value]) -> bool {
        let Some(items) = self.items() else {
            return false;
        };
        if nonempty_and_all(examples, is_bracketed_text)
            && nonempty_and_all(items, |item| item.unquoted().is_some())
        {
            return true;
        }
        let depths = || examples.iter().map(list_depth);
        depths().any(|depth| depth == 0) || self.depth() > depths().max().unwrap_or(0)
    }

    /// How many levels of brackets the literal has.
    fn depth(&self) -> usize {
        let deepest = |items: &[Self]| items.iter().map(Self::depth).max().unwrap_or(0);
        self.items().map_or(0, |items| 1 + deepest(items))
    }

    /// Converts the literal to one value of `key`, with the type that the key's `examples` have. If
    /// they have no common type, or the literal does not fit it, the literal is parsed as TOML, or
    /// else kept as text.
    pub(crate) fn to_value(&self, key: &str, examples: &[Value]) -> Result<Value, Diagnostic> {
        if let Some(text) = self.unquoted() {
            return Ok(text.as_str().into());
        }
        let as_typed = Value::from(self.text.as_str());
        let is_text = nonempty_and_all(examples, |example| example.as_str().is_some());
        if is_text && self.items.is_none()
            || nonempty_and_all(examples, is_bracketed_text)
            || examples.contains(&as_typed)
        {
            return Ok(as_typed);
        }
        let is_malformed_list = self.items.is_none() && self.text.trim().starts_with('[');
        if is_malformed_list && nonempty_and_all(examples, |example| example.as_str().is_none()) {
            return Err(Diagnostic::new(format!(
                "`{}` is not a list such as [1, 2]",
                self.text
            )));
        }
        if self.items.is_some()
            || nonempty_and_all(examples, |example| matches!(example, Value::List(_)))
        {
            let item_examples: Vec<_> = examples.iter().flat_map(Value::items).cloned().collect();
            let items = self.items().unwrap_or(std::slice::from_ref(self));
            let values = items.iter().map(|item| item.to_value(key, &item_examples));
            return values.collect::<Result<_, _>>().map(Value::List);
        }
        self.to_scalar(key, examples)
    }

    /// The text as a boolean or a number if `examples` are such, and else as a TOML scalar or a string.
    fn to_scalar(&self, key: &str, examples: &[Value]) -> Result<Value, Diagnostic> {
        let text = self.text.trim();
        if nonempty_and_all(examples, |example| matches!(example, Value::Bool(_)))
            && let Some(flag) = self.boolean()
        {
            return Ok(Value::Bool(flag));
        }
        if nonempty_and_all(examples, |example| example.as_f64().is_some()) {
            if let Some(number) = self.number() {
                return Ok(self.with_type_of(examples, number));
            }
            let parts = text.split([',', ' ']).filter(|part| !part.is_empty());
            let parts: Vec<_> = parts.collect();
            if parts.len() > 1 && parts.iter().all(|part| part.parse::<f64>().is_ok()) {
                return Err(Diagnostic::new(format!(
                    "`{key}` is a number, and `{text}` is not: a list is written [1, 2], and a decimal 0.5"
                )));
            }
        }
        match DeValue::parse(text) {
            Ok(value) => node::scalar(key, value.get_ref(), text),
            Err(_) => Ok(text.into()),
        }
    }

    /// Makes `1` a float for a key of floats, and `1e3` an integer for a key of integers. A number
    /// that is typed with a decimal point is always a float.
    fn with_type_of(&self, examples: &[Value], number: Value) -> Value {
        if nonempty_and_all(examples, |example| matches!(example, Value::Float(_))) {
            number.as_f64().map_or(number, Value::Float)
        } else if nonempty_and_all(examples, |example| matches!(example, Value::Int(_)))
            && !self.text.contains('.')
        {
            number.normalized()
        } else {
            number
        }
    }

    /// The text between the quotes, if the literal is a quoted TOML string.
    fn unquoted(&self) -> Option<String> {
        let text = self.text.trim();
        if !text.starts_with(['"', '\'']) {
            return None;
        }
        Some(DeValue::parse(text).ok()?.get_ref().as_str()?.to_owned())
    }

    /// The text as a boolean, if it is true/false, yes/no, on/off or 1/0.
    fn boolean(&self) -> Option<bool> {
        match self.text.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        }
    }

    /// A finite number, also in the forms `007` and `.5`, which TOML lacks.
    fn number(&self) -> Option<Value> {
        let text = self.text.trim().replace('_', "");
        if text
            .trim_start_matches(['+', '-'])
            .bytes()
            .all(|byte| byte.is_ascii_digit())
        {
            return text.parse().ok().map(Value::Int);
        }
        let number: f64 = text.parse().ok()?;
        number.is_finite().then_some(Value::Float(number))
    }
}

/// Whether there are items, and all of them pass the test.
fn nonempty_and_all<T>(items: &[T], test: impl Fn(&T) -> bool) -> bool {
    !items.is_empty() && items.iter().all(test)
}

/// Whether a value is text in square brackets, such as `"[64,64]"` or `"[CLS]"`.
fn is_bracketed_text(value: &Value) -> bool {
    value.as_str().and_then(split_list).is_some()
}

/// How many levels of brackets the value has when it is typed on the command line.
fn list_depth(value: &Value) -> usize {
    match value {
        Value::List(items) => 1 + items.iter().map(list_depth).max().unwrap_or(0),
        Value::Text(text) => Literal::parse(text).depth(),
        _ => 0,
    }
}

/// The items of `[a, b]`, or `None` if the text is not one list. A comma in quotes or in inner
/// brackets does not separate items.
fn split_list(text: &str) -> Option<Vec<&str>> {
    let inner = text.strip_prefix('[')?.strip_suffix(']')?;
    let mut items = Vec::new();
    let mut item_start = 0;
    let mut open_brackets = 0_usize;
    let mut previous = ',';
    let mut characters = inner.char_indices();
    while let Some((position, character)) = characters.next() {
        match character {
            // An apostrophe within a word does not open a string.
            '"' | '\'' if !previous.is_alphanumeric() => loop {
                let (_, quoted) = characters.next()?;
                if quoted == character {
                    break;
                }
                if quoted == '\\' && character == '"' {
                    characters.next();
                }
            },
            '[' | '(' | '{' => open_brackets += 1,
            ']' | ')' | '}' => open_brackets = open_brackets.checked_sub(1)?,
            ',' if open_brackets == 0 => {
                items.push(inner[item_start..position].trim());
                item_start = position + 1;
            }
            _ => {}
        }
        previous = character;
    }
    let last = inner[item_start..].trim();
    if !last.is_empty() {
        items.push(last);
    }
    (open_brackets == 0 && !items.contains(&"")).then_some(items)
}
