//! One decoder layer, forward and backward.

use super::LayerCtx;
use super::lora::LoraLinear;
use crate::Backend;
use crate::backbone::Backbone;
use crate::kernels::{AttentionOutput, Matrix, Operand, RmsNorm};
use crate::parameters::ParamSpec;
use anyhow::Result;

/// The hidden state between two layers. Both fields are `[tokens, hidden_size]`.
#[derive(Clone)]
pub struct HiddenState {
    pub residual: Matrix,
    /// `residual` after the next layer's input norm, or after the final norm.
    pub normed: Matrix,
}

impl HiddenState {
    /// The state `x + delta`.
    pub(super) fn sum(backend: &Backend, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> Self {
        let (residual, normed) = backend.add_rms_norm(x, delta, norm);
        Self { residual, normed }
    }
}

/// A pre-norm transformer layer, with LoRA on the attention's projections and a SwiGLU MLP.
pub struct DecoderLayer {
    index: usize,
    pub input_norm: RmsNorm,
    qkv: LoraLinear,
    /// Qwen3's norm of each query and key head.
    head_norm: Option<RmsNorm>,
    output: LoraLinear,
    mlp_norm: RmsNorm,
    /// The MLP's gate and up projections, stacked: `[2 · intermediate_size, hidden_size]`.
    gate_up: Matrix,
    down: Matrix,
}

/// The activations that a layer's backward pass reads, besides the layer's input.
pub struct SavedActivations {
    qkv: Matrix,
    attended: AttentionOutput,
    /// The LoRA down-projections of `qkv` and of `output`.
    down_projected: [Option<Matrix>; 2],
    /// The residual stream after attention.
    pub middle: Matrix,
    gate_up: Matrix,
}

impl DecoderLayer {
    /// Uploads layer `index`, and appends the specs of its adapters to `specs`.
    pub fn load(
        backend: &Backend,
        backbone: &Backbone,
        index: usize,
        rank: usize,
        specs: &mut Vec<ParamSpec>,
    ) -> Result<Self> {
        let config = &backbone.config;
        let hidden = config.hidden_size;
        let inner = config.intermediate_size;
        let queries = config.heads * config.head_dim;
        let keys = config.kv_heads * config.head_dim;
        let full_names = |parts: &[(&str, usize)]| -> Vec<_> {
            parts
                .iter()
                .map(|(part, size)| (format!("layers.{index}.{part}"), *size))
                .collect()
        };
        let qkv = full_names(&[
            ("self_attn.q_proj", queries),
            ("self_attn.k_proj", keys),
            ("self_attn.v_proj", keys),
        ]);
        let output = full_names(&[("self_attn.o_proj", hidden)]);
        let head_norm = full_names(&[
            ("self_attn.q_norm", config.head_dim),
            ("self_attn.k_norm", config.head_dim),
        ]);
        let bias = config
            .qkv_bias
            .then(|| backbone.vector(backend, &qkv, "bias"))
            .transpose()?;
        Ok(Self {
            index,
            input_norm: backbone.norm(backend, &full_names(&[("input_layernorm", hidden)]))?,
            qkv: LoraLinear::new(
                backbone.matrix(backend, &qkv, hidden)?,
                bias,
                &qkv,
                rank,
                specs,
            ),
            head_norm: config
                .qk_norm
                .then(|| backbone.norm(backend, &head_norm))
                .transpose()?,
            output: LoraLinear::new(
                backbone.matrix(backend, &output, queries)?,
                None,
                &output,
                rank,
                specs,
            ),
            mlp_norm: backbone.norm(
                backend,
                &full_names(&[("post_attention_layernorm", hidden)]),
            )?,
            gate_up: backbone.matrix(
                backend,
                &full_names(&[("mlp.gate_proj", inner), ("mlp.up_proj", inner)]),
                hidden,
            )?,
            down: backbone.matrix(backend, &full_names(&[("mlp.down_proj", hidden)]), inner)?,
        })
    }

    /// Runs the layer up to the MLP's activation, which is all that the backward pass needs.
    pub fn forward_to_gate_up(
        &self,
        layer_ctx: &LayerCtx,
        input: &HiddenState,
    ) -> SavedActivations {
        let backend = &layer_ctx.backend;
        let (qkv, qkv_down) = self.qkv.forward(
            backend,
            &input.normed,
            layer_ctx.adapters(self.index, "qkv"),
        );
        let attended = layer_ctx.attention.forward(&qkv, self.head_norm.as_ref());
        let (delta, output_down) = self.output.forward(
            backend,
            &attended.output,
            layer_ctx.adapters(self.index, "output"),
        );
        let middle = HiddenState::sum(backend, &input.residual, &delta, &self.mlp_norm);
        let gate_up = backend.matmul(
            Operand::whole(&middle.normed),
            Operand::whole(&self.gate_up).t(),
        );
        SavedActivations {
            qkv,
            attended,
            down_projected: [qkv_down, output_down],
            middle: middle.residual,
            gate_up,
        }
    }

    /// Runs the rest of the MLP. The layer's output is this plus [`SavedActivations::middle`].
    pub fn mlp_output(&self, backend: &Backend, saved: &SavedActivations) -> Matrix {
        backend.matmul(
            Operand::whole(&backend.swiglu(&saved.gate_up)),
            Operand::whole(&self.down).t(),
        )
    }

    /// Returns the gradient of the layer's input, given that of its output. The adapters' gradients
    /// are written to their ranges of `out`.
    pub fn backward(
        &self,
        layer_ctx: &LayerCtx,
        input: HiddenState,
        saved: SavedActivations,
        gradient: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        let backend = &layer_ctx.backend;
        let SavedActivations {
            qkv,
            attended,
            down_projected: [qkv_down, output_down],
            middle,
            gate_up,
        } = saved;
        let mut linear_backward = |projection: &LoraLinear,
                                   name,
                                   x: &Matrix,
                                   down_projected: Option<Matrix>,
                                   grad_output: &Matrix| {
            let grad_input = projection.backward(backend, grad_output);
            match layer_ctx.adapters(self.index, name).zip(down_projected) {
                Some((adapters, down_projected)) => projection.adapters_backward(
                    backend,
                    adapters,
                    [x, &down_projected],
                    grad_output,
                    grad_input,
                    out,
                ),
                None => grad_input,
            }
        };

        // Every activation and gradient is freed as soon as it has been used.
        let mut branch = backend.matmul(Operand::whole(&gradient), Operand::whole(&self.down));
        branch = backend.swiglu_backward(&gate_up, &branch);
        drop(gate_up);
        branch = backend.matmul(Operand::whole(&branch), Operand::whole(&self.gate_up));
        let grad_middle = backend.rms_norm_backward(&middle, &self.mlp_norm, &branch, &gradient);
        drop(middle);
        drop(gradient);
        branch = linear_backward(
            &self.output,
            "output",
            &attended.output,
            output_down,
            &grad_middle,
        );
        branch = layer_ctx
            .attention
            .backward(&qkv, self.head_norm.as_ref(), &attended, &branch);
        drop(qkv);
        drop(attended);
        branch = linear_backward(&self.qkv, "qkv", &input.normed, qkv_down, &branch);
        backend.rms_norm_backward(&input.residual, &self.input_norm, &branch, &grad_middle)
    }
}
