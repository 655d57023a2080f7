//! Kernels in which a thread handles one vector of one row. Widths are counted in vectors.

use crate::kernels::Mask;
use cubecl::prelude::*;

const FIRST: u32 = Mask::MULTIPLIERS[0];
const SECOND: u32 = Mask::MULTIPLIERS[1];

#[cube(fast_math = FastMath::all())]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    Vector::new(1.0f32) / (Vector::new(1.0f32) + (-x).exp())
}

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
        let open = sigmoid(gate);
        let passed = Vector::<f32, N>::cast_from(gradient[ABSOLUTE_POS]) * open;
        out[at] = Vector::cast_from(passed * up * (one + gate * (one - open)));
        out[at + width] = Vector::cast_from(passed * gate);
    }
}

/// [`Mask`] as a kernel's argument.
#[derive(CubeLaunch, CubeType)]
pub struct DeviceMask {
    pub first_key: u32,
    pub second_key: u32,
    pub threshold: u32,
    pub scale: f32,
}

/// What the mask multiplies the vector at `index` by.
#[cube]
pub fn factors<N: Size>(index: usize, mask: &DeviceMask) -> Vector<f32, N> {
    let mut factors = Vector::<f32, N>::new(0.0f32);
    let size = factors.vector_size();
    // Two neighbours share one hash, and a vector of more than one starts with a pair.
    #[unroll]
    for pair in 0..comptime![size.div_ceil(2)] {
        let first = (index * size + 2 * pair) as u32;
        let mut bits = (first >> 1) ^ mask.first_key;
        bits = ((bits ^ (bits >> 16)) * FIRST) ^ mask.second_key;
        bits = (bits ^ (bits >> 15)) * SECOND;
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

#[cube(launch_unchecked)]
pub fn add_dropped<E: Float, N: Size>(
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

/// `mix` holds a `RowMix`'s starts, then each term's source and the bits of its weight.
#[cube(launch_unchecked)]
pub fn mix_rows<I: Float, O: Float, N: Size>(
    source: &[Vector<I, N>],
    mix: &[u32],
    out: &mut [Vector<O, N>],
    #[comptime] width: usize,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    if ABSOLUTE_POS < out.len() {
        let row = ABSOLUTE_POS / width;
        let terms = out.len() / width + 1;
        let mut total = Vector::<f32, N>::new(0.0f32);
        for term in mix[row]..mix[row + 1] {
            let at = terms + 2 * term as usize;
            let value = source[mix[at] as usize * width + ABSOLUTE_POS % width];
            total +=
                Vector::<f32, N>::cast_from(value) * Vector::new(f32::reinterpret(mix[at + 1]));
        }
        out[ABSOLUTE_POS] = Vector::cast_from(total);
    }
}

#[cube(launch_unchecked)]
pub fn place(pieces: &Sequence<Box<[f32]>>, offsets: &Sequence<usize>, out: &mut [f32]) {
    #[unroll]
    for index in 0..pieces.len() {
        let piece = &pieces[index];
        if ABSOLUTE_POS < piece.len() {
            out[offsets[index] + ABSOLUTE_POS] = piece[ABSOLUTE_POS];
        }
    }
}

/// `AdamStep` as a kernel's argument.
#[derive(CubeLaunch, CubeType)]
pub struct DeviceStep {
    pub gradient_scale: f32,
    pub mean_rate: f32,
    pub square_rate: f32,
    pub shrink: f32,
    pub step: f32,
    pub root_scale: f32,
    pub epsilon: f32,
    pub average_keep: f32,
}

#[cube(launch_unchecked)]
pub fn adamw<N: Size>(
    gradient: &[Vector<f32, N>],
    weights: &mut [Vector<f32, N>],
    mean: &mut [Vector<f32, N>],
    square: &mut [Vector<f32, N>],
    average: &mut [Vector<f32, N>],
    step: &DeviceStep,
) {
    let i = ABSOLUTE_POS;
    if i < gradient.len() {
        let clipped = gradient[i] * Vector::new(step.gradient_scale);
        let new_mean = mean[i] + (clipped - mean[i]) * Vector::new(step.mean_rate);
        let new_square =
            square[i] + (clipped * clipped - square[i]) * Vector::new(step.square_rate);
        let root = new_square.sqrt() * Vector::new(step.root_scale) + Vector::new(step.epsilon);
        let weight =
            weights[i] * Vector::new(step.shrink) - Vector::new(step.step) * new_mean / root;
        average[i] = average[i] * Vector::new(step.average_keep)
            + weight * Vector::new(1.0f32 - step.average_keep);
        weights[i] = weight;
        mean[i] = new_mean;
        square[i] = new_square;
    }
}
