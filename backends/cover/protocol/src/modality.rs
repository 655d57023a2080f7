//! The three modalities, and which of them a sample or a view has.

use std::fmt;
use std::str::FromStr;

use anyhow::anyhow;

/// One of the three signals of a clip. Arrays of three are always in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Modality {
    /// The words.
    Text,
    /// The voice.
    Audio,
    /// The face.
    Visual,
}

impl Modality {
    /// Text, audio, visual.
    pub const ALL: [Self; 3] = [Self::Text, Self::Audio, Self::Visual];

    /// The position in [`Self::ALL`].
    pub const fn index(self) -> usize {
        self as usize
    }

    /// One value for each modality, or the first error.
    pub fn try_map<T, E>(mut value: impl FnMut(Self) -> Result<T, E>) -> Result<[T; 3], E> {
        Ok([
            value(Self::Text)?,
            value(Self::Audio)?,
            value(Self::Visual)?,
        ])
    }

    /// `t`, `a` or `v`, as in tensor names.
    pub const fn letter(self) -> &'static str {
        ["t", "a", "v"][self.index()]
    }

    /// `text`, `audio` or `visual`, as in the prompt.
    pub const fn name(self) -> &'static str {
        ["text", "audio", "visual"][self.index()]
    }
}

/// A set of modalities, numbered 4·text + 2·audio + visual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModalityMask(u8);

impl ModalityMask {
    /// No modality: a view, but never a sample's pattern.
    pub const EMPTY: Self = Self(0);
    /// The face alone.
    pub const V: Self = Self(1);
    /// The voice alone.
    pub const A: Self = Self(2);
    /// Everything but the words.
    pub const AV: Self = Self(3);
    /// The words alone.
    pub const T: Self = Self(4);
    /// Everything but the voice.
    pub const TV: Self = Self(5);
    /// Everything but the face.
    pub const TA: Self = Self(6);
    /// A complete sample.
    pub const TAV: Self = Self(7);

    /// The eight keys by number.
    pub const ALL: [Self; 8] = [
        Self::EMPTY,
        Self::V,
        Self::A,
        Self::AV,
        Self::T,
        Self::TV,
        Self::TA,
        Self::TAV,
    ];
    /// The seven patterns in the protocol's order.
    pub const PATTERNS: [Self; 7] = [
        Self::TAV,
        Self::TA,
        Self::TV,
        Self::AV,
        Self::T,
        Self::A,
        Self::V,
    ];

    /// The key with this number, if it is below 8.
    pub fn new(number: usize) -> Option<Self> {
        Self::ALL.get(number).copied()
    }

    /// The key of the modalities marked true.
    pub const fn from_array([text, audio, visual]: [bool; 3]) -> Self {
        Self(4 * text as u8 + 2 * audio as u8 + visual as u8)
    }

    /// The key of one modality alone.
    pub const fn only(modality: Modality) -> Self {
        Self(4 >> modality.index())
    }

    /// The key's number, 0 to 7.
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// The position in [`Self::PATTERNS`]; `None` for the empty key.
    pub fn pattern_index(self) -> Option<usize> {
        Self::PATTERNS.iter().position(|&pattern| pattern == self)
    }

    /// Whether the modality is present.
    pub const fn has(self, modality: Modality) -> bool {
        self.single(modality).0 != 0
    }

    /// Presence of text, audio and visual.
    pub fn to_array(self) -> [bool; 3] {
        Modality::ALL.map(|modality| self.has(modality))
    }

    /// How many modalities are present.
    pub const fn count(self) -> usize {
        self.0.count_ones() as usize
    }

    /// The single view of a modality: the empty view if it is missing.
    pub const fn single(self, modality: Modality) -> Self {
        Self(self.0 & Self::only(modality).0)
    }

    /// `TAV` to `V`, or `empty`.
    pub const fn name(self) -> &'static str {
        ["empty", "V", "A", "AV", "T", "TV", "TA", "TAV"][self.index()]
    }
}

impl fmt::Display for ModalityMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Parses the name of one of the seven patterns, in either case.
impl FromStr for ModalityMask {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::PATTERNS
            .into_iter()
            .find(|key| key.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            let known = Self::PATTERNS.map(Self::name).join(", ");
            anyhow!("`{name}` is not a pattern: use one of {known}")
        })
    }
}
