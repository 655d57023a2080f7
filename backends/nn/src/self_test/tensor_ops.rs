//! The self-test of the f32 kernels that every model uses: burn's, and our own outside the decoder.

use super::{Check, ROWS, random};
use crate::Backend;
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::{AdamState, AdamStep, CsrMatrix, Matrix};
use crate::parameters::{Init, ParamLayout};
use crate::rng::RngKey;
use burn::tensor::{DType, TensorData, s};

/// Not a multiple of the alignment, so that CUDA pads the rows of burn's results.
const WIDTH: usize = 76;

fn input(backend: &Backend, name: &str) -> Matrix {
    random(backend, name, [ROWS, WIDTH], 1.0)
}

/// The checks of burn's kernels, followed by those of our own.
pub(super) fn checks() -> Vec<Check> {
    let mut checks = burn_checks();
    checks.extend([
        Check::new("sum", |backend| {
            // Each of these shapes divides the reduction among threads in a different way.
            let shapes = [
                [ROWS * 19, 4, 1],
                [7, 43, WIDTH],
                [1, ROWS, WIDTH],
                [ROWS, WIDTH, 1],
                [1, ROWS * WIDTH, 1],
            ];
            // Sums of positive numbers do not cancel, so their relative error stays small.
            let x = input(backend, "x").abs().reshape([1, ROWS * WIDTH]);
            shapes.map(|shape| backend.sum(&x, shape)).into()
        }),
        Check::new("copy_slices", |backend| {
            vec![backend.stack(vec![input(backend, "x"), input(backend, "y")])]
        }),
        Check::new("sparse_mm", |backend| {
            let mut sparse = CsrMatrix::default();
            for row in 0..ROWS {
                sparse.push_mean(row.saturating_sub(row % 4)..row);
            }
            vec![backend.sparse_mm(&input(backend, "x"), &sparse, DType::F32)]
        }),
        Check::new("dropout", |backend| {
            vec![backend.dropout(&input(backend, "x"), 1, RngKey::new(0).dropout_mask(0.3))]
        }),
        Check::new("adamw", adamw),
        Check::new("fused_expr", fused_expr),
    ]);
    checks
}

/// One check for each family of burn's kernels that the models launch.
fn burn_checks() -> Vec<Check> {
    type Operation = fn(Matrix, Matrix) -> Vec<Matrix>;
    let operations: [(&str, Operation); 14] = [
        ("copy_kernel", |x, _| vec![x.transpose().reshape([1, -1])]),
        ("copy_kernel_pack", |x, _| {
            // CubeCL chooses this kernel once each thread of the GPU has several elements to copy.
            let values = Vec::from_iter((0..1 << 20).map(|index| (index % 1021) as f32));
            let large = Matrix::from_data(TensorData::new(values, [1024, 1024]), &x.device());
            vec![large.transpose().reshape([1, -1])]
        }),
        ("full_kernel", |x, _| vec![x.full_like(0.5)]),
        ("slice_kernel", |x, _| vec![x.slice(s![3..200, 5..70])]),
        ("slice_assign_kernel", |x, y| {
            vec![Matrix::cat(vec![x, y], 1)]
        }),
        ("kernel_scalar_binop", |x, _| vec![x.clone() * 3.0, x + 0.5]),
        ("kernel_binop", |x, y| {
            vec![x.clone() * y.clone(), x.clone() - y.clone(), x / (y + 2.0)]
        }),
        ("unary_float", |x, _| {
            let positive = x.clone() + 2.0;
            vec![
                x.clone().abs(),
                x.clone().exp(),
                x.clone().tanh(),
                x.clone().sin(),
                x.cos(),
                positive.clone().log(),
                positive.sqrt(),
            ]
        }),
        ("kernel_scalar_cmp or bool_cast_kernel", |x, _| {
            vec![x.greater_elem(0.25).float()]
        }),
        ("mask_fill_kernel", |x, y| {
            vec![x.mask_fill(y.lower_elem(0.0), 2.0)]
        }),
        ("unary_numeric", |x, y| {
            // An assignment to a tensor that has another owner first copies it with this kernel.
            let assigned = x.clone().slice_assign(s![0..1, ..], y.slice(s![0..1, ..]));
            vec![assigned, x.clamp(-0.25, 0.5)]
        }),
        ("reduce_kernel", |x, _| {
            vec![x.clone().sum_dim(0), x.clone().sum_dim(1), x.max_dim(0)]
        }),
        ("reduce_with_indices_kernel", |x, _| {
            vec![x.max_dim_with_indices(0).0]
        }),
        ("scatter_add_atomic_kernel", |x, _| {
            // No two elements of a column are equal, so that the greatest is the same on all
            // devices.
            let ramp = Vec::from_iter((0..ROWS).map(|row| row as f32 * 1e-6));
            let ramp = Matrix::from_data(TensorData::new(ramp, [ROWS, 1]), &x.device());
            let x = (x + ramp).autodiff().require_grad();
            let mut gradients = x.clone().max_dim(0).backward();
            Vec::from_iter(x.grad_remove(&mut gradients))
        }),
    ];
    // Results are read as f32, so every later check of a bf16 kernel depends on the cast.
    let mut checks = vec![Check::new("burn's cast_element", |backend| {
        // Input features are uploaded as f16.
        let features = input(backend, "x").cast(DType::F16);
        vec![input(backend, "x").cast(backend.dtype), features]
    })];
    for (kernel, operation) in operations {
        let outputs = move |backend: &Backend| operation(input(backend, "x"), input(backend, "y"));
        checks.push(Check::new(format!("burn's {kernel}"), outputs));
    }
    checks
}

/// An AdamW step so large that an error in it would not vanish beside the weights.
fn adamw(backend: &Backend) -> Vec<Matrix> {
    let row = |name| random(backend, name, [1, ROWS * WIDTH], 1.0);
    let adam = AdamState {
        weights: row("weights"),
        exp_avg: row("exp_avg"),
        exp_avg_sq: row("exp_avg_sq").abs(),
        ema: row("ema"),
    };
    let step = AdamStep {
        gradient_scale: 0.7,
        one_minus_betas: [0.3, 0.4],
        decay_factor: 0.8,
        step_size: 0.5,
        denominator_scale: 1.5,
        epsilon: 0.1,
        ema_decay: 0.6,
    };
    let AdamState {
        weights,
        exp_avg,
        exp_avg_sq,
        ema,
    } = backend.adamw(adam, &row("gradient"), step);
    vec![weights, exp_avg, exp_avg_sq, ema]
}

/// An expression that uses every operation, and its gradient. Every other expression's kernel is
/// built from the same operations.
fn fused_expr(backend: &Backend) -> Vec<Matrix> {
    let mut layout = ParamLayout::default();
    let params = [("x", [ROWS, WIDTH]), ("bias", [1, WIDTH])]
        .map(|(name, shape)| layout.add(name, &shape, Init::Normal(1.0)));
    let weights = backend.row(layout.initial(RngKey::new(0)));
    let ctx = ForwardCtx::training(backend, &layout, &weights, RngKey::new(0));
    let [x, bias] = params.map(|id| Expr::new(ctx.param(id)));
    let smooth = (&x + &bias).gelu() + x.silu() / (x.square() + 1.0).sqrt();
    let piecewise = x.relu() * bias.abs() - x.clamp_min(0.5) * x.gt(1.0);
    let output = (smooth + piecewise + x.softmax(1) * WIDTH as f32).evaluate(&ctx);
    let loss = ctx.sum(ctx.sum(output.clone() * input(backend, "gradient"), 1), 0);
    vec![output, ctx.backward(loss)]
}
