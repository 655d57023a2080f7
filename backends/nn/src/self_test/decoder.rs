//! The self-test of the decoder's kernels, at a model's widths.

use super::{Check, DecoderShape, ROWS, activations, random};
use crate::Backend;
use crate::kernels::{
    CsrMatrix, Heads, LoraDown, Matrix, Operand, PrefixGroup, RmsNorm, StridedView,
};
use crate::rng::RngKey;

const EPSILON: f32 = 1e-6;

/// Two sequences with a common prefix, and one sequence alone. No segment fills its last tile.
const GROUPS: [PrefixGroup; 2] = [
    PrefixGroup {
        start: 0,
        prefix: 75,
        count: 2,
        suffix: 78,
    },
    PrefixGroup {
        start: 231,
        prefix: 70,
        count: 0,
        suffix: 0,
    },
];

/// A check for each of the decoder's kernels that a model of this shape uses.
pub(super) fn checks(shape: DecoderShape) -> Vec<Check> {
    let DecoderShape {
        hidden,
        intermediate,
        heads,
        qk_norm,
        lora_rank,
    } = shape;
    let hidden_states = move |backend: &Backend, name| activations(backend, name, [ROWS, hidden]);
    let norm = move |backend: &Backend| RmsNorm {
        scale: activations(backend, "scale", [1, hidden]),
        epsilon: EPSILON,
    };
    let gate_up =
        move |backend: &Backend| activations(backend, "gate_up", [ROWS, 2 * intermediate]);
    let mask = RngKey::new(0).dropout_mask(0.3);
    let mut checks = vec![
        Check::new("sparse_mm", move |backend| {
            let sparse = CsrMatrix::gather((0..ROWS).rev());
            let embedded = backend.sparse_mm(
                &random(backend, "table", [ROWS, hidden], 1.0),
                &sparse,
                backend.dtype,
            );
            vec![
                backend.sparse_mm(&embedded, &sparse, burn::tensor::DType::F32),
                embedded,
            ]
        }),
        Check::new("add_rms_norm", move |backend| {
            let (sum, normed) = backend.add_rms_norm(
                &hidden_states(backend, "x"),
                &hidden_states(backend, "delta"),
                &norm(backend),
            );
            vec![sum, normed]
        }),
        Check::new("rms_norm_backward", move |backend| {
            let [x, gradient, residual] =
                ["x", "gradient", "residual"].map(|name| hidden_states(backend, name));
            vec![backend.rms_norm_backward(&x, &norm(backend), &gradient, &residual)]
        }),
        Check::new("swiglu", move |backend| {
            vec![backend.swiglu(&gate_up(backend))]
        }),
        Check::new("swiglu_backward", move |backend| {
            let gradient = activations(backend, "gradient", [ROWS, intermediate]);
            vec![backend.swiglu_backward(&gate_up(backend), &gradient)]
        }),
        Check::new("dropout", move |backend| {
            vec![backend.dropout(&hidden_states(backend, "x"), 3, mask)]
        }),
        Check::new("dropout_backward", move |backend| {
            let copies = activations(backend, "copies", [3 * ROWS, hidden]);
            vec![backend.dropout_backward(&copies, mask, hidden_states(backend, "sum"))]
        }),
        Check::new("attention (rope or attend)", move |backend| {
            attention(backend, heads, &GROUPS, qk_norm, false)
        }),
        Check::new(
            "attention's backward pass (query_gradients, key_gradients or rope_backward)",
            move |backend| attention(backend, heads, &GROUPS, qk_norm, true),
        ),
    ];
    if lora_rank > 0 {
        // The adapters of q, k and v, and the one of the output.
        for (parts, width) in [(3, hidden), (1, heads.queries * heads.width)] {
            let outputs = move |backend: &Backend| lora(backend, parts, lora_rank, [ROWS, width]);
            checks.push(Check::new("LoRA (lora_down)", move |backend| {
                outputs(backend)[..1].to_vec()
            }));
            checks.push(Check::new("LoRA (lora_down_backward)", move |backend| {
                outputs(backend)[1..].to_vec()
            }));
        }
    }
    checks
}

/// Runs attention on random inputs. Returns the output, the logsumexp and, with `backward`, the
/// gradients of q, k and v. No sequence may be longer than 240.
pub fn attention(
    backend: &Backend,
    heads: Heads,
    groups: &[PrefixGroup],
    qk_norm: bool,
    backward: bool,
) -> Vec<Matrix> {
    let Heads {
        queries,
        keys,
        width,
    } = heads;
    let rows = groups.last().map_or(0, PrefixGroup::end);
    let input = |name, shape| random(backend, name, shape, 2.0).cast(backend.dtype);
    let attention = backend.attention(
        heads,
        groups,
        &random(backend, "rotations", [240, width], 1.0),
    );
    let qkv = input("qkv", [rows, heads.packed_width()]);
    let norm = qk_norm.then(|| RmsNorm {
        scale: input("scale", [1, 2 * width]),
        epsilon: EPSILON,
    });
    let attended = attention.forward(&qkv, norm.as_ref());
    let mut outputs = vec![attended.output.clone(), attended.logsumexp.clone()];
    if backward {
        let gradient = input("gradient", [rows, queries * width]);
        let qkv_gradient = attention.backward(&qkv, norm.as_ref(), &attended, &gradient);
        for (first, count) in [(0, queries), (queries, keys), (queries + keys, keys)] {
            outputs.push(qkv_gradient.clone().narrow(1, first * width, count * width));
        }
    }
    outputs
}

/// Runs `parts` LoRA down-projections of one random input. Returns the result, the input's gradient
/// and the gradient of the A matrices.
pub fn lora(
    backend: &Backend,
    parts: usize,
    rank: usize,
    [rows, width]: [usize; 2],
) -> [Matrix; 3] {
    let input = activations(backend, "x", [rows, width]);
    let values = activations(backend, "A", [1, 8 + parts * rank * width]);
    let grad_output = activations(backend, "above", [parts * rows, rank]);
    let grad_input = activations(backend, "below", [rows, width]);
    let adapters = LoraDown {
        input: &input,
        down: Operand::new(
            &values,
            StridedView::row_major(8, [parts * rank, width]).split(parts),
        ),
        mask: RngKey::new(5).dropout_mask(0.3),
    };
    let mut a_gradients = backend.row(vec![0.0; values.dims()[1]]);
    let output = backend.lora_down(adapters);
    let input_gradient =
        backend.lora_down_backward(adapters, &grad_output, grad_input, &mut a_gradients);
    [output, input_gradient, a_gradients]
}
