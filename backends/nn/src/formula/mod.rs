//! Arithmetic on elements, with sums along one axis, that a GPU does in one launch each way.
//!
//! A launch costs the host more than the small kernels around the decoder cost the card. So a norm,
//! a softmax or a loss is first written down as a [`Term`], and then evaluated: by burn's operations
//! on the CPU, and by one kernel made from the term on a GPU.

#[cfg(feature = "cuda")]
mod fused;
mod operators;
mod stepwise;

use crate::pass::Pass;
use burn::tensor::Tensor;
use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;
use std::rc::Rc;

/// What a term does with its operands and its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Read,
    Scale,
    Shift,
    Above,
    AtLeast,
    Relu,
    Abs,
    Square,
    Sqrt,
    Exp,
    Erf,
    Sigmoid,
    Fixed,
    Add,
    Sub,
    Mul,
    Div,
    Sum,
    /// 1 at the first of the greatest elements along an axis, and 0 elsewhere.
    Peak,
}

/// An f32 tensor that is yet to be computed. Axes of length 1 are repeated as needed.
#[derive(Clone)]
pub struct Term<const D: usize>(Rc<Node<D>>);

struct Node<const D: usize> {
    operation: Operation,
    operands: Vec<Term<D>>,
    argument: Argument<D>,
    shape: [usize; D],
}

enum Argument<const D: usize> {
    None,
    Tensor(Box<Tensor<D>>),
    Number(f32),
    Axis(usize),
}

/// The shape that both can be repeated to.
fn broadcast<const D: usize>(a: [usize; D], b: [usize; D]) -> [usize; D] {
    assert!(
        (0..D).all(|i| a[i] == b[i] || a[i] == 1 || b[i] == 1),
        "{a:?} does not go with {b:?}"
    );
    std::array::from_fn(|i| a[i].max(b[i]))
}

impl<const D: usize> Term<D> {
    pub fn of(tensor: Tensor<D>) -> Self {
        let shape = tensor.dims();
        Self::new(Operation::Read, &[], Argument::Tensor(tensor.into()), shape)
    }

    fn new(
        operation: Operation,
        operands: &[&Self],
        argument: Argument<D>,
        shape: [usize; D],
    ) -> Self {
        Self(Rc::new(Node {
            operation,
            operands: operands.iter().map(|&term| term.clone()).collect(),
            argument,
            shape,
        }))
    }

    pub fn dims(&self) -> [usize; D] {
        self.0.shape
    }

    fn map(&self, operation: Operation) -> Self {
        Self::new(operation, &[self], Argument::None, self.dims())
    }

    fn map_with(&self, operation: Operation, number: f32) -> Self {
        Self::new(operation, &[self], Argument::Number(number), self.dims())
    }

    fn join(&self, operation: Operation, other: &Self) -> Self {
        let shape = broadcast(self.dims(), other.dims());
        Self::new(operation, &[self, other], Argument::None, shape)
    }

    /// 1 where it is greater than `limit`, and 0 elsewhere.
    pub fn above(&self, limit: f32) -> Self {
        self.map_with(Operation::Above, limit)
    }

    /// 1 where it is less than `limit`, and 0 elsewhere.
    pub fn below(&self, limit: f32) -> Self {
        (-self).above(-limit)
    }

    pub fn at_least(&self, floor: f32) -> Self {
        self.map_with(Operation::AtLeast, floor)
    }

    /// Its derivative at 0 is 0.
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

    pub fn swish(&self) -> Self {
        self * self.sigmoid()
    }

    /// The exact GELU. On a GPU burn's own differentiates the tanh approximation instead.
    pub fn gelu(&self) -> Self {
        self * ((self * FRAC_1_SQRT_2).map(Operation::Erf) * 0.5 + 0.5)
    }

    /// The same values without a gradient.
    pub fn fixed(&self) -> Self {
        self.map(Operation::Fixed)
    }

    /// The sums along an axis, which keeps a length of 1. All sums of one term are along one axis.
    pub fn sum(&self, axis: usize) -> Self {
        match self.dims()[axis] {
            1 => self.clone(),
            _ => self.sum_as_repeated(axis),
        }
    }

    /// Where the axis has a length of 1, it counts as often as the other terms repeat it.
    fn sum_as_repeated(&self, axis: usize) -> Self {
        let mut shape = self.dims();
        shape[axis] = 1;
        Self::new(Operation::Sum, &[self], Argument::Axis(axis), shape)
    }

    pub fn mean(&self, axis: usize) -> Self {
        self.sum(axis) / self.dims()[axis] as f32
    }

    /// The greatest along an axis of finite numbers. The first of several equals gets the gradient.
    pub fn max(&self, axis: usize) -> Self {
        if self.dims()[axis] == 1 {
            return self.clone();
        }
        let peak = Self::new(Operation::Peak, &[self], Argument::Axis(axis), self.dims());
        (self * peak).sum(axis)
    }

    pub fn softmax(&self, axis: usize) -> Self {
        let weights = (self - self.fixed().max(axis)).exp();
        &weights / weights.sum(axis)
    }

    /// The lengths along the last axis, at least `floor`. Below it the derivative is 0, not infinite.
    pub fn length(&self, floor: f32) -> Self {
        self.square().sum(D - 1).at_least(floor * floor).sqrt()
    }

    /// Its values, with gradients for the tensors in it that have them, of which there may be six.
    pub fn evaluate(&self, pass: &Pass) -> Tensor<D> {
        self.evaluate_with(pass, []).0
    }

    /// Also gives `others` without gradients. Their shapes may differ only along the summed axis.
    pub fn evaluate_with<const N: usize>(
        &self,
        pass: &Pass,
        others: [Self; N],
    ) -> (Tensor<D>, [Tensor<D>; N]) {
        let terms = [self.clone()].into_iter();
        let graph = Graph::of(terms.chain(others.map(|other| other.fixed())));
        let values = match pass.on_cpu() {
            #[cfg(feature = "cuda")]
            false => fused::evaluate(pass, &graph),
            _ => stepwise::evaluate(pass, &graph),
        };
        let mut values = values.into_iter();
        let mut next = |_| values.next().expect("a value for each term");
        (next(0), std::array::from_fn(next))
    }
}

/// Some terms and all that they are made of, each once and after its operands.
#[derive(Default)]
struct Graph<const D: usize> {
    /// Each with the places of its operands.
    terms: Vec<(Term<D>, Vec<usize>)>,
    results: Vec<usize>,
    /// The axis of its sums.
    axis: Option<usize>,
}

impl<const D: usize> Graph<D> {
    fn of(results: impl IntoIterator<Item = Term<D>>) -> Self {
        let (mut graph, mut places) = (Self::default(), HashMap::new());
        for term in results {
            let place = graph.add(&term, &mut places);
            graph.results.push(place);
        }
        graph
    }

    fn add(&mut self, term: &Term<D>, places: &mut HashMap<*const Node<D>, usize>) -> usize {
        if let Some(&place) = places.get(&Rc::as_ptr(&term.0)) {
            return place;
        }
        if let Argument::Axis(axis) = term.0.argument {
            assert_eq!(*self.axis.get_or_insert(axis), axis, "sums along two axes");
        }
        let operands = term.0.operands.iter().map(|term| self.add(term, places));
        let operands = operands.collect();
        places.insert(Rc::as_ptr(&term.0), self.terms.len());
        self.terms.push((term.clone(), operands));
        self.terms.len() - 1
    }
}
