#![allow(deprecated)]
use crate::modality::{Modality, ModalityMask};
pub use crate::{prediction_table as table, user_predictions as submission};
pub mod pattern {
    pub use crate::modality::*;
    #[deprecated(note = "use modality::ModalityMask")]
    pub type Key = ModalityMask;
}
#[deprecated(note = "use CoverPlanner")]
pub type Paper = crate::CoverPlanner;
#[deprecated(note = "use SavedRunConfig")]
pub type RunConfig = crate::SavedRunConfig;
impl ModalityMask {
    #[deprecated(note = "use from_array")]
    pub const fn from_mask(mask: [bool; 3]) -> Self {
        Self::from_array(mask)
    }
    #[deprecated(note = "use to_array")]
    pub fn mask(self) -> [bool; 3] {
        self.to_array()
    }
}
impl crate::metrics::RegressionMetrics {
    #[deprecated(note = "use compute")]
    pub fn of<T: Copy + Into<f64>>(a: &[T], b: &[T]) -> Self {
        Self::compute(a, b)
    }
}
impl crate::diagnosis::Diagnosis {
    #[deprecated(note = "use from_probes")]
    pub fn of(
        a: ModalityMask,
        b: &[crate::diagnosis::Probe],
        c: &[crate::annotations::Case],
        d: crate::corpus::LabelRange,
    ) -> Self {
        Self::from_probes(a, b, c, d)
    }
}
impl crate::settings::CorpusSource {
    #[deprecated(note = "use from_path")]
    pub fn of(path: &std::path::Path) -> Self {
        Self::from_path(path)
    }
}
impl crate::mrbench_h::Answer {
    #[deprecated(note = "use to_jsonl")]
    pub fn lines(answers: &[Self]) -> anyhow::Result<String> {
        Self::to_jsonl(answers)
    }
}
impl crate::corpus::Split {
    #[deprecated(note = "use masks")]
    pub fn keys(&self) -> Option<&[ModalityMask]> {
        self.masks()
    }
    #[deprecated(note = "use indices_with")]
    pub fn having(&self, modality: Modality) -> Vec<usize> {
        self.indices_with(modality)
    }
}
impl crate::masks::RandomState {
    #[deprecated(note = "use next_f64")]
    pub fn double(&mut self) -> f64 {
        self.next_f64()
    }
}
pub use crate::workload_schema as vocabulary;
