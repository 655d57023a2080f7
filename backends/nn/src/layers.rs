//! Basic layers, with PyTorch's tensor names, arithmetic and initialisation.

use crate::Backend;
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::Matrix;
use crate::operations;
use crate::parameters::{Init, ParamId, ParamLayout, ParamSpec};
use burn::tensor::Tensor;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

/// The ε of layer and batch norms.
pub const NORM_EPSILON: f32 = 1e-5;
/// The weight of a new batch in a batch norm's running statistics.
const MOMENTUM: f32 = 0.1;

/// PyTorch's `nn.Linear`.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub weight: ParamId,
    pub bias: ParamId,
}

impl Linear {
    /// `shape` is `[outputs, inputs]`, or `[outputs, inputs, 1]` for a layer stored as a pointwise
    /// convolution.
    pub fn new(layout: &mut ParamLayout, name: &str, shape: &[usize]) -> Self {
        Self::with_bias(layout, name, shape, Init::fan_in(shape[1]))
    }

    /// Like [`Self::new`], with a chosen initialisation of the bias.
    pub fn with_bias(layout: &mut ParamLayout, name: &str, shape: &[usize], bias: Init) -> Self {
        Self {
            weight: layout.add(format!("{name}.weight"), shape, Init::fan_in(shape[1])),
            bias: layout.add(format!("{name}.bias"), &shape[..1], bias),
        }
    }

    /// The query, key and value projections, which `nn.MultiheadAttention` stores as one tensor.
    pub fn packed(layout: &mut ParamLayout, name: &str, width: usize) -> [Self; 3] {
        let init = Init::xavier(3 * width, width);
        let weights = layout.add_split::<3>(format!("{name}_weight"), &[3 * width, width], init);
        let biases =
            layout.add_split::<3>(format!("{name}_bias"), &[3 * width], Init::Constant(0.0));
        [0, 1, 2].map(|i| Self {
            weight: weights[i],
            bias: biases[i],
        })
    }

    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix) -> Matrix {
        operations::affine(ctx, x, ctx.param(self.weight), ctx.param(self.bias))
    }

    /// Like [`Self::forward`], but returns an expression, so that a GPU can fuse the bias with the
    /// operations that follow.
    pub fn expr(&self, ctx: &ForwardCtx, x: Matrix) -> Expr<2> {
        if ctx.on_cpu() {
            Expr::new(self.forward(ctx, x))
        } else {
            Expr::new(ctx.linear(x, ctx.param(self.weight))) + ctx.param(self.bias)
        }
    }
}

/// The learned scale (`weight`) and shift (`bias`) of a normalisation layer.
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    pub scale: ParamId,
    pub shift: ParamId,
}

impl Affine {
    pub fn new(layout: &mut ParamLayout, name: &str, width: usize) -> Self {
        Self {
            scale: layout.add(format!("{name}.weight"), &[width], Init::Constant(1.0)),
            shift: layout.add(format!("{name}.bias"), &[width], Init::Constant(0.0)),
        }
    }

    /// Layer norm of each row of `x`, with this scale and shift.
    pub fn layer_norm(&self, ctx: &ForwardCtx, x: Matrix) -> Matrix {
        operations::layer_norm(ctx, x, ctx.param(self.scale), ctx.param(self.shift))
    }
}

/// The batch norms' running statistics during one forward pass.
pub struct RunningStats {
    params: Vec<(Range<usize>, [usize; 2])>,
    /// The flat buffer at the start of the pass.
    initial: Matrix,
    /// The means and variances that this pass has updated, by their offsets in the buffer.
    updated: Mutex<BTreeMap<usize, Matrix>>,
}

impl RunningStats {
    pub fn new(layout: &ParamLayout, running: &Matrix) -> Self {
        Self {
            params: layout.params().to_vec(),
            initial: running.clone(),
            updated: Mutex::default(),
        }
    }

    fn updated(&self) -> MutexGuard<'_, BTreeMap<usize, Matrix>> {
        self.updated.lock().expect("no forward pass has panicked")
    }

    /// The flat buffer with the updates made so far.
    pub fn to_flat(&self, backend: &Backend) -> Matrix {
        match &Vec::from_iter(self.updated().clone())[..] {
            [] => self.initial.clone(),
            updated => backend.copy_slices(self.initial.clone(), updated),
        }
    }

    /// One batch norm's running mean and variance, each with its offset in the buffer.
    fn get(&self, id: ParamId) -> [(usize, Expr<2>); 2] {
        let (range, [_, width]) = &self.params[id.0];
        [range.start, range.start + width].map(|start| {
            let updated = self.updated().get(&start).cloned();
            let values = updated.unwrap_or_else(|| self.initial.clone().narrow(1, start, *width));
            (start, Expr::new(values))
        })
    }
}

/// PyTorch's `nn.BatchNorm1d`: normalises each column over the rows.
pub struct BatchNorm {
    affine: Affine,
    /// `[2, width]`: the running mean, then the running variance.
    running: ParamId,
}

impl BatchNorm {
    pub fn new(
        layout: &mut ParamLayout,
        buffers: &mut ParamLayout,
        name: &str,
        width: usize,
    ) -> Self {
        let running = [("mean", 0.0), ("var", 1.0)].map(|(kind, start)| {
            ParamSpec::new(
                format!("{name}.running_{kind}"),
                &[width],
                Init::Constant(start),
            )
        });
        Self {
            affine: Affine::new(layout, name, width),
            running: buffers.add_joined(running.into(), 2),
        }
    }

    /// Normalises `x` and applies `activation`. In training mode, only the rows marked in `counted`
    /// (all, if it is `None`) enter the batch statistics. With fewer than two such rows, the
    /// running statistics are used and left unchanged.
    pub fn forward(
        &self,
        ctx: &ForwardCtx,
        x: Expr<2>,
        counted: Option<&[bool]>,
        activation: fn(&Expr<2>) -> Expr<2>,
    ) -> Matrix {
        let output = |centred: Expr<2>, variance: &Expr<2>| {
            let scale = Expr::new(ctx.param(self.affine.scale)) / (variance + NORM_EPSILON).sqrt();
            activation(&(centred * scale + ctx.param(self.affine.shift)))
        };
        let [(mean_at, running_mean), (variance_at, running_variance)] =
            ctx.buffers().get(self.running);
        let rows = x.dims()[0];
        let count = counted.map_or(rows, |rows| rows.iter().filter(|&&row| row).count()) as f32;
        if !ctx.is_training() || count <= 1.0 {
            return output(x - running_mean, &running_variance).evaluate(ctx);
        }

        let flags = counted.map(|counted| {
            let flags = counted.iter().map(|&row| f32::from(row));
            Expr::new(ctx.backend.matrix(flags.collect(), [rows, 1]))
        });
        let average = |x: Expr<2>| match &flags {
            Some(flags) => (x * flags).sum(0) / count,
            None => x.sum(0) / count,
        };
        let mean = average(x.clone());
        let centred = x - &mean;
        let variance = average(centred.square());
        // As in PyTorch, the running variance is unbiased and the one that normalises is not.
        let updated = [
            (running_mean, mean),
            (running_variance, &variance * (count / (count - 1.0))),
        ]
        .map(|(running, observed)| running * (1.0 - MOMENTUM) + observed * MOMENTUM);
        let (output, updated) = output(centred, &variance).evaluate_with(ctx, updated);
        ctx.buffers()
            .updated()
            .extend([mean_at, variance_at].into_iter().zip(updated));
        output
    }
}

/// One minus the cosine similarity along the last axis; 1 if either vector is 0.
pub fn cosine_distance<const D: usize>(ctx: &ForwardCtx, a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    let [a, b] = [a, b].map(Expr::new);
    (1.0 - (&a * &b).sum(D - 1) / (a.l2_norm(1e-8) * b.l2_norm(1e-8))).evaluate(ctx)
}

/// The sum of all elements, `[1, 1]`.
pub fn sum_all(x: Matrix) -> Matrix {
    x.sum_dim(1).sum_dim(0)
}

/// The mean of all elements, `[1, 1]`.
pub fn mean(x: Matrix) -> Matrix {
    let count = x.shape().num_elements();
    sum_all(x) / count as f32
}
