//! MR-Bench-A's case types, which say how a sample's three modalities relate to its label.

use serde::{Deserialize, Serialize};

use crate::metrics::polarity;
use crate::polarity_json;

/// MR-Bench-A's types of sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CaseType {
    /// All three modalities have the label's polarity.
    Consensus,
    /// The text is confidently wrong, and audio or visual is confidently right.
    Conflict,
    /// The text is right, and audio or visual is confidently wrong.
    WeakConflict,
    /// Any other sample, including every sample with a neutral label.
    Other,
}

impl CaseType {
    /// Classifies a sample by its text, audio and visual judgments. A judgment is confident if its
    /// absolute value is at least `kappa`.
    pub fn from_judgments(label: f64, judgments: [f64; 3], kappa: f64) -> Self {
        let [text, audio, visual] = judgments;
        let correct = polarity(label);
        let confident =
            |judgment: f64, side: i8| judgment.abs() >= kappa && polarity(judgment) == side;
        let non_verbal = |side| confident(audio, side) || confident(visual, side);
        if correct == 0 {
            Self::Other
        } else if judgments.map(polarity) == [correct; 3] {
            Self::Consensus
        } else if confident(text, -correct) && non_verbal(correct) {
            Self::Conflict
        } else if polarity(text) == correct && non_verbal(-correct) {
            Self::WeakConflict
        } else {
            Self::Other
        }
    }
}

/// The part of a sample's annotation that scoring reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub case_type: CaseType,
    /// The right answer: +1, −1 or 0.
    #[serde(deserialize_with = "polarity_json::required")]
    pub label_polarity: i8,
    /// The polarity of the text: the answer of a model that takes the language shortcut.
    #[serde(deserialize_with = "polarity_json::required")]
    pub shortcut_polarity: i8,
}

impl Case {
    /// The case of a sample with these text, audio and visual judgments.
    pub fn from_judgments(label: f64, judgments: [f64; 3], kappa: f64) -> Self {
        Self {
            case_type: CaseType::from_judgments(label, judgments, kappa),
            label_polarity: polarity(label),
            shortcut_polarity: polarity(judgments[0]),
        }
    }
}

/// How many samples of a split have each type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct CaseCounts {
    pub consensus: usize,
    pub conflict: usize,
    pub weak_conflict: usize,
    pub other: usize,
    /// The total of the four types.
    pub samples: usize,
}

impl CaseCounts {
    /// Counts the cases of each type.
    pub fn count(cases: &[Case]) -> Self {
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
