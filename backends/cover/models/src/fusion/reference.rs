//! What steering and the learned gate have in common: four reference views of a sample, and a push
//! away from them.

use super::packing::View;
use burn::tensor::Tensor;
use cover_protocol::pattern::{Key, Modality};
use nn::Backend;
use nn::formula::Term;
use nn::pass::Pass;

/// Text, audio and visual alone, and the content-free view.
pub const REFERENCES: usize = 4;

/// Each reference for all of the full views `full`.
pub fn views(full: &[View]) -> impl Iterator<Item = View> {
    let singles = Modality::ALL.into_iter().flat_map(move |modality| {
        full.iter()
            .map(move |view| View::of(view.content.single(modality), view.sample))
    });
    singles.chain(full.iter().map(|view| View::content_free(view.prompt)))
}

/// 1 where `test` holds for a reference of a full view: `[4, V, 1]`. The content-free one is `None`.
pub fn flags(
    backend: &Backend,
    full: &[View],
    test: impl Fn(Key, Option<Modality>) -> bool,
) -> Tensor<3> {
    let references = Modality::ALL.map(Some).into_iter().chain([None]);
    let flags =
        references.flat_map(|reference| full.iter().map(move |view| (view.content, reference)));
    let flags = flags
        .map(|(key, reference)| f32::from(test(key, reference)))
        .collect();
    backend
        .matrix(flags, [REFERENCES, full.len()])
        .unsqueeze_dim(2)
}

/// 1 where a reference counts: not for a modality that the sample lacks.
pub fn valid(backend: &Backend, full: &[View]) -> Tensor<3> {
    flags(backend, full, |key, reference| {
        reference.is_none_or(|modality| key.has(modality))
    })
}

/// How far `state` (`[1, V, D]`) moves: by `strength` times its own length, away from `references`
/// (`[4, V, D]`) in the proportions of `gates` (`[4, V, 1]`), which count for at most 1 together.
pub fn push(
    pass: &Pass,
    state: Tensor<3>,
    references: Tensor<3>,
    gates: Term<3>,
    strength: f64,
) -> Tensor<3> {
    let state = Term::of(state);
    let weights = (&gates / gates.sum(0).at_least(1.0)).evaluate(pass);
    let away = &state - references;
    let steps = &away * (Term::of(weights) / away.length(1e-6));
    let direction = Term::of(steps.evaluate(pass)).sum(0).evaluate(pass);
    (state.length(1e-18) * strength as f32 * direction).evaluate(pass)
}
