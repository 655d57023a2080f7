//! An expert's network: layer norm, a bidirectional LSTM, its mean over time and a small head.

use burn::tensor::activation::relu;
use nn::kernels::Matrix;
use nn::kernels::cpu::math::standardise;
use nn::layers::{Affine, Linear, NORM_EPSILON};
use nn::operations::lstm::{Lstm, lstm};
use nn::operations::rows::means;
use nn::parameters::Layout;
use nn::pass::Pass;

pub struct Network {
    pub layout: Layout,
    width: usize,
    dropout: f64,
    norm: Affine,
    lstm: Lstm,
    head: [Linear; 2],
}

impl Network {
    /// For features of this `width`, with `hidden` units in each direction.
    pub fn new(width: usize, hidden: usize, dropout: f64) -> Self {
        let mut layout = Layout::default();
        Self {
            lstm: Lstm::new(&mut layout, "lstm", Lstm::BOTH_WAYS, width, hidden),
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
        for row in x.chunks_mut(self.width) {
            standardise(row, NORM_EPSILON);
        }
        // With the norm's scale and shift moved into the weights, the features need no gradient,
        // which saves a third of the arithmetic.
        let [input, bias, recurrent] = self.lstm.weights(pass);
        let bias = pass.linear(pass.get(self.norm.shift), input.clone()) + bias;
        let weights = [input * pass.get(self.norm.scale), bias, recurrent];
        let rows = x.len() / self.width;
        let outputs = lstm(
            pass,
            pass.backend.matrix(x, [rows, self.width]),
            samples,
            weights,
        );
        let frames = (0..samples).map(|sample| (sample..rows).step_by(samples));
        let mean = means(pass, outputs, frames);
        let hidden = relu(self.head[0].forward(pass, pass.dropout(mean, self.dropout, "mean")));
        self.head[1].forward(pass, pass.dropout(hidden, self.dropout, "hidden"))
    }
}
