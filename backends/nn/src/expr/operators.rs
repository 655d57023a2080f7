//! `+`, `-`, `*` and `/` between expressions, tensors and scalars.

use super::{Expr, Operation};
use burn::tensor::Tensor;
use std::ops::{Add, Div, Mul, Neg, Sub};

/// A value other than a scalar that can be the right operand of an expression's operator.
pub trait IntoExpr<const D: usize> {
    fn expr(self) -> Expr<D>;
}

impl<const D: usize> IntoExpr<D> for Expr<D> {
    fn expr(self) -> Self {
        self
    }
}

impl<const D: usize> IntoExpr<D> for &Expr<D> {
    fn expr(self) -> Expr<D> {
        self.clone()
    }
}

impl<const D: usize> IntoExpr<D> for Tensor<D> {
    fn expr(self) -> Expr<D> {
        Expr::new(self)
    }
}

macro_rules! operators {
    ($left:ty) => {
        operators!($left, Add::add, Shift, |scalar| scalar);
        operators!($left, Sub::sub, Shift, f32::neg);
        operators!($left, Mul::mul, Scale, |scalar| scalar);
        operators!($left, Div::div, Scale, f32::recip);

        impl<const D: usize> Neg for $left {
            type Output = Expr<D>;

            fn neg(self) -> Expr<D> {
                self * -1.0
            }
        }

        impl<const D: usize> Sub<$left> for f32 {
            type Output = Expr<D>;

            fn sub(self, expr: $left) -> Expr<D> {
                (-expr).map_with(Operation::Shift, self)
            }
        }
    };
    ($left:ty, $name:ident::$method:ident, $with_scalar:ident, $convert:expr) => {
        impl<const D: usize, R: IntoExpr<D>> $name<R> for $left {
            type Output = Expr<D>;

            fn $method(self, other: R) -> Expr<D> {
                self.join(Operation::$name, &other.expr())
            }
        }

        impl<const D: usize> $name<f32> for $left {
            type Output = Expr<D>;

            fn $method(self, scalar: f32) -> Expr<D> {
                let convert: fn(f32) -> f32 = $convert;
                self.map_with(Operation::$with_scalar, convert(scalar))
            }
        }
    };
}

operators!(Expr<D>);
operators!(&Expr<D>);
