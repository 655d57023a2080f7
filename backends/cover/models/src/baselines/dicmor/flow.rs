//! A chain of affine couplings. All of them read the first half of the channels and change the
//! second, so their networks run side by side and the chain is one scale and one shift.

use burn::tensor::DType;
use nn::custom::{tracked, with_gradient};
use nn::kernels::{Matrix, Operand, RowMix, Window, Write};
use nn::operations::couplings::{chain, halves};
use nn::operations::{relu, rows::select};
use nn::parameters::{Init, Layout, Slot, Spec};
use nn::pass::Pass;

/// One linear layer for each row of `biases`, on its own block of the rows of `x` and `weights`.
fn side_by_side(pass: &Pass, x: Matrix, weights: Matrix, biases: Matrix) -> Matrix {
    let (backend, wanted) = (pass.backend.clone(), [&x, &weights, &biases].map(tracked));
    let [input, factors, table] = [&x, &weights, &biases].map(|x| x.clone().without_autodiff());
    let ([count, width], rows) = (table.dims(), input.dims()[0]);
    let blocks = move |matrix: &Matrix| Window::of(matrix).split(count);
    let [of_input, of_factors] = [&input, &factors].map(blocks);

    let each = RowMix::gather((0..rows).map(|row| row / (rows / count)));
    let mut output = backend.mix_rows(&table, &each, DType::F32);
    let (a, b) = (
        Operand::new(&input, of_input),
        Operand::new(&factors, of_factors),
    );
    let of_output = blocks(&output);
    backend.product_into(a, b.t(), &mut output, of_output, Write::ADD);
    with_gradient([x, weights, biases], output, move |gradient| {
        let above = Operand::new(&gradient, of_output);
        let like = |matrix: &Matrix, a: Operand, b: Operand| {
            let mut out = backend.empty(matrix.dims(), DType::F32);
            backend.product_into(a, b, &mut out, blocks(matrix), Write::SET);
            out
        };
        [
            wanted[0].then(|| like(&input, above, Operand::new(&factors, of_factors))),
            wanted[1].then(|| like(&factors, above.t(), Operand::new(&input, of_input))),
            wanted[2].then(|| {
                let by_block = gradient.clone().reshape([count, rows / count, width]);
                backend.sum_axis(by_block, 1).reshape([count, width])
            }),
        ]
    })
}

/// One layer of every coupling's network.
struct Layers {
    weights: Slot,
    /// A row for each coupling.
    biases: Slot,
}

pub struct Flow {
    layers: [Layers; 3],
    /// A third of the logarithm of each output's gain.
    gains: Slot,
    couplings: usize,
}

impl Flow {
    pub fn new(
        layout: &mut Layout,
        name: &str,
        width: usize,
        hidden: usize,
        couplings: usize,
    ) -> Self {
        let mut stack = |part: &str, shape: &[usize], init, rows: usize| {
            let name = |k| format!("{name}.blocks.0.flows.{k}.coupling.net.{part}");
            let specs = (0..couplings).map(|k| Spec::new(name(k), shape, init));
            layout.add_joined(specs.collect(), couplings * rows)
        };
        let (zero, small) = (Init::Constant(0.0), Init::Normal(0.05));
        let layers = [
            ("0", hidden, width / 2, small),
            ("2", hidden, hidden, small),
            ("4.conv", width, hidden, zero),
        ];
        Self {
            layers: layers.map(|(part, outputs, inputs, init)| Layers {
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

    /// What the flow does to the second half of the channels, given the first: the logarithm of a
    /// scale, and then a shift.
    fn map(&self, pass: &Pass, fixed: Matrix) -> [Matrix; 2] {
        let [first, second, (weights, biases)] =
            (self.layers.each_ref()).map(|layer| (pass.get(layer.weights), pass.get(layer.biases)));
        let copies = select(pass, fixed, 1, vec![0; self.couplings]);
        let hidden = [first, second]
            .into_iter()
            .fold(copies, |x, (weights, biases)| {
                relu(pass, side_by_side(pass, x, weights, biases))
            });
        // The gains go on the weights, which are fewer than the outputs.
        let gains = (pass.get(self.gains) * 3.0).exp();
        let weights = pass.spread(gains.clone().reshape([-1, 1]), weights.dims()) * weights;
        let couplings = side_by_side(pass, hidden, weights, biases * gains);
        halves(chain(pass, couplings, self.couplings))
    }

    /// The latent of each step, and the logarithm of the determinant of each sample.
    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> (Matrix, Matrix) {
        let [fixed, moved] = halves(x);
        let [log_scale, shift] = self.map(pass, fixed.clone());
        let moved = moved * log_scale.clone().exp() + shift;
        let log_determinants = pass.sum(log_scale.reshape([samples as i64, -1]), 1);
        (Matrix::cat(vec![fixed, moved], 1), log_determinants)
    }

    pub fn inverse(&self, pass: &Pass, latent: Matrix) -> Matrix {
        let [fixed, moved] = halves(latent);
        let [log_scale, shift] = self.map(pass, fixed.clone());
        Matrix::cat(vec![fixed, (moved - shift) / log_scale.exp()], 1)
    }
}
