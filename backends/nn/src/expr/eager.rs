//! Evaluates an expression node by node, with burn's operations and autodiff.

use super::{Argument, Graph, Node, Operation};
use crate::context::ForwardCtx;
use burn::tensor::activation::{relu, sigmoid};
use burn::tensor::{Int, Tensor};

/// Computes the graph's nodes in order, and returns its results.
pub(super) fn evaluate<const D: usize>(ctx: &ForwardCtx, graph: &Graph<D>) -> Vec<Tensor<D>> {
    let mut values = Vec::<Tensor<D>>::new();
    for (expr, operands) in &graph.nodes {
        let operand = |i: usize| values[operands[i]].clone();
        values.push(value(ctx, &expr.0, operand));
    }
    let result = |&node_index: &usize| values[node_index].clone();
    graph.results.iter().map(result).collect()
}

/// Computes one node. `operand` gives the values of its operands.
fn value<const D: usize>(
    ctx: &ForwardCtx,
    node: &Node<D>,
    operand: impl Fn(usize) -> Tensor<D>,
) -> Tensor<D> {
    let broadcast = |i| match operand(i) {
        x if x.dims() == node.shape => x,
        x => ctx.broadcast(x, node.shape),
    };
    match (node.operation, &node.argument) {
        (Operation::Input, Argument::Tensor(tensor)) => Tensor::clone(tensor),
        (Operation::Scale, &Argument::Scalar(scalar)) => operand(0) * scalar,
        (Operation::Shift, &Argument::Scalar(scalar)) => operand(0) + scalar,
        (Operation::Greater, &Argument::Scalar(limit)) => {
            operand(0).without_autodiff().greater_elem(limit).float()
        }
        (Operation::ClampMin, &Argument::Scalar(floor)) => operand(0).clamp_min(floor),
        (Operation::Relu, _) => relu(operand(0)),
        (Operation::Abs, _) => operand(0).abs(),
        (Operation::Square, _) => operand(0).square(),
        (Operation::Sqrt, _) => operand(0).sqrt(),
        (Operation::Exp, _) => operand(0).exp(),
        (Operation::Erf, _) => operand(0).erf(),
        (Operation::Sigmoid, _) => sigmoid(operand(0)),
        (Operation::Detach, _) => operand(0).without_autodiff(),
        (Operation::Add, _) => broadcast(0) + broadcast(1),
        (Operation::Sub, _) => broadcast(0) - broadcast(1),
        (Operation::Mul, _) => broadcast(0) * broadcast(1),
        (Operation::Div, _) => broadcast(0) / broadcast(1),
        (Operation::Sum, &Argument::Axis(axis)) => ctx.sum(operand(0), axis),
        (Operation::ArgMaxMask, &Argument::Axis(axis)) => {
            argmax_mask(operand(0).without_autodiff(), axis)
        }
        (operation, _) => unreachable!("{operation:?} has the wrong kind of argument"),
    }
}

/// 1 at the first maximum along `axis`, and 0 elsewhere.
fn argmax_mask<const D: usize>(x: Tensor<D>, axis: usize) -> Tensor<D> {
    let shape = x.dims();
    let mut along = [1; D];
    along[axis] = shape[axis];
    let positions = Tensor::<1, Int>::arange(0..shape[axis] as i64, &x.device()).reshape(along);
    let greatest = x.argmax(axis).expand(shape);
    positions.expand(shape).equal(greatest).float()
}
