//! Digests of content, and the ids made from them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Params, Value};

/// The first 128 bits of a BLAKE3 hash, written as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(u128);

/// A job's id: the digest of its stage, parameters, dependencies, inputs and command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(pub Digest);

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(u128::from_be_bytes(std::array::from_fn(|i| {
            hash.as_bytes()[i]
        })))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match u128::from_str_radix(text, 16) {
            Ok(bits) if text.len() == 32 => Ok(Self(bits)),
            _ => Err(format!("`{text}` is not 32 hexadecimal digits")),
        }
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

/// Serializes values into the bytes that are hashed for an id. Stores outlive releases, so this
/// encoding must never change. Every part is tagged, terminated or counted, so that two different
/// sequences cannot give the same bytes.
pub(crate) struct Encoder(Vec<u8>);

impl Encoder {
    /// Starts an id. `kind` keeps the ids of different kinds of things apart.
    pub fn new(kind: &str) -> Self {
        let mut encoder = Self(Vec::with_capacity(1024));
        encoder.text(kind);
        encoder
    }

    pub fn number(&mut self, number: u64) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend(text.as_bytes());
        // The terminator is a byte that UTF-8 never contains.
        self.tag(0xff)
    }

    pub fn digest(&mut self, digest: Digest) -> &mut Self {
        self.0.extend(digest.0.to_be_bytes());
        self
    }

    pub fn params(&mut self, params: &Params) -> &mut Self {
        self.map(params.iter(), |encoder, value| encoder.value(value))
    }

    /// Encodes digests by name.
    pub fn digests<K: AsRef<str>>(
        &mut self,
        digests: impl ExactSizeIterator<Item = (K, Digest)>,
    ) -> &mut Self {
        self.map(digests, Self::digest)
    }

    /// Adds a value to the digest, with a tag that tells its type.
    pub fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Bool(flag) => self.tag(u8::from(*flag)),
            Value::Int(integer) => self.tag(b'i').number(integer.cast_unsigned()),
            Value::Float(number) => self.tag(b'f').number(number.to_bits()),
            Value::Text(text) => self.tag(b't').text(text),
            Value::List(items) => {
                self.tag(b'l').number(items.len() as u64);
                for item in items.iter() {
                    self.value(item);
                }
                self
            }
        }
    }

    pub fn finish(&self) -> Digest {
        blake3::hash(&self.0).into()
    }

    /// Encodes the number of entries, then each name and value.
    fn map<K: AsRef<str>, V>(
        &mut self,
        entries: impl ExactSizeIterator<Item = (K, V)>,
        encode_value: impl Fn(&mut Self, V) -> &mut Self,
    ) -> &mut Self {
        self.number(entries.len() as u64);
        for (name, value) in entries {
            encode_value(self.text(name.as_ref()), value);
        }
        self
    }

    fn tag(&mut self, tag: u8) -> &mut Self {
        self.0.push(tag);
        self
    }
}
