//! A reader of Python pickles that executes nothing.
//!
//! Parsing only records what the file describes: a call is kept as its callee's name and its
//! arguments. `numpy` and [`crate::torch`] then recognise a short list of names in the objects
//! that are asked for, so an unknown class under a key that nobody reads does no harm. Strings and
//! array data stay in the file's mapping.

mod fields;
mod floats;
mod numpy;
mod opcode;
mod unpickler;

use anyhow::{Context, Result, bail, ensure};

pub use fields::{len, numbers, strings};

use crate::array::MAX_AXES;
use crate::files::wrong_format_error;
use floats::FloatRun;

/// The maximum length of the name of a module, a class, a dtype or a tensor.
const MAX_NAME: usize = 1024;

/// An index into a pickle's nodes. Objects refer to each other by index, so they can be shared and
/// changed after being memoised, and no depth of nesting makes the parser recurse.
type NodeId = u32;

/// A Python object as the pickle describes it.
#[derive(Debug)]
enum Node<'a> {
    None,
    Int(i64),
    Float(f64),
    /// Many consecutive floats of a list, as a single item.
    Floats(FloatRun<'a>),
    Text(&'a [u8]),
    /// A `bytes` object, or a Python 2 string.
    Bytes(&'a [u8]),
    /// A list or a tuple.
    Sequence(Vec<NodeId>),
    /// A dict, as alternating keys and values.
    Dict(Vec<NodeId>),
    /// A class or a function, by name.
    Global {
        module: NodeId,
        name: NodeId,
    },
    /// A call that was recorded and not made. `state` is the argument of `__setstate__`.
    Call {
        callee: NodeId,
        arguments: NodeId,
        state: Option<NodeId>,
    },
    /// A reference to something outside the pickle, such as a tensor's storage.
    Persistent(NodeId),
    /// An object that no reader needs, such as a set.
    Other,
}

/// A parsed pickle.
#[derive(Debug)]
pub struct Pickle<'a> {
    nodes: Vec<Node<'a>>,
    root: NodeId,
    /// The size of the pickle in bytes.
    size: usize,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match bytes {
            [opcode::PROTO, ..] => unpickler::load(bytes),
            _ => Err(wrong_format_error(bytes, "a pickle of protocol 2 to 5")),
        }
    }

    /// The object that was pickled.
    pub fn root(&self) -> Object<'_> {
        Object {
            pickle: self,
            id: self.root,
        }
    }
}

/// One object of a pickle.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    pickle: &'a Pickle<'a>,
    id: NodeId,
}

/// A recorded call of `module.name`, with the state that the pickle gives its result.
pub(crate) struct Call<'a> {
    pub module: &'a str,
    pub name: &'a str,
    pub arguments: Object<'a>,
    pub state: Option<Object<'a>>,
}

impl<'a> Object<'a> {
    fn node(self) -> &'a Node<'a> {
        &self.pickle.nodes[self.id as usize]
    }

    fn at(self, id: NodeId) -> Self {
        Self { id, ..self }
    }

    /// The error for an object that is not of the `wanted` type.
    pub(crate) fn type_error(self, wanted: &str) -> anyhow::Error {
        let found = match (self.node(), self.call()) {
            (_, Some(Call { module, name, .. })) => format!("{:?}", format!("{module}.{name}")),
            (Node::None, _) => "None".into(),
            (Node::Int(value), _) => value.to_string(),
            (Node::Float(value), _) => format!("{value:?}"),
            (Node::Floats(_), _) => "floats".into(),
            (Node::Text(_) | Node::Bytes(_), _) => "a string".into(),
            (Node::Sequence(_), _) => "a list".into(),
            (Node::Dict(_), _) => "a dict".into(),
            _ => "another kind of object".into(),
        };
        anyhow::anyhow!("expected {wanted}, found {found}")
    }

    /// The content of a string, or of bytes that are UTF-8.
    pub(crate) fn text(self) -> Result<&'a str> {
        match self.node() {
            Node::Text(bytes) | Node::Bytes(bytes) => {
                str::from_utf8(bytes).context("a string is not UTF-8")
            }
            _ => Err(self.type_error("a string")),
        }
    }

    /// Like [`Self::text`], but rejects a long string, which would be slow to read many times over.
    pub(crate) fn name(self) -> Result<&'a str> {
        if let Node::Text(bytes) | Node::Bytes(bytes) = self.node() {
            ensure!(
                bytes.len() <= MAX_NAME,
                "a name is over {MAX_NAME} bytes long"
            );
        }
        self.text()
    }

    /// A non-negative integer.
    pub fn size(self) -> Result<usize> {
        match *self.node() {
            Node::Int(value) if value >= 0 => Ok(usize::try_from(value)?),
            _ => Err(self.type_error("a size")),
        }
    }

    /// A list of sizes: a shape, or strides.
    pub(crate) fn sizes(self) -> Result<Vec<usize>> {
        let items = self.items()?;
        ensure!(
            items.len() <= MAX_AXES,
            "an array has more than {MAX_AXES} axes"
        );
        items.map(Self::size).collect()
    }

    /// The items of a list or a tuple.
    pub fn items(self) -> Result<impl ExactSizeIterator<Item = Self>> {
        match self.node() {
            Node::Sequence(items) => Ok(items.iter().map(move |&id| self.at(id))),
            _ => Err(self.type_error("a list")),
        }
    }

    /// The first `N` items of a list or a tuple.
    pub(crate) fn unpack<const N: usize>(self) -> Result<[Self; N]> {
        let items: Vec<_> = self.items()?.take(N).collect();
        items
            .try_into()
            .map_err(|_| self.type_error(&format!("{N} items")))
    }

    /// The keys and values of a dict.
    pub fn entries(self) -> Result<impl DoubleEndedIterator<Item = (Self, Self)>> {
        match self.node() {
            Node::Dict(items) => Ok(items
                .chunks_exact(2)
                .map(move |pair| (self.at(pair[0]), self.at(pair[1])))),
            _ => Err(self.type_error("a dict")),
        }
    }

    /// A dict's value for `key`, unless it is absent or `None`.
    pub fn get(self, key: &str) -> Result<Option<Self>> {
        let is_key = |object: Self| match object.node() {
            Node::Text(name) | Node::Bytes(name) => *name == key.as_bytes(),
            _ => false,
        };
        let value = self
            .entries()?
            .rfind(|entry| is_key(entry.0))
            .map(|entry| entry.1);
        Ok(value.filter(|value| !matches!(value.node(), Node::None)))
    }

    /// Reads a dict's value for `key` if there is one, naming the key in any error.
    pub fn optional<T>(self, key: &str, read: impl FnOnce(Self) -> Result<T>) -> Result<Option<T>> {
        self.get(key)?
            .map(read)
            .transpose()
            .with_context(|| format!("in `{key}`"))
    }

    /// Reads a dict's value for `key`, naming the key in any error.
    pub fn required<T>(self, key: &str, read: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        match self.optional(key, read)? {
            Some(value) => Ok(value),
            None => bail!("there is no `{key}`"),
        }
    }

    /// The module and the name of a class or a function.
    pub(crate) fn global(self) -> Option<(&'a str, &'a str)> {
        let Node::Global { module, name } = *self.node() else {
            return None;
        };
        Some((self.at(module).name().ok()?, self.at(name).name().ok()?))
    }

    /// The call that made this object, if a class or a function was called by name.
    pub(crate) fn call(self) -> Option<Call<'a>> {
        let Node::Call {
            callee,
            arguments,
            state,
        } = *self.node()
        else {
            return None;
        };
        let (module, name) = self.at(callee).global()?;
        Some(Call {
            module,
            name,
            arguments: self.at(arguments),
            state: state.map(|id| self.at(id)),
        })
    }

    /// The persistent id of an object that is stored outside the pickle.
    pub(crate) fn persistent_id(self) -> Result<Self> {
        match *self.node() {
            Node::Persistent(id) => Ok(self.at(id)),
            _ => Err(self.type_error("a storage")),
        }
    }
}
