//! The small layers that several models share, with PyTorch's names, arithmetic and start values.

use crate::kernels::Matrix;
use crate::operations;
use crate::parameters::{Init, Layout, Slot, Spec};
use crate::pass::Pass;
use burn::tensor::{Tensor, s};
use std::ops::Range;
use std::sync::Mutex;

/// The ε of layer and batch norms.
pub const NORM_EPSILON: f32 = 1e-5;
/// The share of a batch's statistics in the running ones.
const MOMENTUM: f32 = 0.1;

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub weight: Slot,
    pub bias: Slot,
}

impl Linear {
    /// `shape` is `[outputs, inputs]`, with a last 1 if it is stored as a convolution.
    pub fn new(layout: &mut Layout, name: &str, shape: &[usize]) -> Self {
        Self::with_bias(layout, name, shape, Init::fan_in(shape[1]))
    }

    pub fn with_bias(layout: &mut Layout, name: &str, shape: &[usize], bias: Init) -> Self {
        Self {
            weight: layout.add(format!("{name}.weight"), shape, Init::fan_in(shape[1])),
            bias: layout.add(format!("{name}.bias"), &shape[..1], bias),
        }
    }

    /// The maps of queries, keys and values, which PyTorch's attention keeps in one tensor.
    pub fn packed(layout: &mut Layout, name: &str, width: usize) -> [Self; 3] {
        let init = Init::xavier(3 * width, width);
        let weights = layout.add_split::<3>(format!("{name}_weight"), &[3 * width, width], init);
        let biases =
            layout.add_split::<3>(format!("{name}_bias"), &[3 * width], Init::Constant(0.0));
        [0, 1, 2].map(|i| Self {
            weight: weights[i],
            bias: biases[i],
        })
    }

    pub fn forward(&self, pass: &Pass, x: Matrix) -> Matrix {
        operations::affine(pass, x, pass.get(self.weight), pass.get(self.bias))
    }
}

/// The scale and shift of a norm.
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    pub scale: Slot,
    pub shift: Slot,
}

impl Affine {
    pub fn new(layout: &mut Layout, name: &str, width: usize) -> Self {
        Self {
            scale: layout.add(format!("{name}.weight"), &[width], Init::Constant(1.0)),
            shift: layout.add(format!("{name}.bias"), &[width], Init::Constant(0.0)),
        }
    }

    pub fn layer_norm(&self, pass: &Pass, x: Matrix) -> Matrix {
        operations::layer_norm(pass, x, pass.get(self.scale), pass.get(self.shift))
    }
}

/// The batch norms' running statistics, laid out like weights.
pub struct Statistics {
    slots: Vec<(Range<usize>, [usize; 2])>,
    running: Mutex<Matrix>,
}

impl Statistics {
    pub fn new(layout: &Layout, running: &Matrix) -> Self {
        Self {
            slots: layout.slots().to_vec(),
            running: Mutex::new(running.clone()),
        }
    }

    /// All of them, with what has been observed so far.
    pub fn running(&self) -> Matrix {
        self.running.lock().expect("no panic").clone()
    }

    fn get(&self, slot: Slot) -> Matrix {
        let (range, shape) = self.slots[slot.0].clone();
        self.running().slice(s![.., range]).reshape(shape)
    }

    fn observe(&self, slot: Slot, observed: Matrix) {
        let range = &self.slots[slot.0].0;
        let moved = self.get(slot) * (1.0 - MOMENTUM) + observed * MOMENTUM;
        let all =
            (self.running()).slice_assign(s![.., range.clone()], moved.reshape([1, range.len()]));
        *self.running.lock().expect("no panic") = all;
    }
}

/// Normalises each column over the rows.
pub struct BatchNorm {
    affine: Affine,
    /// The running mean above the running variance.
    running: Slot,
}

impl BatchNorm {
    pub fn new(layout: &mut Layout, statistics: &mut Layout, name: &str, width: usize) -> Self {
        let running = [("mean", 0.0), ("var", 1.0)].map(|(kind, start)| {
            Spec::new(
                format!("{name}.running_{kind}"),
                &[width],
                Init::Constant(start),
            )
        });
        Self {
            affine: Affine::new(layout, name, width),
            running: statistics.add_joined(running.into(), 2),
        }
    }

    pub fn forward(&self, pass: &Pass, x: Matrix) -> Matrix {
        self.forward_over(pass, x, None)
    }

    /// Only the rows that are `counted` enter a training pass's statistics. If they are too few to
    /// have a variance, the running statistics are used and stay as they are.
    pub fn forward_over(&self, pass: &Pass, x: Matrix, counted: Option<&[bool]>) -> Matrix {
        let statistics = pass.statistics();
        let running = statistics.get(self.running);
        let shape = x.dims();
        let count = counted.map_or(shape[0], |rows| rows.iter().filter(|&&row| row).count()) as f32;
        let (centred, variance) = if pass.draws.is_some() && count > 1.0 {
            let weights = counted.map(|rows| {
                let weight = |&row: &bool| f32::from(row) * shape[0] as f32 / count;
                pass.engine
                    .matrix(rows.iter().map(weight).collect(), [shape[0], 1])
            });
            let average = |x| pass.mean(weights.iter().cloned().fold(x, Matrix::mul), 0);
            let mean = average(x.clone());
            let centred = x - pass.spread(mean.clone(), shape);
            let variance = average(centred.clone().square());
            // The running variance is the unbiased one, though the batch is normalised without.
            let unbiased = variance.clone().without_autodiff() * (count / (count - 1.0));
            statistics.observe(
                self.running,
                Matrix::cat(vec![mean.without_autodiff(), unbiased], 0),
            );
            (centred, variance)
        } else {
            (x - running.clone().narrow(0, 0, 1), running.narrow(0, 1, 1))
        };
        let scale = pass.get(self.affine.scale) / (variance + NORM_EPSILON).sqrt();
        pass.for_rows(self.affine.shift, &centred) + centred * pass.spread(scale, shape)
    }
}

/// The exact GELU. On a GPU burn's own differentiates the tanh approximation instead.
pub fn gelu(x: Matrix) -> Matrix {
    x.clone() * ((x * std::f32::consts::FRAC_1_SQRT_2).erf() * 0.5 + 0.5)
}

/// The lengths along the last axis, at least `floor`. Below it the derivative is 0, not infinite.
pub fn length<const D: usize>(x: Tensor<D>, floor: f32) -> Tensor<D> {
    x.square().sum_dim(D - 1).clamp_min(floor * floor).sqrt()
}

/// One minus the cosine along the last axis; 1 if either vector is 0.
pub fn cosine_distance<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    1.0 - (a.clone() * b.clone()).sum_dim(D - 1) / (length(a, 1e-8) * length(b, 1e-8))
}

/// The sum of all elements, as a matrix of one.
pub fn total(x: Matrix) -> Matrix {
    x.sum_dim(1).sum_dim(0)
}

pub fn mean(x: Matrix) -> Matrix {
    let count = x.shape().num_elements();
    total(x) / count as f32
}
