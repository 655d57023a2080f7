//! Kernels in which a thread handles one vector of one row. Widths are counted in vectors.

use crate::kernels::DropoutMask;
use cubecl::prelude::*;

const FIRST_MULTIPLIER: u32 = DropoutMask::MULTIPLIERS[0];
const SECOND_MULTIPLIER: u32 = DropoutMask::MULTIPLIERS[1];

#[cube(fast_math = FastMath::all())]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    Vector::new(1.0f32) / (Vector::new(1.0f32) + (-x).exp())
}

/// Computes `silu(gate) * up`. Each row of `gate_up` holds the gate and then `up`.
#[cube(launch_unchecked)]
pub fn swiglu<E: Float, N: Size>(
    gate_up: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    #[comptime] width: usize,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < out.len() {
        let at = ABSOLUTE_POS + ABSOLUTE_POS / width * width;
        let gate = Vector::<f32, N>::cast_from(gate_up[at]);
        let up = Vector::<f32, N>::cast_from(gate_up[at + width]);
        out[ABSOLUTE_POS] = Vector::cast_from(gate * sigmoid(gate) * up);
    }
}

/// Writes the gradient of `swiglu` with respect to `gate_up`.
#[cube(launch_unchecked)]
pub fn swiglu_backward<E: Float, N: Size>(
    gate_up: &[Vector<E, N>],
    gradient: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    #[comptime] width: usize,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < gradient.len() {
        let at = ABSOLUTE_POS + ABSOLUTE_POS / width * width;
        let gate = Vector::<f32, N>::cast_from(gate_up[at]);
        let up = Vector::<f32, N>::cast_from(gate_up[at + width]);
        let one = Vector::new(1.0f32);
        let activated = sigmoid(gate);
        let passed = Vector::<f32, N>::cast_from(gradient[ABSOLUTE_POS]) * activated;
        out[at] = Vector::cast_from(passed * up * (one + gate * (one - activated)));
        out[at + width] = Vector::cast_from(passed * gate);
    }
}

/// A [`DropoutMask`] as a kernel argument.
#[derive(CubeLaunch, CubeType)]
pub struct DeviceMask {
    pub first_key: u32,
    pub second_key: u32,
    pub threshold: u32,
    pub scale: f32,
}

/// The dropout factors, 0 or the mask's scale, of the vector at `index`.
#[cube]
pub fn factors<N: Size>(index: usize, mask: &DeviceMask) -> Vector<f32, N> {
    let mut factors = Vector::<f32, N>::new(0.0f32);
    let size = factors.vector_size();
    // Two adjacent elements share one hash, and a vector of several starts at an even index.
    #[unroll]
    for pair in 0..comptime![size.div_ceil(2)] {
        let first = (index * size + 2 * pair) as u32;
        let mut bits = (first >> 1) ^ mask.first_key;
        bits = ((bits ^ (bits >> 16)) * FIRST_MULTIPLIER) ^ mask.second_key;
        bits = (bits ^ (bits >> 15)) * SECOND_MULTIPLIER;
        bits ^= bits >> 16;
        if comptime![size == 1] {
            bits >>= (first & 1) * 16;
        } else {
            factors.insert(
                2 * pair + 1,
                select(bits >> 16 >= mask.threshold, mask.scale, 0.0f32),
            );
        }
        factors.insert(
            2 * pair,
            select(bits & 0xffff >= mask.threshold, mask.scale, 0.0f32),
        );
    }
    factors
}

/// Writes `copies` copies of `x`, each with its own dropout.
#[cube(launch_unchecked)]
pub fn dropout<E: Float, N: Size>(
    x: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    mask: &DeviceMask,
    #[comptime] copies: usize,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < x.len() {
        let value = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        #[unroll]
        for copy in 0..copies {
            let at = copy * x.len() + ABSOLUTE_POS;
            out[at] = Vector::cast_from(value * factors::<N>(at, mask));
        }
    }
}

/// Adds to `sum` the gradients `x` of all the copies, each through its dropout mask.
#[cube(launch_unchecked)]
pub fn dropout_backward<E: Float, N: Size>(
    x: &[Vector<E, N>],
    sum: &mut [Vector<E, N>],
    mask: &DeviceMask,
    #[comptime] copies: usize,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < sum.len() {
        let mut total = Vector::<f32, N>::cast_from(sum[ABSOLUTE_POS]);
        #[unroll]
        for copy in 0..copies {
            let at = copy * sum.len() + ABSOLUTE_POS;
            total += Vector::<f32, N>::cast_from(x[at]) * factors::<N>(at, mask);
        }
        sum[ABSOLUTE_POS] = Vector::cast_from(total);
    }
}

/// A sparse matrix times `source`. `sparse` holds a `CsrMatrix`'s row offsets, followed by each
/// entry's column and the bits of its weight.
#[cube(launch_unchecked)]
pub fn sparse_mm<I: Float, O: Float, N: Size>(
    source: &[Vector<I, N>],
    sparse: &[u32],
    out: &mut [Vector<O, N>],
    #[comptime] width: usize,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    if ABSOLUTE_POS < out.len() {
        let row = ABSOLUTE_POS / width;
        let entries = out.len() / width + 1;
        let mut total = Vector::<f32, N>::new(0.0f32);
        for entry in sparse[row]..sparse[row + 1] {
            let at = entries + 2 * entry as usize;
            let value = source[sparse[at] as usize * width + ABSOLUTE_POS % width];
            total +=
                Vector::<f32, N>::cast_from(value) * Vector::new(f32::reinterpret(sparse[at + 1]));
        }
        out[ABSOLUTE_POS] = Vector::cast_from(total);
    }
}

/// Copies each piece to its offset in `out`.
#[cube(launch_unchecked)]
pub fn copy_slices(pieces: &Sequence<Box<[f32]>>, offsets: &Sequence<usize>, out: &mut [f32]) {
    #[unroll]
    for index in 0..pieces.len() {
        let piece = &pieces[index];
        if ABSOLUTE_POS < piece.len() {
            out[offsets[index] + ABSOLUTE_POS] = piece[ABSOLUTE_POS];
        }
    }
}

/// An `AdamStep` as a kernel argument.
#[derive(CubeLaunch, CubeType)]
pub struct DeviceAdamStep {
    pub gradient_scale: f32,
    pub one_minus_beta1: f32,
    pub one_minus_beta2: f32,
    pub decay_factor: f32,
    pub step_size: f32,
    pub denominator_scale: f32,
    pub epsilon: f32,
    pub ema_decay: f32,
}

/// Applies one AdamW step, and updates the weights' moving average.
#[cube(launch_unchecked)]
pub fn adamw<N: Size>(
    gradient: &[Vector<f32, N>],
    weights: &mut [Vector<f32, N>],
    exp_avg: &mut [Vector<f32, N>],
    exp_avg_sq: &mut [Vector<f32, N>],
    ema: &mut [Vector<f32, N>],
    step: &DeviceAdamStep,
) {
    let i = ABSOLUTE_POS;
    if i < gradient.len() {
        let clipped = gradient[i] * Vector::new(step.gradient_scale);
        let new_exp_avg = exp_avg[i] + (clipped - exp_avg[i]) * Vector::new(step.one_minus_beta1);
        let new_exp_avg_sq =
            exp_avg_sq[i] + (clipped * clipped - exp_avg_sq[i]) * Vector::new(step.one_minus_beta2);
        let denominator =
            new_exp_avg_sq.sqrt() * Vector::new(step.denominator_scale) + Vector::new(step.epsilon);
        let weight = weights[i] * Vector::new(step.decay_factor)
            - Vector::new(step.step_size) * new_exp_avg / denominator;
        ema[i] =
            ema[i] * Vector::new(step.ema_decay) + weight * Vector::new(1.0f32 - step.ema_decay);
        weights[i] = weight;
        exp_avg[i] = new_exp_avg;
        exp_avg_sq[i] = new_exp_avg_sq;
    }
}
