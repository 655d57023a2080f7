//! Evaluates an expression as one GPU kernel, and derives its gradients as a second kernel.

use super::{Argument, Expr, Graph, Operation, broadcast};
use crate::autograd::{requires_grad, with_backward};
use crate::context::ForwardCtx;
use crate::kernels::gpu::expr::{FusedKernel, Instruction};
use burn::tensor::Tensor;
use std::f32::consts::FRAC_2_SQRT_PI;

/// The most inputs of one expression that may require gradients. A node of burn's graph has a fixed
/// number of inputs.
const MAX_GRAD_INPUTS: usize = 6;

impl<const D: usize> Expr<D> {
    fn tensor(&self) -> Option<&Tensor<D>> {
        match &self.0.argument {
            Argument::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The gradient of one operand, given this node's gradient, before it is summed over broadcast
    /// axes.
    fn operand_gradient(&self, operand: usize, gradient: &Self) -> Self {
        let x = &self.0.operands[operand];
        let other = || &self.0.operands[1 - operand];
        match (self.0.operation, &self.0.argument) {
            (Operation::Scale, &Argument::Scalar(scalar)) => gradient * scalar,
            (Operation::ClampMin, &Argument::Scalar(floor)) => gradient * (1.0 - x.lt(floor)),
            (Operation::Relu, _) => gradient * x.gt(0.0),
            (Operation::Abs, _) => gradient * (x.gt(0.0) - x.lt(0.0)),
            (Operation::Square, _) => gradient * x * 2.0,
            (Operation::Sqrt, _) => gradient * 0.5 / self,
            (Operation::Exp, _) => gradient * self,
            (Operation::Erf, _) => gradient * (-x.square()).exp() * FRAC_2_SQRT_PI,
            (Operation::Sigmoid, _) => gradient * self * (1.0 - self),
            (Operation::Sub, _) if operand == 1 => -gradient,
            (Operation::Shift | Operation::Add | Operation::Sub | Operation::Sum, _) => {
                gradient.clone()
            }
            (Operation::Mul, _) => gradient * other(),
            (Operation::Div, _) if operand == 1 => -gradient * self / x,
            (Operation::Div, _) => gradient / other(),
            (operation, _) => unreachable!("{operation:?} passes no gradient"),
        }
    }
}

impl<const D: usize> Graph<D> {
    /// The shape that all nodes broadcast to.
    fn domain(&self) -> [usize; D] {
        let shapes = self.nodes.iter().map(|(expr, _)| expr.dims());
        shapes.fold([1; D], broadcast)
    }

    /// The input tensors that receive a gradient from the first result.
    fn parents(&self, requires_grad: &[bool]) -> Vec<&Tensor<D>> {
        let mut reached = vec![false; self.nodes.len()];
        reached[self.results[0]] = requires_grad[self.results[0]];
        for (node_index, (_, operands)) in self.nodes.iter().enumerate().rev() {
            for &operand in operands {
                reached[operand] |= reached[node_index] && requires_grad[operand];
            }
        }
        let nodes = self
            .nodes
            .iter()
            .zip(reached)
            .filter(|(_, reached)| *reached);
        nodes.filter_map(|((expr, _), _)| expr.tensor()).collect()
    }

    /// Whether each node depends on a tensor that requires a gradient.
    fn requires_grad(&self) -> Vec<bool> {
        let mut flags = Vec::new();
        for (expr, operands) in &self.nodes {
            flags.push(match expr.0.operation {
                Operation::Input => expr.tensor().is_some_and(requires_grad),
                Operation::Greater | Operation::Detach | Operation::ArgMaxMask => false,
                _ => operands.iter().any(|&operand| flags[operand]),
            });
        }
        flags
    }

    /// The gradient of each of [`Self::parents`], given that of the first result. Broadcasts are
    /// summed along `axis` only.
    fn gradients(
        &self,
        requires_grad: &[bool],
        grad_output: Expr<D>,
        axis: Option<usize>,
    ) -> Vec<Expr<D>> {
        let mut gradients = vec![None::<Expr<D>>; self.nodes.len()];
        gradients[self.results[0]] = Some(grad_output);
        for (node_index, (expr, operands)) in self.nodes.iter().enumerate().rev() {
            let Some(gradient) = gradients[node_index].take_if(|_| !operands.is_empty()) else {
                continue;
            };
            for (index, &operand) in operands.iter().enumerate() {
                if !requires_grad[operand] {
                    continue;
                }
                let repeated =
                    |&axis: &usize| expr.0.operands[index].dims()[axis] < expr.dims()[axis];
                let mut contribution = expr.operand_gradient(index, &gradient);
                if let Some(axis) = axis.filter(repeated) {
                    contribution = contribution.sum_broadcast(axis);
                }
                if let Some(earlier) = gradients[operand].take() {
                    contribution = earlier + contribution;
                }
                gradients[operand] = Some(contribution);
            }
        }
        gradients.into_iter().flatten().collect()
    }

    /// Translates the graph into a kernel and its inputs. `varying` says for each result whether it
    /// spans `axis` or is reduced along it.
    fn lower(
        &self,
        domain: [usize; D],
        axis: Option<usize>,
        varying: impl Iterator<Item = bool>,
    ) -> (FusedKernel<D>, Vec<Tensor<D>>) {
        let mut inputs = Vec::new();
        let mut scalars = Vec::new();
        let mut sums = Vec::new();
        fn append<T>(list: &mut Vec<T>, item: T) -> usize {
            list.push(item);
            list.len() - 1
        }
        let instructions = self.nodes.iter().map(|(expr, operands)| Instruction {
            operation: expr.0.operation,
            operands: [0, 1].map(|i| operands.get(i).copied().unwrap_or(0)),
            argument: match &expr.0.argument {
                Argument::None => 0,
                Argument::Tensor(tensor) => {
                    append(&mut inputs, Tensor::clone(tensor).without_autodiff())
                }
                Argument::Scalar(scalar) => append(&mut scalars, *scalar),
                Argument::Axis(_) => append(&mut sums, ()),
            },
        });
        let kernel = FusedKernel {
            instructions: instructions.collect(),
            results: self.results.iter().copied().zip(varying).collect(),
            scalars,
            domain,
            axis,
        };
        (kernel, inputs)
    }
}

/// Whether a shape is longer than 1 along the axis.
fn varies<const D: usize>(shape: [usize; D], axis: Option<usize>) -> bool {
    axis.is_none_or(|axis| shape[axis] > 1)
}

/// Computes the graph's results. Only the first tracks gradients.
pub(super) fn evaluate<const D: usize>(ctx: &ForwardCtx, graph: &Graph<D>) -> Vec<Tensor<D>> {
    let domain = graph.domain();
    let axis = graph.axis;
    let shapes = || {
        graph
            .results
            .iter()
            .map(|&node_index| graph.nodes[node_index].0.dims())
    };
    let (kernel, inputs) = graph.lower(domain, axis, shapes().map(|shape| varies(shape, axis)));
    let mut values = kernel.launch(inputs);
    assert!(values.iter().map(Tensor::dims).eq(shapes()));
    values[0] = record_backward(ctx, graph, values[0].clone());
    values
}

/// Records `output`, the value of the graph's first result, in burn's autodiff graph.
fn record_backward<const D: usize>(
    ctx: &ForwardCtx,
    graph: &Graph<D>,
    output: Tensor<D>,
) -> Tensor<D> {
    let domain = graph.domain();
    let requires_grad = graph.requires_grad();
    let parents = graph.parents(&requires_grad);
    if parents.is_empty() {
        return output;
    }
    assert!(
        parents.len() <= MAX_GRAD_INPUTS,
        "too many inputs of the expression require gradients"
    );
    let shapes: Vec<_> = parents.iter().map(|parent| parent.dims()).collect();
    // Without a reduction in the forward pass, the kernel is free to sum a bias's gradient.
    let repeated = |&axis: &usize| shapes.iter().any(|shape| shape[axis] < domain[axis]);
    let axis = graph.axis.or_else(|| (0..D).find(repeated));

    // The output is a placeholder for its own gradient, listed first so that it is the first input.
    let grad_output = Expr::new(output.clone());
    let gradients = graph.gradients(&requires_grad, grad_output.clone(), axis);
    let mut backward = Graph::new([grad_output].into_iter().chain(gradients));
    backward.results.remove(0);
    let varying = shapes.iter().map(|&shape| varies(shape, axis));
    let (kernel, mut inputs) = backward.lower(domain, axis, varying);
    inputs.remove(0);

    let backend = ctx.backend.clone();
    let parent = |i| parents.get(i).copied().unwrap_or(&output).clone();
    let parents: [_; MAX_GRAD_INPUTS] = std::array::from_fn(parent);
    with_backward(parents, output, move |gradient| {
        inputs.insert(0, gradient);
        let mut gradients = kernel.launch(inputs).into_iter().zip(shapes);
        std::array::from_fn(|_| {
            let (gradient, shape) = gradients.next()?;
            Some(backend.sum_to(gradient, shape))
        })
    })
}
