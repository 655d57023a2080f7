//! Prefix attention without a score matrix in memory. A cube owns a tile of rows of one query
//! head and streams the other side through shared memory, fetching each round during the one
//! before. The backward pass is two kernels, so that it needs no atomics and repeats exactly.
//!
//! `rotated` has the query and key heads after their rotation; the values are read from `qkv`.

use super::norm::{dot, lane_sum};
use super::tile::{
    Head, Source, Tiling, add_weighted, arrive, dots, fetch, own_column, own_row, warp_row,
    write_row,
};
use super::warp::{Pair, zeros};
use cubecl::prelude::*;

/// The numbers that describe a tile in the table of tiles.
pub const TILE_FIELDS: usize = 6;

/// Consecutive rows of one segment.
#[derive(CubeType)]
struct Tile {
    row: usize,
    rows: usize,
    position: usize,
    prefix_start: usize,
    prefix_end: usize,
    /// The rows from `row` up to this one are those that attend to the tile.
    readers_end: usize,
}

#[cube]
impl Tile {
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

    fn own(&self) -> Source {
        Source::consecutive(self.row, self.row + self.rows - 1)
    }

    /// The keys that the tile sees, from the position `first`.
    fn keys(&self, first: usize) -> Source {
        Source {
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

    /// Whether the result with this index, in the round from the position `first`, is unmasked.
    fn sees(&self, first: usize, index: usize) -> bool {
        first + own_column(index) <= self.position + own_row(index / 2 % 2)
    }
}

/// Where the cube's heads are.
#[derive(CubeType)]
struct Places {
    query: Head,
    key: Head,
    value: Head,
    output: Head,
}

#[cube]
fn places(#[comptime] tiling: Tiling) -> Places {
    let head = CUBE_POS_X as usize;
    let shared = head / comptime![tiling.queries / tiling.keys];
    let rotated = comptime![(tiling.queries + tiling.keys) * tiling.vectors];
    Places {
        query: Head {
            offset: head * tiling.vectors,
            stride: rotated.runtime(),
        },
        key: Head {
            offset: (tiling.queries + shared) * tiling.vectors,
            stride: rotated.runtime(),
        },
        value: Head {
            offset: rotated + shared * tiling.vectors,
            stride: comptime![rotated + tiling.keys * tiling.vectors].runtime(),
        },
        output: Head {
            offset: head * tiling.vectors,
            stride: comptime![tiling.queries * tiling.vectors].runtime(),
        },
    }
}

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

/// The two matrices that a cube streams, with room for two rounds of each.
#[derive(CubeType)]
struct Stream<E: Float, N: Size> {
    first: Shared<[Vector<E, N>]>,
    second: Shared<[Vector<E, N>]>,
}

#[cube]
impl<E: Float, N: Size> Stream<E, N> {
    fn new(#[comptime] tiling: Tiling) -> Stream<E, N> {
        let rows = comptime![2 * tiling.inner];
        Stream::<E, N> {
            first: shared::<E, N>(rows, tiling),
            second: shared::<E, N>(rows, tiling),
        }
    }

    fn fetch_keys(
        &mut self,
        rotated: &[Vector<E, N>],
        qkv: &[Vector<E, N>],
        tile: &Tile,
        round: usize,
        #[comptime] tiling: Tiling,
    ) {
        let (at, source, heads) = (
            round % 2 * tiling.inner,
            tile.keys(round * tiling.inner),
            places(tiling),
        );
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

    fn fetch_readers(
        &mut self,
        rotated: &[Vector<E, N>],
        gradient: &[Vector<E, N>],
        tile: &Tile,
        round: usize,
        #[comptime] tiling: Tiling,
    ) {
        let (at, heads) = (round % 2 * tiling.inner, places(tiling));
        let source = Source::consecutive(tile.row + round * tiling.inner, tile.readers_end - 1);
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

/// Starts to copy the tile's own rows of one head.
#[cube]
fn own_tile<E: Float, N: Size>(
    matrix: &[Vector<E, N>],
    head: &Head,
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

#[cube(launch_unchecked)]
pub fn attend<E: Float, N: Size>(
    rotated: &[Vector<E, N>],
    qkv: &[Vector<E, N>],
    tiles: &[u32],
    output: &mut [Vector<E, Pair>],
    log_sums: &mut [f32],
    scale: f32,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let tile = Tile::read(tiles);
    let queries = own_tile::<E, N>(rotated, &places(tiling).query, &tile, tiling);
    let mut stream = Stream::<E, N>::new(tiling);
    stream.fetch_keys(rotated, qkv, &tile, 0, tiling);

    let mut mixed = zeros(comptime![4 * tiling.blocks]);
    let mut totals = zeros(2usize);
    let mut tops = zeros(2usize);
    tops[0] = -1.0e30f32;
    tops[1] = -1.0e30f32;
    let rounds = (tile.position + tile.rows).div_ceil(tiling.inner);
    for round in 0..rounds {
        arrive(tiling);
        if round + 1 < rounds {
            stream.fetch_keys(rotated, qkv, &tile, round + 1, tiling);
        }
        let (first, at) = (round * tiling.inner, round % 2 * tiling.inner);
        if tile.warp_sees(first) {
            let mut scores = dots::<E, N>(&queries, &stream.first, at, tiling);
            #[unroll]
            for half in 0..2usize {
                let mut top = tops[half];
                #[unroll]
                for j in 0..comptime![tiling.inner / 4] {
                    let i = comptime![j / 2 * 4 + 2 * half + j % 2];
                    scores[i] = select(tile.sees(first, i), scores[i] * scale, -1.0e30f32);
                    top = top.max(scores[i]);
                }
                top = top.max(plane_shuffle_xor(top, 1));
                top = top.max(plane_shuffle_xor(top, 2));
                let shrink = exp(tops[half] - top);
                tops[half] = top;
                totals[half] *= shrink;
                #[unroll]
                for j in 0..comptime![tiling.inner / 4] {
                    let i = comptime![j / 2 * 4 + 2 * half + j % 2];
                    scores[i] = exp(scores[i] - top);
                    totals[half] += scores[i];
                }
                #[unroll]
                for j in 0..comptime![2 * tiling.blocks] {
                    mixed[comptime![j / 2 * 4 + 2 * half + j % 2]] *= shrink;
                }
            }
            add_weighted::<E, N>(&scores, &stream.second, at, &mut mixed, tiling);
        }
    }

    let head = CUBE_POS_X as usize;
    #[unroll]
    for half in 0..2usize {
        let total = lane_sum(totals[half], 4usize);
        let row = tile.row + own_row(half);
        if own_row(half) < tile.rows {
            write_row::<E>(
                &mixed,
                1.0f32 / total,
                output,
                row * tiling.queries + head,
                half,
                tiling,
            );
            log_sums[head * (log_sums.len() / tiling.queries) + row] = tops[half] + total.ln();
        }
    }
}

/// Writes the queries' third of `out`, and each row's dot product of `output` and `gradient` to
/// `means`, for [`key_gradients`].
#[cube(launch_unchecked)]
pub fn query_gradients<E: Float, N: Size>(
    rotated: &[Vector<E, N>],
    qkv: &[Vector<E, N>],
    tiles: &[u32],
    output: &[Vector<E, N>],
    saved_log_sums: &[f32],
    gradient: &[Vector<E, N>],
    scale: f32,
    means: &mut [f32],
    out: &mut [Vector<E, Pair>],
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let (tile, heads, head) = (Tile::read(tiles), places(tiling), CUBE_POS_X as usize);
    let queries = own_tile::<E, N>(rotated, &heads.query, &tile, tiling);
    let above = own_tile::<E, N>(gradient, &heads.output, &tile, tiling);
    let mut stream = Stream::<E, N>::new(tiling);
    stream.fetch_keys(rotated, qkv, &tile, 0, tiling);

    let mut log_sums = zeros(2usize);
    let mut row_means = zeros(2usize);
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
        row_means[half] = lane_sum(total, 4usize);
        let at = head * (means.len() / tiling.queries) + row;
        log_sums[half] = saved_log_sums[at];
        means[at] = row_means[half];
    }

    let mut sum = zeros(comptime![4 * tiling.blocks]);
    let rounds = (tile.position + tile.rows).div_ceil(tiling.inner);
    for round in 0..rounds {
        arrive(tiling);
        if round + 1 < rounds {
            stream.fetch_keys(rotated, qkv, &tile, round + 1, tiling);
        }
        let (first, at) = (round * tiling.inner, round % 2 * tiling.inner);
        if tile.warp_sees(first) {
            let scores = dots::<E, N>(&queries, &stream.first, at, tiling);
            let mut slopes = dots::<E, N>(&above, &stream.second, at, tiling);
            #[unroll]
            for i in 0..comptime![tiling.inner / 2] {
                let half = comptime![i / 2 % 2];
                let share = exp(scores[i] * scale - log_sums[half]);
                slopes[i] = select(
                    tile.sees(first, i),
                    share * (slopes[i] - row_means[half]),
                    0.0f32,
                );
            }
            add_weighted::<E, N>(&slopes, &stream.first, at, &mut sum, tiling);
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

/// Writes what each query head adds to the gradients of its keys and values: the other two thirds
/// of `out`. A prefix has thousands of readers, so one cube for all heads of a key would be last.
#[cube(launch_unchecked)]
pub fn key_gradients<E: Float, N: Size>(
    rotated: &[Vector<E, N>],
    qkv: &[Vector<E, N>],
    tiles: &[u32],
    saved_log_sums: &[f32],
    gradient: &[Vector<E, N>],
    scale: f32,
    means: &[f32],
    out: &mut [Vector<E, Pair>],
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let (tile, heads, head) = (Tile::read(tiles), places(tiling), CUBE_POS_X as usize);
    let keys = own_tile::<E, N>(rotated, &heads.key, &tile, tiling);
    let values = own_tile::<E, N>(qkv, &heads.value, &tile, tiling);
    let mut stream = Stream::<E, N>::new(tiling);
    stream.fetch_readers(rotated, gradient, &tile, 0, tiling);

    let mut key_sum = zeros(comptime![4 * tiling.blocks]);
    let mut value_sum = zeros(comptime![4 * tiling.blocks]);
    let readers = tile.readers_end - tile.row;
    let statistics = head * (means.len() / tiling.queries) + tile.row;
    let rounds = readers.div_ceil(tiling.inner);
    for round in 0..rounds {
        arrive(tiling);
        if round + 1 < rounds {
            stream.fetch_readers(rotated, gradient, &tile, round + 1, tiling);
        }
        let (first, at) = (round * tiling.inner, round % 2 * tiling.inner);
        if warp_row() < tile.rows && warp_row() < first + tiling.inner {
            // Read before the products, which then hide the wait.
            let mut log_sums = Array::<f32>::new(comptime![tiling.inner / 4]);
            let mut reader_means = Array::<f32>::new(comptime![tiling.inner / 4]);
            #[unroll]
            for j in 0..comptime![tiling.inner / 4] {
                let reader = statistics + (first + own_column(j / 2 * 4 + j % 2)).min(readers - 1);
                log_sums[j] = saved_log_sums[reader];
                reader_means[j] = means[reader];
            }
            let mut shares = dots::<E, N>(&keys, &stream.first, at, tiling);
            let mut slopes = dots::<E, N>(&values, &stream.second, at, tiling);
            #[unroll]
            for i in 0..comptime![tiling.inner / 2] {
                let (reader, j) = (first + own_column(i), comptime![i / 4 * 2 + i % 2]);
                let seen = reader >= own_row(i / 2 % 2) && reader < readers;
                shares[i] = select(seen, exp(shares[i] * scale - log_sums[j]), 0.0f32);
                slopes[i] = shares[i] * (slopes[i] - reader_means[j]);
            }
            add_weighted::<E, N>(&shares, &stream.second, at, &mut value_sum, tiling);
            add_weighted::<E, N>(&slopes, &stream.first, at, &mut key_sum, tiling);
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
