//! One-dimensional convolution along time, as one matmul and one sparse sum or gather of rows.

use super::{affine, rows};
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::{CsrMatrix, Matrix};
use crate::parameters::{Init, ParamId, ParamLayout};

/// The kernel size, padding and stride of a convolution.
#[derive(Clone, Copy, Debug)]
pub struct ConvGeometry {
    pub kernel: usize,
    /// Steps of zeros at each end.
    pub padding: usize,
    pub stride: usize,
    /// Whether this is a transposed convolution, which turns each step into `stride` steps.
    pub transposed: bool,
}

impl ConvGeometry {
    /// A stride of 1 without padding.
    pub fn valid(kernel: usize) -> Self {
        Self {
            kernel,
            padding: 0,
            stride: 1,
            transposed: false,
        }
    }

    /// Padded so that an odd kernel keeps the length.
    pub fn same(kernel: usize) -> Self {
        Self {
            padding: kernel / 2,
            ..Self::valid(kernel)
        }
    }

    /// For each output step of each sample, the input row at each kernel position (*tap*), or
    /// `None` for padding.
    fn sources(
        self,
        samples: usize,
        steps: usize,
    ) -> impl Iterator<Item = impl Iterator<Item = Option<usize>>> {
        let Self {
            kernel,
            padding,
            stride,
            transposed,
        } = self;
        let outputs = if transposed {
            steps * stride
        } else {
            (steps + 2 * padding - kernel) / stride + 1
        };
        (0..samples * outputs).map(move |row| {
            let (sample, output) = (row / outputs, row % outputs);
            (0..kernel).map(move |tap| {
                let step = if transposed {
                    ((output + padding).checked_sub(tap))
                        .filter(|at| at.is_multiple_of(stride))
                        .map(|at| at / stride)
                } else {
                    (output * stride + tap).checked_sub(padding)
                };
                step.filter(|&step| step < steps)
                    .map(|step| sample * steps + step)
            })
        })
    }
}

/// PyTorch's `Conv1d`, whose weight is `[outputs, inputs, kernel]`, or its `ConvTranspose1d`, whose
/// weight is `[inputs, outputs, kernel]`.
#[derive(Clone, Copy, Debug)]
pub struct Conv1d {
    weight: ParamId,
    bias: Option<ParamId>,
    channels: [usize; 2],
    geometry: ConvGeometry,
}

impl Conv1d {
    /// `channels` are the first two axes of the weight.
    pub fn new(
        layout: &mut ParamLayout,
        name: &str,
        channels: [usize; 2],
        geometry: ConvGeometry,
        bias: bool,
    ) -> Self {
        let shape = [channels[0], channels[1], geometry.kernel];
        let init = Init::fan_in(shape[1] * shape[2]);
        let outputs = channels[usize::from(geometry.transposed)];
        Self {
            weight: layout.add(format!("{name}.weight"), &shape, init),
            bias: bias.then(|| layout.add(format!("{name}.bias"), &[outputs], init)),
            channels,
            geometry,
        }
    }

    /// Rearranges the weights for the matmul. Keep the result if the layer runs many times in a
    /// pass.
    pub fn prepare(&self, ctx: &ForwardCtx) -> PreparedConv {
        let geometry @ ConvGeometry { kernel, .. } = self.geometry;
        let [first, second] = self.channels;
        let weight = ctx.param(self.weight).reshape([first, second, kernel]);
        let matmul_first = geometry.transposed || (geometry.stride == 1 && first < second);
        let weight = if geometry.transposed {
            weight.permute([2, 1, 0]).reshape([kernel * second, first])
        } else if matmul_first {
            weight.permute([2, 0, 1]).reshape([kernel * first, second])
        } else {
            weight.permute([0, 2, 1]).reshape([first, kernel * second])
        };
        PreparedConv {
            weight,
            bias: self.bias.map(|bias| ctx.param(bias)),
            geometry,
            matmul_first,
        }
    }

    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        self.prepare(ctx).forward(ctx, x, samples)
    }
}

/// A convolution whose weights have been rearranged for one forward pass.
#[derive(Clone)]
pub struct PreparedConv {
    weight: Matrix,
    bias: Option<Matrix>,
    geometry: ConvGeometry,
    /// Whether to multiply first and then sum over the taps, or to gather the taps first (im2col).
    /// The side with fewer channels is the one that is expanded.
    matmul_first: bool,
}

impl PreparedConv {
    /// Convolves each of the `samples` sequences in `x` along time.
    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        let [rows, inputs] = x.dims();
        let kernel = self.geometry.kernel;
        let sources = self.geometry.sources(samples, rows / samples);
        let weight = self.weight.clone();
        let mut sparse = CsrMatrix::default();
        if self.matmul_first {
            for taps in sources {
                sparse.push_mean(
                    taps.enumerate()
                        .filter_map(|(tap, row)| Some(row? * kernel + tap)),
                );
            }
            sparse.weights.fill(1.0);
            let shape = [rows * kernel, weight.dims()[0] / kernel];
            let sum = rows::sparse_mm(ctx, ctx.linear(x, weight).reshape(shape), sparse);
            return match self.bias.clone() {
                Some(bias) => (Expr::new(sum) + bias).evaluate(ctx),
                None => sum,
            };
        }
        for row in sources.flatten() {
            sparse.push_mean(row);
        }
        let shape = [sparse.rows() / kernel, kernel * inputs];
        let windows = rows::sparse_mm(ctx, x, sparse).reshape(shape);
        match self.bias.clone() {
            Some(bias) => affine(ctx, windows, weight, bias),
            None => ctx.linear(windows, weight),
        }
    }
}
