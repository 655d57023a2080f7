//! An expert's network: layer norm, a bidirectional LSTM, its mean over time and a small head.

use burn::tensor::activation::relu;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::kernels::cpu::math::standardise;
use nn::layers::{Affine, Linear, NORM_EPSILON};
use nn::operations::lstm::{Lstm, lstm};
use nn::operations::rows::mean_rows;
use nn::parameters::ParamLayout;

/// An expert's layers, and the layout of their parameters.
pub struct ExpertNetwork {
    pub layout: ParamLayout,
    width: usize,
    dropout: f64,
    norm: Affine,
    lstm: Lstm,
    head: [Linear; 2],
}

impl ExpertNetwork {
    /// For features of this `width`, with `hidden` units in each direction.
    pub fn new(width: usize, hidden: usize, dropout: f64) -> Self {
        let mut layout = ParamLayout::default();
        Self {
            lstm: Lstm::new(&mut layout, "lstm", Lstm::BIDIRECTIONAL, width, hidden),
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

    /// The predictions, `[samples, 1]`. `x` is time-major: the first frame of every sample, then
    /// the second.
    pub fn forward(&self, ctx: &ForwardCtx, mut x: Vec<f32>, samples: usize) -> Matrix {
        for row in x.chunks_mut(self.width) {
            standardise(row, NORM_EPSILON);
        }
        // Folding the norm's scale and shift into the LSTM's weights means that the features need
        // no gradient, which saves a third of the arithmetic.
        let [input, bias, recurrent] = self.lstm.weights(ctx);
        let bias = ctx.linear(ctx.param(self.norm.shift), input.clone()) + bias;
        let weights = [input * ctx.param(self.norm.scale), bias, recurrent];
        let rows = x.len() / self.width;
        let outputs = lstm(
            ctx,
            ctx.backend.matrix(x, [rows, self.width]),
            samples,
            weights,
        );
        let frames = (0..samples).map(|sample| (sample..rows).step_by(samples));
        let mean = mean_rows(ctx, outputs, frames);
        let hidden = relu(self.head[0].forward(ctx, ctx.dropout(mean, self.dropout, "mean")));
        self.head[1].forward(ctx, ctx.dropout(hidden, self.dropout, "hidden"))
    }
}
