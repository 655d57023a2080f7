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
use crate::files::wrong_file;
use floats::Floats;

/// The longest name of a module, a class, a dtype or a tensor.
const MAX_NAME: usize = 1024;

/// An index into a pickle's nodes. Objects refer to each other by index, so they can be shared and
/// changed after being memoised, and no depth of nesting makes the parser recurse.
type Id = u32;

#[derive(Debug)]
enum Node<'a> {
    None,
    Int(i64),
    Float(f64),
    /// One item of a list that stands for many.
    Floats(Floats<'a>),
    Text(&'a [u8]),
    /// Also a Python 2 string.
    Bytes(&'a [u8]),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global {
        module: Id,
        name: Id,
    },
    Call {
        callee: Id,
        arguments: Id,
        state: Option<Id>,
    },
    /// A reference to something outside the pickle, such as a tensor's storage.
    Persistent(Id),
    /// Something that no reader here has a use for, such as a set.
    Other,
}

/// A parsed pickle.
#[derive(Debug)]
pub struct Pickle<'a> {
    nodes: Vec<Node<'a>>,
    root: Id,
    size: usize,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match bytes {
            [opcode::PROTO, ..] => unpickler::load(bytes),
            _ => Err(wrong_file(bytes, "a pickle of protocol 2 to 5")),
        }
    }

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
    id: Id,
}

/// A recorded call, with the state that the pickle then gave its result.
pub struct Call<'a> {
    pub module: &'a str,
    pub name: &'a str,
    pub arguments: Object<'a>,
    pub state: Option<Object<'a>>,
}

impl<'a> Object<'a> {
    fn node(self) -> &'a Node<'a> {
        &self.pickle.nodes[self.id as usize]
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    /// The error for an object that is not what the reader `wanted`.
    pub fn mismatch(self, wanted: &str) -> anyhow::Error {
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

    pub fn text(self) -> Result<&'a str> {
        match self.node() {
            Node::Text(bytes) | Node::Bytes(bytes) => {
                str::from_utf8(bytes).context("a string is not UTF-8")
            }
            _ => Err(self.mismatch("a string")),
        }
    }

    /// A string that is short, so that reading it many times over takes no long time.
    pub fn name(self) -> Result<&'a str> {
        if let Node::Text(bytes) | Node::Bytes(bytes) = self.node() {
            ensure!(
                bytes.len() <= MAX_NAME,
                "a name is over {MAX_NAME} bytes long"
            );
        }
        self.text()
    }

    pub fn size(self) -> Result<usize> {
        match *self.node() {
            Node::Int(value) if value >= 0 => Ok(usize::try_from(value)?),
            _ => Err(self.mismatch("a size")),
        }
    }

    /// A shape, or strides.
    pub fn sizes(self) -> Result<Vec<usize>> {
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
            _ => Err(self.mismatch("a list")),
        }
    }

    /// The first `N` items of a list or a tuple.
    pub fn first<const N: usize>(self) -> Result<[Self; N]> {
        let items: Vec<_> = self.items()?.take(N).collect();
        items
            .try_into()
            .map_err(|_| self.mismatch(&format!("{N} items")))
    }

    /// The keys and values of a dict.
    pub fn entries(self) -> Result<impl DoubleEndedIterator<Item = (Self, Self)>> {
        match self.node() {
            Node::Dict(items) => Ok(items
                .chunks_exact(2)
                .map(move |pair| (self.at(pair[0]), self.at(pair[1])))),
            _ => Err(self.mismatch("a dict")),
        }
    }

    /// A dict's value for `key`, unless it is absent or `None`.
    pub fn get(self, key: &str) -> Result<Option<Self>> {
        let is_key = |object: Self| matches!(object.node(), Node::Text(name) | Node::Bytes(name) if *name == key.as_bytes());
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
    pub fn global(self) -> Option<(&'a str, &'a str)> {
        let Node::Global { module, name } = *self.node() else {
            return None;
        };
        Some((self.at(module).name().ok()?, self.at(name).name().ok()?))
    }

    pub fn call(self) -> Option<Call<'a>> {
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

    /// What identifies an object that is stored outside the pickle.
    pub fn persistent_id(self) -> Result<Self> {
        match *self.node() {
            Node::Persistent(id) => Ok(self.at(id)),
            _ => Err(self.mismatch("a storage")),
        }
    }
}
