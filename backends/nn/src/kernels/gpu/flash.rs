//! Flash attention over sequences with shared prefixes: the score matrix is never stored.
//!
//! A cube handles one tile of rows for one query head. It streams the other rows through shared
//! memory in rounds, and fetches each round during the previous one. The backward pass is two
//! kernels, so that it needs no atomics and is deterministic.
//!
//! `rotated` holds the query and key heads after RoPE. The values are read from `qkv`.

use super::norm::{dot, lane_sum};
use super::tile::{
    HeadLayout, RowRange, Tiling, add_weighted, dots, fetch, own_column, own_row, wait_for_copies,
    warp_row, write_row,
};
use super::warp::{Pair, zeros};
use cubecl::prelude::*;

/// The length of one entry in the table of tiles: the fields of [`Tile`], in order.
pub const TILE_FIELDS: usize = 6;

/// Consecutive rows of one prefix or suffix.
#[derive(CubeType)]
struct Tile {
    /// The first row.
    row: usize,
    /// The number of rows.
    rows: usize,
    /// The first row's position in its sequence.
    position: usize,
    prefix_start: usize,
    prefix_end: usize,
    /// The rows in `row..readers_end` attend to this tile. They are called its readers.
    readers_end: usize,
}

#[cube]
impl Tile {
    /// This cube's tile.
    fn read(tiles: &[u32]) -> Tile {
        let at = CUBE_POS_Y as usize * TILE_FIELDS;
        Tile {
            row: tiles[at] as usize,
            rows: tiles[at + 1] as usize,
            position: tiles[at + 2] as usize,
            prefix_start: tiles[at + 3] as usize,
            prefix_end: tiles[at + 4] as usize,
            readers_end: tiles[at + 5] as usize,
        }
    }

    /// The tile's own rows.
    fn own(&self) -> RowRange {
        RowRange::consecutive(self.row, self.row + self.rows - 1)
    }

    /// The rows of the keys that the tile attends to, starting at the position `first`.
    fn keys(&self, first: usize) -> RowRange {
        RowRange {
            first: self.prefix_start + first,
            last: self.prefix_start + self.position + self.rows - 1,
            boundary: self.prefix_end,
            jump: self.row - self.position - self.prefix_start,
        }
    }

    /// Whether this warp has a query that sees the key at `position`.
    fn warp_sees(&self, position: usize) -> bool {
        warp_row() < self.rows && position < self.position + warp_row() + 16
    }

    /// Whether the causal mask keeps this thread's score `index`, in the round that starts at the
    /// position `first`.
    fn sees(&self, first: usize, index: usize) -> bool {
        first + own_column(index) <= self.position + own_row(index / 2 % 2)
    }
}

/// Where the heads of this cube lie in their matrices.
#[derive(CubeType)]
struct HeadLayouts {
    query: HeadLayout,
    key: HeadLayout,
    value: HeadLayout,
    output: HeadLayout,
}

/// Where the queries, keys, values and output of this cube's head lie in their rows.
#[cube]
fn head_layouts(#[comptime] tiling: Tiling) -> HeadLayouts {
    let head = CUBE_POS_X as usize;
    let shared = head / comptime![tiling.queries / tiling.keys];
    let rotated = comptime![(tiling.queries + tiling.keys) * tiling.vectors];
    HeadLayouts {
        query: HeadLayout {
            offset: head * tiling.vectors,
            stride: rotated.runtime(),
        },
        key: HeadLayout {
            offset: (tiling.queries + shared) * tiling.vectors,
            stride: rotated.runtime(),
        },
        value: HeadLayout {
            offset: rotated + shared * tiling.vectors,
            stride: comptime![rotated + tiling.keys * tiling.vectors].runtime(),
        },
        output: HeadLayout {
            offset: head * tiling.vectors,
            stride: comptime![tiling.queries * tiling.vectors].runtime(),
        },
    }
}

/// Allocates `rows` rows of one head in shared memory.
#[cube]
fn shared<E: Float, N: Size>(
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) -> Shared<[Vector<E, N>]> {
    Shared::new_aligned_slice(comptime![rows * tiling.pitch], 16usize)
}

#[cube(fast_math = FastMath::all())]
fn exp(x: f32) -> f32 {
    x.exp()
}

/// Shared memory for two rounds of each of the two matrices that a cube streams: keys and values,
/// or queries and output gradients.
#[derive(CubeType)]
struct DoubleBuffer<E: Float, N: Size> {
    first: Shared<[Vector<E, N>]>,
    second: Shared<[Vector<E, N>]>,
}

#[cube]
impl<E: Float, N: Size> DoubleBuffer<E, N> {
    fn new(#[comptime] tiling: Tiling) -> DoubleBuffer<E, N> {
        let rows = comptime![2 * tiling.inner];
        DoubleBuffer::<E, N> {
            first: shared::<E, N>(rows, tiling),
            second: shared::<E, N>(rows, tiling),
        }
    }

    /// Starts to copy one round of the keys and values that `tile` attends to.
    fn fetch_keys(
        &mut self,
        rotated: &[Vector<E, N>],
        qkv: &[Vector<E, N>],
        tile: &Tile,
        round: usize,
        #[comptime] tiling: Tiling,
    ) {
        let at = round % 2 * tiling.inner;
        let source = tile.keys(round * tiling.inner);
        let heads = head_layouts(tiling);
        fetch::<E, N>(
            rotated,
            &heads.key,
            &source,
            &mut self.first,
            at,
            tiling.inner,
            tiling,
        );
        fetch::<E, N>(
            qkv,
            &heads.value,
            &source,
            &mut self.second,
            at,
            tiling.inner,
            tiling,
        );
    }

    /// Starts to copy one round of the queries and output gradients of `tile`'s readers.
    fn fetch_readers(
        &mut self,
        rotated: &[Vector<E, N>],
        gradient: &[Vector<E, N>],
        tile: &Tile,
        round: usize,
        #[comptime] tiling: Tiling,
    ) {
        let at = round % 2 * tiling.inner;
        let heads = head_layouts(tiling);
        let source = RowRange::consecutive(tile.row + round * tiling.inner, tile.readers_end - 1);
        fetch::<E, N>(
            rotated,
            &heads.query,
            &source,
            &mut self.first,
            at,
            tiling.inner,
            tiling,
        );
        fetch::<E, N>(
            gradient,
            &heads.output,
            &source,
            &mut self.second,
            at,
            tiling.inner,
            tiling,
        );
    }
}

/// Starts to copy one head of the tile's own rows to shared memory.
#[cube]
fn own_tile<E: Float, N: Size>(
    matrix: &[Vector<E, N>],
    head: &HeadLayout,
    tile: &Tile,
    #[comptime] tiling: Tiling,
) -> Shared<[Vector<E, N>]> {
    let mut rows = shared::<E, N>(tiling.outer, tiling);
    fetch::<E, N>(
        matrix,
        head,
        &tile.own(),
        &mut rows,
        0,
        tiling.outer,
        tiling,
    );
    rows
}

/// The forward pass, with an online softmax. Writes `output` and `logsumexp`.
#[cube(launch_unchecked)]
pub fn attend<E: Float, N: Size>(
    rotated: &[Vector<E, N>],
    qkv: &[Vector<E, N>],
    tiles: &[u32],
    output: &mut [Vector<E, Pair>],
    logsumexp: &mut [f32],
    scale: f32,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let tile = Tile::read(tiles);
    let queries = own_tile::<E, N>(rotated, &head_layouts(tiling).query, &tile, tiling);
    let mut stream = DoubleBuffer::<E, N>::new(tiling);
    stream.fetch_keys(rotated, qkv, &tile, 0, tiling);

    let mut accumulator = zeros(comptime![4 * tiling.blocks]);
    let mut row_sum = zeros(2usize);
    let mut row_max = zeros(2usize);
    row_max[0] = -1.0e30f32;
    row_max[1] = -1.0e30f32;
    let rounds = (tile.position + tile.rows).div_ceil(tiling.inner);
    for round in 0..rounds {
        wait_for_copies(tiling);
        if round + 1 < rounds {
            stream.fetch_keys(rotated, qkv, &tile, round + 1, tiling);
        }
        let first = round * tiling.inner;
        let at = round % 2 * tiling.inner;
        if tile.warp_sees(first) {
            let mut scores = dots::<E, N>(&queries, &stream.first, at, tiling);
            #[unroll]
            for half in 0..2usize {
                let mut new_max = row_max[half];
                #[unroll]
                for j in 0..comptime![tiling.inner / 4] {
                    let i = comptime![j / 2 * 4 + 2 * half + j % 2];
                    scores[i] = select(tile.sees(first, i), scores[i] * scale, -1.0e30f32);
                    new_max = new_max.max(scores[i]);
                }
                new_max = new_max.max(plane_shuffle_xor(new_max, 1));
                new_max = new_max.max(plane_shuffle_xor(new_max, 2));
                let rescale = exp(row_max[half] - new_max);
                row_max[half] = new_max;
                row_sum[half] *= rescale;
                #[unroll]
                for j in 0..comptime![tiling.inner / 4] {
                    let i = comptime![j / 2 * 4 + 2 * half + j % 2];
                    scores[i] = exp(scores[i] - new_max);
                    row_sum[half] += scores[i];
                }
                #[unroll]
                for j in 0..comptime![2 * tiling.blocks] {
                    accumulator[comptime![j / 2 * 4 + 2 * half + j % 2]] *= rescale;
                }
            }
            add_weighted::<E, N>(&scores, &stream.second, at, &mut accumulator, tiling);
        }
    }

    let head = CUBE_POS_X as usize;
    #[unroll]
    for half in 0..2usize {
        let total = lane_sum(row_sum[half], 4usize);
        let row = tile.row + own_row(half);
        if own_row(half) < tile.rows {
            write_row::<E>(
                &accumulator,
                1.0f32 / total,
                output,
                row * tiling.queries + head,
                half,
                tiling,
            );
            logsumexp[head * (logsumexp.len() / tiling.queries) + row] = row_max[half] + total.ln();
        }
    }
}

/// The first backward kernel. A row of `out` has three thirds, for q, k and v, and this writes the
/// first. It also writes each row's dot product of `output` and `gradient` to `deltas`, for
/// [`key_gradients`].
#[cube(launch_unchecked)]
pub fn query_gradients<E: Float, N: Size>(
    rotated: &[Vector<E, N>],
    qkv: &[Vector<E, N>],
    tiles: &[u32],
    output: &[Vector<E, N>],
    saved_logsumexp: &[f32],
    gradient: &[Vector<E, N>],
    scale: f32,
    deltas: &mut [f32],
    out: &mut [Vector<E, Pair>],
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let tile = Tile::read(tiles);
    let heads = head_layouts(tiling);
    let head = CUBE_POS_X as usize;
    let queries = own_tile::<E, N>(rotated, &heads.query, &tile, tiling);
    let grad_output = own_tile::<E, N>(gradient, &heads.output, &tile, tiling);
    let mut stream = DoubleBuffer::<E, N>::new(tiling);
    stream.fetch_keys(rotated, qkv, &tile, 0, tiling);

    let mut logsumexp = zeros(2usize);
    let mut row_deltas = zeros(2usize);
    #[unroll]
    for half in 0..2usize {
        let row = tile.row + own_row(half).min(tile.rows - 1);
        let mut total = 0.0f32;
        #[unroll(tiling.tensor_cores)]
        for step in 0..comptime![tiling.vectors.div_ceil(4)] {
            let column = 4 * step + UNIT_POS as usize % 4;
            if column < tiling.vectors {
                let at = row * heads.output.stride + heads.output.offset + column;
                total += dot::<N>(
                    Vector::cast_from(output[at]),
                    Vector::cast_from(gradient[at]),
                );
            }
        }
        row_deltas[half] = lane_sum(total, 4usize);
        let at = head * (deltas.len() / tiling.queries) + row;
        logsumexp[half] = saved_logsumexp[at];
        deltas[at] = row_deltas[half];
    }

    let mut sum = zeros(comptime![4 * tiling.blocks]);
    let rounds = (tile.position + tile.rows).div_ceil(tiling.inner);
    for round in 0..rounds {
        wait_for_copies(tiling);
        if round + 1 < rounds {
            stream.fetch_keys(rotated, qkv, &tile, round + 1, tiling);
        }
        let first = round * tiling.inner;
        let at = round % 2 * tiling.inner;
        if tile.warp_sees(first) {
            let scores = dots::<E, N>(&queries, &stream.first, at, tiling);
            let mut grad_scores = dots::<E, N>(&grad_output, &stream.second, at, tiling);
            #[unroll]
            for i in 0..comptime![tiling.inner / 2] {
                let half = comptime![i / 2 % 2];
                let prob = exp(scores[i] * scale - logsumexp[half]);
                grad_scores[i] = select(
                    tile.sees(first, i),
                    prob * (grad_scores[i] - row_deltas[half]),
                    0.0f32,
                );
            }
            add_weighted::<E, N>(&grad_scores, &stream.first, at, &mut sum, tiling);
        }
    }

    #[unroll]
    for half in 0..2usize {
        if own_row(half) < tile.rows {
            let at = (tile.row + own_row(half)) * 3 * tiling.queries + head;
            write_row::<E>(&sum, scale, out, at, half, tiling);
        }
    }
}

/// The second backward kernel. Writes each query head's contribution to the gradients of its keys
/// and values, to the other two thirds of `out`. A prefix has thousands of readers, so one cube for
/// all query heads of a key would finish long after the others.
#[cube(launch_unchecked)]
pub fn key_gradients<E: Float, N: Size>(
    rotated: &[Vector<E, N>],
    qkv: &[Vector<E, N>],
    tiles: &[u32],
    saved_logsumexp: &[f32],
    gradient: &[Vector<E, N>],
    scale: f32,
    deltas: &[f32],
    out: &mut [Vector<E, Pair>],
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let tile = Tile::read(tiles);
    let heads = head_layouts(tiling);
    let head = CUBE_POS_X as usize;
    let keys = own_tile::<E, N>(rotated, &heads.key, &tile, tiling);
    let values = own_tile::<E, N>(qkv, &heads.value, &tile, tiling);
    let mut stream = DoubleBuffer::<E, N>::new(tiling);
    stream.fetch_readers(rotated, gradient, &tile, 0, tiling);

    let mut key_sum = zeros(comptime![4 * tiling.blocks]);
    let mut value_sum = zeros(comptime![4 * tiling.blocks]);
    let readers = tile.readers_end - tile.row;
    let first_reader = head * (deltas.len() / tiling.queries) + tile.row;
    let rounds = readers.div_ceil(tiling.inner);
    for round in 0..rounds {
        wait_for_copies(tiling);
        if round + 1 < rounds {
            stream.fetch_readers(rotated, gradient, &tile, round + 1, tiling);
        }
        let first = round * tiling.inner;
        let at = round % 2 * tiling.inner;
        if warp_row() < tile.rows && warp_row() < first + tiling.inner {
            // These reads come before the matmuls, which then hide their latency.
            let mut logsumexp = Array::<f32>::new(comptime![tiling.inner / 4]);
            let mut reader_deltas = Array::<f32>::new(comptime![tiling.inner / 4]);
            #[unroll]
            for j in 0..comptime![tiling.inner / 4] {
                let reader =
                    first_reader + (first + own_column(j / 2 * 4 + j % 2)).min(readers - 1);
                logsumexp[j] = saved_logsumexp[reader];
                reader_deltas[j] = deltas[reader];
            }
            let mut probs = dots::<E, N>(&keys, &stream.first, at, tiling);
            let mut grad_scores = dots::<E, N>(&values, &stream.second, at, tiling);
            #[unroll]
            for i in 0..comptime![tiling.inner / 2] {
                let reader = first + own_column(i);
                let j = comptime![i / 4 * 2 + i % 2];
                let seen = reader >= own_row(i / 2 % 2) && reader < readers;
                probs[i] = select(seen, exp(probs[i] * scale - logsumexp[j]), 0.0f32);
                grad_scores[i] = probs[i] * (grad_scores[i] - reader_deltas[j]);
            }
            add_weighted::<E, N>(&probs, &stream.second, at, &mut value_sum, tiling);
            add_weighted::<E, N>(&grad_scores, &stream.first, at, &mut key_sum, tiling);
        }
    }

    #[unroll]
    for half in 0..2usize {
        if own_row(half) < tile.rows {
            let at = ((tile.row + own_row(half)) * 3 + 1) * tiling.queries + head;
            write_row::<E>(&key_sum, scale, out, at, half, tiling);
            write_row::<E>(&value_sum, 1.0f32, out, at + tiling.queries, half, tiling);
        }
    }
}
