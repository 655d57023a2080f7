//! The CPU kernel of attention. A head can be as narrow as four channels, so the SIMD vectors run
//! across sixteen queries instead. The probabilities are not stored: the backward pass recomputes
//! them.

use crate::autograd::with_backward;
use crate::kernels::cpu::host::{HostSlice, matrix};
use crate::kernels::cpu::kept;
use crate::kernels::cpu::math::{exp, vectorised};
use crate::kernels::{DropoutMask, Matrix};
use rayon::prelude::*;
use std::array::from_fn;

const LANES: usize = 16;
/// The output rows of a matmul that are accumulated at once.
const TILE: usize = 8;
/// A score this far below the largest gets a probability of 0. Products of smaller probabilities
/// would be subnormal numbers, which are slow.
const NEGLIGIBLE: f32 = -50.0;

type Lanes = [f32; LANES];

/// The sizes of one sample's attention.
#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    /// The channels of one head.
    pub head_dim: usize,
    /// Query i sees the keys up to i + `lookahead`.
    pub lookahead: usize,
    pub mask: Option<DropoutMask>,
}

/// Up to sixteen queries of one head.
#[derive(Clone, Copy)]
struct Block {
    sizes: AttentionShape,
    sample: usize,
    head: usize,
    /// The index of the first query.
    first: usize,
    count: usize,
    /// The number of keys that the last query sees.
    seen: usize,
}

impl AttentionShape {
    fn width(self) -> usize {
        self.heads * self.head_dim
    }

    pub fn scale(self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }

    /// Splits the queries of one sample and head into blocks of at most `LANES`.
    fn blocks(self, sample: usize, head: usize) -> impl Iterator<Item = Block> {
        (0..self.queries).step_by(LANES).map(move |first| {
            let count = LANES.min(self.queries - first);
            Block {
                sizes: self,
                sample,
                head,
                first,
                count,
                seen: self.keys.min(first + count + self.lookahead),
            }
        })
    }
}

/// Builds one SIMD vector. The empty `asm!` stops the compiler from vectorising the surrounding
/// loop instead, with gathers, which is ten times slower.
#[inline(always)]
fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
    let mut vector = [0.0; LANES];
    for (lane, element) in vector.iter_mut().enumerate() {
        *element = value(lane);
    }
    vector
}

/// Adds `a[row · strides[0] + inner · strides[1]] · b[inner]` to each row of `out`.
#[inline(always)]
fn add_matmul(out: &mut [Lanes], a: &[f32], strides: [usize; 2], b: &[Lanes]) {
    let last = out.len() - 1;
    assert!(last * strides[0] + (b.len() - 1) * strides[1] < a.len());
    for (tile, out) in out.chunks_mut(TILE).enumerate() {
        let starts: [usize; TILE] = from_fn(|row| (tile * TILE + row).min(last) * strides[0]);
        let mut sums = [[0.0; LANES]; TILE];
        for (inner, b) in b.iter().enumerate() {
            for row in 0..TILE {
                // SAFETY: the largest index is the one asserted above.
                let factor = unsafe { *a.get_unchecked(starts[row] + inner * strides[1]) };
                sums[row] = lanes(|lane| factor.mul_add(b[lane], sums[row][lane]));
            }
        }
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = lanes(|lane| out[lane] + sum[lane]);
        }
    }
}

/// Resizes `buffer` to `count` vectors of zeros.
#[inline(always)]
fn zeroed(buffer: &mut Vec<Lanes>, count: usize) -> &mut [Lanes] {
    buffer.clear();
    buffer.resize(count, [0.0; LANES]);
    buffer
}

/// Buffers that one thread reuses for every block.
#[derive(Default)]
struct Scratch {
    channels: Vec<Lanes>,
    probs: Vec<Lanes>,
    scores: Vec<Lanes>,
    /// The gradients of the keys and of the values: sixteen channels of every key, then the next
    /// sixteen.
    sums: [Vec<Lanes>; 2],
}

impl Block {
    /// The offset, within a sample's rows, of this head of the query in `lane`.
    #[inline(always)]
    fn start(self, lane: usize) -> usize {
        (self.first + lane) * self.sizes.width() + self.head * self.sizes.head_dim
    }

    /// For each visible key, writes the dot products of the block's `rows` with that key's row of
    /// `other`.
    #[inline(always)]
    fn against_keys(
        self,
        [rows, other]: [&[f32]; 2],
        channels: &mut Vec<Lanes>,
        out: &mut Vec<Lanes>,
    ) {
        let head_dim = self.sizes.head_dim;
        let width = self.sizes.width();
        let channels = zeroed(channels, head_dim);
        for lane in 0..self.count {
            for (channel, &value) in channels.iter_mut().zip(&rows[self.start(lane)..]) {
                channel[lane] = value;
            }
        }
        add_matmul(
            zeroed(out, self.seen),
            &other[self.head * head_dim..],
            [width, 1],
            channels,
        );
    }

    /// For each query, writes the sum of the keys' rows of `other`, weighted by `weights`.
    #[inline(always)]
    fn over_keys(
        self,
        weights: &[Lanes],
        other: &[f32],
        channels: &mut Vec<Lanes>,
        out: &mut [f32],
    ) {
        let head_dim = self.sizes.head_dim;
        let width = self.sizes.width();
        let channels = zeroed(channels, head_dim);
        add_matmul(
            channels,
            &other[self.head * head_dim..],
            [1, width],
            weights,
        );
        for lane in 0..self.count {
            for (channel, value) in channels.iter().zip(&mut out[self.start(lane)..]) {
                *value = channel[lane];
            }
        }
    }

    /// For each key, adds to `sums` the sum of the block's `rows`, weighted by `weights`.
    #[inline(always)]
    fn over_queries(self, weights: &[Lanes], rows: &[f32], sums: &mut [Lanes]) {
        for (group, sums) in sums.chunks_mut(self.sizes.keys).enumerate() {
            let mut queries = [[0.0; LANES]; LANES];
            for (lane, query) in queries[..self.count].iter_mut().enumerate() {
                // Whatever is read past the head's end lands in lanes that are never written out.
                let row = &rows[self.start(lane) + group * LANES..];
                match row.first_chunk() {
                    Some(whole) => *query = *whole,
                    None => query[..row.len()].copy_from_slice(row),
                }
            }
            add_matmul(
                &mut sums[..self.seen],
                weights.as_flattened(),
                [LANES, 1],
                &queries[..self.count],
            );
        }
    }

    /// Turns the products of queries and keys into probabilities.
    #[inline(always)]
    fn softmax(self, scores: &mut [Lanes]) {
        let scale = self.sizes.scale();
        let mut largest = [f32::MIN; LANES];
        for (key, score) in scores.iter_mut().enumerate() {
            let masked_lanes = key.saturating_sub(self.first + self.sizes.lookahead) as u32;
            *score = lanes(|lane| {
                if (lane as u32) < masked_lanes {
                    f32::MIN
                } else {
                    score[lane] * scale
                }
            });
            largest = lanes(|lane| {
                if score[lane] > largest[lane] {
                    score[lane]
                } else {
                    largest[lane]
                }
            });
        }
        let mut total = [0.0; LANES];
        for score in scores.iter_mut() {
            *score = lanes(|lane| {
                let shifted = score[lane] - largest[lane];
                let power = exp(if shifted < NEGLIGIBLE {
                    NEGLIGIBLE
                } else {
                    shifted
                });
                if shifted < NEGLIGIBLE { 0.0 } else { power }
            });
            total = lanes(|lane| total[lane] + score[lane]);
        }
        let inverse = total.map(f32::recip);
        for score in scores {
            *score = lanes(|lane| score[lane] * inverse[lane]);
        }
    }

    /// The dropout factors of one key's probabilities. The mask is indexed as in the tensor form.
    #[inline(always)]
    fn factors(self, key: usize) -> Lanes {
        let AttentionShape {
            queries,
            keys,
            heads,
            mask,
            ..
        } = self.sizes;
        let Some(mask) = mask else {
            return [1.0; LANES];
        };
        let first =
            (((self.sample * heads + self.head) * queries + self.first) * keys + key) as u32;
        let scale = mask.scale();
        lanes(|lane| {
            let index = first.wrapping_add(lane as u32 * keys as u32);
            if kept(index, mask) { scale } else { 0.0 }
        })
    }
}

vectorised! {
    /// Writes the attention output of the block's queries.
    fn attend(block: Block, [q, k, v]: [&[f32]; 3], scratch: &mut Scratch, out: &mut [f32]) {
        let Scratch {
            channels, probs, ..
        } = scratch;
        block.against_keys([q, k], channels, probs);
        block.softmax(probs);
        if block.sizes.mask.is_some() {
            for (key, prob) in probs.iter_mut().enumerate() {
                let factors = block.factors(key);
                *prob = lanes(|lane| prob[lane] * factors[lane]);
            }
        }
        block.over_keys(probs, v, channels, out);
    }

    /// Writes the gradient of the block's queries, and accumulates the gradients of the keys and
    /// values.
    fn attend_backward(
        block: Block,
        [q, k, v, gradient]: [&[f32]; 4],
        scratch: &mut Scratch,
        out: &mut [f32],
    ) {
        let Scratch {
            channels,
            probs,
            scores,
            sums,
        } = scratch;
        block.against_keys([q, k], channels, probs);
        block.softmax(probs);
        block.against_keys([gradient, v], channels, scores);
        let scale = block.sizes.scale();
        let mut delta = [0.0; LANES];
        channels.clear();
        for (key, (score, prob)) in scores.iter_mut().zip(probs.iter()).enumerate() {
            let factors = block.factors(key);
            let dropped: Lanes = lanes(|lane| prob[lane] * factors[lane]);
            *score = lanes(|lane| score[lane] * dropped[lane]);
            delta = lanes(|lane| delta[lane] + score[lane]);
            channels.push(dropped);
        }
        block.over_queries(channels, gradient, &mut sums[1]);
        for (score, prob) in scores.iter_mut().zip(probs.iter()) {
            *score = lanes(|lane| (score[lane] - prob[lane] * delta[lane]) * scale);
        }
        block.over_queries(scores, q, &mut sums[0]);
        block.over_keys(scores, k, channels, out);
    }
}

/// One sample's gradients of the queries, the keys and the values.
fn backward(
    sizes: AttentionShape,
    sample: usize,
    inputs: [&[f32]; 4],
    scratch: &mut Scratch,
    [q, k, v]: [&mut [f32]; 3],
) {
    let AttentionShape { keys, head_dim, .. } = sizes;
    for head in 0..sizes.heads {
        for sums in &mut scratch.sums {
            zeroed(sums, head_dim.div_ceil(LANES) * keys);
        }
        for block in sizes.blocks(sample, head) {
            attend_backward(block, inputs, scratch, q);
        }
        for (out, sums) in [&mut *k, &mut *v].into_iter().zip(&scratch.sums) {
            for (key, row) in out.chunks_mut(sizes.width()).enumerate() {
                for (group, part) in row[head * head_dim..][..head_dim]
                    .chunks_mut(LANES)
                    .enumerate()
                {
                    part.copy_from_slice(&sums[group * keys + key][..part.len()]);
                }
            }
        }
    }
}

/// One sample's part of a matrix's values.
fn sample_slice(values: &[f32], sample: usize, samples: usize) -> &[f32] {
    let length = values.len() / samples;
    &values[sample * length..][..length]
}

/// Attention of `[q, k, v]`, with its backward pass.
pub fn attention(sizes: AttentionShape, samples: usize, parents: [Matrix; 3]) -> Matrix {
    let shapes = parents.each_ref().map(Matrix::dims);
    let inputs = parents.each_ref().map(HostSlice::new);
    let lengths = shapes.map(|[rows, width]| rows / samples * width);
    let mut output = vec![0.0; samples * lengths[0]];
    let outputs = output.par_chunks_mut(lengths[0]).enumerate();
    outputs.for_each_init(Scratch::default, |scratch, (sample, out)| {
        let inputs = inputs
            .each_ref()
            .map(|input| sample_slice(input, sample, samples));
        for block in (0..sizes.heads).flat_map(|head| sizes.blocks(sample, head)) {
            attend(block, inputs, scratch, out);
        }
    });
    with_backward(parents, matrix(output, shapes[0]), move |gradient| {
        let [q, k, v] = &inputs;
        let gradient = HostSlice::new(&gradient);
        let [mut grad_q, mut grad_k, mut grad_v] =
            lengths.map(|length| vec![0.0; samples * length]);
        let outputs = (
            grad_q.par_chunks_mut(lengths[0]),
            grad_k.par_chunks_mut(lengths[1]),
            grad_v.par_chunks_mut(lengths[2]),
        );
        outputs.into_par_iter().enumerate().for_each_init(
            Scratch::default,
            |scratch, (sample, outputs)| {
                let inputs = [q, k, v, &gradient].map(|input| sample_slice(input, sample, samples));
                backward(sizes, sample, inputs, scratch, outputs.into());
            },
        );
        [
            (grad_q, shapes[0]),
            (grad_k, shapes[1]),
            (grad_v, shapes[2]),
        ]
        .map(|(values, shape)| Some(matrix(values, shape)))
    })
}
