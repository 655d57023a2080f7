//! Holds an operation's form on slices to its plain one.

use crate::Backend;
use crate::draws::Draws;
use crate::kernels::Matrix;
use crate::layers::total;
use crate::parameters::{Init, Layout};
use crate::pass::Pass;

/// Compares the values and gradients of two forms on random inputs of these shapes.
#[track_caller]
pub fn assert_agree<const N: usize>(
    shapes: [[usize; 2]; N],
    fused: impl Fn(&Pass, [Matrix; N]) -> Matrix,
    plain: impl Fn(&Pass, [Matrix; N]) -> Matrix,
) {
    let (backend, draws, mut layout) = (Backend::cpu(), Draws::new(1), Layout::default());
    let slots: [_; N] =
        std::array::from_fn(|i| layout.add(i.to_string(), &shapes[i], Init::Normal(0.8)));
    let flat = backend.row(layout.initial(draws));
    let results = |form: &dyn Fn(&Pass, [Matrix; N]) -> Matrix| {
        let pass = Pass::training(&backend, &layout, &flat, draws);
        let output = form(&pass, slots.map(|slot| pass.get(slot)));
        let gradient = pass.gradient(total((output.clone() + 0.3).square()));
        [output, gradient].map(|x| backend.read(x).unwrap())
    };
    for (fused, plain) in results(&fused).iter().zip(results(&plain)) {
        assert_eq!(fused.len(), plain.len());
        let largest = plain
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        for (fused, plain) in fused.iter().zip(plain) {
            assert!(
                (fused - plain).abs() <= 1e-5 * largest,
                "{shapes:?}: {fused} and {plain}"
            );
        }
    }
}
