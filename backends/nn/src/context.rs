//! The context that every layer's `forward` receives.

use crate::Backend;
use crate::autograd::{requires_grad, with_backward};
use crate::kernels::{DropoutMask, Matrix, Operand};
use crate::layers::RunningStats;
use crate::parameters::{ParamId, ParamLayout};
use crate::rng::RngKey;
use burn::tensor::{Device, Tensor, s};
use std::sync::Arc;

/// The state of one forward pass: the backend, the parameter values, and whether it is in training
/// mode.
#[derive(Clone)]
pub struct ForwardCtx<'a> {
    pub backend: &'a Backend,
    layout: &'a ParamLayout,
    /// The value of each [`ParamId`].
    params: Vec<Matrix>,
    /// The running statistics, which batch norms update in training mode.
    buffers: Option<Arc<RunningStats>>,
    /// The key for dropout and other noise. `Some` exactly in training mode.
    pub rng: Option<RngKey>,
}

impl<'a> ForwardCtx<'a> {
    /// A context in evaluation mode, without gradients. `flat` is the parameter buffer, as one row.
    pub fn evaluation(backend: &'a Backend, layout: &'a ParamLayout, flat: &Matrix) -> Self {
        let params = layout
            .params()
            .iter()
            .map(|(range, shape)| flat.clone().slice(s![.., range.clone()]).reshape(*shape));
        Self {
            backend,
            layout,
            params: params.collect(),
            buffers: None,
            rng: None,
        }
    }

    /// A context in training mode, in which every parameter requires a gradient.
    pub fn training(
        backend: &'a Backend,
        layout: &'a ParamLayout,
        flat: &Matrix,
        rng: RngKey,
    ) -> Self {
        let Self { params, .. } = Self::evaluation(backend, layout, flat);
        let params = params
            .into_iter()
            .map(|param| param.autodiff().require_grad())
            .collect();
        Self {
            backend,
            layout,
            params,
            buffers: None,
            rng: Some(rng),
        }
    }

    /// Adds the running statistics that batch norms need.
    pub fn with_buffers(self, layout: &ParamLayout, running: &Matrix) -> Self {
        Self {
            buffers: Some(Arc::new(RunningStats::new(layout, running))),
            ..self
        }
    }

    /// The running statistics. Panics unless [`Self::with_buffers`] was called.
    pub fn buffers(&self) -> &RunningStats {
        self.buffers.as_ref().expect("a pass with statistics")
    }

    /// Detaches each parameter for which `frozen`, given its offset in the buffer, returns true.
    pub fn freeze(mut self, frozen: impl Fn(usize) -> bool) -> Self {
        for (param, (range, _)) in self.params.iter_mut().zip(self.layout.params()) {
            if frozen(range.start) {
                *param = param.clone().without_autodiff();
            }
        }
        self
    }

    /// Whether tensors are in host memory, so that the hand-written CPU kernels apply.
    pub fn on_cpu(&self) -> bool {
        self.backend.device == Device::flex()
    }

    /// Whether dropout and the batch statistics are active.
    pub fn is_training(&self) -> bool {
        self.rng.is_some()
    }

    /// A context with the same mode and parameters but no gradients, like `torch.no_grad`. Its
    /// dropout uses the sub-stream `purpose`.
    pub fn no_grad(&self, purpose: &str) -> Self {
        let params = self
            .params
            .iter()
            .map(|param| param.clone().without_autodiff())
            .collect();
        Self {
            params,
            buffers: self.buffers.clone(),
            rng: self.rng.map(|rng| rng.fold_in(purpose)),
            ..*self
        }
    }

    /// The value of a parameter.
    pub fn param(&self, param: ParamId) -> Matrix {
        self.params[param.0].clone()
    }

    /// The mask that [`Self::dropout`] would apply, or `None` if it would drop nothing.
    pub fn dropout_mask(&self, rate: f64, purpose: &str) -> Option<DropoutMask> {
        let rng = self.rng.filter(|_| rate > 0.0)?;
        Some(rng.fold_in(purpose).dropout_mask(rate))
    }

    /// Inverted dropout in training mode. `purpose` names the random stream, and must be unique
    /// within a forward pass.
    pub fn dropout(&self, x: Matrix, rate: f64, purpose: &str) -> Matrix {
        let Some(mask) = self.dropout_mask(rate, purpose) else {
            return x;
        };
        let backend = self.backend.clone();
        let output = backend.dropout(&x.clone().without_autodiff(), 1, mask);
        with_backward([x], output, move |gradient| {
            [Some(backend.dropout(&gradient, 1, mask))]
        })
    }

    /// `x · weightᵀ`, for `x` of `[rows, inputs]` and `weight` of `[outputs, inputs]`.
    pub fn linear(&self, x: Matrix, weight: Matrix) -> Matrix {
        let backend = self.backend.clone();
        let needs_grad = [&x, &weight].map(requires_grad);
        let [input, matrix] = [&x, &weight].map(|tensor| tensor.clone().without_autodiff());
        let output = backend.matmul(Operand::whole(&input), Operand::whole(&matrix).t());
        with_backward([x, weight], output, move |gradient| {
            let gradient = Operand::whole(&gradient);
            [
                needs_grad[0].then(|| backend.matmul(gradient, Operand::whole(&matrix))),
                needs_grad[1].then(|| backend.matmul(gradient.t(), Operand::whole(&input))),
            ]
        })
    }

    /// Sums along `axis`, which keeps a length of 1.
    pub fn sum<const D: usize>(&self, x: Tensor<D>, axis: usize) -> Tensor<D> {
        let output = self.backend.sum_axis(x.clone().without_autodiff(), axis);
        let shape = x.dims();
        with_backward([x], output, move |gradient| [Some(gradient.expand(shape))])
    }

    /// Averages along `axis`, which keeps a length of 1.
    pub fn mean<const D: usize>(&self, x: Tensor<D>, axis: usize) -> Tensor<D> {
        let length = x.dims()[axis];
        self.sum(x, axis) / length as f32
    }

    /// Expands the axes of length 1 to `shape`. burn broadcasts implicitly, but on a GPU its
    /// backward pass for that takes ten times as long as this one.
    pub fn broadcast<const D: usize>(&self, x: Tensor<D>, shape: [usize; D]) -> Tensor<D> {
        let backend = self.backend.clone();
        let input_shape = x.dims();
        let output = x.clone().without_autodiff().expand(shape);
        with_backward([x], output, move |gradient| {
            [Some(backend.sum_to(gradient, input_shape))]
        })
    }

    /// Runs the backward pass from `loss`. The result is laid out like the parameter buffer, with
    /// zeros for parameters that got no gradient.
    pub fn backward(self, loss: Matrix) -> Matrix {
        let mut gradients = loss.backward();
        let params = self.params.iter().zip(self.layout.params());
        let pieces =
            params
                .filter(|(param, _)| requires_grad(param))
                .filter_map(|(param, (range, _))| {
                    Some((range.start, param.grad_remove(&mut gradients)?))
                });
        let zeros = Matrix::zeros([1, self.layout.numel()], &self.backend.device);
        self.backend.copy_slices(zeros, &Vec::from_iter(pieces))
    }
}
