//! Activations.

use crate::custom::with_gradient;
use crate::formula::Term;
use crate::kernels::Matrix;
use crate::kernels::cpu::host::{Values, modify};
use crate::kernels::cpu::math::{self, exp, vectorised};
use crate::pass::Pass;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The standard normal distribution and its density at `x`, within 2e-7 (Abramowitz and Stegun,
/// 7.1.26).
#[inline(always)]
fn normal(x: f32) -> [f32; 2] {
    const SERIES: [f32; 5] = [
        1.061_405_4,
        -1.453_152_1,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
    ];
    // Further out the tail is 0 for every purpose, and subnormal numbers are slow.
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
            let [below, density] = normal(x);
            *gradient *= below + x * density;
        }
    }

    fn tanh_forward(x: &mut [f32]) {
        x.iter_mut().for_each(|x| *x = math::tanh(*x));
    }

    fn tanh_backward(gradient: &mut [f32], x: &[f32]) {
        for (gradient, &x) in gradient.iter_mut().zip(x) {
            *gradient *= 1.0 - math::tanh(x).powi(2);
        }
    }

    fn relu_forward(x: &mut [f32]) {
        x.iter_mut().for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x });
    }

    fn relu_backward(gradient: &mut [f32], x: &[f32]) {
        for (gradient, &x) in gradient.iter_mut().zip(x) {
            *gradient = if x > 0.0 { *gradient } else { 0.0 };
        }
    }
}

/// Without a gradient it changes `x` in place.
fn on_slices(mut x: Matrix, forward: fn(&mut [f32]), backward: fn(&mut [f32], &[f32])) -> Matrix {
    if !x.is_autodiff() {
        modify(&mut x, forward);
        return x;
    }
    let (input, mut output) = (Values::of(&x), x.clone().without_autodiff());
    modify(&mut output, forward);
    with_gradient([x], output, move |mut gradient| {
        modify(&mut gradient, |gradient| backward(gradient, &input));
        [Some(gradient)]
    })
}

/// `x` times `leak` where it is not positive, which is also its derivative at 0.
pub fn leaky_relu(pass: &Pass, x: Matrix, leak: f32) -> Matrix {
    relu(pass, x.clone()) * (1.0 - leak) + x * leak
}

/// The exact GELU.
pub fn gelu(pass: &Pass, x: Matrix) -> Matrix {
    match pass.on_cpu() {
        true => on_slices(x, gelu_forward, gelu_backward),
        false => Term::of(x).gelu().evaluate(pass),
    }
}

pub fn tanh(pass: &Pass, x: Matrix) -> Matrix {
    match pass.on_cpu() {
        true => on_slices(x, tanh_forward, tanh_backward),
        false => x.tanh(),
    }
}

/// Its derivative at 0 is 0.
pub fn relu(pass: &Pass, x: Matrix) -> Matrix {
    match pass.on_cpu() {
        true => on_slices(x, relu_forward, relu_backward),
        false => Term::of(x).relu().evaluate(pass),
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
            |pass, [x]| super::gelu(pass, x * 3.0),
            |pass, [x]| super::Term::of(x * 3.0).gelu().evaluate(pass),
        );
        assert_agree(
            [[30, 37]],
            |pass, [x]| super::relu(pass, x),
            |_, [x]| relu(x),
        );
        assert_agree(
            [[30, 37]],
            |pass, [x]| super::tanh(pass, x),
            |_, [x]| x.tanh(),
        );
    }
}
