//! The CPU kernels: f32 only, with rows distributed over rayon's threads.
//!
//! No sum is split between threads, so results do not depend on the number of threads.

mod attention;
pub mod host;
pub mod math;
mod rows;

pub(crate) use rows::kept;

use super::{
    AdamState, AdamStep, CsrMatrix, DropoutMask, Heads, Kernels, LoraDown, Matrix, Operand,
    PrefixAttention, PrefixGroup, RmsNorm, StridedView, WriteMode,
};
use burn::tensor::DType;
use host::{HostSlice, matrix, modify};
use rayon::prelude::*;

/// The fewest elements that are worth handing to another thread.
const GRAIN: usize = 1 << 14;

/// The CPU's implementation of [`Kernels`].
pub struct Cpu;

/// Calls `change(index, row)` for each row, in parallel if there are enough elements.
fn for_rows(values: &mut [f32], width: usize, change: impl Fn(usize, &mut [f32]) + Sync) {
    if values.len() <= GRAIN || rayon::current_num_threads() == 1 {
        for (index, row) in values.chunks_mut(width).enumerate() {
            change(index, row);
        }
    } else {
        values
            .par_chunks_mut(width)
            .with_min_len(GRAIN.div_ceil(width))
            .enumerate()
            .for_each(|(index, row)| change(index, row));
    }
}

/// A new matrix. `fill(index, row)` writes each row, which starts as zeros.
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

    fn matmul_into(
        &self,
        a: Operand,
        b: Operand,
        out: &mut Matrix,
        at: StridedView,
        write: WriteMode,
    ) {
        let left = HostSlice::new(a.matrix);
        let right = HostSlice::new(b.matrix);
        let threads = rayon::current_num_threads();
        modify(out, |out| {
            math::matmul((&left, a.view), (&right, b.view), (out, at), write, threads)
        });
    }

    fn add_rms_norm(&self, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> (Matrix, Matrix) {
        let shape @ [_, width] = x.dims();
        let [x, delta, scale] = [x, delta, &norm.scale].map(HostSlice::new);
        let sum = by_rows(shape, |i, out| {
            rows::add(out, row(&x, i, width), row(&delta, i, width))
        });
        let values = HostSlice::new(&sum);
        let normed = by_rows(shape, |i, out| {
            rows::rms_norm(out, row(&values, i, width), &scale, norm.epsilon)
        });
        (sum, normed)
    }

    fn rms_norm_backward(
        &self,
        x: &Matrix,
        norm: &RmsNorm,
        gradient: &Matrix,
        residual: &Matrix,
    ) -> Matrix {
        let shape @ [_, width] = x.dims();
        let [x, gradient, residual, scale] =
            [x, gradient, residual, &norm.scale].map(HostSlice::new);
        by_rows(shape, |i, out| {
            out.copy_from_slice(row(&gradient, i, width));
            rows::rms_norm_backward(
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
        let gate_up = HostSlice::new(gate_up);
        by_rows([count, width / 2], |i, out| {
            rows::swiglu(out, row(&gate_up, i, width))
        })
    }

    fn swiglu_backward(&self, gate_up: &Matrix, gradient: &Matrix) -> Matrix {
        let shape @ [_, width] = gate_up.dims();
        let [gate_up, gradient] = [gate_up, gradient].map(HostSlice::new);
        by_rows(shape, |i, out| {
            rows::swiglu_backward(out, row(&gate_up, i, width), row(&gradient, i, width / 2))
        })
    }

    fn dropout(&self, x: &Matrix, copies: usize, mask: DropoutMask) -> Matrix {
        let [count, width] = x.dims();
        let x = HostSlice::new(x);
        by_rows([copies * count, width], |i, out| {
            rows::add_kept(out, row(&x, i % count, width), i * width, mask)
        })
    }

    fn dropout_backward(&self, copies: &Matrix, mask: DropoutMask, mut sum: Matrix) -> Matrix {
        let [count, width] = sum.dims();
        let all = copies.dims()[0];
        let copies = HostSlice::new(copies);
        modify(&mut sum, |sum| {
            for_rows(sum, width, |i, out| {
                for at in (i..all).step_by(count) {
                    rows::add_kept(out, row(&copies, at, width), at * width, mask);
                }
            });
        });
        sum
    }

    fn lora_down(&self, adapters: LoraDown) -> Matrix {
        adapters.forward(self)
    }

    fn lora_down_backward(
        &self,
        adapters: LoraDown,
        gradient: &Matrix,
        grad_input: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        adapters.backward(self, gradient, grad_input, out)
    }

    fn sum(&self, x: &Matrix, [outer, length, inner]: [usize; 3]) -> Matrix {
        let x = HostSlice::new(x);
        by_rows([outer, inner], |i, out| {
            rows::sum(out, row(&x, i, length * inner))
        })
    }

    fn copy_slices(&self, mut out: Matrix, pieces: &[(usize, Matrix)]) -> Matrix {
        modify(&mut out, |out| {
            for (offset, piece) in pieces {
                let piece = HostSlice::new(piece);
                out[*offset..][..piece.len()].copy_from_slice(&piece);
            }
        });
        out
    }

    fn sparse_mm(&self, source: &Matrix, sparse: &CsrMatrix, _: DType) -> Matrix {
        let width = source.dims()[1];
        let source = HostSlice::new(source);
        by_rows([sparse.rows(), width], |i, out| {
            for (at, weight) in sparse.entries(i) {
                rows::add_scaled(out, row(&source, at, width), weight);
            }
        })
    }

    fn attention(
        &self,
        heads: Heads,
        groups: &[PrefixGroup],
        rope_table: &Matrix,
    ) -> Box<dyn PrefixAttention> {
        Box::new(attention::CpuAttention {
            heads,
            groups: groups.to_vec(),
            rope_table: HostSlice::new(rope_table),
        })
    }

    fn adamw(&self, mut adam: AdamState, gradient: &Matrix, step: AdamStep) -> AdamState {
        let gradient = HostSlice::new(gradient);
        let AdamState {
            weights,
            exp_avg,
            exp_avg_sq,
            ema,
        } = &mut adam;
        modify(weights, |weights| {
            modify(exp_avg, |exp_avg| {
                modify(exp_avg_sq, |exp_avg_sq| {
                    let parts = (
                        weights.par_chunks_mut(GRAIN),
                        exp_avg.par_chunks_mut(GRAIN),
                        exp_avg_sq.par_chunks_mut(GRAIN),
                        gradient.par_chunks(GRAIN),
                    );
                    parts
                        .into_par_iter()
                        .for_each(|(weights, exp_avg, exp_avg_sq, gradient)| {
                            rows::adamw(weights, exp_avg, exp_avg_sq, gradient, step)
                        });
                });
            });
            modify(ema, |ema| {
                let parts = ema.par_chunks_mut(GRAIN).zip(weights.par_chunks(GRAIN));
                parts.for_each(|(ema, weights)| rows::blend(ema, weights, step.ema_decay));
            });
        });
        adam
    }

    /// Half of the machine's memory, times the fraction of its cores that this process uses.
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
