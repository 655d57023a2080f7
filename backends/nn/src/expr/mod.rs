//! Lazy element-wise expressions with reductions along one axis, which a GPU runs as one kernel for
//! the forward pass and one for the backward pass.
//!
//! Launching a small kernel costs the host more time than running it costs the GPU. So a norm, a
//! softmax or a loss is first built as an [`Expr`] and then evaluated: by burn's operations on the
//! CPU, and by one kernel generated from the expression on a GPU.

mod eager;
#[cfg(feature = "cuda")]
mod fused;
mod operators;

use crate::context::ForwardCtx;
use burn::tensor::Tensor;
use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;
use std::rc::Rc;

/// The operation at one node of an expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// An input tensor.
    Input,
    /// Multiplies by a scalar.
    Scale,
    /// Adds a scalar.
    Shift,
    /// 1 where the operand exceeds a scalar, and 0 elsewhere.
    Greater,
    ClampMin,
    Relu,
    Abs,
    Square,
    Sqrt,
    Exp,
    Erf,
    Sigmoid,
    Detach,
    Add,
    Sub,
    Mul,
    Div,
    Sum,
    /// 1 at the first maximum along an axis, and 0 elsewhere.
    ArgMaxMask,
}

/// An f32 tensor that has not been computed yet. Axes of length 1 are broadcast.
#[derive(Clone)]
pub struct Expr<const D: usize>(Rc<Node<D>>);

/// One operation in the graph of an [`Expr`], with its inputs and the shape of its result.
struct Node<const D: usize> {
    operation: Operation,
    operands: Vec<Expr<D>>,
    argument: Argument<D>,
    shape: [usize; D],
}

/// What an [`Operation`] needs besides its operands.
enum Argument<const D: usize> {
    None,
    Tensor(Box<Tensor<D>>),
    Scalar(f32),
    Axis(usize),
}

/// The shape that `a` and `b` both broadcast to.
fn broadcast<const D: usize>(a: [usize; D], b: [usize; D]) -> [usize; D] {
    assert!(
        (0..D).all(|i| a[i] == b[i] || a[i] == 1 || b[i] == 1),
        "{a:?} does not broadcast with {b:?}"
    );
    std::array::from_fn(|i| a[i].max(b[i]))
}

impl<const D: usize> Expr<D> {
    /// An expression that reads `tensor`.
    pub fn new(tensor: Tensor<D>) -> Self {
        let shape = tensor.dims();
        Self::node(
            Operation::Input,
            &[],
            Argument::Tensor(tensor.into()),
            shape,
        )
    }

    /// An expression that applies `operation` to `operands`.
    fn node(
        operation: Operation,
        operands: &[&Self],
        argument: Argument<D>,
        shape: [usize; D],
    ) -> Self {
        Self(Rc::new(Node {
            operation,
            operands: operands.iter().map(|&expr| expr.clone()).collect(),
            argument,
            shape,
        }))
    }

    pub fn dims(&self) -> [usize; D] {
        self.0.shape
    }

    fn map(&self, operation: Operation) -> Self {
        Self::node(operation, &[self], Argument::None, self.dims())
    }

    fn map_with(&self, operation: Operation, scalar: f32) -> Self {
        Self::node(operation, &[self], Argument::Scalar(scalar), self.dims())
    }

    fn join(&self, operation: Operation, other: &Self) -> Self {
        let shape = broadcast(self.dims(), other.dims());
        Self::node(operation, &[self, other], Argument::None, shape)
    }

    /// 1 where the value is greater than `limit`, and 0 elsewhere.
    pub fn gt(&self, limit: f32) -> Self {
        self.map_with(Operation::Greater, limit)
    }

    /// 1 where the value is less than `limit`, and 0 elsewhere.
    pub fn lt(&self, limit: f32) -> Self {
        (-self).gt(-limit)
    }

    pub fn clamp_min(&self, floor: f32) -> Self {
        self.map_with(Operation::ClampMin, floor)
    }

    /// ReLU, with a derivative of 0 at 0.
    pub fn relu(&self) -> Self {
        self.map(Operation::Relu)
    }

    pub fn abs(&self) -> Self {
        self.map(Operation::Abs)
    }

    pub fn square(&self) -> Self {
        self.map(Operation::Square)
    }

    pub fn sqrt(&self) -> Self {
        self.map(Operation::Sqrt)
    }

    pub fn exp(&self) -> Self {
        self.map(Operation::Exp)
    }

    pub fn sigmoid(&self) -> Self {
        self.map(Operation::Sigmoid)
    }

    pub fn silu(&self) -> Self {
        self * self.sigmoid()
    }

    /// The exact GELU. On a GPU, burn's GELU differentiates the tanh approximation instead.
    pub fn gelu(&self) -> Self {
        self * ((self * FRAC_1_SQRT_2).map(Operation::Erf) * 0.5 + 0.5)
    }

    /// The same values without a gradient.
    pub fn detach(&self) -> Self {
        self.map(Operation::Detach)
    }

    /// Sums along `axis`, which keeps a length of 1. All reductions in one expression must use the
    /// same axis.
    pub fn sum(&self, axis: usize) -> Self {
        match self.dims()[axis] {
            1 => self.clone(),
            _ => self.sum_broadcast(axis),
        }
    }

    /// Sums along `axis` after broadcasting: if the axis has a length of 1 here, the value is
    /// counted once for each position that the axis has in the whole expression.
    fn sum_broadcast(&self, axis: usize) -> Self {
        let mut shape = self.dims();
        shape[axis] = 1;
        Self::node(Operation::Sum, &[self], Argument::Axis(axis), shape)
    }

    pub fn mean(&self, axis: usize) -> Self {
        self.sum(axis) / self.dims()[axis] as f32
    }

    /// The maximum of finite values along `axis`. In a tie, the first gets the gradient.
    pub fn max(&self, axis: usize) -> Self {
        if self.dims()[axis] == 1 {
            return self.clone();
        }
        let argmax_mask = Self::node(
            Operation::ArgMaxMask,
            &[self],
            Argument::Axis(axis),
            self.dims(),
        );
        (self * argmax_mask).sum(axis)
    }

    pub fn softmax(&self, axis: usize) -> Self {
        let weights = (self - self.detach().max(axis)).exp();
        &weights / weights.sum(axis)
    }

    /// The L2 norm along the last axis, clamped to at least `floor`. Below `floor` the derivative
    /// is 0, not infinite.
    pub fn l2_norm(&self, floor: f32) -> Self {
        self.square().sum(D - 1).clamp_min(floor * floor).sqrt()
    }

    /// Computes the expression. At most six of its input tensors may require gradients.
    pub fn evaluate(&self, ctx: &ForwardCtx) -> Tensor<D> {
        self.evaluate_with(ctx, []).0
    }

    /// Like [`Self::evaluate`], and computes `others` without gradients in the same kernel. The
    /// results' shapes may differ only along the reduced axis.
    pub fn evaluate_with<const N: usize>(
        &self,
        ctx: &ForwardCtx,
        others: [Self; N],
    ) -> (Tensor<D>, [Tensor<D>; N]) {
        let nodes = [self.clone()].into_iter();
        let graph = Graph::new(nodes.chain(others.map(|other| other.detach())));
        let mut values = graph.evaluate(ctx).into_iter();
        let mut next = |_| values.next().expect("a value for each expression");
        (next(0), std::array::from_fn(next))
    }
}

/// The distinct nodes of some expressions, in topological order.
#[derive(Default)]
struct Graph<const D: usize> {
    /// Each node, with the indices of its operands.
    nodes: Vec<(Expr<D>, Vec<usize>)>,
    /// The indices of the nodes to compute.
    results: Vec<usize>,
    /// The axis of the reductions, if there are any.
    axis: Option<usize>,
}

impl<const D: usize> Graph<D> {
    fn new(results: impl IntoIterator<Item = Expr<D>>) -> Self {
        let mut graph = Self::default();
        let mut indices = HashMap::new();
        for expr in results {
            let node_index = graph.add(&expr, &mut indices);
            graph.results.push(node_index);
        }
        graph
    }

    /// Computes the results: with fused kernels on a GPU, and node by node on the CPU.
    fn evaluate(&self, ctx: &ForwardCtx) -> Vec<Tensor<D>> {
        #[cfg(feature = "cuda")]
        if !ctx.on_cpu() {
            return fused::evaluate(ctx, self);
        }
        eager::evaluate(ctx, self)
    }

    /// Adds `expr` and its operands unless they are in `indices` already. Returns its index.
    fn add(&mut self, expr: &Expr<D>, indices: &mut HashMap<*const Node<D>, usize>) -> usize {
        if let Some(&node_index) = indices.get(&Rc::as_ptr(&expr.0)) {
            return node_index;
        }
        if let Argument::Axis(axis) = expr.0.argument {
            assert_eq!(*self.axis.get_or_insert(axis), axis, "sums along two axes");
        }
        let operands = expr.0.operands.iter().map(|expr| self.add(expr, indices));
        let operands = operands.collect();
        indices.insert(Rc::as_ptr(&expr.0), self.nodes.len());
        self.nodes.push((expr.clone(), operands));
        self.nodes.len() - 1
    }
}
