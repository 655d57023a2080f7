//! One forward pass: the weights that it reads, and whether it trains.

use crate::Backend;
use crate::custom::{tracked, with_gradient};
use crate::draws::Draws;
use crate::kernels::{Mask, Matrix, Operand};
use crate::layers::Statistics;
use crate::parameters::{Layout, Slot};
use burn::tensor::{Device, Tensor, s};
use std::sync::Arc;

#[derive(Clone)]
pub struct Pass<'a> {
    pub backend: &'a Backend,
    layout: &'a Layout,
    slots: Vec<Matrix>,
    /// The running statistics, which the batch norms move in training mode.
    statistics: Option<Arc<Statistics>>,
    /// Present in training mode.
    pub draws: Option<Draws>,
}

impl<'a> Pass<'a> {
    /// Evaluation mode, without gradients. `flat` is one row.
    pub fn evaluation(backend: &'a Backend, layout: &'a Layout, flat: &Matrix) -> Self {
        let slots = layout
            .slots()
            .iter()
            .map(|(range, shape)| flat.clone().slice(s![.., range.clone()]).reshape(*shape));
        Self {
            backend,
            layout,
            slots: slots.collect(),
            statistics: None,
            draws: None,
        }
    }

    /// Training mode, with gradients.
    pub fn training(backend: &'a Backend, layout: &'a Layout, flat: &Matrix, draws: Draws) -> Self {
        let Self { slots, .. } = Self::evaluation(backend, layout, flat);
        let slots = slots
            .into_iter()
            .map(|slot| slot.autodiff().require_grad())
            .collect();
        Self {
            backend,
            layout,
            slots,
            statistics: None,
            draws: Some(draws),
        }
    }

    /// Gives the batch norms their running statistics.
    pub fn with_statistics(self, layout: &Layout, running: &Matrix) -> Self {
        Self {
            statistics: Some(Arc::new(Statistics::new(layout, running))),
            ..self
        }
    }

    pub fn statistics(&self) -> &Statistics {
        self.statistics.as_ref().expect("a pass with statistics")
    }

    /// Stops the gradient of each slot for which `frozen`, given its place in the buffer, is true.
    pub fn freeze(mut self, frozen: impl Fn(usize) -> bool) -> Self {
        for (slot, (range, _)) in self.slots.iter_mut().zip(self.layout.slots()) {
            if frozen(range.start) {
                *slot = slot.clone().without_autodiff();
            }
        }
        self
    }

    /// Whether the tensors are in the host's memory, where the operations on slices can reach them.
    pub fn on_cpu(&self) -> bool {
        self.backend.device == Device::flex()
    }

    /// The same mode and weights without gradients, and with draws of its own.
    pub fn aside(&self, purpose: &str) -> Self {
        let slots = self
            .slots
            .iter()
            .map(|slot| slot.clone().without_autodiff())
            .collect();
        Self {
            slots,
            statistics: self.statistics.clone(),
            draws: self.draws.map(|draws| draws.of(purpose)),
            ..*self
        }
    }

    pub fn get(&self, slot: Slot) -> Matrix {
        self.slots[slot.0].clone()
    }

    /// The mask of [`Self::dropout`], if it drops anything.
    pub fn mask(&self, rate: f64, purpose: &str) -> Option<Mask> {
        let draws = self.draws.filter(|_| rate > 0.0)?;
        Some(draws.of(purpose).mask(rate))
    }

    /// Inverted dropout in training mode. `purpose` must differ between its uses in one pass.
    pub fn dropout(&self, x: Matrix, rate: f64, purpose: &str) -> Matrix {
        let Some(mask) = self.mask(rate, purpose) else {
            return x;
        };
        let backend = self.backend.clone();
        let output = backend.dropout(&x.clone().without_autodiff(), 1, mask);
        with_gradient([x], output, move |gradient| {
            [Some(backend.dropout(&gradient, 1, mask))]
        })
    }

    /// `x · weightᵀ`, by the same kernel as the decoder's products.
    pub fn linear(&self, x: Matrix, weight: Matrix) -> Matrix {
        let (backend, wanted) = (self.backend.clone(), [&x, &weight].map(tracked));
        let [input, matrix] = [&x, &weight].map(|tensor| tensor.clone().without_autodiff());
        let output = backend.product(Operand::of(&input), Operand::of(&matrix).t());
        with_gradient([x, weight], output, move |gradient| {
            let gradient = Operand::of(&gradient);
            [
                wanted[0].then(|| backend.product(gradient, Operand::of(&matrix))),
                wanted[1].then(|| backend.product(gradient.t(), Operand::of(&input))),
            ]
        })
    }

    /// The sums along an axis, which keeps a length of 1.
    pub fn sum<const D: usize>(&self, x: Tensor<D>, axis: usize) -> Tensor<D> {
        let (output, shape) = (
            self.backend.sum_axis(x.clone().without_autodiff(), axis),
            x.dims(),
        );
        with_gradient([x], output, move |gradient| [Some(gradient.expand(shape))])
    }

    pub fn mean<const D: usize>(&self, x: Tensor<D>, axis: usize) -> Tensor<D> {
        let length = x.dims()[axis];
        self.sum(x, axis) / length as f32
    }

    /// Repeats the axes of length 1 up to `shape`. burn would do that unasked, but on a GPU the sum
    /// in its backward pass takes ten times as long as this one's.
    pub fn spread<const D: usize>(&self, x: Tensor<D>, shape: [usize; D]) -> Tensor<D> {
        let (backend, own) = (self.backend.clone(), x.dims());
        let output = x.clone().without_autodiff().expand(shape);
        with_gradient([x], output, move |gradient| {
            [Some(backend.sum_to(gradient, own))]
        })
    }

    /// The gradient of `loss`, laid out like the weights, with zeros for those that have none.
    pub fn gradient(self, loss: Matrix) -> Matrix {
        let mut gradients = loss.backward();
        let slots = self.slots.iter().zip(self.layout.slots());
        let pieces = slots
            .filter(|(slot, _)| tracked(slot))
            .filter_map(|(slot, (range, _))| {
                Some((range.start, slot.grad_remove(&mut gradients)?))
            });
        let zeros = Matrix::zeros([1, self.layout.length()], &self.backend.device);
        self.backend.place(zeros, &Vec::from_iter(pieces))
    }
}
