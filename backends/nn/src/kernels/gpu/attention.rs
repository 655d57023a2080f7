//! Launches the RoPE and attention kernels for one packed batch.

use super::flash::{self, TILE_FIELDS};
use super::norm::{self, RopeShape, RowSplit};
use super::tile::Tiling;
use super::{Gpu, IndexBuffer, buffer_arg, element_type, vector_size};
use crate::kernels::{
    AttentionOutput, Heads, Kernels, Matrix, PrefixAttention, PrefixGroup, RmsNorm,
};
use burn::tensor::DType;
use cubecl::prelude::*;
use std::cmp::Reverse;

/// The GPU's implementation of [`PrefixAttention`].
pub struct GpuAttention {
    gpu: Gpu,
    heads: Heads,
    tiling: Tiling,
    /// The table of tiles, with [`TILE_FIELDS`] numbers for each.
    tiles: IndexBuffer,
    /// Each row's position in its sequence.
    positions: IndexBuffer,
    rope_table: Matrix,
}

/// The tile sizes of the attention kernels for these heads.
fn tiling(heads: Heads, tensor_cores: bool) -> Tiling {
    // At a head width of 128, either choice fits in the 99 KB of shared memory of an RTX 4090's
    // cube.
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

/// The table of tiles of at most `size` rows. The tiles that the most rows attend to come first, so
/// that the slowest cubes start earliest.
fn tiles(groups: &[PrefixGroup], size: usize) -> Vec<u32> {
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
    // The sort is stable, so tiles of one sequence stay adjacent and find shared rows in the cache.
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

impl GpuAttention {
    pub fn new(gpu: &Gpu, heads: Heads, groups: &[PrefixGroup], rope_table: &Matrix) -> Self {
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
            rope_table: rope_table.clone(),
        }
    }

    /// A launch grid with one cube for each query head and tile, and the vector size.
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

    /// The vector size and shape of the RoPE kernels, and the norm's scale and ε. Without a norm,
    /// the scale is a placeholder that is never read.
    fn rope_args(
        &self,
        qkv: &Matrix,
        norm: Option<&RmsNorm>,
    ) -> (usize, RopeShape, BufferArg, f32) {
        let Heads {
            queries,
            keys,
            width,
        } = self.heads;
        let vector = vector_size(width / 2, qkv.dtype());
        let half = RowSplit::new(width / 2 / vector, self.gpu.plane());
        let (scale, epsilon) = norm.map_or((qkv, 0.0), |norm| (&norm.scale, norm.epsilon));
        (
            vector,
            RopeShape {
                queries,
                keys,
                half,
                normed: norm.is_some(),
            },
            buffer_arg(scale),
            epsilon,
        )
    }

    /// The query and key heads of `qkv`, normed and rotated.
    fn rope(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> Matrix {
        let rows = qkv.dims()[0];
        let heads = self.heads.queries + self.heads.keys;
        let out = self
            .gpu
            .empty([rows, heads * self.heads.width], qkv.dtype());
        let (vector, shape, scale, epsilon) = self.rope_args(qkv, norm);
        let (count, dim) = self.gpu.grid(rows * heads * shape.half.lanes);
        // SAFETY: the kernel visits one row for each entry of `positions`, and every matrix has
        // that many.
        unsafe {
            norm::rope::launch_unchecked(
                &self.gpu.client,
                count,
                dim,
                vector,
                buffer_arg(qkv),
                scale,
                buffer_arg(&self.rope_table),
                self.positions.buffer_arg(),
                buffer_arg(&out),
                epsilon,
                shape,
                element_type(qkv),
            );
        }
        out
    }
}

impl PrefixAttention for GpuAttention {
    fn forward(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> AttentionOutput {
        let rows = qkv.dims()[0];
        let Heads { queries, width, .. } = self.heads;
        assert_eq!(
            qkv.dims(),
            [self.positions.length, self.heads.packed_width()]
        );
        let rotated = self.rope(qkv, norm);
        let output = self.gpu.empty([rows, queries * width], qkv.dtype());
        let logsumexp = self.gpu.empty([queries, rows], DType::F32);
        let (count, dim, vector) = self.grid();
        // SAFETY: the tiles cover exactly the rows of `qkv`, and reads are clamped to them.
        unsafe {
            flash::attend::launch_unchecked(
                &self.gpu.client,
                count,
                dim,
                vector,
                buffer_arg(&rotated),
                buffer_arg(qkv),
                self.tiles.buffer_arg(),
                buffer_arg(&output),
                buffer_arg(&logsumexp),
                self.heads.score_scale(),
                self.tiling,
                element_type(qkv),
            );
        }
        AttentionOutput { output, logsumexp }
    }

    fn backward(
        &self,
        qkv: &Matrix,
        norm: Option<&RmsNorm>,
        attended: &AttentionOutput,
        gradient: &Matrix,
    ) -> Matrix {
        let rows = qkv.dims()[0];
        let Heads {
            queries,
            keys,
            width,
        } = self.heads;
        assert_eq!(gradient.dims(), attended.output.dims());
        // Repeating RoPE is cheaper than saving its result, a fifth more memory for every layer.
        let rotated = self.rope(qkv, norm);
        let deltas = self.gpu.empty([queries, rows], DType::F32);
        let by_query_head = self.gpu.empty([rows, 3 * queries * width], qkv.dtype());
        let (count, dim, vector) = self.grid();
        // The two kernels take the same arguments, except that the first also reads the output.
        macro_rules! launch {
            ($kernel:ident $(, $output:expr)?) => {
                flash::$kernel::launch_unchecked(
                    &self.gpu.client,
                    count.clone(),
                    dim,
                    vector,
                    buffer_arg(&rotated),
                    buffer_arg(qkv),
                    self.tiles.buffer_arg(),
                    $(buffer_arg($output),)?
                    buffer_arg(&attended.logsumexp),
                    buffer_arg(gradient),
                    self.heads.score_scale(),
                    buffer_arg(&deltas),
                    buffer_arg(&by_query_head),
                    self.tiling,
                    element_type(qkv),
                )
            };
        }
        // SAFETY: as in `forward`.
        unsafe {
            launch!(query_gradients, &attended.output);
            launch!(key_gradients);
        }

        let out = self.gpu.empty(qkv.dims(), qkv.dtype());
        let (vector, shape, scale, epsilon) = self.rope_args(qkv, norm);
        let (count, dim) = self
            .gpu
            .grid(rows * (queries + 2 * keys) * shape.half.lanes);
        // SAFETY: as in `rope`.
        unsafe {
            norm::rope_backward::launch_unchecked(
                &self.gpu.client,
                count,
                dim,
                vector,
                buffer_arg(qkv),
                scale,
                buffer_arg(&self.rope_table),
                self.positions.buffer_arg(),
                buffer_arg(&by_query_head),
                buffer_arg(&out),
                epsilon,
                shape,
                element_type(qkv),
            );
        }
        out
    }
}
