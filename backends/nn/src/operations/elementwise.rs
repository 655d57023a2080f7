//! Activation functions.

use crate::autograd::with_backward;
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{HostSlice, modify};
use crate::kernels::cpu::math::{self, exp, vectorised};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The standard normal CDF and density at `x`, to within 2e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
fn normal(x: f32) -> [f32; 2] {
    const SERIES: [f32; 5] = [
        1.061_405_4,
        -1.453_152_1,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
    ];
    // Beyond 10 the tail is negligible, and subnormal numbers are slow.
    let distance = x.abs().min(10.0);
    let bell = exp(-0.5 * distance * distance);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * distance);
    let tail = 0.5 * bell * SERIES.iter().fold(0.0, |sum, term| (sum + term) * t);
    [
        if x < 0.0 { tail } else { 1.0 - tail },
        bell * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI),
    ]
}

vectorised! {
    fn gelu_forward(x: &mut [f32]) {
        for x in x {
            *x *= normal(*x)[0];
        }
    }

    fn gelu_backward(gradient: &mut [f32], x: &[f32]) {
        for (gradient, &x) in gradient.iter_mut().zip(x) {
            let [cdf, density] = normal(x);
            *gradient *= cdf + x * density;
        }
    }

    fn tanh_forward(x: &mut [f32]) {
        for x in x.iter_mut() {
            *x = math::tanh(*x);
        }
    }

    fn tanh_backward(gradient: &mut [f32], x: &[f32]) {
        for (gradient, &x) in gradient.iter_mut().zip(x) {
            *gradient *= 1.0 - math::tanh(x).powi(2);
        }
    }

    fn relu_forward(x: &mut [f32]) {
        for x in x.iter_mut() {
            *x = if *x < 0.0 { 0.0 } else { *x };
        }
    }

    fn relu_backward(gradient: &mut [f32], x: &[f32]) {
        for (gradient, &x) in gradient.iter_mut().zip(x) {
            *gradient = if x > 0.0 { *gradient } else { 0.0 };
        }
    }
}

/// Applies an activation's CPU kernels. If `x` has no autodiff, it is changed in place.
fn cpu_kernel(mut x: Matrix, forward: fn(&mut [f32]), backward: fn(&mut [f32], &[f32])) -> Matrix {
    if !x.is_autodiff() {
        modify(&mut x, forward);
        return x;
    }
    let input = HostSlice::new(&x);
    let mut output = x.clone().without_autodiff();
    modify(&mut output, forward);
    with_backward([x], output, move |mut gradient| {
        modify(&mut gradient, |gradient| backward(gradient, &input));
        [Some(gradient)]
    })
}

/// Leaky ReLU with the negative slope `leak`, which is also its derivative at 0.
pub fn leaky_relu(ctx: &ForwardCtx, x: Matrix, leak: f32) -> Matrix {
    relu(ctx, x.clone()) * (1.0 - leak) + x * leak
}

/// The exact GELU.
pub fn gelu(ctx: &ForwardCtx, x: Matrix) -> Matrix {
    if ctx.on_cpu() {
        cpu_kernel(x, gelu_forward, gelu_backward)
    } else {
        Expr::new(x).gelu().evaluate(ctx)
    }
}

/// The hyperbolic tangent, with a kernel of its own on the CPU.
pub fn tanh(ctx: &ForwardCtx, x: Matrix) -> Matrix {
    if ctx.on_cpu() {
        cpu_kernel(x, tanh_forward, tanh_backward)
    } else {
        x.tanh()
    }
}

/// ReLU, with a derivative of 0 at 0.
pub fn relu(ctx: &ForwardCtx, x: Matrix) -> Matrix {
    if ctx.on_cpu() {
        cpu_kernel(x, relu_forward, relu_backward)
    } else {
        Expr::new(x).relu().evaluate(ctx)
    }
}

#[cfg(test)]
mod tests {
    use crate::operations::assert_agree;
    use burn::tensor::activation::relu;

    #[test]
    fn the_two_forms_agree() {
        assert_agree(
            [[30, 37]],
            |ctx, [x]| super::gelu(ctx, x * 3.0),
            |ctx, [x]| super::Expr::new(x * 3.0).gelu().evaluate(ctx),
        );
        assert_agree([[30, 37]], |ctx, [x]| super::relu(ctx, x), |_, [x]| relu(x));
        assert_agree(
            [[30, 37]],
            |ctx, [x]| super::tanh(ctx, x),
            |_, [x]| x.tanh(),
        );
    }
}
