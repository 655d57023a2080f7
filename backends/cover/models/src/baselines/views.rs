//! Computing each distinct input once. Until something random happens, the rows that lack a
//! modality all give one result, and a row that has it gives the same under every pattern.

use super::{Batch, Case};
use cover_protocol::pattern::{Key, Modality};
use nn::kernels::Matrix;
use nn::operations::rows::select;
use nn::pass::Pass;

/// The modalities in most of the baselines' tensor names.
pub const NAMES: [&str; 3] = ["text", "audio", "vision"];

/// The row of a batch whose features are read, or `None` for zeros.
pub type Source = Option<usize>;

/// Rows of a batch, each seen under a pattern.
pub struct Views(Vec<Case>);

impl Views {
    /// Each row under its own pattern.
    pub fn own(batch: &Batch) -> Self {
        Self(Case::own(batch))
    }

    /// All rows under each of `patterns` in turn.
    pub fn under(batch: &Batch, patterns: &[Key]) -> Self {
        Self(Case::under(batch, patterns))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// What each view shows of a modality.
    pub fn sources(&self, modality: Modality) -> Vec<Source> {
        let source = |case: &Case| case.key.has(modality).then_some(case.row);
        self.0.iter().map(source).collect()
    }
}

/// Results that were computed once for each distinct case.
pub struct Distinct<K> {
    cases: Vec<K>,
    results: Matrix,
}

impl<K: Ord + Copy> Distinct<K> {
    /// `compute` gives the same number of rows for each of the cases that it gets.
    pub fn new(cases: &[K], compute: impl FnOnce(&[K]) -> Matrix) -> Self {
        let mut cases = cases.to_vec();
        cases.sort_unstable();
        cases.dedup();
        Self {
            results: compute(&cases),
            cases,
        }
    }

    /// The results of these cases. The gradients of a repeated one add up.
    pub fn pick(&self, pass: &Pass, cases: &[K]) -> Matrix {
        let place = |case| self.cases.binary_search(case).expect("a computed case");
        let places = cases.iter().map(place);
        select(pass, self.results.clone(), self.cases.len(), places)
    }
}

/// `compute(cases)`, with each distinct one computed once.
pub fn once_each<K: Ord + Copy>(
    pass: &Pass,
    cases: &[K],
    compute: impl FnOnce(&[K]) -> Matrix,
) -> Matrix {
    Distinct::new(cases, compute).pick(pass, cases)
}
