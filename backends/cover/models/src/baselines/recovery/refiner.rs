//! A group of residual blocks with channel attention, at twice the width of its input.

use burn::tensor::activation::sigmoid;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::{Convolution, Geometry, relu, rows::mean_over_steps};
use nn::parameters::Layout;
use nn::pass::Pass;

fn convolution(layout: &mut Layout, name: String, width: usize) -> Convolution {
    Convolution::new(layout, &name, [width, width], Geometry::same(3), true)
}

fn pointwise(layout: &mut Layout, name: String, outputs: usize, inputs: usize) -> Linear {
    Linear::new(layout, &name, &[outputs, inputs, 1])
}

struct Block {
    convolutions: [Convolution; 2],
    squeeze: Linear,
    excite: Linear,
}

impl Block {
    fn new(layout: &mut Layout, name: &str, width: usize, narrow: usize) -> Self {
        Self {
            convolutions: [0, 2].map(|i| convolution(layout, format!("{name}.{i}"), width)),
            squeeze: pointwise(layout, format!("{name}.3.conv_du.0"), narrow, width),
            excite: pointwise(layout, format!("{name}.3.conv_du.2"), width, narrow),
        }
    }

    fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        let [rows, width] = x.dims();
        let hidden = relu(pass, self.convolutions[0].forward(pass, x.clone(), samples));
        let change = self.convolutions[1].forward(pass, hidden, samples);
        let means = mean_over_steps(pass, change.clone(), samples);
        let squeezed = relu(pass, self.squeeze.forward(pass, means));
        let gates = sigmoid(self.excite.forward(pass, squeezed)).reshape([samples, 1, width]);
        let shape = [samples, rows / samples, width];
        (change.reshape(shape) * pass.spread(gates, shape)).reshape([rows, width]) + x
    }
}

pub struct Refiner {
    widen: Linear,
    blocks: Vec<Block>,
    last: Convolution,
    narrow: Linear,
}

impl Refiner {
    pub fn new(
        layout: &mut Layout,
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

    pub fn forward(&self, pass: &Pass, draft: Matrix, samples: usize) -> Matrix {
        let first = self.widen.forward(pass, draft);
        let state = (self.blocks.iter()).fold(first.clone(), |x, b| b.forward(pass, x, samples));
        let sum = self.last.forward(pass, state, samples) + first;
        self.narrow.forward(pass, sum)
    }
}
