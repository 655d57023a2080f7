//! A test helper that compares an operation's CPU kernel with its tensor form.

use crate::Backend;
use crate::context::ForwardCtx;
use crate::kernels::Matrix;
use crate::layers::sum_all;
use crate::parameters::{Init, ParamLayout};
use crate::rng::RngKey;

/// Compares the values and gradients of two implementations, on random inputs of these shapes.
#[track_caller]
pub fn assert_agree<const N: usize>(
    shapes: [[usize; 2]; N],
    fused: impl Fn(&ForwardCtx, [Matrix; N]) -> Matrix,
    reference: impl Fn(&ForwardCtx, [Matrix; N]) -> Matrix,
) {
    let backend = Backend::cpu();
    let rng = RngKey::new(1);
    let mut layout = ParamLayout::default();
    let params: [_; N] =
        std::array::from_fn(|i| layout.add(i.to_string(), &shapes[i], Init::Normal(0.8)));
    let flat = backend.row(layout.initial(rng));
    let results = |form: &dyn Fn(&ForwardCtx, [Matrix; N]) -> Matrix| {
        let ctx = ForwardCtx::training(&backend, &layout, &flat, rng);
        let output = form(&ctx, params.map(|id| ctx.param(id)));
        let gradient = ctx.backward(sum_all((output.clone() + 0.3).square()));
        [output, gradient].map(|x| backend.read(x).unwrap())
    };
    for (fused, reference) in results(&fused).iter().zip(results(&reference)) {
        assert_eq!(fused.len(), reference.len());
        let largest = reference
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        for (fused, reference) in fused.iter().zip(reference) {
            assert!(
                (fused - reference).abs() <= 1e-5 * largest,
                "{shapes:?}: {fused} and {reference}"
            );
        }
    }
}
