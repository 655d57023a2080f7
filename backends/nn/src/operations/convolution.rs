//! Convolution along time, as one product and a sum or copy of rows.

use super::{affine, rows};
use crate::formula::Term;
use crate::kernels::{Matrix, RowMix};
use crate::parameters::{Init, Layout, Slot};
use crate::pass::Pass;

/// Which steps a convolution joins.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub kernel: usize,
    /// Steps of zeros at each end.
    pub padding: usize,
    pub stride: usize,
    /// A transposed convolution makes `stride` steps of each one.
    pub transposed: bool,
}

impl Geometry {
    /// Without padding.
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

    /// For each output step of each sample, the input row under each tap, if it is not padding.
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
        let outputs = match transposed {
            true => steps * stride,
            false => (steps + 2 * padding - kernel) / stride + 1,
        };
        (0..samples * outputs).map(move |row| {
            let (sample, output) = (row / outputs, row % outputs);
            (0..kernel).map(move |tap| {
                let step = match transposed {
                    true => ((output + padding).checked_sub(tap))
                        .filter(|at| at.is_multiple_of(stride))
                        .map(|at| at / stride),
                    false => (output * stride + tap).checked_sub(padding),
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
pub struct Convolution {
    weight: Slot,
    bias: Option<Slot>,
    channels: [usize; 2],
    geometry: Geometry,
}

impl Convolution {
    /// `channels` are the first two axes of the weight.
    pub fn new(
        layout: &mut Layout,
        name: &str,
        channels: [usize; 2],
        geometry: Geometry,
        bias: bool,
    ) -> Self {
        let shape = [channels[0], channels[1], geometry.kernel];
        let (init, outputs) = (
            Init::fan_in(shape[1] * shape[2]),
            channels[usize::from(geometry.transposed)],
        );
        Self {
            weight: layout.add(format!("{name}.weight"), &shape, init),
            bias: bias.then(|| layout.add(format!("{name}.bias"), &[outputs], init)),
            channels,
            geometry,
        }
    }

    /// The weights rearranged for the product. Keep them if the layer runs many times in a pass.
    pub fn taps(&self, pass: &Pass) -> Taps {
        let (geometry @ Geometry { kernel, .. }, [first, second]) = (self.geometry, self.channels);
        let weight = pass.get(self.weight).reshape([first, second, kernel]);
        let product_first = geometry.transposed || (geometry.stride == 1 && first < second);
        let weight = match (geometry.transposed, product_first) {
            (true, _) => weight.permute([2, 1, 0]).reshape([kernel * second, first]),
            (_, true) => weight.permute([2, 0, 1]).reshape([kernel * first, second]),
            _ => weight.permute([0, 2, 1]).reshape([first, kernel * second]),
        };
        Taps {
            weight,
            bias: self.bias.map(|bias| pass.get(bias)),
            geometry,
            product_first,
        }
    }

    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        self.taps(pass).forward(pass, x, samples)
    }
}

/// A convolution's weights in one pass.
#[derive(Clone)]
pub struct Taps {
    weight: Matrix,
    bias: Option<Matrix>,
    geometry: Geometry,
    /// Whichever side has fewer channels is the one that is laid out tap by tap.
    product_first: bool,
}

impl Taps {
    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        let ([rows, inputs], kernel) = (x.dims(), self.geometry.kernel);
        let sources = self.geometry.sources(samples, rows / samples);
        let (weight, mut mix) = (self.weight.clone(), RowMix::default());
        if self.product_first {
            for taps in sources {
                mix.push_mean(
                    taps.enumerate()
                        .filter_map(|(tap, row)| Some(row? * kernel + tap)),
                );
            }
            mix.weights.fill(1.0);
            let shape = [rows * kernel, weight.dims()[0] / kernel];
            let sum = rows::mix(pass, pass.linear(x, weight).reshape(shape), mix);
            return match self.bias.clone() {
                Some(bias) => (Term::of(sum) + bias).evaluate(pass),
                None => sum,
            };
        }
        sources.flatten().for_each(|row| mix.push_mean(row));
        let shape = [mix.rows() / kernel, kernel * inputs];
        let windows = rows::mix(pass, x, mix).reshape(shape);
        match self.bias.clone() {
            Some(bias) => affine(pass, windows, weight, bias),
            None => pass.linear(windows, weight),
        }
    }
}
