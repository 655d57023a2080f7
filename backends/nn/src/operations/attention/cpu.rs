//! Attention on slices. Heads can be as narrow as four channels, so the vectors run across sixteen
//! queries instead. The probabilities are never stored: the backward pass works them out again.

use crate::custom::with_gradient;
use crate::kernels::cpu::host::{Values, matrix};
use crate::kernels::cpu::kept;
use crate::kernels::cpu::math::{exp, vectorised};
use crate::kernels::{Mask, Matrix};
use rayon::prelude::*;
use std::array::from_fn;

const LANES: usize = 16;
/// The rows of a product that are summed side by side.
const TILE: usize = 8;
/// A score this far below the largest counts as 0. Products of what is smaller would be subnormal
/// numbers, which are slow.
const NEGLIGIBLE: f32 = -50.0;

type Lanes = [f32; LANES];

/// The sizes of one sample's attention.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    /// The channels of one head.
    pub own: usize,
    /// Query i sees the keys up to i plus this.
    pub ahead: usize,
    pub mask: Option<Mask>,
}

/// Up to sixteen queries of one head.
#[derive(Clone, Copy)]
struct Block {
    sizes: Sizes,
    sample: usize,
    head: usize,
    first: usize,
    count: usize,
    /// The keys that its last query sees.
    seen: usize,
}

impl Sizes {
    fn width(self) -> usize {
        self.heads * self.own
    }

    pub fn scale(self) -> f32 {
        (self.own as f32).sqrt().recip()
    }

    fn blocks(self, sample: usize, head: usize) -> impl Iterator<Item = Block> {
        (0..self.queries).step_by(LANES).map(move |first| {
            let count = LANES.min(self.queries - first);
            Block {
                sizes: self,
                sample,
                head,
                first,
                count,
                seen: self.keys.min(first + count + self.ahead),
            }
        })
    }
}

/// One vector. The compiler would otherwise vectorise the loop around it instead, with gathers,
/// which is ten times slower.
#[inline(always)]
fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    // SAFETY: it is no instruction.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
    let mut vector = [0.0; LANES];
    for (lane, element) in vector.iter_mut().enumerate() {
        *element = value(lane);
    }
    vector
}

/// Adds `a[row · strides[0] + inner · strides[1]] · b[inner]` to each row of `out`.
#[inline(always)]
fn add_product(out: &mut [Lanes], a: &[f32], strides: [usize; 2], b: &[Lanes]) {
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

/// `count` vectors of zeros.
#[inline(always)]
fn zeroed(buffer: &mut Vec<Lanes>, count: usize) -> &mut [Lanes] {
    buffer.clear();
    buffer.resize(count, [0.0; LANES]);
    buffer
}

/// Buffers that one thread uses again and again.
#[derive(Default)]
struct Scratch {
    channels: Vec<Lanes>,
    shares: Vec<Lanes>,
    scores: Vec<Lanes>,
    /// The gradients of the keys and of the values: sixteen channels of every key, then the next.
    sums: [Vec<Lanes>; 2],
}

impl Block {
    /// Where the head of one of its queries starts in a sample's rows.
    #[inline(always)]
    fn start(self, lane: usize) -> usize {
        (self.first + lane) * self.sizes.width() + self.head * self.sizes.own
    }

    /// For each key that it sees, the products of its queries' rows with the key's row of `other`.
    #[inline(always)]
    fn against_keys(
        self,
        [rows, other]: [&[f32]; 2],
        channels: &mut Vec<Lanes>,
        out: &mut Vec<Lanes>,
    ) {
        let (own, width) = (self.sizes.own, self.sizes.width());
        let channels = zeroed(channels, own);
        for lane in 0..self.count {
            for (channel, &value) in channels.iter_mut().zip(&rows[self.start(lane)..]) {
                channel[lane] = value;
            }
        }
        add_product(
            zeroed(out, self.seen),
            &other[self.head * own..],
            [width, 1],
            channels,
        );
    }

    /// Writes each query's sum of the keys' rows of `other` by its `weights`.
    #[inline(always)]
    fn over_keys(
        self,
        weights: &[Lanes],
        other: &[f32],
        channels: &mut Vec<Lanes>,
        out: &mut [f32],
    ) {
        let (own, width) = (self.sizes.own, self.sizes.width());
        let channels = zeroed(channels, own);
        add_product(channels, &other[self.head * own..], [1, width], weights);
        for lane in 0..self.count {
            for (channel, value) in channels.iter().zip(&mut out[self.start(lane)..]) {
                *value = channel[lane];
            }
        }
    }

    /// Adds to each key the sum of the queries' `rows` by its `weights`.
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
            add_product(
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
        let (scale, mut largest) = (self.sizes.scale(), [f32::MIN; LANES]);
        for (key, score) in scores.iter_mut().enumerate() {
            let blind = key.saturating_sub(self.first + self.sizes.ahead) as u32;
            *score = lanes(|lane| {
                if (lane as u32) < blind {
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
                let below = score[lane] - largest[lane];
                let power = exp(if below < NEGLIGIBLE {
                    NEGLIGIBLE
                } else {
                    below
                });
                if below < NEGLIGIBLE { 0.0 } else { power }
            });
            total = lanes(|lane| total[lane] + score[lane]);
        }
        let inverse = total.map(f32::recip);
        for score in scores {
            *score = lanes(|lane| score[lane] * inverse[lane]);
        }
    }

    /// What dropout multiplies the probabilities of a key by. The mask is that of the plain form.
    #[inline(always)]
    fn factors(self, key: usize) -> Lanes {
        let Sizes {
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
    fn attend(block: Block, [q, k, v]: [&[f32]; 3], scratch: &mut Scratch, out: &mut [f32]) {
        let Scratch { channels, shares, .. } = scratch;
        block.against_keys([q, k], channels, shares);
        block.softmax(shares);
        if block.sizes.mask.is_some() {
            for (key, share) in shares.iter_mut().enumerate() {
                let factors = block.factors(key);
                *share = lanes(|lane| share[lane] * factors[lane]);
            }
        }
        block.over_keys(shares, v, channels, out);
    }

    /// Writes the gradient of the block's queries, and adds to the sums of the keys and values.
    fn attend_backward(block: Block, [q, k, v, gradient]: [&[f32]; 4], scratch: &mut Scratch, out: &mut [f32]) {
        let Scratch { channels, shares, scores, sums } = scratch;
        block.against_keys([q, k], channels, shares);
        block.softmax(shares);
        block.against_keys([gradient, v], channels, scores);
        let (scale, mut along) = (block.sizes.scale(), [0.0; LANES]);
        channels.clear();
        for (key, (score, share)) in scores.iter_mut().zip(shares.iter()).enumerate() {
            let factors = block.factors(key);
            let dropped: Lanes = lanes(|lane| share[lane] * factors[lane]);
            *score = lanes(|lane| score[lane] * dropped[lane]);
            along = lanes(|lane| along[lane] + score[lane]);
            channels.push(dropped);
        }
        block.over_queries(channels, gradient, &mut sums[1]);
        for (score, share) in scores.iter_mut().zip(shares.iter()) {
            *score = lanes(|lane| (score[lane] - share[lane] * along[lane]) * scale);
        }
        block.over_queries(scores, q, &mut sums[0]);
        block.over_keys(scores, k, channels, out);
    }
}

/// One sample's gradients of the queries, the keys and the values.
fn backward(
    sizes: Sizes,
    sample: usize,
    inputs: [&[f32]; 4],
    scratch: &mut Scratch,
    [q, k, v]: [&mut [f32]; 3],
) {
    let Sizes { keys, own, .. } = sizes;
    for head in 0..sizes.heads {
        for sums in &mut scratch.sums {
            zeroed(sums, own.div_ceil(LANES) * keys);
        }
        for block in sizes.blocks(sample, head) {
            attend_backward(block, inputs, scratch, q);
        }
        for (out, sums) in [&mut *k, &mut *v].into_iter().zip(&scratch.sums) {
            for (key, row) in out.chunks_mut(sizes.width()).enumerate() {
                for (group, part) in row[head * own..][..own].chunks_mut(LANES).enumerate() {
                    part.copy_from_slice(&sums[group * keys + key][..part.len()]);
                }
            }
        }
    }
}

fn of_sample(values: &[f32], sample: usize, samples: usize) -> &[f32] {
    let length = values.len() / samples;
    &values[sample * length..][..length]
}

pub fn attention(sizes: Sizes, samples: usize, parents: [Matrix; 3]) -> Matrix {
    let shapes = parents.each_ref().map(Matrix::dims);
    let inputs = parents.each_ref().map(Values::of);
    let lengths = shapes.map(|[rows, width]| rows / samples * width);
    let mut output = vec![0.0; samples * lengths[0]];
    let outputs = output.par_chunks_mut(lengths[0]).enumerate();
    outputs.for_each_init(Scratch::default, |scratch, (sample, out)| {
        let inputs = inputs
            .each_ref()
            .map(|input| of_sample(input, sample, samples));
        for block in (0..sizes.heads).flat_map(|head| sizes.blocks(sample, head)) {
            attend(block, inputs, scratch, out);
        }
    });
    with_gradient(parents, matrix(output, shapes[0]), move |gradient| {
        let ([q, k, v], gradient) = (&inputs, Values::of(&gradient));
        let [mut for_q, mut for_k, mut for_v] = lengths.map(|length| vec![0.0; samples * length]);
        let outputs = (
            for_q.par_chunks_mut(lengths[0]),
            for_k.par_chunks_mut(lengths[1]),
            for_v.par_chunks_mut(lengths[2]),
        );
        outputs.into_par_iter().enumerate().for_each_init(
            Scratch::default,
            |scratch, (sample, outputs)| {
                let inputs = [q, k, v, &gradient].map(|input| of_sample(input, sample, samples));
                backward(sizes, sample, inputs, scratch, outputs.into());
            },
        );
        [(for_q, shapes[0]), (for_k, shapes[1]), (for_v, shapes[2])]
            .map(|(values, shape)| Some(matrix(values, shape)))
    })
}
