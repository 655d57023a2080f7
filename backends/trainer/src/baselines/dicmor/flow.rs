//! A chain of affine couplings. All of them read the first half of the channels and change the
//! second, so their networks run side by side and the chain is one scale and one shift.

use crate::kernels::Matrix;
use crate::operations::{batched_product, relu, rows::select};
use crate::parameters::{Init, Layout, Slot, Spec};
use crate::pass::Pass;
use burn::tensor::activation::log_sigmoid;

/// One layer of every coupling's network.
struct Layers {
    weights: Slot,
    /// A row for each coupling.
    biases: Slot,
}

/// What a flow does to the second half of the channels: times `exp(log_scale)`, plus `shift`.
struct Map {
    log_scale: Matrix,
    shift: Matrix,
}

pub struct Flow {
    layers: [Layers; 3],
    /// A third of the logarithm of each output's gain.
    gains: Slot,
    couplings: usize,
}

fn halves(x: Matrix) -> [Matrix; 2] {
    let half = x.dims()[1] / 2;
    [0, half].map(|start| x.clone().narrow(1, start, half))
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

    /// Every coupling's output for each row of `fixed`, coupling after coupling.
    fn networks(&self, pass: &Pass, fixed: Matrix) -> Matrix {
        let (count, rows) = (self.couplings, fixed.dims()[0]);
        let for_rows = |table: Matrix| {
            let width = table.dims()[1];
            pass.spread(table.reshape([count, 1, width]), [count, rows, width])
        };
        let layer = |index: usize, x: Matrix| {
            let Layers { weights, biases } = self.layers[index];
            let product = batched_product(pass, x, pass.get(weights), count, true);
            let [all, width] = product.dims();
            (product.reshape([count, rows, width]) + for_rows(pass.get(biases)))
                .reshape([all, width])
        };
        let hidden = relu(pass, layer(0, select(pass, fixed, 1, vec![0; count])));
        let outputs = layer(2, relu(pass, layer(1, hidden)));
        let [all, width] = outputs.dims();
        let gains = for_rows((pass.get(self.gains) * 3.0).exp());
        (outputs.reshape([count, rows, width]) * gains).reshape([all, width])
    }

    fn map(&self, pass: &Pass, fixed: Matrix) -> Map {
        let (count, shape) = (self.couplings, fixed.dims());
        let [logits, shifts] =
            halves(self.networks(pass, fixed)).map(|x| x.reshape([count, shape[0] * shape[1]]));
        // A coupling's shift is scaled by itself and by every coupling after it.
        let later = (0..count * count).map(|at| f32::from(at % count >= at / count));
        let later = pass.engine.matrix(later.collect(), [count, count]);
        let log_scales = batched_product(pass, later, log_sigmoid(logits + 2.0), 1, false);
        Map {
            shift: (pass.sum(shifts * log_scales.clone().exp(), 0)).reshape(shape),
            log_scale: log_scales.narrow(0, 0, 1).reshape(shape),
        }
    }

    /// The latent of each step, and the logarithm of the determinant of each sample.
    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> (Matrix, Matrix) {
        let [fixed, moved] = halves(x);
        let Map { log_scale, shift } = self.map(pass, fixed.clone());
        let moved = moved * log_scale.clone().exp() + shift;
        let log_determinants = pass.sum(log_scale.reshape([samples as i64, -1]), 1);
        (Matrix::cat(vec![fixed, moved], 1), log_determinants)
    }

    pub fn inverse(&self, pass: &Pass, latent: Matrix) -> Matrix {
        let [fixed, moved] = halves(latent);
        let Map { log_scale, shift } = self.map(pass, fixed.clone());
        Matrix::cat(vec![fixed, (moved - shift) / log_scale.exp()], 1)
    }
}
