//! Parameter values, and how they are compared, hashed and printed.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::de::{DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// The parameter whose values are repeats of one experiment, and are averaged.
pub const SEED: &str = "seed";

/// The name of a parameter, variant, stage or role. Shared, since a plan repeats it in every run.
pub type Name = Arc<str>;

/// Parameters by name, sorted so that their order in a recipe has no effect.
pub type Params = BTreeMap<Name, Value>;

/// A parameter's value. `1` and `1.0` are different values, since a user's program can tell them
/// apart. Compare [`Value::normalized`] forms where only the number matters.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Value {
    Bool(bool),
    Int(i64),
    /// Always finite.
    Float(f64),
    Text(Arc<str>),
    List(Arc<[Value]>),
}

impl Value {
    /// The value of an integer or a float.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Int(integer) => Some(integer as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    /// The value with each whole float, such as `30.0`, as an integer. Parameters with a declared
    /// type are kept in this form.
    pub fn normalized(&self) -> Self {
        match self {
            Self::Float(number) => Self::from(*number),
            Self::List(items) => Self::List(items.iter().map(Self::normalized).collect()),
            other => other.clone(),
        }
    }

    /// Replaces the value by its [normalized](Self::normalized) form.
    pub(crate) fn normalize(&mut self) {
        if matches!(self, Self::Float(_) | Self::List(_)) {
            *self = self.normalized();
        }
    }

    /// The string, if the value is one.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// A list's items. Any other value counts as a list of one.
    pub fn items(&self) -> &[Value] {
        match self {
            Self::List(items) => items,
            single => std::slice::from_ref(single),
        }
    }
}

/// Floats are compared by their bits, as they are in a job's id, so `-0.0` is not `0.0`.
impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::List(a), Self::List(b)) => a == b,
            _ => false,
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Bool(flag) => flag.hash(state),
            Self::Int(integer) => integer.hash(state),
            Self::Float(number) => number.to_bits().hash(state),
            Self::Text(text) => text.hash(state),
            Self::List(items) => items.hash(state),
        }
    }
}

/// Gives the [normalized](Value::normalized) form: a whole number becomes an `Int`.
impl From<f64> for Value {
    fn from(number: f64) -> Self {
        if number.fract() == 0.0 && number.abs() < i64::MAX as f64 {
            Self::Int(number as i64)
        } else {
            Self::Float(number)
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl TryFrom<serde_json::Value> for Value {
    type Error = String;

    fn try_from(json: serde_json::Value) -> Result<Self, String> {
        use serde_json::Value as Json;
        match json {
            Json::Bool(flag) => Ok(Self::Bool(flag)),
            Json::Number(number) => number
                .as_i64()
                .map(Self::Int)
                .or_else(|| number.as_f64().map(Self::Float))
                .ok_or_else(|| format!("{number} is out of range")),
            Json::String(text) => Ok(Self::Text(text.into())),
            Json::Array(items) => {
                let items: Result<_, _> = items.into_iter().map(Self::try_from).collect();
                items.map(Self::List)
            }
            Json::Null | Json::Object(_) => Err(format!("{json} is not a parameter's value")),
        }
    }
}

/// Written by hand because a derived untagged enum buffers each value, and a plan has millions.
impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

/// Deserialises a [`Value`].
struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, a string, a boolean or a list of them")
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Bool(flag))
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Value, E> {
        Ok(Value::Int(integer))
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Value, E> {
        Ok(i64::try_from(integer).map_or(Value::Float(integer as f64), Value::Int))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| sequence.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }
}

/// The value as a command receives it: text unquoted, floats with a point, lists as JSON.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Int(integer) => integer.fmt(f),
            Self::Float(number) if number.fract() == 0.0 => write!(f, "{number}.0"),
            Self::Float(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
            Self::List(_) => serde_json::to_string(self).map_err(|_| fmt::Error)?.fmt(f),
        }
    }
}

/// The keys that only one of `a` and `b` has, or to which they give different values.
pub fn differing_keys<'a>(a: &'a Params, b: &'a Params) -> impl Iterator<Item = &'a Name> {
    let changed = a.iter().filter(|(key, value)| b.get(*key) != Some(value));
    let added = b.keys().filter(|key| !a.contains_key(*key));
    changed.map(|(key, _)| key).chain(added)
}

/// Reads parameters into a struct whose fields have their names.
pub fn from_params<T: DeserializeOwned>(params: &Params) -> serde_json::Result<T> {
    serde_json::from_value(serde_json::to_value(params)?)
}
