//! The frozen language model with LoRA, as one operation with a hand-written backward pass.

mod layer;
mod lora;
mod memory;

pub use layer::State;

use crate::Backend;
use crate::backbone::Backbone;
use crate::custom::{tracked, with_gradient};
use crate::draws::Draws;
use crate::kernels::{Attention, Group, Heads, Matrix, RmsNorm, RowMix};
use crate::parameters::{Layout, Slot};
use crate::pass::Pass;
use anyhow::Result;
use burn::tensor::DType;
use formats::backbone::DecoderConfig;
use layer::Layer;
use lora::Adapters;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The size of the adapters.
#[derive(Clone, Copy, Debug)]
pub struct Lora {
    /// 0 for none.
    pub rank: usize,
    pub dropout: f64,
}

/// The rows of one pass: what they are made of, who attends to whom, and what is wanted of them.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    /// Makes the input embeddings from the rows of a table.
    pub input: RowMix,
    pub groups: Vec<Group>,
    /// Makes the result from the final states.
    pub output: RowMix,
}

pub struct Decoder {
    pub config: DecoderConfig,
    pub lora: Lora,
    layers: Vec<Layer>,
    final_norm: RmsNorm,
    rotations: Matrix,
    adapters: Option<Slot>,
    tokens: [AtomicU64; 2],
}

/// What all layers of one pass share.
struct Run {
    backend: Backend,
    attention: Box<dyn Attention>,
    /// In the decoder's type.
    adapters: Option<Matrix>,
    dropout: (Draws, f64),
}

impl Run {
    fn adapters(&self, layer: usize, map: &str) -> Option<Adapters<'_>> {
        let mask = self.dropout.0.nth(map, layer).mask(self.dropout.1);
        self.adapters
            .as_ref()
            .map(|values| Adapters { values, mask })
    }
}

/// The cosines and then the sines at each position. The angles are f32, as in Hugging Face's.
fn rotations(backend: &Backend, frequencies: &[f64], positions: usize) -> Matrix {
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
    /// Uploads a backbone for sequences of up to `positions` tokens, and adds its adapters to
    /// `layout`.
    pub fn load(
        backend: &Backend,
        backbone: &Backbone,
        lora: Lora,
        positions: usize,
        layout: &mut Layout,
    ) -> Result<Self> {
        let config = backbone.config.clone();
        // The largest buffer is the MLP's in a validation, which packs into about 128 sequences.
        backend
            .expect_buffers(128 * positions * 2 * config.intermediate_size * backend.dtype.size());
        let mut specs = Vec::new();
        let layers = (0..config.layers)
            .map(|index| Layer::load(backend, backbone, index, lora.rank, &mut specs));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            final_norm: backbone.norm(backend, &[("norm".into(), config.hidden_size)])?,
            rotations: rotations(backend, &config.rope_frequencies, positions),
            adapters: (lora.rank > 0).then(|| layout.add_joined(specs, 1)),
            tokens: Default::default(),
            config,
            lora,
        })
    }

    /// The rows that have gone through it so far, forwards and backwards.
    pub fn tokens(&self) -> [u64; 2] {
        self.tokens
            .each_ref()
            .map(|count| count.load(Ordering::Relaxed))
    }

    fn heads(&self) -> Heads {
        Heads {
            queries: self.config.heads,
            keys: self.config.kv_heads,
            width: self.config.head_dim,
        }
    }

    /// The stream `x + delta` after `depth` layers.
    pub fn state(&self, backend: &Backend, depth: usize, x: &Matrix, delta: &Matrix) -> State {
        let norm = self
            .layers
            .get(depth)
            .map_or(&self.final_norm, |layer| &layer.input_norm);
        State::sum(backend, x, delta, norm)
    }

    fn start(&self, pass: &Pass, table: &Matrix, rows: &Rows) -> (Run, State) {
        let backend = pass.backend;
        self.tokens[0].fetch_add(rows.input.rows() as u64, Ordering::Relaxed);
        let run = Run {
            backend: backend.clone(),
            attention: backend.attention(self.heads(), &rows.groups, &self.rotations),
            adapters: self
                .adapters
                .map(|slot| pass.get(slot).without_autodiff().cast(backend.dtype)),
            dropout: pass.draws.map_or((Draws::new(0), 0.0), |draws| {
                (draws.of("lora"), self.lora.dropout)
            }),
        };
        let input = backend.mix_rows(
            &table.clone().without_autodiff(),
            &rows.input,
            backend.dtype,
        );
        (run, self.state(backend, 0, &input, &input.zeros_like()))
    }

    /// The result without gradients. `visit` sees the stream at every depth from 0 to the number
    /// of layers, and may change it.
    pub fn infer(
        &self,
        pass: &Pass,
        table: &Matrix,
        rows: &Rows,
        mut visit: impl FnMut(usize, State) -> State,
    ) -> Matrix {
        let (run, mut state) = self.start(pass, table, rows);
        for (depth, layer) in self.layers.iter().enumerate() {
            let saved = layer.begin(&run, &visit(depth, state));
            state = self.state(
                pass.backend,
                depth + 1,
                &saved.middle,
                &layer.finish(pass.backend, &saved),
            );
        }
        pass.backend.mix_rows(
            &visit(self.layers.len(), state).normed,
            &rows.output,
            DType::F32,
        )
    }

    /// The result, with gradients if `table` has them. The first `recomputed` layers keep only
    /// their input, and run again in the backward pass.
    pub fn forward(
        self: &Arc<Self>,
        pass: &Pass,
        table: Matrix,
        rows: Rows,
        recomputed: usize,
    ) -> Matrix {
        if !tracked(&table) {
            return self.infer(pass, &table, &rows, |_, state| state);
        }
        let (run, mut state) = self.start(pass, &table, &rows);
        let mut tape = Vec::new();
        for (depth, layer) in self.layers.iter().enumerate() {
            let saved = layer.begin(&run, &state);
            let next = self.state(
                pass.backend,
                depth + 1,
                &saved.middle,
                &layer.finish(pass.backend, &saved),
            );
            tape.push((
                std::mem::replace(&mut state, next),
                (depth >= recomputed).then_some(saved),
            ));
        }
        let output = pass
            .backend
            .mix_rows(&state.normed, &rows.output, DType::F32);

        let (decoder, last, table_rows) = (self.clone(), state.residual, table.dims()[0]);
        let adapters = self
            .adapters
            .map_or_else(|| table.clone(), |slot| pass.get(slot));
        with_gradient([table, adapters], output, move |gradient| {
            let backend = &run.backend;
            decoder.tokens[1].fetch_add(rows.input.rows() as u64, Ordering::Relaxed);
            let mut adapters = backend.empty(
                run.adapters.as_ref().map_or([1, 1], Matrix::dims),
                DType::F32,
            );
            let mut gradient = backend.mix_rows(
                &gradient,
                &rows.output.transposed(rows.input.rows()),
                backend.dtype,
            );
            gradient =
                backend.norm_backward(&last, &decoder.final_norm, &gradient, &last.zeros_like());
            for (layer, (input, saved)) in decoder.layers.iter().zip(tape).rev() {
                let saved = saved.unwrap_or_else(|| layer.begin(&run, &input));
                gradient = layer.backward(&run, input, saved, gradient, &mut adapters);
            }
            let table = backend.mix_rows(&gradient, &rows.input.transposed(table_rows), DType::F32);
            [Some(table), decoder.adapters.map(|_| adapters)]
        })
    }
}
