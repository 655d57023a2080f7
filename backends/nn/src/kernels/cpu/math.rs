//! Arithmetic on slices, written so that the compiler vectorises it.

use crate::kernels::{StridedView, WriteMode};

/// Compiles functions once for each instruction set, and picks one at run time. The functions that
/// they call must be inlined to benefit.
macro_rules! vectorised {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512dq+avx512vl",
            "x86_64+avx2+fma",
        ))]
        $function
    )*};
}
pub(crate) use vectorised;

const LANES: usize = 16;

/// Folds `term(a[i], b[i])` over all i with `join`. The order is fixed, so the result is
/// deterministic.
#[inline(always)]
fn reduce(
    a: &[f32],
    b: &[f32],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        lanes = std::array::from_fn(|i| join(lanes[i], term(a[i], b[i])));
    }
    let halves: [f32; 8] = std::array::from_fn(|i| join(lanes[i], lanes[i + 8]));
    let quarters: [f32; 4] = std::array::from_fn(|i| join(halves[i], halves[i + 4]));
    let total = join(
        join(quarters[0], quarters[2]),
        join(quarters[1], quarters[3]),
    );
    a_rest
        .iter()
        .zip(b_rest)
        .fold(total, |total, (&a, &b)| join(total, term(a, b)))
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

#[inline(always)]
pub fn sum(x: &[f32]) -> f32 {
    reduce(x, x, 0.0, |x, _| x, |a, b| a + b)
}

#[inline(always)]
pub fn max(x: &[f32]) -> f32 {
    reduce(x, x, f32::MIN, |x, _| x, |a, b| if a > b { a } else { b })
}

/// eˣ to within two units in the last place, for x clamped to ±87. The standard library's `exp` is
/// a function call, which would keep loops from being vectorised.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first with so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-87.0, 87.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUND;
    let power = rounded - ROUND;
    let rest = x - power * LN_2[0] - power * LN_2[1];
    let taylor = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 5040.0, |series, factorial| {
            series * rest + 1.0 / factorial
        });
    taylor * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

/// RMS norm in place.
#[inline(always)]
pub fn rms_norm(x: &mut [f32], scale: &[f32], epsilon: f32) {
    let inverse = inverse_rms(x, epsilon);
    for (x, scale) in x.iter_mut().zip(scale) {
        *x = *x * inverse * scale;
    }
}

/// Turns the gradient of [`rms_norm`]'s result into that of its input `x`.
#[inline(always)]
pub fn rms_norm_backward(gradient: &mut [f32], x: &[f32], scale: &[f32], epsilon: f32) {
    let inverse = inverse_rms(x, epsilon);
    for (gradient, scale) in gradient.iter_mut().zip(scale) {
        *gradient *= scale;
    }
    let projection = dot(gradient, x) * inverse * inverse / x.len() as f32;
    for (gradient, x) in gradient.iter_mut().zip(x) {
        *gradient = (*gradient - x * projection) * inverse;
    }
}

vectorised! {
    /// Shifts and scales a row to mean 0 and variance 1.
    pub fn standardise(row: &mut [f32], epsilon: f32) {
        let mean = sum(row) / row.len() as f32;
        for x in row.iter_mut() {
            *x -= mean;
        }
        let inverse = 1.0 / (dot(row, row) / row.len() as f32 + epsilon).sqrt();
        for x in row.iter_mut() {
            *x *= inverse;
        }
    }
}

/// One input of [`matmul`]: a slice and the view of it to read.
pub type SliceOperand<'a> = (&'a [f32], StridedView);

/// Writes `a · b` to the view `at` of `out`, on `threads` threads.
pub fn matmul(
    a: SliceOperand,
    b: SliceOperand,
    (out, at): (&mut [f32], StridedView),
    write: WriteMode,
    threads: usize,
) {
    at.assert_matmul(a.1, b.1, [a.0.len(), b.0.len(), out.len()]);
    let parallelism = if threads > 1 {
        gemm::Parallelism::Rayon(threads)
    } else {
        gemm::Parallelism::None
    };
    for batch in 0..at.batches {
        let [left, right, at] = [a.1, b.1, at].map(|view| view.batch(batch));
        // SAFETY: all three windows lie inside their slices, as asserted above.
        unsafe {
            gemm::gemm(
                at.rows,
                at.columns,
                left.columns,
                out.as_mut_ptr().add(at.offset),
                at.column_stride as isize,
                at.row_stride as isize,
                write.accumulate,
                a.0.as_ptr().add(left.offset),
                left.column_stride as isize,
                left.row_stride as isize,
                b.0.as_ptr().add(right.offset),
                right.column_stride as isize,
                right.row_stride as isize,
                1.0,
                write.scale,
                false,
                false,
                false,
                parallelism,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for step in -86_000..86_000 {
            let x = step as f32 / 1000.0;
            let error = f64::from(super::exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert!(super::exp(f32::NAN).is_nan());
    }
}
