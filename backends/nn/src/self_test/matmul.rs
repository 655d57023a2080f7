//! The self-test of cuBLAS: each transposition, result type and kind of batch.

use super::{Check, DecoderShape, ROWS, random};
use crate::Backend;
use crate::kernels::{Matrix, Operand, StridedView, WriteMode};

/// `[m, k] · [k, n]` for each matrix of a batch.
#[derive(Clone, Copy)]
struct Gemm {
    m: usize,
    k: usize,
    n: usize,
    batches: usize,
    /// Whether the inputs are f32 rather than of the decoder's type.
    f32_inputs: bool,
    /// Whether the output is f32 rather than of the decoder's type.
    f32_result: bool,
}

/// A random buffer, and a view of it with a gap before each row.
fn padded(
    backend: &Backend,
    name: &str,
    [rows, columns]: [usize; 2],
    batches: usize,
    is_f32: bool,
) -> (Matrix, StridedView) {
    // cuBLAS picks its kernel by alignment, and the decoder's rows start at multiples of 16 bytes.
    let stride = (columns + 8).next_multiple_of(8);
    let whole = StridedView::row_major(0, [batches * rows, stride]);
    // A buffer of one row stays contiguous when it is cast, as a matmul's output must be.
    let mut buffer = random(backend, name, [1, whole.rows * whole.columns], 1.0);
    if is_f32 {
        // Fills the mantissas, so that TF32 shows where f32 was asked for.
        buffer = buffer * 0.7;
    } else {
        buffer = buffer.cast(backend.dtype);
    }
    (buffer, whole.columns(8..columns + 8).split(batches))
}

impl Gemm {
    /// The results of the matmul when it overwrites its output, and when it accumulates.
    fn outputs(self, backend: &Backend, transposed: [bool; 2]) -> Vec<Matrix> {
        let operand = |name, [rows, columns]: [usize; 2], transposed| {
            let stored = if transposed {
                [columns, rows]
            } else {
                [rows, columns]
            };
            let (buffer, view) = padded(backend, name, stored, self.batches, self.f32_inputs);
            let view = if transposed { view.t() } else { view };
            (buffer, view)
        };
        let (a, a_window) = operand("a", [self.m, self.k], transposed[0]);
        let (b, b_window) = operand("b", [self.k, self.n], transposed[1]);
        let matmul = |a_window, write: WriteMode| {
            let (mut c, view) = padded(
                backend,
                "c",
                [self.m, self.n],
                self.batches,
                self.f32_result,
            );
            // The scale keeps the product as large as what it is added to.
            let write = write.scaled((self.k as f32).powf(-0.5));
            backend.matmul_into(
                Operand::new(&a, a_window),
                Operand::new(&b, b_window),
                &mut c,
                view,
                write,
            );
            c
        };
        // The second case also broadcasts one matrix over the batch.
        vec![
            matmul(a_window, WriteMode::SET),
            matmul(a_window.batch(0), WriteMode::ADD),
        ]
    }
}

/// A check for each transposition of a few products, including the decoder's if one is given.
pub(super) fn checks(decoder: Option<DecoderShape>) -> Vec<Check> {
    let small = Gemm {
        m: 50,
        k: 37,
        n: 74,
        batches: 3,
        f32_inputs: true,
        f32_result: true,
    };
    let mut gemms = vec![
        small,
        Gemm { n: 1, ..small },
        Gemm {
            m: ROWS,
            k: 768,
            n: 128,
            batches: 1,
            ..small
        },
    ];
    if let Some(shape) = decoder {
        let frozen = Gemm {
            m: ROWS,
            k: shape.hidden,
            n: shape.heads.queries * shape.heads.width,
            batches: 1,
            f32_inputs: false,
            f32_result: false,
        };
        let lora = Gemm {
            n: shape.lora_rank.max(1),
            batches: 3,
            ..frozen
        };
        let lora_gradient = Gemm {
            m: shape.hidden,
            k: ROWS,
            f32_result: true,
            ..lora
        };
        gemms.extend([frozen, lora, lora_gradient]);
    }
    let mut checks = Vec::new();
    for gemm in gemms {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            // cuBLAS is column-major, so its first operand is our second.
            let [second, first] = transposed.map(|transposed| if transposed { 't' } else { 'n' });
            let Gemm {
                m, k, n, batches, ..
            } = gemm;
            let name = format!(
                "cuBLAS's gemm_{first}{second}, with m = {n}, n = {m}, k = {k} and a batch of {batches}"
            );
            checks.push(Check::new(name, move |backend| {
                gemm.outputs(backend, transposed)
            }));
        }
    }
    checks
}
