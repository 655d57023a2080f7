//! Prefix attention on the CPU. A task is one key head of one group, so that a prefix's keys are
//! rotated once and their gradients are summed by one thread.

use super::host::{Values, matrix};
use super::math::{self, dot, exp, product, vectorised};
use crate::kernels::{Attended, Attention, Group, Heads, Matrix, RmsNorm, Window, Write};
use rayon::prelude::*;
use std::ops::Range;

/// Queries scored at once. Fewer waste less on masked keys; more make larger products.
const QUERIES: usize = 48;
/// Rows of scores are padded to whole vectors.
const PADDING: usize = 16;

pub struct Packed {
    pub heads: Heads,
    pub groups: Vec<Group>,
    pub rotations: Values,
}

/// A matrix that several tasks write, each to places that no other touches.
struct Scattered(*mut f32, usize);

// SAFETY: see `Scattered::write`.
unsafe impl Sync for Scattered {}

impl Scattered {
    fn new(values: &mut [f32]) -> Self {
        Self(values.as_mut_ptr(), values.len())
    }

    /// Tasks own different heads or different rows, and write only those.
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

/// What every task of one call reads.
struct Input<'a> {
    packed: &'a Packed,
    qkv: Values,
    norm: Option<(Values, f32)>,
}

impl<'a> Input<'a> {
    fn new(packed: &'a Packed, qkv: &Matrix, norm: Option<&RmsNorm>) -> Self {
        let norm = norm.map(|norm| (Values::of(&norm.scale), norm.epsilon));
        Self {
            packed,
            qkv: Values::of(qkv),
            norm,
        }
    }

    /// Where a head starts in `qkv`. Heads are counted through q, k and v.
    fn offset(&self, row: usize, head: usize) -> usize {
        row * self.packed.heads.packed_width() + head * self.packed.heads.width
    }

    /// How a head is turned at a position, or `None` for a value head.
    fn turn(&self, head: usize, position: usize) -> Option<Turn<'_>> {
        let Heads {
            queries,
            keys,
            width,
        } = self.packed.heads;
        let scale_at = if head < queries { 0 } else { width };
        (head < queries + keys).then(|| Turn {
            rotation: &self.packed.rotations[position * width..][..width],
            norm: self
                .norm
                .as_ref()
                .map(|(scale, epsilon)| (&scale[scale_at..][..width], *epsilon)),
        })
    }

    /// Copies one head of `rows`, the first at `position`, normed and rotated.
    fn load(&self, out: &mut [f32], head: usize, rows: Range<usize>, position: usize) {
        let width = self.packed.heads.width;
        for (i, (row, out)) in rows.zip(out.chunks_mut(width)).enumerate() {
            out.copy_from_slice(&self.qkv[self.offset(row, head)..][..width]);
            if let Some(turn) = self.turn(head, position + i) {
                turn_forward(out, &turn);
            }
        }
    }

    /// The reverse of [`Self::load`] for gradients, which it overwrites.
    fn store(
        &self,
        out: &Scattered,
        gradients: &mut [f32],
        head: usize,
        rows: Range<usize>,
        position: usize,
    ) {
        let width = self.packed.heads.width;
        for (i, (row, gradient)) in rows.zip(gradients.chunks_mut(width)).enumerate() {
            let at = self.offset(row, head);
            if let Some(turn) = self.turn(head, position + i) {
                turn_backward(gradient, &self.qkv[at..][..width], &turn);
            }
            out.write(at, gradient);
        }
    }
}

struct Turn<'a> {
    rotation: &'a [f32],
    norm: Option<(&'a [f32], f32)>,
}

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
    fn turn_forward(x: &mut [f32], turn: &Turn) {
        if let Some((scale, epsilon)) = turn.norm {
            math::norm(x, scale, epsilon);
        }
        rotate(x, turn.rotation, 1.0);
    }

    fn turn_backward(gradient: &mut [f32], x: &[f32], turn: &Turn) {
        rotate(gradient, turn.rotation, -1.0);
        if let Some((scale, epsilon)) = turn.norm {
            math::norm_backward(gradient, x, scale, epsilon);
        }
    }

    /// Softmax over the first `visible` scores, zeros after them. Returns the log denominator.
    fn softmax(scores: &mut [f32], visible: usize) -> f32 {
        scores[visible..].fill(f32::MIN);
        let top = math::max(scores);
        for (i, score) in scores.iter_mut().enumerate() {
            *score = if_visible(i, visible, exp(*score - top));
        }
        let total = math::sum(scores);
        let inverse = 1.0 / total;
        scores.iter_mut().for_each(|score| *score *= inverse);
        top + total.ln()
    }

    /// Turns scores into probabilities, and the gradient of those into that of the scores.
    fn softmax_backward(scores: &mut [f32], gradient: &mut [f32], visible: usize, log_sum: f32, output: [&[f32]; 2]) {
        let mean = dot(output[0], output[1]);
        for (i, (score, gradient)) in scores.iter_mut().zip(gradient).enumerate() {
            *score = if_visible(i, visible, exp(*score - log_sum));
            *gradient = if_visible(i, visible, *score * (*gradient - mean));
        }
    }
}

/// One task's working memory: the keys and values of a whole sequence, and a block of queries.
struct Task<'a> {
    input: &'a Input<'a>,
    group: Group,
    /// The key head, and the value head, counted through q, k and v.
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
    /// The windows of the queries, of the keys that they can see, and of their scores.
    queries: Window,
    keys: Window,
    scores: Window,
}

impl<'a> Task<'a> {
    fn new(input: &'a Input, group: Group, key_head: usize) -> Self {
        let Heads {
            queries,
            keys,
            width,
        } = input.packed.heads;
        let length = group.prefix + group.own;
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

    /// Puts a segment's keys and values behind the prefix's, and lists its blocks of queries.
    fn enter(&mut self, rows: &Range<usize>, position: usize) -> Vec<Block> {
        let heads = self.input.packed.heads;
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
        let first_head = (self.heads[0] - heads.queries) * heads.sharing();
        let block = |head, start: usize| {
            let (count, position) = (QUERIES.min(rows.end - start), position + start - rows.start);
            let seen = position + count;
            Block {
                head,
                rows: start..start + count,
                position,
                queries: Window::at(0, [count, heads.width]),
                keys: Window::at(0, [seen, heads.width]),
                scores: Window::at(0, [count, seen.next_multiple_of(PADDING)]).columns(0..seen),
            }
        };
        (first_head..first_head + heads.sharing())
            .flat_map(|head| {
                rows.clone()
                    .step_by(QUERIES)
                    .map(move |start| block(head, start))
            })
            .collect()
    }

    fn score(&mut self, block: &Block) {
        self.input.load(
            &mut self.queries,
            block.head,
            block.rows.clone(),
            block.position,
        );
        let write = Write::SET.times(self.input.packed.heads.score_scale());
        let (queries, keys) = (
            (&self.queries[..], block.queries),
            (&self.keys[..], block.keys.t()),
        );
        product(queries, keys, (&mut self.scores, block.scores), write, 1);
    }

    fn forward(&mut self, output: &Scattered, log_sums: &Scattered, all_rows: usize) {
        let Heads { queries, width, .. } = self.input.packed.heads;
        for (rows, position) in self.group.segments() {
            for block in self.enter(&rows, position) {
                self.score(&block);
                let scores = self.scores.chunks_mut(block.scores.row_stride);
                for (i, (row, scores)) in block.rows.clone().zip(scores).enumerate() {
                    log_sums.write(
                        block.head * all_rows + row,
                        &[softmax(scores, block.position + i + 1)],
                    );
                }
                let mixed = &mut self.queries;
                product(
                    (&self.scores, block.scores),
                    (&self.values, block.keys),
                    (mixed, block.queries),
                    Write::SET,
                    1,
                );
                for (row, mixed) in block.rows.zip(mixed.chunks(width)) {
                    output.write((row * queries + block.head) * width, mixed);
                }
            }
        }
    }

    /// `saved` holds the output, its log denominators and its gradient.
    fn backward(&mut self, saved: [&[f32]; 3], result: &Scattered) {
        let [output, log_sums, gradient] = saved;
        let heads @ Heads { queries, width, .. } = self.input.packed.heads;
        let (all_rows, scaled) = (log_sums.len() / queries, heads.score_scale());
        let mut sums = [(); 2].map(|_| vec![0.0; self.keys.len()]);
        let mut score_gradient = vec![0.0; self.scores.len()];
        for (rows, position) in self.group.segments() {
            for block in self.enter(&rows, position) {
                self.score(&block);
                let columns = block.head * width..(block.head + 1) * width;
                let above = Window::at(0, [all_rows, queries * width])
                    .rows(block.rows.clone())
                    .columns(columns);
                product(
                    (gradient, above),
                    (&self.values, block.keys.t()),
                    (&mut score_gradient, block.scores),
                    Write::SET,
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
                    let log_sum = log_sums[block.head * all_rows + row];
                    softmax_backward(
                        scores,
                        score_gradient,
                        block.position + i + 1,
                        log_sum,
                        output,
                    );
                }
                let [keys, values] = &mut sums;
                product(
                    (&self.scores, block.scores.t()),
                    (gradient, above),
                    (values, block.keys),
                    Write::ADD,
                    1,
                );
                product(
                    (&score_gradient, block.scores.t()),
                    (&self.queries, block.queries),
                    (keys, block.keys),
                    Write::ADD.times(scaled),
                    1,
                );
                product(
                    (&score_gradient, block.scores),
                    (&self.keys, block.keys),
                    (&mut self.queries, block.queries),
                    Write::SET.times(scaled),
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
        // Every sequence of the group has now added to the prefix.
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
        result: &Scattered,
        rows: Range<usize>,
        position: usize,
    ) {
        for (sum, head) in sums.iter_mut().zip(self.heads) {
            let sum = &mut sum[position * self.input.packed.heads.width..];
            self.input.store(result, sum, head, rows.clone(), position);
            sum.fill(0.0);
        }
    }
}

impl Packed {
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

impl Attention for Packed {
    fn forward(&self, qkv: &Matrix, norm: Option<&RmsNorm>) -> Attended {
        let (rows, Heads { queries, width, .. }) = (qkv.dims()[0], self.heads);
        let (mut output, mut log_sums) =
            (vec![0.0; rows * queries * width], vec![0.0; queries * rows]);
        let targets = [&mut output, &mut log_sums].map(|values| Scattered::new(values));
        self.run(qkv, norm, |task| {
            task.forward(&targets[0], &targets[1], rows)
        });
        Attended {
            output: matrix(output, [rows, queries * width]),
            log_sums: matrix(log_sums, [queries, rows]),
        }
    }

    fn backward(
        &self,
        qkv: &Matrix,
        norm: Option<&RmsNorm>,
        attended: &Attended,
        gradient: &Matrix,
    ) -> Matrix {
        let saved = [&attended.output, &attended.log_sums, gradient].map(Values::of);
        let mut result = vec![0.0; qkv.shape().num_elements()];
        let target = Scattered::new(&mut result);
        self.run(qkv, norm, |task| {
            task.backward(saved.each_ref().map(|values| &**values), &target)
        });
        matrix(result, qkv.dims())
    }
}
