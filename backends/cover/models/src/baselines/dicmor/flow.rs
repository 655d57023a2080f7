//! A normalising flow of affine couplings. Every coupling reads the first half of the channels and
//! changes the second, so their networks run as one batch and compose to one scale and one shift.

use burn::tensor::DType;
use nn::autograd::{requires_grad, with_backward};
use nn::context::ForwardCtx;
use nn::kernels::{CsrMatrix, Matrix, Operand, StridedView, WriteMode};
use nn::operations::couplings::{compose, halves};
use nn::operations::{relu, rows::select_sequences};
use nn::parameters::{Init, ParamId, ParamLayout, ParamSpec};

/// A batch of linear layers, one for each row of `biases`. Each uses its own block of the rows of
/// `x` and of `weights`.
fn batched_linear(ctx: &ForwardCtx, x: Matrix, weights: Matrix, biases: Matrix) -> Matrix {
    let backend = ctx.backend.clone();
    let needs_grad = [&x, &weights, &biases].map(requires_grad);
    let [input, factors, table] = [&x, &weights, &biases].map(|x| x.clone().without_autodiff());
    let [count, width] = table.dims();
    let rows = input.dims()[0];
    let blocks = move |matrix: &Matrix| StridedView::whole(matrix).split(count);
    let [input_view, weight_view] = [&input, &factors].map(blocks);

    let each = CsrMatrix::gather((0..rows).map(|row| row / (rows / count)));
    let mut output = backend.sparse_mm(&table, &each, DType::F32);
    let a = Operand::new(&input, input_view);
    let b = Operand::new(&factors, weight_view);
    let output_view = blocks(&output);
    backend.matmul_into(a, b.t(), &mut output, output_view, WriteMode::ADD);
    with_backward([x, weights, biases], output, move |gradient| {
        let grad_output = Operand::new(&gradient, output_view);
        let like = |matrix: &Matrix, a: Operand, b: Operand| {
            let mut out = backend.empty(matrix.dims(), DType::F32);
            backend.matmul_into(a, b, &mut out, blocks(matrix), WriteMode::SET);
            out
        };
        [
            needs_grad[0].then(|| like(&input, grad_output, Operand::new(&factors, weight_view))),
            needs_grad[1]
                .then(|| like(&factors, grad_output.t(), Operand::new(&input, input_view))),
            needs_grad[2].then(|| {
                let by_block = gradient.clone().reshape([count, rows / count, width]);
                backend.sum_axis(by_block, 1).reshape([count, width])
            }),
        ]
    })
}

/// The same layer of every coupling's network, stacked.
struct StackedLinear {
    weights: ParamId,
    /// A row for each coupling.
    biases: ParamId,
}

/// One modality's flow.
pub struct Flow {
    layers: [StackedLinear; 3],
    /// Each output's gain is exp(3 · this).
    gains: ParamId,
    couplings: usize,
}

impl Flow {
    pub fn new(
        layout: &mut ParamLayout,
        name: &str,
        width: usize,
        hidden: usize,
        couplings: usize,
    ) -> Self {
        let mut stack = |part: &str, shape: &[usize], init, rows: usize| {
            let name = |k| format!("{name}.blocks.0.flows.{k}.coupling.net.{part}");
            let specs = (0..couplings).map(|k| ParamSpec::new(name(k), shape, init));
            layout.add_joined(specs.collect(), couplings * rows)
        };
        let zero = Init::Constant(0.0);
        let small = Init::Normal(0.05);
        let layers = [
            ("0", hidden, width / 2, small),
            ("2", hidden, hidden, small),
            ("4.conv", width, hidden, zero),
        ];
        Self {
            layers: layers.map(|(part, outputs, inputs, init)| StackedLinear {
                weights: stack(
                    &format!("{part}.weight"),
                    &[outputs, inputs, 1, 1],
                    init,
                    outputs,
                ),
                biases: stack(&format!("{part}.bias"), &[outputs], zero, 1),
            }),
            gains: stack("4.scale", &[1, width, 1, 1], zero, 1),
            couplings,
        }
    }

    /// The log-scale and the shift of the second half of the channels, given the first half.
    fn map(&self, ctx: &ForwardCtx, fixed: Matrix) -> [Matrix; 2] {
        let [first, second, (weights, biases)] = self
            .layers
            .each_ref()
            .map(|layer| (ctx.param(layer.weights), ctx.param(layer.biases)));
        let copies = select_sequences(ctx, fixed, 1, vec![0; self.couplings]);
        let hidden = [first, second]
            .into_iter()
            .fold(copies, |x, (weights, biases)| {
                relu(ctx, batched_linear(ctx, x, weights, biases))
            });
        // The gains are applied to the weights, which have fewer elements than the outputs.
        let gains = (ctx.param(self.gains) * 3.0).exp();
        let weights = ctx.broadcast(gains.clone().reshape([-1, 1]), weights.dims()) * weights;
        let couplings = batched_linear(ctx, hidden, weights, biases * gains);
        halves(compose(ctx, couplings, self.couplings))
    }

    /// The latent of each step, and each sample's log-determinant of the Jacobian.
    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> (Matrix, Matrix) {
        let [fixed, moved] = halves(x);
        let [log_scale, shift] = self.map(ctx, fixed.clone());
        let moved = moved * log_scale.clone().exp() + shift;
        let log_determinants = ctx.sum(log_scale.reshape([samples as i64, -1]), 1);
        (Matrix::cat(vec![fixed, moved], 1), log_determinants)
    }

    /// Maps latents back to projections.
    pub fn inverse(&self, ctx: &ForwardCtx, latent: Matrix) -> Matrix {
        let [fixed, moved] = halves(latent);
        let [log_scale, shift] = self.map(ctx, fixed.clone());
        Matrix::cat(vec![fixed, (moved - shift) / log_scale.exp()], 1)
    }
}
