//! Prefix attention on the CPU. One task handles one key head of one group, so that a prefix's keys
//! are rotated once and their gradients are summed by one thread.

use super::host::{HostSlice, matrix};
use super::math::{self, dot, exp, matmul, vectorised};
use crate::kernels::{
    AttentionOutput, Heads, Matrix, PrefixAttention, PrefixGroup, RmsNorm, StridedView, WriteMode,
};
use rayon::prelude::*;
use std::ops::Range;

/// The queries that are scored at once. Fewer waste less work on masked keys; more make the matmuls
/// more efficient.
const QUERIES: usize = 48;
/// Rows of scores are padded to a multiple of this, the length of a SIMD vector.
const PADDING: usize = 16;

/// The CPU's implementation of [`PrefixAttention`].
pub struct CpuAttention {
    pub heads: Heads,
    pub groups: Vec<PrefixGroup>,
    pub rope_table: HostSlice,
}

/// The pointer and length of an output slice, of which parallel tasks write disjoint ranges.
struct SharedOutput(*mut f32, usize);

// SAFETY: see `SharedOutput::write`.
unsafe impl Sync for SharedOutput {}

impl SharedOutput {
    fn new(values: &mut [f32]) -> Self {
        Self(values.as_mut_ptr(), values.len())
    }

    /// Copies `values` to the offset `at`. A task may write only its own heads of its own rows.
    fn write(&self, at: usize, values: &[f32]) {
        assert!(at + values.len() <= self.1);
        // SAFETY: the range is inside the slice, which outlives the tasks, and is this task's.
        unsafe {
            self.0
                .add(at)
                .copy_from_nonoverlapping(values.as_ptr(), values.len())
        }
    }
}

/// The read-only inputs that all tasks of one call share.
struct Input<'a> {
    attention: &'a CpuAttention,
    qkv: HostSlice,
    /// The scale and ε of the per-head norm.
    norm: Option<(HostSlice, f32)>,
}

impl<'a> Input<'a> {
    fn new(attention: &'a CpuAttention, qkv: &Matrix, norm: Option<&RmsNorm>) -> Self {
        let norm = norm.map(|norm| (HostSlice::new(&norm.scale), norm.epsilon));
        Self {
            attention,
            qkv: HostSlice::new(qkv),
            norm,
        }
    }

    /// Where a head of a row starts in `qkv`. Heads are numbered through q, then k, then v.
    fn offset(&self, row: usize, head: usize) -> usize {
        row * self.attention.heads.packed_width() + head * self.attention.heads.width
    }

    /// The norm and RoPE of a head at a position, or `None` for a value head.
    fn transform(&self, head: usize, position: usize) -> Option<HeadTransform<'_>> {
        let Heads {
            queries,
            keys,
            width,
        } = self.attention.heads;
        let scale_at = if head < queries { 0 } else { width };
        (head < queries + keys).then(|| HeadTransform {
            rotation: &self.attention.rope_table[position * width..][..width],
            norm: self
                .norm
                .as_ref()
                .map(|(scale, epsilon)| (&scale[scale_at..][..width], *epsilon)),
        })
    }

    /// Copies one head of `rows` to `out`, normed and rotated. The first row is at `position`.
    fn load(&self, out: &mut [f32], head: usize, rows: Range<usize>, position: usize) {
        let width = self.attention.heads.width;
        for (i, (row, out)) in rows.zip(out.chunks_mut(width)).enumerate() {
            out.copy_from_slice(&self.qkv[self.offset(row, head)..][..width]);
            if let Some(transform) = self.transform(head, position + i) {
                transform_forward(out, &transform);
            }
        }
    }

    /// The backward pass of [`Self::load`]. Overwrites `gradients`, and copies the result to `out`.
    fn store(
        &self,
        out: &SharedOutput,
        gradients: &mut [f32],
        head: usize,
        rows: Range<usize>,
        position: usize,
    ) {
        let width = self.attention.heads.width;
        for (i, (row, gradient)) in rows.zip(gradients.chunks_mut(width)).enumerate() {
            let at = self.offset(row, head);
            if let Some(transform) = self.transform(head, position + i) {
                transform_backward(gradient, &self.qkv[at..][..width], &transform);
            }
            out.write(at, gradient);
        }
    }
}

/// What is applied to a query or key head before attention: an optional RMS norm, then RoPE.
struct HeadTransform<'a> {
    rotation: &'a [f32],
    norm: Option<(&'a [f32], f32)>,
}

/// Applies RoPE in place, or its inverse if `direction` is −1.
#[inline(always)]
fn rotate(x: &mut [f32], rotation: &[f32], direction: f32) {
    let (cos, sin) = rotation.split_at(x.len() / 2);
    let (low, high) = x.split_at_mut(cos.len());
    for (((low, high), cos), sin) in low.iter_mut().zip(high).zip(cos).zip(sin) {
        let sin = sin * direction;
        (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
    }
}

/// `value` if `column` is one of the first `visible`, else 0.
#[inline(always)]
fn if_visible(column: usize, visible: usize, value: f32) -> f32 {
    if (column as u32) < visible as u32 {
        value
    } else {
        0.0
    }
}

vectorised! {
    fn transform_forward(x: &mut [f32], transform: &HeadTransform) {
        if let Some((scale, epsilon)) = transform.norm {
            math::rms_norm(x, scale, epsilon);
        }
        rotate(x, transform.rotation, 1.0);
    }

    fn transform_backward(gradient: &mut [f32], x: &[f32], transform: &HeadTransform) {
        rotate(gradient, transform.rotation, -1.0);
        if let Some((scale, epsilon)) = transform.norm {
            math::rms_norm_backward(gradient, x, scale, epsilon);
        }
    }

    /// Softmax over the first `visible` scores, with zeros after them. Returns their logsumexp.
    fn softmax(scores: &mut [f32], visible: usize) -> f32 {
        scores[visible..].fill(f32::MIN);
        let max_score = math::max(scores);
        for (i, score) in scores.iter_mut().enumerate() {
            *score = if_visible(i, visible, exp(*score - max_score));
        }
        let total = math::sum(scores);
        let inverse = 1.0 / total;
        for score in scores.iter_mut() {
            *score *= inverse;
        }
        max_score + total.ln()
    }

    /// Turns `scores` into probabilities, and `gradient` of the probabilities into that of the
    /// scores. `output` is the query's attention output and that output's gradient.
    fn softmax_backward(
        scores: &mut [f32],
        gradient: &mut [f32],
        visible: usize,
        row_logsumexp: f32,
        output: [&[f32]; 2],
    ) {
        let mean = dot(output[0], output[1]);
        for (i, (score, gradient)) in scores.iter_mut().zip(gradient).enumerate() {
            *score = if_visible(i, visible, exp(*score - row_logsumexp));
            *gradient = if_visible(i, visible, *score * (*gradient - mean));
        }
    }
}

/// One task's working memory: the keys and values of a whole sequence, and a block of queries.
struct Task<'a> {
    input: &'a Input<'a>,
    group: PrefixGroup,
    /// The indices of the key head and the value head, numbered through q, k and v.
    heads: [usize; 2],
    keys: Vec<f32>,
    values: Vec<f32>,
    queries: Vec<f32>,
    scores: Vec<f32>,
}

/// Up to [`QUERIES`] consecutive rows of one query head.
struct Block {
    head: usize,
    rows: Range<usize>,
    position: usize,
    /// The views of the queries, of the keys that they can see, and of their scores.
    queries: StridedView,
    keys: StridedView,
    scores: StridedView,
}

impl<'a> Task<'a> {
    fn new(input: &'a Input, group: PrefixGroup, key_head: usize) -> Self {
        let Heads {
            queries,
            keys,
            width,
        } = input.attention.heads;
        let length = group.prefix + group.suffix;
        Self {
            input,
            group,
            heads: [queries + key_head, queries + keys + key_head],
            keys: vec![0.0; length * width],
            values: vec![0.0; length * width],
            queries: vec![0.0; QUERIES * width],
            scores: vec![0.0; QUERIES * length.next_multiple_of(PADDING)],
        }
    }

    /// Loads a segment's keys and values after the prefix's, and returns the segment's query
    /// blocks.
    fn load_segment(&mut self, rows: &Range<usize>, position: usize) -> Vec<Block> {
        let heads = self.input.attention.heads;
        for (buffer, head) in [&mut self.keys, &mut self.values]
            .into_iter()
            .zip(self.heads)
        {
            self.input.load(
                &mut buffer[position * heads.width..],
                head,
                rows.clone(),
                position,
            );
        }
        let first_head = (self.heads[0] - heads.queries) * heads.queries_per_key();
        let block = |head, start: usize| {
            let count = QUERIES.min(rows.end - start);
            let position = position + start - rows.start;
            let seen = position + count;
            Block {
                head,
                rows: start..start + count,
                position,
                queries: StridedView::row_major(0, [count, heads.width]),
                keys: StridedView::row_major(0, [seen, heads.width]),
                scores: StridedView::row_major(0, [count, seen.next_multiple_of(PADDING)])
                    .columns(0..seen),
            }
        };
        (first_head..first_head + heads.queries_per_key())
            .flat_map(|head| {
                rows.clone()
                    .step_by(QUERIES)
                    .map(move |start| block(head, start))
            })
            .collect()
    }

    /// Loads a block's queries, and computes their scaled dot products with the keys.
    fn score(&mut self, block: &Block) {
        self.input.load(
            &mut self.queries,
            block.head,
            block.rows.clone(),
            block.position,
        );
        let write = WriteMode::SET.scaled(self.input.attention.heads.score_scale());
        let queries = (&self.queries[..], block.queries);
        let keys = (&self.keys[..], block.keys.t());
        matmul(queries, keys, (&mut self.scores, block.scores), write, 1);
    }

    /// Writes the attention output and the scores' log-sum-exp for each of this task's queries.
    fn forward(&mut self, output: &SharedOutput, logsumexp: &SharedOutput, all_rows: usize) {
        let Heads { queries, width, .. } = self.input.attention.heads;
        for (rows, position) in self.group.segments() {
            for block in self.load_segment(&rows, position) {
                self.score(&block);
                let scores = self.scores.chunks_mut(block.scores.row_stride);
                for (i, (row, scores)) in block.rows.clone().zip(scores).enumerate() {
                    logsumexp.write(
                        block.head * all_rows + row,
                        &[softmax(scores, block.position + i + 1)],
                    );
                }
                let weighted_values = &mut self.queries;
                matmul(
                    (&self.scores, block.scores),
                    (&self.values, block.keys),
                    (weighted_values, block.queries),
                    WriteMode::SET,
                    1,
                );
                for (row, weighted_values) in block.rows.zip(weighted_values.chunks(width)) {
                    output.write((row * queries + block.head) * width, weighted_values);
                }
            }
        }
    }

    /// Writes this task's part of the gradient of `qkv`. `saved` is the attention output, its
    /// logsumexp and its gradient.
    fn backward(&mut self, saved: [&[f32]; 3], result: &SharedOutput) {
        let [output, logsumexp, gradient] = saved;
        let heads @ Heads { queries, width, .. } = self.input.attention.heads;
        let all_rows = logsumexp.len() / queries;
        let scaled = heads.score_scale();
        let mut sums = [(); 2].map(|_| vec![0.0; self.keys.len()]);
        let mut score_gradient = vec![0.0; self.scores.len()];
        for (rows, position) in self.group.segments() {
            for block in self.load_segment(&rows, position) {
                self.score(&block);
                let columns = block.head * width..(block.head + 1) * width;
                let grad_view = StridedView::row_major(0, [all_rows, queries * width])
                    .rows(block.rows.clone())
                    .columns(columns);
                matmul(
                    (gradient, grad_view),
                    (&self.values, block.keys.t()),
                    (&mut score_gradient, block.scores),
                    WriteMode::SET,
                    1,
                );
                let pitch = block.scores.row_stride;
                let pairs = self
                    .scores
                    .chunks_mut(pitch)
                    .zip(score_gradient.chunks_mut(pitch));
                for (i, (row, (scores, score_gradient))) in
                    block.rows.clone().zip(pairs).enumerate()
                {
                    let output = [output, gradient]
                        .map(|x| &x[(row * queries + block.head) * width..][..width]);
                    let row_logsumexp = logsumexp[block.head * all_rows + row];
                    softmax_backward(
                        scores,
                        score_gradient,
                        block.position + i + 1,
                        row_logsumexp,
                        output,
                    );
                }
                let [keys, values] = &mut sums;
                matmul(
                    (&self.scores, block.scores.t()),
                    (gradient, grad_view),
                    (values, block.keys),
                    WriteMode::ADD,
                    1,
                );
                matmul(
                    (&score_gradient, block.scores.t()),
                    (&self.queries, block.queries),
                    (keys, block.keys),
                    WriteMode::ADD.scaled(scaled),
                    1,
                );
                matmul(
                    (&score_gradient, block.scores),
                    (&self.keys, block.keys),
                    (&mut self.queries, block.queries),
                    WriteMode::SET.scaled(scaled),
                    1,
                );
                self.input.store(
                    result,
                    &mut self.queries,
                    block.head,
                    block.rows,
                    block.position,
                );
            }
            if position == self.group.prefix {
                self.flush(&mut sums, result, rows, position);
            }
        }
        // Every sequence of the group has now added to the prefix's gradients.
        self.flush(
            &mut sums,
            result,
            self.group.start..self.group.start + self.group.prefix,
            0,
        );
    }

    /// Writes out the key and value gradients of a segment, and clears them for the next.
    fn flush(
        &self,
        sums: &mut [Vec<f32>; 2],
        result: &SharedOutput,
        rows: Range<usize>,
        position: usize,
    ) {
        for (sum, head) in sums.iter_mut().zip(self.heads) {
            let sum = &mut sum[position * self.input.attention.heads.width..];
            self.input.store(result, sum, head, rows.clone(), position);
            sum.fill(0.0);
        }
    }
}

impl CpuAttention {
    /// Runs `work` on every task, in parallel.
    fn run(&self, qkv: &Matrix, norm: Option<&RmsNorm>, work: impl Fn(&mut Task) + Sync) {
        let input = Input::new(self, qkv, norm);
        let tasks = (0..self.groups.len() * self.heads.keys)
            .into_par_iter()
            .with_max_len(1);
        tasks.for_each(|task| {
            work(&mut Task::new(
                &input,
                self.groups[task / self.heads.keys],
                task % self.heads.keys,
            ))
        });
    }
}

impl PrefixAttention for CpuAttention {
    fn forward(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> AttentionOutput {
        let rows = qkv.dims()[0];
        let Heads { queries, width, .. } = self.heads;
        let mut output = vec![0.0; rows * queries * width];
        let mut logsumexp = vec![0.0; queries * rows];
        let targets = [&mut output, &mut logsumexp].map(|values| SharedOutput::new(values));
        self.run(qkv, norm, |task| {
            task.forward(&targets[0], &targets[1], rows)
        });
        AttentionOutput {
            output: matrix(output, [rows, queries * width]),
            logsumexp: matrix(logsumexp, [queries, rows]),
        }
    }

    fn backward(
        &self,
        qkv: &Matrix,
        norm: Option<&RmsNorm>,
        attended: &AttentionOutput,
        gradient: &Matrix,
    ) -> Matrix {
        let saved = [&attended.output, &attended.logsumexp, gradient].map(HostSlice::new);
        let mut result = vec![0.0; qkv.shape().num_elements()];
        let target = SharedOutput::new(&mut result);
        self.run(qkv, norm, |task| {
            task.backward(saved.each_ref().map(|values| &values[..]), &target)
        });
        matrix(result, qkv.dims())
    }
}
