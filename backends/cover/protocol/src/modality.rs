//! The three modalities, and masks that say which of them are present.
//!
//! A *view* is a sample as a model sees it under a mask. A *pattern* is a mask that is not empty,
//! and a *single view* has one modality.

use std::fmt;
use std::str::FromStr;

use anyhow::anyhow;

/// One of the three signals of a clip. Every array of three per-modality values is in this order.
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

    /// Calls `value` for each modality, and stops at the first error.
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

/// The set of modalities that are present, numbered 4·text + 2·audio + visual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModalityMask(u8);

impl ModalityMask {
    /// No modality. A model can be shown this view, but no sample has this mask.
    pub const EMPTY: Self = Self(0);
    /// Visual only.
    pub const V: Self = Self(1);
    /// Audio only.
    pub const A: Self = Self(2);
    /// Audio and visual.
    pub const AV: Self = Self(3);
    /// Text only.
    pub const T: Self = Self(4);
    /// Text and visual.
    pub const TV: Self = Self(5);
    /// Text and audio.
    pub const TA: Self = Self(6);
    /// All three modalities.
    pub const TAV: Self = Self(7);

    /// The eight masks, ordered by number.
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
    /// The seven non-empty masks, in the order of the paper's tables.
    pub const PATTERNS: [Self; 7] = [
        Self::TAV,
        Self::TA,
        Self::TV,
        Self::AV,
        Self::T,
        Self::A,
        Self::V,
    ];

    /// The mask with this number, if the number is below 8.
    pub fn new(number: usize) -> Option<Self> {
        Self::ALL.get(number).copied()
    }

    /// The mask of the modalities that are marked true.
    pub const fn from_array([text, audio, visual]: [bool; 3]) -> Self {
        Self(4 * text as u8 + 2 * audio as u8 + visual as u8)
    }

    /// The mask with only this modality.
    pub const fn only(modality: Modality) -> Self {
        Self(4 >> modality.index())
    }

    /// The mask's number, 0 to 7.
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// The position in [`Self::PATTERNS`]; `None` for the empty mask.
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

    /// The mask with only `modality`, or the empty mask if this mask lacks it.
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
            .find(|mask| mask.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            let known = Self::PATTERNS.map(Self::name).join(", ");
            anyhow!("`{name}` is not a pattern: use one of {known}")
        })
    }
}
