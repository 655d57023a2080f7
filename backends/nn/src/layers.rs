//! The small layers that several models share, with PyTorch's names, arithmetic and start values.

use crate::Backend;
use crate::formula::Term;
use crate::kernels::Matrix;
use crate::operations;
use crate::parameters::{Init, Layout, Slot, Spec};
use crate::pass::Pass;
use burn::tensor::Tensor;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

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

    /// As [`Self::forward`], with the bias left for a GPU to add along with what follows.
    pub fn term(&self, pass: &Pass, x: Matrix) -> Term<2> {
        match pass.on_cpu() {
            true => Term::of(self.forward(pass, x)),
            false => Term::of(pass.linear(x, pass.get(self.weight))) + pass.get(self.bias),
        }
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
    before: Matrix,
    /// The means and variances that this pass has moved, by their places.
    moved: Mutex<BTreeMap<usize, Matrix>>,
}

impl Statistics {
    pub fn new(layout: &Layout, running: &Matrix) -> Self {
        Self {
            slots: layout.slots().to_vec(),
            before: running.clone(),
            moved: Mutex::default(),
        }
    }

    fn moved(&self) -> MutexGuard<'_, BTreeMap<usize, Matrix>> {
        self.moved.lock().expect("no panic")
    }

    /// All of them, with what has been observed so far.
    pub fn running(&self, backend: &Backend) -> Matrix {
        match &Vec::from_iter(self.moved().clone())[..] {
            [] => self.before.clone(),
            moved => backend.place(self.before.clone(), moved),
        }
    }

    /// A norm's mean and variance, each with its place.
    fn get(&self, slot: Slot) -> [(usize, Term<2>); 2] {
        let (range, [_, width]) = &self.slots[slot.0];
        [range.start, range.start + width].map(|start| {
            let moved = self.moved().get(&start).cloned();
            let values = moved.unwrap_or_else(|| self.before.clone().narrow(1, start, *width));
            (start, Term::of(values))
        })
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

    /// The norm of `x`, through `activation`. Only the rows that are `counted` enter a training
    /// pass's statistics. If they are too few to have a variance, the running statistics are used
    /// and stay as they are.
    pub fn forward(
        &self,
        pass: &Pass,
        x: Term<2>,
        counted: Option<&[bool]>,
        activation: fn(&Term<2>) -> Term<2>,
    ) -> Matrix {
        let output = |centred: Term<2>, variance: &Term<2>| {
            let scale = Term::of(pass.get(self.affine.scale)) / (variance + NORM_EPSILON).sqrt();
            activation(&(centred * scale + pass.get(self.affine.shift)))
        };
        let [(mean_at, running_mean), (variance_at, running_variance)] =
            pass.statistics().get(self.running);
        let rows = x.dims()[0];
        let count = counted.map_or(rows, |rows| rows.iter().filter(|&&row| row).count()) as f32;
        if pass.draws.is_none() || count <= 1.0 {
            return output(x - running_mean, &running_variance).evaluate(pass);
        }

        let flags = counted.map(|counted| {
            let flags = counted.iter().map(|&row| f32::from(row));
            Term::of(pass.backend.matrix(flags.collect(), [rows, 1]))
        });
        let average = |x: Term<2>| flags.iter().fold(x, |x, flags| x * flags).sum(0) / count;
        let mean = average(x.clone());
        let centred = x - &mean;
        let variance = average(centred.square());
        // The running variance is the unbiased one, though the batch is normalised without.
        let moved = [
            (running_mean, mean),
            (running_variance, &variance * (count / (count - 1.0))),
        ]
        .map(|(running, observed)| running * (1.0 - MOMENTUM) + observed * MOMENTUM);
        let (output, moved) = output(centred, &variance).evaluate_with(pass, moved);
        (pass.statistics().moved()).extend([mean_at, variance_at].into_iter().zip(moved));
        output
    }
}

/// One minus the cosine along the last axis; 1 if either vector is 0.
pub fn cosine_distance<const D: usize>(pass: &Pass, a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    let [a, b] = [a, b].map(Term::of);
    (1.0 - (&a * &b).sum(D - 1) / (a.length(1e-8) * b.length(1e-8))).evaluate(pass)
}

/// The sum of all elements, as a matrix of one.
pub fn total(x: Matrix) -> Matrix {
    x.sum_dim(1).sum_dim(0)
}

pub fn mean(x: Matrix) -> Matrix {
    let count = x.shape().num_elements();
    total(x) / count as f32
}
