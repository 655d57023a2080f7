//! Launches the attention kernels for one packing of rows.

use super::flash::{self, TILE_FIELDS};
use super::norm::{self, Rotary, Spread};
use super::tile::Tiling;
use super::{Gpu, Words, argument, element, vector_size};
use crate::kernels::{Attended, Attention, Group, Heads, Kernels, Matrix, RmsNorm};
use burn::tensor::DType;
use cubecl::prelude::*;
use std::cmp::Reverse;

pub struct Packed {
    gpu: Gpu,
    heads: Heads,
    tiling: Tiling,
    tiles: Words,
    positions: Words,
    rotations: Matrix,
}

fn tiling(heads: Heads, tensor_cores: bool) -> Tiling {
    // Either fits the 99 KB of shared memory that an RTX 4090 gives a cube, at a width of 128.
    let (vector, outer, inner) = if tensor_cores {
        (8, 64, 32)
    } else {
        (1, 32, 16)
    };
    let Heads {
        queries,
        keys,
        width,
    } = heads;
    let vectors = width / vector;
    Tiling {
        queries,
        keys,
        width,
        vectors,
        pitch: vectors + 1,
        blocks: width.div_ceil(8),
        outer,
        inner,
        tensor_cores,
    }
}

/// The fields of every tile. Those with the most readers come first, so they do not end last.
fn tiles(groups: &[Group], size: usize) -> Vec<u32> {
    let mut tiles: Vec<[usize; TILE_FIELDS]> = Vec::new();
    for group in groups {
        let prefix_end = group.start + group.prefix;
        for (rows, position) in group.segments() {
            let readers_end = if rows.start < prefix_end {
                group.end()
            } else {
                rows.end
            };
            tiles.extend(rows.clone().step_by(size).map(|row| {
                [
                    row,
                    size.min(rows.end - row),
                    position + row - rows.start,
                    group.start,
                    prefix_end,
                    readers_end,
                ]
            }));
        }
    }
    // Tiles of one sequence stay together otherwise, and find each other's rows in the cache.
    tiles.sort_by_key(|[row, .., prefix_end, readers_end]| {
        Reverse(if row < prefix_end {
            readers_end - row
        } else {
            0
        })
    });
    tiles
        .as_flattened()
        .iter()
        .map(|&field| field as u32)
        .collect()
}

impl Packed {
    pub fn new(gpu: &Gpu, heads: Heads, groups: &[Group], rotations: &Matrix) -> Self {
        let tiling = tiling(heads, gpu.tensor_cores && heads.width.is_multiple_of(16));
        let segments = groups.iter().flat_map(|group| group.segments());
        let positions =
            segments.flat_map(|(rows, first)| first as u32..(first + rows.len()) as u32);
        Self {
            gpu: gpu.clone(),
            heads,
            tiling,
            tiles: gpu.upload(tiles(groups, tiling.outer)),
            positions: gpu.upload(positions.collect()),
            rotations: rotations.clone(),
        }
    }

    fn grid(&self) -> (CubeCount, CubeDim, usize) {
        let count = CubeCount::Static(
            self.heads.queries as u32,
            (self.tiles.length / TILE_FIELDS) as u32,
            1,
        );
        (
            count,
            CubeDim::new_1d(2 * self.tiling.outer as u32),
            self.tiling.width / self.tiling.vectors,
        )
    }

    /// The vector size and shape of the rotation kernels, and the norm's scale and ε. A model
    /// without the norm gets a stand-in that is never read.
    fn rotary(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> (usize, Rotary, BufferArg, f32) {
        let Heads {
            queries,
            keys,
            width,
        } = self.heads;
        let vector = vector_size(width / 2, qkv.dtype());
        let half = Spread::new(width / 2 / vector, self.gpu.plane());
        let (scale, epsilon) = norm.map_or((qkv, 0.0), |norm| (&norm.scale, norm.epsilon));
        (
            vector,
            Rotary {
                queries,
                keys,
                half,
                normed: norm.is_some(),
            },
            argument(scale),
            epsilon,
        )
    }

    fn rotate(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> Matrix {
        let (rows, heads) = (qkv.dims()[0], self.heads.queries + self.heads.keys);
        let out = self
            .gpu
            .empty([rows, heads * self.heads.width], qkv.dtype());
        let (vector, shape, scale, epsilon) = self.rotary(qkv, norm);
        let (count, dim) = self.gpu.grid(rows * heads * shape.half.lanes);
        // SAFETY: the kernel keeps to the rows of `positions`, which are those of every matrix.
        unsafe {
            norm::rotate::launch_unchecked(
                &self.gpu.client,
                count,
                dim,
                vector,
                argument(qkv),
                scale,
                argument(&self.rotations),
                self.positions.argument(),
                argument(&out),
                epsilon,
                shape,
                element(qkv),
            );
        }
        out
    }
}

impl Attention for Packed {
    fn forward(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> Attended {
        let (rows, Heads { queries, width, .. }) = (qkv.dims()[0], self.heads);
        assert_eq!(
            qkv.dims(),
            [self.positions.length, self.heads.packed_width()]
        );
        let rotated = self.rotate(qkv, norm);
        let output = self.gpu.empty([rows, queries * width], qkv.dtype());
        let log_sums = self.gpu.empty([queries, rows], DType::F32);
        let (count, dim, vector) = self.grid();
        // SAFETY: the tiles cover exactly the rows of `qkv`, and reads are clamped to them.
        unsafe {
            flash::attend::launch_unchecked(
                &self.gpu.client,
                count,
                dim,
                vector,
                argument(&rotated),
                argument(qkv),
                self.tiles.argument(),
                argument(&output),
                argument(&log_sums),
                self.heads.score_scale(),
                self.tiling,
                element(qkv),
            );
        }
        Attended { output, log_sums }
    }

    fn backward(
        &self,
        qkv: &Matrix,
        norm: Option<&RmsNorm>,
        attended: &Attended,
        gradient: &Matrix,
    ) -> Matrix {
        let (
            rows,
            Heads {
                queries,
                keys,
                width,
            },
        ) = (qkv.dims()[0], self.heads);
        assert_eq!(gradient.dims(), attended.output.dims());
        // Rotating again costs less than keeping a fifth more for every layer.
        let rotated = self.rotate(qkv, norm);
        let means = self.gpu.empty([queries, rows], DType::F32);
        let by_query_head = self.gpu.empty([rows, 3 * queries * width], qkv.dtype());
        let (count, dim, vector) = self.grid();
        // SAFETY: as in `forward`.
        unsafe {
            flash::query_gradients::launch_unchecked(
                &self.gpu.client,
                count.clone(),
                dim,
                vector,
                argument(&rotated),
                argument(qkv),
                self.tiles.argument(),
                argument(&attended.output),
                argument(&attended.log_sums),
                argument(gradient),
                self.heads.score_scale(),
                argument(&means),
                argument(&by_query_head),
                self.tiling,
                element(qkv),
            );
            flash::key_gradients::launch_unchecked(
                &self.gpu.client,
                count,
                dim,
                vector,
                argument(&rotated),
                argument(qkv),
                self.tiles.argument(),
                argument(&attended.log_sums),
                argument(gradient),
                self.heads.score_scale(),
                argument(&means),
                argument(&by_query_head),
                self.tiling,
                element(qkv),
            );
        }

        let out = self.gpu.empty(qkv.dims(), qkv.dtype());
        let (vector, shape, scale, epsilon) = self.rotary(qkv, norm);
        let (count, dim) = self
            .gpu
            .grid(rows * (queries + 2 * keys) * shape.half.lanes);
        // SAFETY: as in `rotate`.
        unsafe {
            norm::rotate_backward::launch_unchecked(
                &self.gpu.client,
                count,
                dim,
                vector,
                argument(qkv),
                scale,
                argument(&self.rotations),
                self.positions.argument(),
                argument(&by_query_head),
                argument(&out),
                epsilon,
                shape,
                element(qkv),
            );
        }
        out
    }
}
