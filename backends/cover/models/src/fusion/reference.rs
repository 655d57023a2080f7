//! What steering and the learned gate share: the four reference views of a sample, and the push of
//! its state away from them. A *full* view shows all the modalities that its sample has.

use super::packing::View;
use burn::tensor::Tensor;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::Backend;
use nn::context::ForwardCtx;
use nn::expr::Expr;

/// The number of references: text alone, audio alone, visual alone, and the content-free view.
pub const REFERENCES: usize = 4;

/// The reference views of `full`, ordered by reference and then by full view.
pub fn views(full: &[View]) -> impl Iterator<Item = View> {
    let singles = Modality::ALL.into_iter().flat_map(move |modality| {
        full.iter()
            .map(move |view| View::new(view.content.single(modality), view.sample))
    });
    singles.chain(full.iter().map(|view| View::content_free(view.prompt)))
}

/// `[4, V, 1]`: 1 where `test` holds for a full view's mask and a reference's modality. The
/// content-free reference has the modality `None`.
pub fn flags(
    backend: &Backend,
    full: &[View],
    test: impl Fn(ModalityMask, Option<Modality>) -> bool,
) -> Tensor<3> {
    let references = Modality::ALL.map(Some).into_iter().chain([None]);
    let flags =
        references.flat_map(|reference| full.iter().map(move |view| (view.content, reference)));
    let flags = flags
        .map(|(mask, reference)| f32::from(test(mask, reference)))
        .collect();
    backend
        .matrix(flags, [REFERENCES, full.len()])
        .unsqueeze_dim(2)
}

/// `[4, V, 1]`: 0 for the reference of a modality that the sample lacks, and otherwise 1.
pub fn valid(backend: &Backend, full: &[View]) -> Tensor<3> {
    flags(backend, full, |mask, reference| {
        reference.is_none_or(|modality| mask.has(modality))
    })
}

/// The displacement of `state` (`[1, V, D]`) away from `references` (`[4, V, D]`). Each unit
/// direction is weighted by `gates` (`[4, V, 1]`), normalised to sum to at most 1, and the result
/// is scaled by `strength` times the norm of `state`.
pub fn push(
    ctx: &ForwardCtx,
    state: Tensor<3>,
    references: Tensor<3>,
    gates: Expr<3>,
    strength: f64,
) -> Tensor<3> {
    let state = Expr::new(state);
    let weights = (&gates / gates.sum(0).clamp_min(1.0)).evaluate(ctx);
    let away = &state - references;
    let steps = &away * (Expr::new(weights) / away.l2_norm(1e-6));
    let direction = Expr::new(steps.evaluate(ctx)).sum(0).evaluate(ctx);
    (state.l2_norm(1e-18) * strength as f32 * direction).evaluate(ctx)
}
