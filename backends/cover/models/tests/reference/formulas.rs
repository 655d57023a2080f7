//! A GPU's kernel for a term, and the gradient that we derive for it, against burn's on the CPU.

use crate::support::*;
use burn::tensor::Tensor;
use nn::Backend;
use nn::draws::Draws;
use nn::formula::Term;
use nn::parameters::{Init, Layout};
use nn::pass::Pass;

/// From a whole tensor, one that is repeated along the axis, and one that is repeated across it.
type Form = fn([Term<3>; 3], usize) -> Term<3>;

const FORMS: [(&str, Form); 5] = [
    ("elements", |[x, line, across], _| {
        (&x * line + &across).gelu() - (x.abs() + 1.0).sqrt() / (across.square() + 2.0)
    }),
    ("steps", |[x, line, across], _| {
        (x.relu() + line.sigmoid()) * x.below(0.5) + (across - x.fixed()).at_least(-0.3)
    }),
    ("softmax", |[x, line, across], axis| {
        (x + across).softmax(axis) * line
    }),
    ("a sum of repeats", |[x, line, across], axis| {
        ((&x - x.mean(axis)).square() + line + across).mean(axis)
    }),
    // The steps make most elements equal, and only the first of the greatest has a gradient.
    ("ties", |[x, line, across], axis| {
        (x.above(0.0) + (&x - x.fixed())).max(axis) * line * across.mean(axis)
    }),
];

fn value_and_gradient(
    backend: &Backend,
    form: Form,
    shape: [usize; 3],
    axis: usize,
) -> [Vec<f32>; 3] {
    let only = |kept: bool| [0, 1, 2].map(|i| if (i == axis) == kept { shape[i] } else { 1 });
    let [a, b, c] = shape;
    let (mut layout, draws) = (Layout::default(), Draws::new(3));
    let slots = [
        ("x", [c, b, a + 3]),
        ("line", only(false)),
        ("across", only(true)),
    ]
    .map(|(name, shape)| (layout.add(name, &shape, Init::Normal(1.0)), shape));
    let flat = backend.row(layout.initial(draws));
    let pass = Pass::training(backend, &layout, &flat, draws);
    let [x, line, across]: [Tensor<3>; 3] =
        slots.map(|(slot, shape)| pass.get(slot).reshape(shape));
    // The kernel meets padded rows, as on CUDA, axes out of order, and strides of 0.
    let terms = [x.narrow(2, 0, a).swap_dims(0, 2), line, across].map(Term::of);
    let aside = Term::of(pass.get(slots[2].0).reshape(only(true)).expand(shape)).exp();
    let (output, [aside]) = form(terms, axis).evaluate_with(&pass, [aside]);
    let output = output.reshape([1, -1]);
    let loss = (output.clone() * random(backend, "above", output.dims(), 1.0)).sum_dim(1);
    [output, aside.reshape([1, -1]), pass.gradient(loss)].map(|x| backend.read(x).unwrap())
}

/// A training must stop at a NaN, so no step may turn one into a number.
fn keep_a_nan(backend: &Backend) {
    let (layout, flat) = (Layout::default(), backend.row(vec![0.0]));
    let pass = Pass::evaluation(backend, &layout, &flat);
    let x = Term::of(backend.row(vec![1.0, f32::NAN, -1.0]));
    for term in [x.relu().sum(1), x.at_least(0.5).sum(1), x.max(1)] {
        assert!(backend.read(term.evaluate(&pass)).unwrap()[0].is_nan());
    }
}

pub fn agree_with_the_cpus(backend: &Backend) {
    keep_a_nan(backend);
    // One for each way in which threads share a line, and one with nothing to sum.
    let cases = [
        ([5, 3, 200], 1),
        ([70, 2, 37], 0),
        ([2, 300, 19], 1),
        ([3, 7, 50], 2),
        ([1, 2, 4100], 2),
        ([4, 1, 6], 1),
    ];
    for (name, form) in FORMS {
        for (shape, axis) in cases {
            let [found, wanted] = [backend, &Backend::cpu()]
                .map(|backend| value_and_gradient(backend, form, shape, axis));
            for (found, wanted) in found.iter().zip(&wanted) {
                let distance = distance(found, wanted);
                assert!(distance < 1e-5, "{name} of {shape:?}: {distance}");
            }
        }
    }
}
