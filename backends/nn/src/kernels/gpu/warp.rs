//! Warp-level tensor-core instructions, which multiply and transpose small matrices held in the
//! registers of 32 lanes. Of each 8×8 block, lane l holds row l/4 of columns 2·(l mod 4) and the
//! next.

use cubecl::cmma::MmaDefinition;
use cubecl::prelude::*;

/// The size of a vector of two elements.
pub type Pair = Const<2>;

/// This thread's index in its warp.
#[cube]
pub fn lane() -> usize {
    UNIT_POS as usize % 32
}

#[cube]
pub fn pair<E: Float>(first: E, second: E) -> Vector<E, Pair> {
    let mut both = Vector::<E, Pair>::new(first);
    both.insert(1usize, second);
    both
}

/// An array of `length` zeros.
#[cube]
pub fn zeros(#[comptime] length: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(length);
    #[unroll]
    for i in 0..length {
        values[i] = 0.0f32;
    }
    values
}

/// Adds `a · bᵀ` to `out[at..at + 4]`. `a` is 16×16, with its blocks in column-major order. `b` is
/// 8×16, given as the blocks `first` and `second`.
#[cube]
pub fn multiply<E: Float>(
    a: &Array<Vector<E, Pair>>,
    first: Vector<E, Pair>,
    second: Vector<E, Pair>,
    out: &mut Array<f32>,
    #[comptime] at: usize,
) {
    let mut b = Array::<Vector<E, Pair>>::new(2usize);
    let mut sum = Array::<Vector<f32, Pair>>::new(2usize);
    b[0] = first;
    b[1] = second;
    sum[0] = pair::<f32>(out[at], out[at + 1]);
    sum[1] = pair::<f32>(out[at + 2], out[at + 3]);
    let result = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize).execute(a, &b, &sum);
    #[unroll]
    for i in 0..4usize {
        out[at + i] = result[i / 2].extract(i % 2);
    }
}

/// Transposes an 8×8 block.
#[cube]
pub fn transpose<E: Float>(block: Vector<E, Pair>) -> Vector<E, Pair> {
    let bits = u32::reinterpret(block);
    let out: u32;
    gpu_asm!("movmatrix.sync.aligned.m8n8.trans.b16 {out}, {bits};", out = out(_) out, bits = in(_) bits, options(nomem));
    Vector::<E, Pair>::reinterpret(out)
}
