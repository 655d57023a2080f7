//! Compares an expression's fused GPU kernel and its derived gradient with burn's on the CPU.

use crate::support::*;
use burn::tensor::Tensor;
use nn::Backend;
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::parameters::{Init, ParamLayout};
use nn::rng::RngKey;

/// Builds an expression from a full tensor, one that is broadcast along the axis, and one that is
/// broadcast across it.
type Form = fn([Expr<3>; 3], usize) -> Expr<3>;

const FORMS: [(&str, Form); 5] = [
    ("elements", |[x, line, across], _| {
        (&x * line + &across).gelu() - (x.abs() + 1.0).sqrt() / (across.square() + 2.0)
    }),
    ("steps", |[x, line, across], _| {
        (x.relu() + line.sigmoid()) * x.lt(0.5) + (across - x.detach()).clamp_min(-0.3)
    }),
    ("softmax", |[x, line, across], axis| {
        (x + across).softmax(axis) * line
    }),
    ("a sum of repeats", |[x, line, across], axis| {
        ((&x - x.mean(axis)).square() + line + across).mean(axis)
    }),
    // The step function makes most elements equal, and only the first maximum has a gradient.
    ("ties", |[x, line, across], axis| {
        (x.gt(0.0) + (&x - x.detach())).max(axis) * line * across.mean(axis)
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
    let mut layout = ParamLayout::default();
    let rng = RngKey::new(3);
    let params = [
        ("x", [c, b, a + 3]),
        ("line", only(false)),
        ("across", only(true)),
    ]
    .map(|(name, shape)| (layout.add(name, &shape, Init::Normal(1.0)), shape));
    let flat = backend.row(layout.initial(rng));
    let ctx = ForwardCtx::training(backend, &layout, &flat, rng);
    let [x, line, across]: [Tensor<3>; 3] = params.map(|(id, shape)| ctx.param(id).reshape(shape));
    // The inputs have padded rows, as on CUDA, permuted axes, and strides of 0.
    let terms = [x.narrow(2, 0, a).swap_dims(0, 2), line, across].map(Expr::new);
    let extra = Expr::new(ctx.param(params[2].0).reshape(only(true)).expand(shape)).exp();
    let (output, [extra]) = form(terms, axis).evaluate_with(&ctx, [extra]);
    let output = output.reshape([1, -1]);
    let loss = (output.clone() * random(backend, "above", output.dims(), 1.0)).sum_dim(1);
    [output, extra.reshape([1, -1]), ctx.backward(loss)].map(|x| backend.read(x).unwrap())
}

/// A training must stop at a NaN, so no operation may turn one into a number.
fn keep_a_nan(backend: &Backend) {
    let layout = ParamLayout::default();
    let flat = backend.row(vec![0.0]);
    let ctx = ForwardCtx::evaluation(backend, &layout, &flat);
    let x = Expr::new(backend.row(vec![1.0, f32::NAN, -1.0]));
    for term in [x.relu().sum(1), x.clamp_min(0.5).sum(1), x.max(1)] {
        assert!(backend.read(term.evaluate(&ctx)).unwrap()[0].is_nan());
    }
}

pub fn agree_with_the_cpus(backend: &Backend) {
    keep_a_nan(backend);
    // One shape for each way of dividing a reduction among threads, and one with nothing to sum.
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
            let [actual, expected] = [backend, &Backend::cpu()]
                .map(|backend| value_and_gradient(backend, form, shape, axis));
            for (actual, expected) in actual.iter().zip(&expected) {
                let distance = distance(actual, expected);
                assert!(distance < 1e-5, "{name} of {shape:?}: {distance}");
            }
        }
    }
}
