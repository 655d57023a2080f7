//! The two instructions by which a warp's 32 lanes multiply and transpose small matrices in their
//! registers. Lane l holds, of each 8×8 block, row l/4 and columns 2·(l mod 4) and the next.
//!
//! Without tensor cores the lanes go through shared memory instead, which is slow but lets any
//! device test the kernels built on them. Every thread of the cube must then take part.

use cubecl::cmma::MmaDefinition;
use cubecl::prelude::*;

pub type Pair = Const<2>;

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

#[cube]
pub fn zeros(#[comptime] length: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(length);
    #[unroll]
    for i in 0..length {
        values[i] = 0.0f32;
    }
    values
}

/// Adds `a · bᵀ` to the four results from `at`. `a` is 16×16, its blocks column by column, and
/// `b` is 8×16, in two blocks.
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

/// A warp that may have to do without tensor cores.
#[derive(CubeType)]
pub struct Warp<E: Float> {
    /// Room for six blocks of each warp, row-major.
    blocks: Shared<[E]>,
    #[cube(comptime)]
    tensor_cores: bool,
}

#[cube]
impl<E: Float> Warp<E> {
    pub fn new(#[comptime] threads: usize, #[comptime] tensor_cores: bool) -> Warp<E> {
        Warp::<E> {
            blocks: Shared::new_slice(comptime![if tensor_cores { 1 } else { 12 * threads }]),
            tensor_cores,
        }
    }

    fn put(&mut self, block: usize, value: Vector<E, Pair>) {
        let at = (UNIT_POS as usize / 32 * 6 + block) * 64 + 2 * lane();
        self.blocks[at] = value.extract(0usize);
        self.blocks[at + 1] = value.extract(1usize);
    }

    fn get(&self, block: usize, row: usize, column: usize) -> E {
        self.blocks[(UNIT_POS as usize / 32 * 6 + block) * 64 + 8 * row + column]
    }

    /// See [`multiply`].
    pub fn multiply(
        &mut self,
        a: &Array<Vector<E, Pair>>,
        first: Vector<E, Pair>,
        second: Vector<E, Pair>,
        out: &mut Array<f32>,
        #[comptime] at: usize,
    ) {
        if comptime![self.tensor_cores] {
            multiply::<E>(a, first, second, out, at);
        } else {
            #[unroll]
            for block in 0..4usize {
                self.put(block, a[block]);
            }
            self.put(4, first);
            self.put(5, second);
            sync_cube();
            for k in 0..16usize {
                #[unroll]
                for i in 0..4usize {
                    let left = self.get(k / 8 * 2 + i / 2, lane() / 4, k % 8);
                    out[at + i] +=
                        f32::cast_from(left * self.get(4 + k / 8, lane() % 4 * 2 + i % 2, k % 8));
                }
            }
            sync_cube();
        }
    }

    pub fn transpose(&mut self, block: Vector<E, Pair>) -> Vector<E, Pair> {
        if comptime![self.tensor_cores] {
            let bits = u32::reinterpret(block);
            let out: u32;
            gpu_asm!("movmatrix.sync.aligned.m8n8.trans.b16 {out}, {bits};", out = out(_) out, bits = in(_) bits, options(nomem));
            Vector::<E, Pair>::reinterpret(out)
        } else {
            self.put(0, block);
            sync_cube();
            let out = pair::<E>(
                self.get(0, lane() % 4 * 2, lane() / 4),
                self.get(0, lane() % 4 * 2 + 1, lane() / 4),
            );
            sync_cube();
            out
        }
    }
}
