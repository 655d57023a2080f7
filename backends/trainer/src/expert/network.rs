//! An expert's network: layer norm, a bidirectional LSTM, its mean over time and a small head.

use super::lstm;
use crate::kernels::Matrix;
use crate::kernels::cpu::math::{self, vectorised};
use crate::layers::{Affine, Linear, NORM_EPSILON};
use crate::parameters::{Init, Layout, Slot, Spec};
use crate::pass::Pass;
use burn::tensor::activation::relu;

pub struct Network {
    pub layout: Layout,
    width: usize,
    dropout: f64,
    norm: Affine,
    input: Slot,
    recurrent: Slot,
    biases: [Slot; 2],
    head: [Linear; 2],
}

vectorised! {
    fn standardise(row: &mut [f32]) {
        let mean = math::sum(row) / row.len() as f32;
        row.iter_mut().for_each(|x| *x -= mean);
        let inverse = 1.0 / (math::dot(row, row) / row.len() as f32 + NORM_EPSILON).sqrt();
        row.iter_mut().for_each(|x| *x *= inverse);
    }
}

impl Network {
    /// For features of this `width`, with `hidden` units in each direction.
    pub fn new(width: usize, hidden: usize, dropout: f64) -> Self {
        let mut layout = Layout::default();
        let mut both = |name: &str, shape: &[usize], rows: usize| {
            let spec = |suffix| {
                Spec::new(
                    format!("lstm.{name}_l0{suffix}"),
                    shape,
                    Init::fan_in(hidden),
                )
            };
            layout.add_joined(["", "_reverse"].map(spec).into(), rows)
        };
        Self {
            input: both("weight_ih", &[4 * hidden, width], 8 * hidden),
            recurrent: both("weight_hh", &[4 * hidden, hidden], 8 * hidden),
            biases: ["bias_ih", "bias_hh"].map(|name| both(name, &[4 * hidden], 1)),
            norm: Affine::new(&mut layout, "norm", width),
            head: [
                Linear::new(&mut layout, "head.1", &[hidden, 2 * hidden]),
                Linear::new(&mut layout, "head.4", &[1, hidden]),
            ],
            layout,
            width,
            dropout,
        }
    }

    /// The predictions, `[samples, 1]`. `x` holds the first frame of every sample, then the second.
    pub fn forward(&self, pass: &Pass, mut x: Vec<f32>, samples: usize) -> Matrix {
        x.chunks_mut(self.width).for_each(standardise);
        // With the norm's scale and shift moved into the weights, the features need no gradient,
        // which saves a third of the arithmetic.
        let input = pass.get(self.input);
        let bias = pass.linear(pass.get(self.norm.shift), input.clone())
            + pass.get(self.biases[0])
            + pass.get(self.biases[1]);
        let mean = lstm::mean_output(
            x,
            samples,
            [
                input * pass.get(self.norm.scale),
                bias,
                pass.get(self.recurrent),
            ],
        );
        let hidden = relu(self.head[0].forward(pass, pass.dropout(mean, self.dropout, "mean")));
        self.head[1].forward(pass, pass.dropout(hidden, self.dropout, "hidden"))
    }
}
