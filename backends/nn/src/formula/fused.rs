//! Terms as one GPU kernel, and their gradients as another.

use super::{Argument, Graph, Operation, Term, broadcast};
use crate::custom::{tracked, with_gradient};
use crate::kernels::gpu::formula::{Formula, Step};
use crate::pass::Pass;
use burn::tensor::Tensor;
use std::f32::consts::FRAC_2_SQRT_PI;

/// The most tensors with gradients in one term. A node of burn's graph has a fixed number of inputs.
const MOST_TRACKED: usize = 6;

impl<const D: usize> Term<D> {
    fn tensor(&self) -> Option<&Tensor<D>> {
        match &self.0.argument {
            Argument::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The gradient of an operand, given this term's, before any sum over its repeats.
    fn pull_back(&self, operand: usize, gradient: &Self) -> Self {
        let (x, other) = (&self.0.operands[operand], || &self.0.operands[1 - operand]);
        match (self.0.operation, &self.0.argument) {
            (Operation::Scale, &Argument::Number(number)) => gradient * number,
            (Operation::AtLeast, &Argument::Number(floor)) => gradient * (1.0 - x.below(floor)),
            (Operation::Relu, _) => gradient * x.above(0.0),
            (Operation::Abs, _) => gradient * (x.above(0.0) - x.below(0.0)),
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
    /// The shape that all its terms can be repeated to.
    fn domain(&self) -> [usize; D] {
        let shapes = self.terms.iter().map(|(term, _)| term.dims());
        shapes.fold([1; D], broadcast)
    }

    /// The tracked tensors that the first result has a gradient for.
    fn parents(&self, tracked: &[bool]) -> Vec<&Tensor<D>> {
        let mut reached = vec![false; self.terms.len()];
        reached[self.results[0]] = tracked[self.results[0]];
        for (place, (_, operands)) in self.terms.iter().enumerate().rev() {
            for &operand in operands {
                reached[operand] |= reached[place] && tracked[operand];
            }
        }
        let terms = self
            .terms
            .iter()
            .zip(reached)
            .filter(|(_, reached)| *reached);
        terms.filter_map(|((term, _), _)| term.tensor()).collect()
    }

    /// Whether each term depends on a tensor that wants a gradient.
    fn tracked(&self) -> Vec<bool> {
        let mut flags = Vec::new();
        for (term, operands) in &self.terms {
            flags.push(match term.0.operation {
                Operation::Read => term.tensor().is_some_and(tracked),
                Operation::Above | Operation::Fixed | Operation::Peak => false,
                _ => operands.iter().any(|&operand| flags[operand]),
            });
        }
        flags
    }

    /// The gradient of each of [`Self::parents`], given that of the first result. Repeats are summed
    /// along `axis` only.
    fn gradients(&self, tracked: &[bool], above: Term<D>, axis: Option<usize>) -> Vec<Term<D>> {
        let mut gradients = vec![None::<Term<D>>; self.terms.len()];
        gradients[self.results[0]] = Some(above);
        for (place, (term, operands)) in self.terms.iter().enumerate().rev() {
            let Some(gradient) = gradients[place].take_if(|_| !operands.is_empty()) else {
                continue;
            };
            for (index, &operand) in operands.iter().enumerate() {
                if !tracked[operand] {
                    continue;
                }
                let repeated =
                    |&axis: &usize| term.0.operands[index].dims()[axis] < term.dims()[axis];
                let share = term.pull_back(index, &gradient);
                let share = (axis.filter(repeated).into_iter())
                    .fold(share, |share, axis| share.sum_as_repeated(axis));
                let earlier = gradients[operand].take().into_iter();
                gradients[operand] = Some(earlier.fold(share, |share, earlier| earlier + share));
            }
        }
        gradients.into_iter().flatten().collect()
    }

    /// The kernel and its inputs. `varying` says of each result whether it is as long as the axis.
    fn lower(
        &self,
        domain: [usize; D],
        axis: Option<usize>,
        varying: impl Iterator<Item = bool>,
    ) -> (Formula<D>, Vec<Tensor<D>>) {
        let (mut inputs, mut numbers, mut sums) = (Vec::new(), Vec::new(), Vec::new());
        fn append<T>(list: &mut Vec<T>, item: T) -> usize {
            list.push(item);
            list.len() - 1
        }
        let steps = self.terms.iter().map(|(term, operands)| Step {
            operation: term.0.operation,
            operands: [0, 1].map(|i| operands.get(i).copied().unwrap_or(0)),
            argument: match &term.0.argument {
                Argument::None => 0,
                Argument::Tensor(tensor) => {
                    append(&mut inputs, Tensor::clone(tensor).without_autodiff())
                }
                Argument::Number(number) => append(&mut numbers, *number),
                Argument::Axis(_) => append(&mut sums, ()),
            },
        });
        let formula = Formula {
            steps: steps.collect(),
            results: self.results.iter().copied().zip(varying).collect(),
            numbers,
            domain,
            axis,
        };
        (formula, inputs)
    }
}

/// Whether a shape is longer than 1 along the axis.
fn varies<const D: usize>(shape: [usize; D], axis: Option<usize>) -> bool {
    axis.is_none_or(|axis| shape[axis] > 1)
}

pub(super) fn evaluate<const D: usize>(pass: &Pass, graph: &Graph<D>) -> Vec<Tensor<D>> {
    let (domain, axis) = (graph.domain(), graph.axis);
    let shapes = || (graph.results.iter()).map(|&place| graph.terms[place].0.dims());
    let (formula, inputs) = graph.lower(domain, axis, shapes().map(|shape| varies(shape, axis)));
    let mut values = formula.launch(inputs);
    assert!(values.iter().map(Tensor::dims).eq(shapes()));
    values[0] = with_gradients(pass, graph, values[0].clone());
    values
}

/// Makes `output`, the value of the graph's first result, a node of burn's graph.
fn with_gradients<const D: usize>(pass: &Pass, graph: &Graph<D>, output: Tensor<D>) -> Tensor<D> {
    let (domain, tracked) = (graph.domain(), graph.tracked());
    let parents = graph.parents(&tracked);
    if parents.is_empty() {
        return output;
    }
    assert!(
        parents.len() <= MOST_TRACKED,
        "a term with too many tracked tensors"
    );
    let shapes: Vec<_> = parents.iter().map(|parent| parent.dims()).collect();
    // A term without sums leaves the kernel free to sum a bias's gradient.
    let repeated = |&axis: &usize| shapes.iter().any(|shape| shape[axis] < domain[axis]);
    let axis = graph.axis.or_else(|| (0..D).find(repeated));

    // The output stands in for its gradient, which comes first so that it is the first input.
    let above = Term::of(output.clone());
    let gradients = graph.gradients(&tracked, above.clone(), axis);
    let mut backward = Graph::of([above].into_iter().chain(gradients));
    backward.results.remove(0);
    let varying = shapes.iter().map(|&shape| varies(shape, axis));
    let (formula, mut inputs) = backward.lower(domain, axis, varying);
    inputs.remove(0);

    let backend = pass.backend.clone();
    let parent = |i| parents.get(i).copied().unwrap_or(&output).clone();
    let parents: [_; MOST_TRACKED] = std::array::from_fn(parent);
    with_gradient(parents, output, move |gradient| {
        inputs.insert(0, gradient);
        let mut gradients = formula.launch(inputs).into_iter().zip(shapes);
        std::array::from_fn(|_| {
            let (gradient, shape) = gradients.next()?;
            Some(backend.sum_to(gradient, shape))
        })
    })
}
