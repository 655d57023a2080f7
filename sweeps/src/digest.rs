//! Digests of content, and the ids made from them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Params, Value};

/// The first 128 bits of a BLAKE3 hash, written as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(u128);

/// A job's name: the digest of what it computes.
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

/// The bytes behind an id. Stores outlive releases, so this encoding is our own and never changes.
/// Every part is tagged or counted, so that two different sequences cannot give the same bytes.
pub(crate) struct Encoder(Vec<u8>);

impl Encoder {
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
        // UTF-8 never holds this byte.
        self.tag(0xff)
    }

    pub fn digest(&mut self, digest: Digest) -> &mut Self {
        self.0.extend(digest.0.to_be_bytes());
        self
    }

    pub fn params(&mut self, params: &Params) -> &mut Self {
        self.named(params.iter(), |encoder, value| encoder.value(value))
    }

    pub fn digests<K: AsRef<str>>(
        &mut self,
        digests: impl ExactSizeIterator<Item = (K, Digest)>,
    ) -> &mut Self {
        self.named(digests, Self::digest)
    }

    pub fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Bool(flag) => self.tag(u8::from(*flag)),
            Value::Int(whole) => self.tag(b'i').number(whole.cast_unsigned()),
            Value::Float(number) => self.tag(b'f').number(number.to_bits()),
            Value::Text(text) => self.tag(b't').text(text),
            Value::List(items) => {
                (items.iter()).fold(self.tag(b'l').number(items.len() as u64), Self::value)
            }
        }
    }

    pub fn finish(&self) -> Digest {
        blake3::hash(&self.0).into()
    }

    fn named<K: AsRef<str>, V>(
        &mut self,
        entries: impl ExactSizeIterator<Item = (K, V)>,
        put: impl Fn(&mut Self, V) -> &mut Self,
    ) -> &mut Self {
        self.number(entries.len() as u64);
        entries.fold(self, |encoder, (name, value)| {
            put(encoder.text(name.as_ref()), value)
        })
    }

    fn tag(&mut self, tag: u8) -> &mut Self {
        self.0.push(tag);
        self
    }
}
