//! Case typing: how a sample's three modalities stand to its label.

use serde::{Deserialize, Serialize};

use crate::metrics::polarity;
use crate::polarity_json;

/// MR-Bench-A's types of sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CaseType {
    /// All three modalities have the label's polarity.
    Consensus,
    /// The words are confidently wrong, and the voice or the face is confidently right.
    Conflict,
    /// The words are right, and the voice or the face is confidently wrong.
    WeakConflict,
    /// The rest, with every neutral label.
    Other,
}

impl CaseType {
    /// Types a sample by its text, audio and visual judgments, which are confident from `kappa` on.
    pub fn of(label: f64, judgments: [f64; 3], kappa: f64) -> Self {
        let [text, audio, visual] = judgments;
        let right = polarity(label);
        let confident =
            |judgment: f64, side: i8| judgment.abs() >= kappa && polarity(judgment) == side;
        let non_verbal = |side| confident(audio, side) || confident(visual, side);
        if right == 0 {
            Self::Other
        } else if judgments.map(polarity) == [right; 3] {
            Self::Consensus
        } else if confident(text, -right) && non_verbal(right) {
            Self::Conflict
        } else if polarity(text) == right && non_verbal(-right) {
            Self::WeakConflict
        } else {
            Self::Other
        }
    }
}

/// What scoring needs to know of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    /// Its type.
    pub case_type: CaseType,
    /// The right answer: +1, −1 or 0.
    #[serde(deserialize_with = "polarity_json::required")]
    pub label_polarity: i8,
    /// The answer of a model that follows the words.
    #[serde(deserialize_with = "polarity_json::required")]
    pub shortcut_polarity: i8,
}

impl Case {
    /// The case of a sample with these text, audio and visual judgments.
    pub fn of(label: f64, judgments: [f64; 3], kappa: f64) -> Self {
        Self {
            case_type: CaseType::of(label, judgments, kappa),
            label_polarity: polarity(label),
            shortcut_polarity: polarity(judgments[0]),
        }
    }
}

/// How many samples of a split have each type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct CaseCounts {
    /// [`CaseType::Consensus`].
    pub consensus: usize,
    /// [`CaseType::Conflict`].
    pub conflict: usize,
    /// [`CaseType::WeakConflict`].
    pub weak_conflict: usize,
    /// [`CaseType::Other`].
    pub other: usize,
    /// All four together.
    pub samples: usize,
}

impl CaseCounts {
    /// Counts the cases.
    pub fn of(cases: &[Case]) -> Self {
        let count = |wanted| cases.iter().filter(|case| case.case_type == wanted).count();
        Self {
            consensus: count(CaseType::Consensus),
            conflict: count(CaseType::Conflict),
            weak_conflict: count(CaseType::WeakConflict),
            other: count(CaseType::Other),
            samples: cases.len(),
        }
    }
}
