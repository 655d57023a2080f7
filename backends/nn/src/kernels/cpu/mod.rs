//! The CPU kernels: f32 only, with rows spread over rayon's threads.
//!
//! No sum is split between threads, so results do not depend on their number.

mod attention;
pub mod host;
pub mod math;
mod rows;

pub(crate) use rows::kept;

use super::{
    AdamStep, Attention, Group, Heads, Kernels, Mask, Matrix, Moments, Narrowing, Operand, RmsNorm,
    RowMix, Window, Write,
};
use burn::tensor::DType;
use host::{Values, matrix, modify};
use rayon::prelude::*;

/// Elements in the smallest piece of work that is worth handing to another thread.
const GRAIN: usize = 1 << 14;

pub struct Cpu;

fn for_rows(values: &mut [f32], width: usize, change: impl Fn(usize, &mut [f32]) + Sync) {
    let each = |(index, row)| change(index, row);
    if values.len() <= GRAIN || rayon::current_num_threads() == 1 {
        values.chunks_mut(width).enumerate().for_each(each);
    } else {
        values
            .par_chunks_mut(width)
            .with_min_len(GRAIN.div_ceil(width))
            .enumerate()
            .for_each(each);
    }
}

/// A new matrix, each row written by `fill(index, row)` on top of zeros.
fn by_rows([count, width]: [usize; 2], fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
    let mut values = vec![0.0; count * width];
    for_rows(&mut values, width, fill);
    matrix(values, [count, width])
}

fn row(values: &[f32], index: usize, width: usize) -> &[f32] {
    &values[index * width..][..width]
}

impl Kernels for Cpu {
    fn empty(&self, shape: [usize; 2], _: DType) -> Matrix {
        matrix(vec![0.0; shape[0] * shape[1]], shape)
    }

    fn product_into(&self, a: Operand, b: Operand, out: &mut Matrix, at: Window, write: Write) {
        let (left, right) = (Values::of(a.matrix), Values::of(b.matrix));
        let threads = rayon::current_num_threads();
        modify(out, |out| {
            math::product(
                (&left, a.window),
                (&right, b.window),
                (out, at),
                write,
                threads,
            )
        });
    }

    fn add_norm(&self, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> (Matrix, Matrix) {
        let shape @ [_, width] = x.dims();
        let [x, delta, scale] = [x, delta, &norm.scale].map(Values::of);
        let sum = by_rows(shape, |i, out| {
            rows::add(out, row(&x, i, width), row(&delta, i, width))
        });
        let values = Values::of(&sum);
        let normed = by_rows(shape, |i, out| {
            rows::norm(out, row(&values, i, width), &scale, norm.epsilon)
        });
        (sum, normed)
    }

    fn norm_backward(
        &self,
        x: &Matrix,
        norm: &RmsNorm,
        gradient: &Matrix,
        residual: &Matrix,
    ) -> Matrix {
        let shape @ [_, width] = x.dims();
        let [x, gradient, residual, scale] = [x, gradient, residual, &norm.scale].map(Values::of);
        by_rows(shape, |i, out| {
            out.copy_from_slice(row(&gradient, i, width));
            rows::norm_backward(
                out,
                row(&x, i, width),
                row(&residual, i, width),
                &scale,
                norm.epsilon,
            );
        })
    }

    fn swiglu(&self, gate_up: &Matrix) -> Matrix {
        let [count, width] = gate_up.dims();
        let gate_up = Values::of(gate_up);
        by_rows([count, width / 2], |i, out| {
            rows::swiglu(out, row(&gate_up, i, width))
        })
    }

    fn swiglu_backward(&self, gate_up: &Matrix, gradient: &Matrix) -> Matrix {
        let shape @ [_, width] = gate_up.dims();
        let [gate_up, gradient] = [gate_up, gradient].map(Values::of);
        by_rows(shape, |i, out| {
            rows::swiglu_backward(out, row(&gate_up, i, width), row(&gradient, i, width / 2))
        })
    }

    fn dropout(&self, x: &Matrix, copies: usize, mask: Mask) -> Matrix {
        let [count, width] = x.dims();
        let x = Values::of(x);
        by_rows([copies * count, width], |i, out| {
            rows::add_kept(out, row(&x, i % count, width), i * width, mask)
        })
    }

    fn add_dropped(&self, copies: &Matrix, mask: Mask, mut sum: Matrix) -> Matrix {
        let ([count, width], all) = (sum.dims(), copies.dims()[0]);
        let copies = Values::of(copies);
        modify(&mut sum, |sum| {
            for_rows(sum, width, |i, out| {
                (i..all)
                    .step_by(count)
                    .for_each(|at| rows::add_kept(out, row(&copies, at, width), at * width, mask))
            });
        });
        sum
    }

    fn narrow(&self, adapters: Narrowing) -> Matrix {
        adapters.forward(self)
    }

    fn narrow_backward(
        &self,
        adapters: Narrowing,
        gradient: &Matrix,
        below: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        adapters.backward(self, gradient, below, out)
    }

    fn sum(&self, x: &Matrix, [outer, length, inner]: [usize; 3]) -> Matrix {
        let x = Values::of(x);
        by_rows([outer, inner], |i, out| {
            rows::sum(out, row(&x, i, length * inner))
        })
    }

    fn place(&self, mut out: Matrix, pieces: &[(usize, Matrix)]) -> Matrix {
        modify(&mut out, |out| {
            for (offset, piece) in pieces {
                let piece = Values::of(piece);
                out[*offset..][..piece.len()].copy_from_slice(&piece);
            }
        });
        out
    }

    fn mix_rows(&self, source: &Matrix, mix: &RowMix, _: DType) -> Matrix {
        let width = source.dims()[1];
        let source = Values::of(source);
        by_rows([mix.rows(), width], |i, out| {
            mix.terms(i)
                .for_each(|(at, weight)| rows::add_scaled(out, row(&source, at, width), weight));
        })
    }

    fn attention(&self, heads: Heads, groups: &[Group], rotations: &Matrix) -> Box<dyn Attention> {
        Box::new(attention::Packed {
            heads,
            groups: groups.to_vec(),
            rotations: Values::of(rotations),
        })
    }

    fn adamw(&self, mut moments: Moments, gradient: &Matrix, step: AdamStep) -> Moments {
        let gradient = Values::of(gradient);
        let Moments {
            weights,
            mean,
            square,
            average,
        } = &mut moments;
        modify(weights, |weights| {
            modify(mean, |mean| {
                modify(square, |square| {
                    let parts = (
                        weights.par_chunks_mut(GRAIN),
                        mean.par_chunks_mut(GRAIN),
                        square.par_chunks_mut(GRAIN),
                        gradient.par_chunks(GRAIN),
                    );
                    parts
                        .into_par_iter()
                        .for_each(|(weights, mean, square, gradient)| {
                            rows::adamw(weights, mean, square, gradient, step)
                        });
                });
            });
            modify(average, |average| {
                let parts = average.par_chunks_mut(GRAIN).zip(weights.par_chunks(GRAIN));
                parts.for_each(|(average, weights)| {
                    rows::blend(average, weights, step.average_keep)
                });
            });
        });
        moments
    }

    /// Jobs share a machine by cores, so each takes that share of its memory.
    fn free_memory(&self) -> u64 {
        // SAFETY: `sysconf` has no preconditions.
        let [pages, size, cores] = [
            libc::_SC_PHYS_PAGES,
            libc::_SC_PAGESIZE,
            libc::_SC_NPROCESSORS_ONLN,
        ]
        .map(|name| unsafe { libc::sysconf(name) }.max(1) as u64);
        pages * size / 2 / cores * cores.min(rayon::current_num_threads() as u64)
    }

    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}
