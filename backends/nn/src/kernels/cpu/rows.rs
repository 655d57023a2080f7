//! What the CPU kernels do to one row.

use super::math::{self, sigmoid, vectorised};
use crate::kernels::{AdamStep, Mask};

/// Whether the element at `index` is kept. Two neighbours share one hash.
#[inline(always)]
pub fn kept(index: u32, mask: Mask) -> bool {
    let mut bits = (index >> 1) ^ mask.key[0];
    bits = (bits ^ (bits >> 16)).wrapping_mul(Mask::MULTIPLIERS[0]) ^ mask.key[1];
    bits = (bits ^ (bits >> 15)).wrapping_mul(Mask::MULTIPLIERS[1]);
    bits ^= bits >> 16;
    (bits >> ((index & 1) * 16)) & 0xffff >= mask.threshold
}

vectorised! {
    pub fn add(out: &mut [f32], a: &[f32], b: &[f32]) {
        out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + b);
    }

    pub fn add_scaled(out: &mut [f32], x: &[f32], scale: f32) {
        out.iter_mut().zip(x).for_each(|(out, x)| *out += x * scale);
    }

    /// Adds the rows of `x`, which are as wide as `out`.
    pub fn sum(out: &mut [f32], x: &[f32]) {
        match out {
            [total] => *total += math::sum(x),
            _ => x.chunks(out.len()).for_each(|row| out.iter_mut().zip(row).for_each(|(out, x)| *out += x)),
        }
    }

    pub fn blend(out: &mut [f32], x: &[f32], keep: f32) {
        out.iter_mut().zip(x).for_each(|(out, x)| *out = *out * keep + x * (1.0 - keep));
    }

    /// Adds what the mask keeps of `x`, whose first element has the index `first`.
    pub fn add_kept(out: &mut [f32], x: &[f32], first: usize, mask: Mask) {
        let (scale, x) = (mask.scale(), &x[..out.len()]);
        for i in 0..out.len() {
            let factor = if kept((first as u32).wrapping_add(i as u32), mask) { scale } else { 0.0 };
            out[i] += x[i] * factor;
        }
    }

    pub fn norm(out: &mut [f32], x: &[f32], scale: &[f32], epsilon: f32) {
        out.copy_from_slice(x);
        math::norm(out, scale, epsilon);
    }

    pub fn norm_backward(gradient: &mut [f32], x: &[f32], residual: &[f32], scale: &[f32], epsilon: f32) {
        math::norm_backward(gradient, x, scale, epsilon);
        gradient.iter_mut().zip(residual).for_each(|(gradient, residual)| *gradient += residual);
    }

    pub fn swiglu(out: &mut [f32], gate_up: &[f32]) {
        let (gate, up) = gate_up.split_at(out.len());
        for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
            *out = gate * sigmoid(gate) * up;
        }
    }

    pub fn swiglu_backward(out: &mut [f32], gate_up: &[f32], gradient: &[f32]) {
        let width = gradient.len();
        let (gate, up) = gate_up[..2 * width].split_at(width);
        let (gate_out, up_out) = out[..2 * width].split_at_mut(width);
        for i in 0..width {
            let open = sigmoid(gate[i]);
            gate_out[i] = gradient[i] * up[i] * open * (1.0 + gate[i] * (1.0 - open));
            up_out[i] = gradient[i] * gate[i] * open;
        }
    }

    pub fn adamw(weights: &mut [f32], mean: &mut [f32], square: &mut [f32], gradient: &[f32], step: AdamStep) {
        for (((weight, mean), square), gradient) in weights.iter_mut().zip(mean).zip(square).zip(gradient) {
            let gradient = gradient * step.gradient_scale;
            *mean += (gradient - *mean) * step.rates[0];
            *square += (gradient * gradient - *square) * step.rates[1];
            *weight = *weight * step.shrink - step.step * *mean / (square.sqrt() * step.root_scale + step.epsilon);
        }
    }
}
