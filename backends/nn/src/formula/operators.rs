//! `+`, `-`, `*` and `/` between terms, tensors and numbers.

use super::{Operation, Term};
use burn::tensor::Tensor;
use std::ops::{Add, Div, Mul, Neg, Sub};

/// What can stand on the right of a term's operator, besides a number.
pub trait Operand<const D: usize> {
    fn term(self) -> Term<D>;
}

impl<const D: usize> Operand<D> for Term<D> {
    fn term(self) -> Self {
        self
    }
}

impl<const D: usize> Operand<D> for &Term<D> {
    fn term(self) -> Term<D> {
        self.clone()
    }
}

impl<const D: usize> Operand<D> for Tensor<D> {
    fn term(self) -> Term<D> {
        Term::of(self)
    }
}

macro_rules! operators {
    ($left:ty) => {
        operators!($left, Add::add, Shift, |number| number);
        operators!($left, Sub::sub, Shift, f32::neg);
        operators!($left, Mul::mul, Scale, |number| number);
        operators!($left, Div::div, Scale, f32::recip);

        impl<const D: usize> Neg for $left {
            type Output = Term<D>;

            fn neg(self) -> Term<D> {
                self * -1.0
            }
        }

        impl<const D: usize> Sub<$left> for f32 {
            type Output = Term<D>;

            fn sub(self, term: $left) -> Term<D> {
                (-term).map_with(Operation::Shift, self)
            }
        }
    };
    ($left:ty, $name:ident::$method:ident, $with_number:ident, $convert:expr) => {
        impl<const D: usize, R: Operand<D>> $name<R> for $left {
            type Output = Term<D>;

            fn $method(self, other: R) -> Term<D> {
                self.join(Operation::$name, &other.term())
            }
        }

        impl<const D: usize> $name<f32> for $left {
            type Output = Term<D>;

            fn $method(self, number: f32) -> Term<D> {
                let convert: fn(f32) -> f32 = $convert;
                self.map_with(Operation::$with_number, convert(number))
            }
        }
    };
}

operators!(Term<D>);
operators!(&Term<D>);
