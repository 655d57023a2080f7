//! A frozen transformer decoder with LoRA adapters. To autograd the whole decoder is one operation,
//! with a hand-written backward pass.

mod layer;
mod lora;
mod memory;

pub use layer::HiddenState;

use crate::Backend;
use crate::autograd::{requires_grad, with_backward};
use crate::backbone::Backbone;
use crate::context::ForwardCtx;
use crate::kernels::{CsrMatrix, Heads, Matrix, PrefixAttention, PrefixGroup, RmsNorm};
use crate::parameters::{ParamId, ParamLayout};
use crate::rng::RngKey;
use anyhow::Result;
use burn::tensor::DType;
use formats::backbone::DecoderConfig;
use layer::DecoderLayer;
use lora::LoraWeights;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The hyperparameters of the LoRA adapters.
#[derive(Clone, Copy, Debug)]
pub struct LoraConfig {
    /// 0 disables LoRA.
    pub rank: usize,
    pub dropout: f64,
}

/// A batch of sequences packed without padding, one token per row.
#[derive(Clone, Debug, Default)]
pub struct PackedRows {
    /// Gathers each token's embedding from the rows of an embedding table.
    pub input: CsrMatrix,
    /// Which tokens attend to which.
    pub groups: Vec<PrefixGroup>,
    /// Pools the final hidden states into the rows of the result.
    pub output: CsrMatrix,
}

/// A Llama or Qwen decoder whose frozen weights are on the device.
pub struct Decoder {
    pub config: DecoderConfig,
    pub lora: LoraConfig,
    layers: Vec<DecoderLayer>,
    final_norm: RmsNorm,
    rope_table: Matrix,
    /// The parameter that holds every layer's adapters, or `None` without LoRA.
    adapters: Option<ParamId>,
    /// The tokens processed so far by forward passes and by backward passes.
    token_counts: [AtomicU64; 2],
}

/// What all layers share during one forward and backward pass.
struct LayerCtx {
    backend: Backend,
    attention: Box<dyn PrefixAttention>,
    /// All adapters, cast to the decoder's type.
    adapters: Option<Matrix>,
    rng: RngKey,
    dropout: f64,
}

impl LayerCtx {
    /// The adapters and the dropout mask for one of a layer's projections, or `None` without LoRA.
    fn adapters(&self, layer: usize, projection: &str) -> Option<LoraWeights<'_>> {
        let mask = self
            .rng
            .fold_in_index(projection, layer)
            .dropout_mask(self.dropout);
        self.adapters
            .as_ref()
            .map(|values| LoraWeights { values, mask })
    }
}

/// The RoPE table, `[positions, head_dim]`: each row has a position's cosines, then its sines. The
/// angles are computed in f32, as Hugging Face computes them.
fn rope_table(backend: &Backend, frequencies: &[f64], positions: usize) -> Matrix {
    let row = |position: usize| {
        let angles = frequencies
            .iter()
            .map(move |&frequency| position as f32 * frequency as f32);
        angles.clone().map(f32::cos).chain(angles.map(f32::sin))
    };
    backend.matrix(
        (0..positions).flat_map(row).collect(),
        [positions, 2 * frequencies.len()],
    )
}

impl Decoder {
    /// Uploads a backbone for sequences of up to `positions` tokens, and registers the LoRA
    /// adapters in `layout`.
    pub fn load(
        backend: &Backend,
        backbone: &Backbone,
        lora: LoraConfig,
        positions: usize,
        layout: &mut ParamLayout,
    ) -> Result<Self> {
        let config = backbone.config.clone();
        // The largest buffer is the MLP's during evaluation, where a batch is about 128 sequences.
        backend.reserve(128 * positions * 2 * config.intermediate_size * backend.dtype.size());
        let mut specs = Vec::new();
        let layers = (0..config.layers)
            .map(|index| DecoderLayer::load(backend, backbone, index, lora.rank, &mut specs));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            final_norm: backbone.norm(backend, &[("norm".into(), config.hidden_size)])?,
            rope_table: rope_table(backend, &config.rope_frequencies, positions),
            adapters: (lora.rank > 0).then(|| layout.add_joined(specs, 1)),
            token_counts: Default::default(),
            config,
            lora,
        })
    }

    /// The tokens processed so far by forward passes and by backward passes.
    pub fn token_counts(&self) -> [u64; 2] {
        self.token_counts
            .each_ref()
            .map(|count| count.load(Ordering::Relaxed))
    }

    /// The numbers of query and key heads, and their width.
    fn heads(&self) -> Heads {
        Heads {
            queries: self.config.heads,
            keys: self.config.kv_heads,
            width: self.config.head_dim,
        }
    }

    /// The hidden state `x + delta` after `depth` layers, with the norm that comes next.
    pub fn add_and_norm(
        &self,
        backend: &Backend,
        depth: usize,
        x: &Matrix,
        delta: &Matrix,
    ) -> HiddenState {
        let norm = self
            .layers
            .get(depth)
            .map_or(&self.final_norm, |layer| &layer.input_norm);
        HiddenState::sum(backend, x, delta, norm)
    }

    /// Prepares a pass, and returns the hidden state before the first layer.
    fn start(
        &self,
        ctx: &ForwardCtx,
        table: &Matrix,
        rows: &PackedRows,
    ) -> (LayerCtx, HiddenState) {
        let backend = ctx.backend;
        self.token_counts[0].fetch_add(rows.input.rows() as u64, Ordering::Relaxed);
        let (rng, dropout) = match ctx.rng {
            Some(rng) => (rng.fold_in("lora"), self.lora.dropout),
            None => (RngKey::new(0), 0.0),
        };
        let layer_ctx = LayerCtx {
            backend: backend.clone(),
            attention: backend.attention(self.heads(), &rows.groups, &self.rope_table),
            adapters: self
                .adapters
                .map(|id| ctx.param(id).without_autodiff().cast(backend.dtype)),
            rng,
            dropout,
        };
        let input = backend.sparse_mm(
            &table.clone().without_autodiff(),
            &rows.input,
            backend.dtype,
        );
        (
            layer_ctx,
            self.add_and_norm(backend, 0, &input, &input.zeros_like()),
        )
    }

    /// A forward pass without gradients. `visit` receives the hidden state at each depth, from 0 to
    /// the number of layers, and returns the state to continue with.
    pub fn infer(
        &self,
        ctx: &ForwardCtx,
        table: &Matrix,
        rows: &PackedRows,
        mut visit: impl FnMut(usize, HiddenState) -> HiddenState,
    ) -> Matrix {
        let (layer_ctx, mut state) = self.start(ctx, table, rows);
        for (depth, layer) in self.layers.iter().enumerate() {
            let saved = layer.forward_to_gate_up(&layer_ctx, &visit(depth, state));
            state = self.add_and_norm(
                ctx.backend,
                depth + 1,
                &saved.middle,
                &layer.mlp_output(ctx.backend, &saved),
            );
        }
        ctx.backend.sparse_mm(
            &visit(self.layers.len(), state).normed,
            &rows.output,
            DType::F32,
        )
    }

    /// A forward pass over embeddings taken from `table`, with gradients if `table` requires them.
    /// The first `recomputed` layers use activation checkpointing: they keep only their input, and
    /// run again in the backward pass.
    pub fn forward(
        self: &Arc<Self>,
        ctx: &ForwardCtx,
        table: Matrix,
        rows: PackedRows,
        recomputed: usize,
    ) -> Matrix {
        if !requires_grad(&table) {
            return self.infer(ctx, &table, &rows, |_, state| state);
        }
        let (layer_ctx, mut state) = self.start(ctx, &table, &rows);
        let mut tape = Vec::new();
        for (depth, layer) in self.layers.iter().enumerate() {
            let saved = layer.forward_to_gate_up(&layer_ctx, &state);
            let next = self.add_and_norm(
                ctx.backend,
                depth + 1,
                &saved.middle,
                &layer.mlp_output(ctx.backend, &saved),
            );
            tape.push((
                std::mem::replace(&mut state, next),
                (depth >= recomputed).then_some(saved),
            ));
        }
        let output = ctx
            .backend
            .sparse_mm(&state.normed, &rows.output, DType::F32);

        let decoder = self.clone();
        let last = state.residual;
        let table_rows = table.dims()[0];
        let adapters = self
            .adapters
            .map_or_else(|| table.clone(), |id| ctx.param(id));
        with_backward([table, adapters], output, move |gradient| {
            let backend = &layer_ctx.backend;
            decoder.token_counts[1].fetch_add(rows.input.rows() as u64, Ordering::Relaxed);
            let mut adapters = backend.empty(
                layer_ctx.adapters.as_ref().map_or([1, 1], Matrix::dims),
                DType::F32,
            );
            let mut gradient = backend.sparse_mm(
                &gradient,
                &rows.output.transposed(rows.input.rows()),
                backend.dtype,
            );
            gradient = backend.rms_norm_backward(
                &last,
                &decoder.final_norm,
                &gradient,
                &last.zeros_like(),
            );
            for (layer, (input, saved)) in decoder.layers.iter().zip(tape).rev() {
                let saved = saved.unwrap_or_else(|| layer.forward_to_gate_up(&layer_ctx, &input));
                gradient = layer.backward(&layer_ctx, input, saved, gradient, &mut adapters);
            }
            let table =
                backend.sparse_mm(&gradient, &rows.input.transposed(table_rows), DType::F32);
            [Some(table), decoder.adapters.map(|_| adapters)]
        })
    }
}
