//! One decoder layer, forward and backward.

use super::Run;
use super::lora::Adapted;
use crate::Backend;
use crate::backbone::Backbone;
use crate::kernels::{Attended, Matrix, Operand, RmsNorm};
use crate::parameters::Spec;
use anyhow::Result;

/// The residual stream between two layers, and its norm as the next reader wants it.
#[derive(Clone)]
pub struct State {
    pub residual: Matrix,
    pub normed: Matrix,
}

impl State {
    pub(super) fn sum(backend: &Backend, x: &Matrix, delta: &Matrix, norm: &RmsNorm) -> Self {
        let (residual, normed) = backend.add_norm(x, delta, norm);
        Self { residual, normed }
    }
}

pub struct Layer {
    index: usize,
    pub input_norm: RmsNorm,
    qkv: Adapted,
    head_norm: Option<RmsNorm>,
    output: Adapted,
    mlp_norm: RmsNorm,
    gate_up: Matrix,
    down: Matrix,
}

/// What a layer's backward pass reads besides its input.
pub struct Saved {
    qkv: Matrix,
    attended: Attended,
    /// What each of the two adapted maps kept.
    narrow: [Option<Matrix>; 2],
    /// The residual stream after attention.
    pub middle: Matrix,
    gate_up: Matrix,
}

impl Layer {
    /// Uploads a layer, and appends its adapters to `specs`.
    pub fn load(
        backend: &Backend,
        backbone: &Backbone,
        index: usize,
        rank: usize,
        specs: &mut Vec<Spec>,
    ) -> Result<Self> {
        let config = &backbone.config;
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let (queries, keys) = (
            config.heads * config.head_dim,
            config.kv_heads * config.head_dim,
        );
        let named = |parts: &[(&str, usize)]| -> Vec<_> {
            parts
                .iter()
                .map(|(part, size)| (format!("layers.{index}.{part}"), *size))
                .collect()
        };
        let qkv = named(&[
            ("self_attn.q_proj", queries),
            ("self_attn.k_proj", keys),
            ("self_attn.v_proj", keys),
        ]);
        let output = named(&[("self_attn.o_proj", hidden)]);
        let head_norm = named(&[
            ("self_attn.q_norm", config.head_dim),
            ("self_attn.k_norm", config.head_dim),
        ]);
        let bias = config
            .qkv_bias
            .then(|| backbone.vector(backend, &qkv, "bias"))
            .transpose()?;
        Ok(Self {
            index,
            input_norm: backbone.norm(backend, &named(&[("input_layernorm", hidden)]))?,
            qkv: Adapted::new(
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
            output: Adapted::new(
                backbone.matrix(backend, &output, queries)?,
                None,
                &output,
                rank,
                specs,
            ),
            mlp_norm: backbone.norm(backend, &named(&[("post_attention_layernorm", hidden)]))?,
            gate_up: backbone.matrix(
                backend,
                &named(&[("mlp.gate_proj", inner), ("mlp.up_proj", inner)]),
                hidden,
            )?,
            down: backbone.matrix(backend, &named(&[("mlp.down_proj", hidden)]), inner)?,
        })
    }

    /// The layer up to its activation, which is as far as a recomputation need go.
    pub fn begin(&self, run: &Run, input: &State) -> Saved {
        let backend = &run.backend;
        let (qkv, qkv_narrow) =
            self.qkv
                .forward(backend, &input.normed, run.adapters(self.index, "qkv"));
        let attended = run.attention.forward(&qkv, self.head_norm.as_ref());
        let (delta, output_narrow) = self.output.forward(
            backend,
            &attended.output,
            run.adapters(self.index, "output"),
        );
        let middle = State::sum(backend, &input.residual, &delta, &self.mlp_norm);
        let gate_up = backend.product(Operand::of(&middle.normed), Operand::of(&self.gate_up).t());
        Saved {
            qkv,
            attended,
            narrow: [qkv_narrow, output_narrow],
            middle: middle.residual,
            gate_up,
        }
    }

    /// What the MLP adds to [`Saved::middle`].
    pub fn finish(&self, backend: &Backend, saved: &Saved) -> Matrix {
        backend.product(
            Operand::of(&backend.swiglu(&saved.gate_up)),
            Operand::of(&self.down).t(),
        )
    }

    /// From the gradient of the layer's output to that of its input. The adapters' gradients go
    /// to their places in `out`.
    pub fn backward(
        &self,
        run: &Run,
        input: State,
        saved: Saved,
        gradient: Matrix,
        out: &mut Matrix,
    ) -> Matrix {
        let backend = &run.backend;
        let Saved {
            qkv,
            attended,
            narrow: [qkv_narrow, output_narrow],
            middle,
            gate_up,
        } = saved;
        let mut through =
            |map: &Adapted, name, x: &Matrix, narrow: Option<Matrix>, above: &Matrix| {
                let below = map.backward(backend, above);
                match run.adapters(self.index, name).zip(narrow) {
                    Some((adapters, narrow)) => {
                        map.adapters_backward(backend, adapters, [x, &narrow], above, below, out)
                    }
                    None => below,
                }
            };

        // Each assignment frees the step before.
        let mut branch = backend.product(Operand::of(&gradient), Operand::of(&self.down));
        branch = backend.swiglu_backward(&{ gate_up }, &branch);
        branch = backend.product(Operand::of(&branch), Operand::of(&self.gate_up));
        let gradient = backend.norm_backward(&{ middle }, &self.mlp_norm, &branch, &{ gradient });
        branch = through(
            &self.output,
            "output",
            &attended.output,
            output_narrow,
            &gradient,
        );
        branch = run
            .attention
            .backward(&{ qkv }, self.head_norm.as_ref(), &{ attended }, &branch);
        branch = through(&self.qkv, "qkv", &input.normed, qkv_narrow, &branch);
        backend.norm_backward(&input.residual, &self.input_norm, &branch, &gradient)
    }
}
