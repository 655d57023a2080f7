//! The refiner of a generated sequence: residual blocks with channel attention.

use burn::tensor::activation::sigmoid;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::{Conv1d, ConvGeometry, relu, rows::mean_over_steps};
use nn::parameters::ParamLayout;

fn convolution(layout: &mut ParamLayout, name: String, width: usize) -> Conv1d {
    Conv1d::new(layout, &name, [width, width], ConvGeometry::same(3), true)
}

fn pointwise(layout: &mut ParamLayout, name: String, outputs: usize, inputs: usize) -> Linear {
    Linear::new(layout, &name, &[outputs, inputs, 1])
}

/// Two convolutions and a squeeze-and-excitation gate, with a residual connection.
struct Block {
    convolutions: [Conv1d; 2],
    squeeze: Linear,
    excite: Linear,
}

impl Block {
    fn new(layout: &mut ParamLayout, name: &str, width: usize, narrow: usize) -> Self {
        Self {
            convolutions: [0, 2].map(|i| convolution(layout, format!("{name}.{i}"), width)),
            squeeze: pointwise(layout, format!("{name}.3.conv_du.0"), narrow, width),
            excite: pointwise(layout, format!("{name}.3.conv_du.2"), width, narrow),
        }
    }

    /// Adds to `x` the output of two convolutions, scaled per channel by squeeze-and-excitation.
    fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        let [rows, width] = x.dims();
        let hidden = relu(ctx, self.convolutions[0].forward(ctx, x.clone(), samples));
        let change = self.convolutions[1].forward(ctx, hidden, samples);
        let means = mean_over_steps(ctx, change.clone(), samples);
        let squeezed = relu(ctx, self.squeeze.forward(ctx, means));
        let gates = sigmoid(self.excite.forward(ctx, squeezed)).reshape([samples, 1, width]);
        let shape = [samples, rows / samples, width];
        (change.reshape(shape) * ctx.broadcast(gates, shape)).reshape([rows, width]) + x
    }
}

/// A residual group of blocks, at twice the width of its input and output.
pub struct Refiner {
    widen: Linear,
    blocks: Vec<Block>,
    last: Conv1d,
    narrow: Linear,
}

impl Refiner {
    pub fn new(
        layout: &mut ParamLayout,
        name: &str,
        width: usize,
        blocks: usize,
        reduction: usize,
    ) -> Self {
        let wide = 2 * width;
        let block = |k| {
            let name = format!("{name}.1.body.{k}.body");
            Block::new(layout, &name, wide, wide / reduction)
        };
        Self {
            blocks: (0..blocks).map(block).collect(),
            last: convolution(layout, format!("{name}.1.body.{blocks}"), wide),
            widen: pointwise(layout, format!("{name}.0"), wide, width),
            narrow: pointwise(layout, format!("{name}.2"), width, wide),
        }
    }

    /// Refines generated sequences: widens them, applies the blocks, and narrows them again.
    pub fn forward(&self, ctx: &ForwardCtx, generated: Matrix, samples: usize) -> Matrix {
        let first = self.widen.forward(ctx, generated);
        let state = self
            .blocks
            .iter()
            .fold(first.clone(), |x, b| b.forward(ctx, x, samples));
        let sum = self.last.forward(ctx, state, samples) + first;
        self.narrow.forward(ctx, sum)
    }
}
