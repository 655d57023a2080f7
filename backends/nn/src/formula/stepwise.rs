//! Terms by burn's operations and autodiff, one after the other.

use super::{Argument, Graph, Node, Operation};
use crate::pass::Pass;
use burn::tensor::activation::{relu, sigmoid};
use burn::tensor::{Int, Tensor};

pub(super) fn evaluate<const D: usize>(pass: &Pass, graph: &Graph<D>) -> Vec<Tensor<D>> {
    let mut values = Vec::<Tensor<D>>::new();
    for (term, operands) in &graph.terms {
        let operand = |i: usize| values[operands[i]].clone();
        values.push(value(pass, &term.0, operand));
    }
    let result = |&place: &usize| values[place].clone();
    graph.results.iter().map(result).collect()
}

fn value<const D: usize>(
    pass: &Pass,
    node: &Node<D>,
    operand: impl Fn(usize) -> Tensor<D>,
) -> Tensor<D> {
    let spread = |i| match operand(i) {
        x if x.dims() == node.shape => x,
        x => pass.spread(x, node.shape),
    };
    match (node.operation, &node.argument) {
        (Operation::Read, Argument::Tensor(tensor)) => Tensor::clone(tensor),
        (Operation::Scale, &Argument::Number(number)) => operand(0) * number,
        (Operation::Shift, &Argument::Number(number)) => operand(0) + number,
        (Operation::Above, &Argument::Number(limit)) => {
            operand(0).without_autodiff().greater_elem(limit).float()
        }
        (Operation::AtLeast, &Argument::Number(floor)) => operand(0).clamp_min(floor),
        (Operation::Relu, _) => relu(operand(0)),
        (Operation::Abs, _) => operand(0).abs(),
        (Operation::Square, _) => operand(0).square(),
        (Operation::Sqrt, _) => operand(0).sqrt(),
        (Operation::Exp, _) => operand(0).exp(),
        (Operation::Erf, _) => operand(0).erf(),
        (Operation::Sigmoid, _) => sigmoid(operand(0)),
        (Operation::Fixed, _) => operand(0).without_autodiff(),
        (Operation::Add, _) => spread(0) + spread(1),
        (Operation::Sub, _) => spread(0) - spread(1),
        (Operation::Mul, _) => spread(0) * spread(1),
        (Operation::Div, _) => spread(0) / spread(1),
        (Operation::Sum, &Argument::Axis(axis)) => pass.sum(operand(0), axis),
        (Operation::Peak, &Argument::Axis(axis)) => peak(operand(0).without_autodiff(), axis),
        (operation, _) => unreachable!("{operation:?} with another's argument"),
    }
}

fn peak<const D: usize>(x: Tensor<D>, axis: usize) -> Tensor<D> {
    let (shape, mut along) = (x.dims(), [1; D]);
    along[axis] = shape[axis];
    let positions = Tensor::<1, Int>::arange(0..shape[axis] as i64, &x.device()).reshape(along);
    let greatest = x.argmax(axis).expand(shape);
    positions.expand(shape).equal(greatest).float()
}
