//! The CPU kernels' work on a single row.

use super::math::{self, sigmoid, vectorised};
use crate::kernels::{AdamStep, DropoutMask};

/// Whether dropout keeps the element at `index`. Two adjacent elements share one 32-bit hash.
#[inline(always)]
pub fn kept(index: u32, mask: DropoutMask) -> bool {
    let mut bits = (index >> 1) ^ mask.key[0];
    bits = (bits ^ (bits >> 16)).wrapping_mul(DropoutMask::MULTIPLIERS[0]) ^ mask.key[1];
    bits = (bits ^ (bits >> 15)).wrapping_mul(DropoutMask::MULTIPLIERS[1]);
    bits ^= bits >> 16;
    (bits >> ((index & 1) * 16)) & 0xffff >= mask.threshold
}

vectorised! {
    pub fn add(out: &mut [f32], a: &[f32], b: &[f32]) {
        for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
            *out = a + b;
        }
    }

    pub fn add_scaled(out: &mut [f32], x: &[f32], scale: f32) {
        for (out, x) in out.iter_mut().zip(x) {
            *out += x * scale;
        }
    }

    /// Adds each row of `x` to `out`. The rows are as wide as `out`.
    pub fn sum(out: &mut [f32], x: &[f32]) {
        match out {
            [total] => *total += math::sum(x),
            _ => {
                for row in x.chunks(out.len()) {
                    for (out, x) in out.iter_mut().zip(row) {
                        *out += x;
                    }
                }
            }
        }
    }

    /// Moves the average `out` towards `x`.
    pub fn blend(out: &mut [f32], x: &[f32], keep: f32) {
        for (out, x) in out.iter_mut().zip(x) {
            *out = *out * keep + x * (1.0 - keep);
        }
    }

    /// Adds `x` after dropout to `out`. `first` is the mask's index for `x[0]`.
    pub fn add_kept(out: &mut [f32], x: &[f32], first: usize, mask: DropoutMask) {
        let scale = mask.scale();
        let x = &x[..out.len()];
        for i in 0..out.len() {
            let factor = if kept((first as u32).wrapping_add(i as u32), mask) {
                scale
            } else {
                0.0
            };
            out[i] += x[i] * factor;
        }
    }

    pub fn rms_norm(out: &mut [f32], x: &[f32], scale: &[f32], epsilon: f32) {
        out.copy_from_slice(x);
        math::rms_norm(out, scale, epsilon);
    }

    /// Turns `gradient` of the norm of `x` into the gradient of `x`, and adds `residual`.
    pub fn rms_norm_backward(
        gradient: &mut [f32],
        x: &[f32],
        residual: &[f32],
        scale: &[f32],
        epsilon: f32,
    ) {
        math::rms_norm_backward(gradient, x, scale, epsilon);
        for (gradient, residual) in gradient.iter_mut().zip(residual) {
            *gradient += residual;
        }
    }

    pub fn swiglu(out: &mut [f32], gate_up: &[f32]) {
        let (gate, up) = gate_up.split_at(out.len());
        for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
            *out = gate * sigmoid(gate) * up;
        }
    }

    /// Writes the gradient of `silu(gate) * up` with respect to `gate_up`: the gate, then `up`.
    pub fn swiglu_backward(out: &mut [f32], gate_up: &[f32], gradient: &[f32]) {
        let width = gradient.len();
        let (gate, up) = gate_up[..2 * width].split_at(width);
        let (gate_out, up_out) = out[..2 * width].split_at_mut(width);
        for i in 0..width {
            let activated = sigmoid(gate[i]);
            gate_out[i] = gradient[i] * up[i] * activated * (1.0 + gate[i] * (1.0 - activated));
            up_out[i] = gradient[i] * gate[i] * activated;
        }
    }

    /// Applies one AdamW step to the weights and their two moments, in place.
    pub fn adamw(
        weights: &mut [f32],
        exp_avg: &mut [f32],
        exp_avg_sq: &mut [f32],
        gradient: &[f32],
        step: AdamStep,
    ) {
        for (((weight, exp_avg), exp_avg_sq), gradient) in weights
            .iter_mut()
            .zip(exp_avg)
            .zip(exp_avg_sq)
            .zip(gradient)
        {
            let gradient = gradient * step.gradient_scale;
            *exp_avg += (gradient - *exp_avg) * step.one_minus_betas[0];
            *exp_avg_sq += (gradient * gradient - *exp_avg_sq) * step.one_minus_betas[1];
            *weight = *weight * step.decay_factor
                - step.step_size * *exp_avg
                    / (exp_avg_sq.sqrt() * step.denominator_scale + step.epsilon);
        }
    }
}
