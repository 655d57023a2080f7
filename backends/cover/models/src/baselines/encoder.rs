//! MulT's transformer encoder: pre-norm and causal. As a cross encoder, it attends to the same
//! source sequence in every layer.

use nn::autograd::with_backward;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::kernels::cpu::host::{HostSlice, matrix};
use nn::layers::{Affine, Linear};
use nn::operations::{Attention, relu, rows::gather};
use nn::parameters::{Init, ParamLayout};
use std::collections::HashMap;
use std::sync::Mutex;

/// An encoder's sizes and dropout rates.
#[derive(Clone, Copy, Debug)]
pub struct EncoderConfig {
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
    /// Whether a sinusoidal position encoding is added to the input.
    pub positions: bool,
    pub embed_dropout: f64,
    pub attention_dropout: f64,
    pub relu_dropout: f64,
    pub residual_dropout: f64,
}

impl EncoderConfig {
    /// A configuration with position encoding and without dropout.
    pub fn new(width: usize, heads: usize, layers: usize) -> Self {
        Self {
            width,
            heads,
            layers,
            positions: true,
            embed_dropout: 0.0,
            attention_dropout: 0.0,
            relu_dropout: 0.0,
            residual_dropout: 0.0,
        }
    }
}

/// Attention followed by a ReLU feed-forward network, each with a residual connection.
struct EncoderLayer {
    name: String,
    /// The query, key and value projections.
    inputs: [Linear; 3],
    output: Linear,
    hidden: [Linear; 2],
    norms: [Affine; 2],
}

impl EncoderLayer {
    fn new(layout: &mut ParamLayout, name: String, width: usize) -> Self {
        let zero = Init::Constant(0.0);
        let inputs = Linear::packed(layout, &format!("{name}.self_attn.in_proj"), width);
        let mut linear = |part: &str, rows, columns| Linear {
            weight: layout.add(
                format!("{name}.{part}.weight"),
                &[rows, columns],
                Init::xavier(rows, columns),
            ),
            bias: layout.add(format!("{name}.{part}.bias"), &[rows], zero),
        };
        Self {
            inputs,
            output: linear("self_attn.out_proj", width, width),
            hidden: [
                linear("fc1", 4 * width, width),
                linear("fc2", width, 4 * width),
            ],
            norms: [0, 1].map(|i| Affine::new(layout, &format!("{name}.layer_norms.{i}"), width)),
            name,
        }
    }

    /// Projects normed inputs to keys and values.
    fn keys_values(&self, ctx: &ForwardCtx, [keys, values]: [Matrix; 2]) -> [Matrix; 2] {
        [(1, keys), (2, values)].map(|(i, x)| self.inputs[i].forward(ctx, x))
    }

    /// `x` is the residual stream, and `normed` is its norm, from which the queries are projected.
    fn forward(
        &self,
        ctx: &ForwardCtx,
        config: &EncoderConfig,
        [x, normed]: [Matrix; 2],
        [keys, values]: [Matrix; 2],
        samples: usize,
    ) -> Matrix {
        let purpose = |part: &str| format!("{}.{part}", self.name);
        let attention = Attention {
            samples,
            heads: config.heads,
            causal: true,
            dropout: config.attention_dropout,
        };
        let projected = [self.inputs[0].forward(ctx, normed), keys, values];
        let attended = self.output.forward(
            ctx,
            attention.forward(ctx, projected, &purpose("attention")),
        );
        let x = ctx.dropout(attended, config.residual_dropout, &purpose("attended")) + x;
        let hidden = self.hidden[0].forward(ctx, self.norms[1].layer_norm(ctx, x.clone()));
        let hidden = ctx.dropout(relu(ctx, hidden), config.relu_dropout, &purpose("relu"));
        let change = self.hidden[1].forward(ctx, hidden);
        ctx.dropout(change, config.residual_dropout, &purpose("change")) + x
    }
}

/// A stack of encoder layers. Its dropout streams are named after it, so in training mode it may
/// run only once in a pass.
pub struct Encoder {
    name: String,
    config: EncoderConfig,
    layers: Vec<EncoderLayer>,
    norm: Affine,
    /// A cache of the position encoding for each sequence length.
    position_encodings: Mutex<HashMap<usize, Matrix>>,
}

impl Encoder {
    pub fn new(layout: &mut ParamLayout, name: &str, config: EncoderConfig) -> Self {
        let layer =
            |index| EncoderLayer::new(layout, format!("{name}.layers.{index}"), config.width);
        Self {
            name: name.to_owned(),
            config,
            position_encodings: Mutex::default(),
            layers: (0..config.layers).map(layer).collect(),
            norm: Affine::new(layout, &format!("{name}.layer_norm"), config.width),
        }
    }

    /// The position encoding of this many steps, `[1, steps · width]`.
    fn position_encoding(&self, ctx: &ForwardCtx, steps: usize) -> Matrix {
        let width = self.config.width;
        let half = self.config.width / 2;
        let value = |at: usize| {
            let frequency = 10_000_f32.powf(-((at % half) as f32) / (half - 1) as f32);
            let angle = (at / width + 1) as f32 * frequency;
            if at % width < half {
                angle.sin()
            } else {
                angle.cos()
            }
        };
        let new = || ctx.backend.row((0..steps * width).map(value).collect());
        self.position_encodings
            .lock()
            .expect("no forward pass has panicked")
            .entry(steps)
            .or_insert_with(new)
            .clone()
    }

    /// Scales `x` by √width, and adds the position encoding to each step whose first channel is not
    /// exactly 0.
    pub fn embed(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        let [rows, width] = x.dims();
        let values = x.clone().without_autodiff();
        let scale = (width as f32).sqrt();
        let steps = rows / samples;
        if !self.config.positions {
            return x * scale;
        }
        let position_encoding = self.position_encoding(ctx, steps);
        let output = if ctx.on_cpu() {
            let mut output = HostSlice::new(&values).to_vec();
            let position_encoding = HostSlice::new(&position_encoding);
            for (row, position_encoding) in output
                .chunks_mut(width)
                .zip(position_encoding.chunks(width).cycle())
            {
                let present = f32::from(row[0] != 0.0);
                for (x, position_encoding) in row.iter_mut().zip(position_encoding) {
                    *x = *x * scale + position_encoding * present;
                }
            }
            matrix(output, [rows, width])
        } else {
            let present = values.clone().narrow(1, 0, 1).not_equal_elem(0.0).float();
            let position_encodings =
                present.reshape([samples, steps, 1]) * position_encoding.reshape([1, steps, width]);
            values * scale + position_encodings.reshape([rows, width])
        };
        with_backward([x], output, move |gradient| [Some(gradient * scale)])
    }

    /// The embedding dropout. `role` names the random stream.
    fn embedding_dropout(&self, ctx: &ForwardCtx, embedded: Matrix, role: &str) -> Matrix {
        ctx.dropout(
            embedded,
            self.config.embed_dropout,
            &format!("{}.{role}", self.name),
        )
    }

    /// Each layer's keys and values, projected from `source`.
    pub fn keys_values(
        &self,
        ctx: &ForwardCtx,
        source: Matrix,
        samples: usize,
    ) -> Vec<[Matrix; 2]> {
        let source = self.embed(ctx, source, samples);
        let [keys, values] =
            ["keys", "values"].map(|role| self.embedding_dropout(ctx, source.clone(), role));
        let separate_dropout = ctx.is_training() && self.config.embed_dropout > 0.0;
        let of_layer = |layer: &EncoderLayer| {
            let norm = |x: &Matrix| layer.norms[0].layer_norm(ctx, x.clone());
            let keys = norm(&keys);
            let values = if separate_dropout {
                norm(&values)
            } else {
                keys.clone()
            };
            layer.keys_values(ctx, [keys, values])
        };
        self.layers.iter().map(of_layer).collect()
    }

    /// The state of a cross encoder after one layer for each entry of `keys_values`, before the
    /// final norm.
    pub fn cross_state(
        &self,
        ctx: &ForwardCtx,
        x: Matrix,
        keys_values: &[[Matrix; 2]],
        samples: usize,
    ) -> Matrix {
        let x = self.embedding_dropout(ctx, self.embed(ctx, x, samples), "queries");
        self.layers
            .iter()
            .zip(keys_values)
            .fold(x, |x, (layer, keys_values)| {
                let normed = layer.norms[0].layer_norm(ctx, x.clone());
                layer.forward(ctx, &self.config, [x, normed], keys_values.clone(), samples)
            })
    }

    /// Cross attention from `x` to keys and values from [`Self::keys_values`].
    pub fn attend(
        &self,
        ctx: &ForwardCtx,
        x: Matrix,
        keys_values: &[[Matrix; 2]],
        samples: usize,
    ) -> Matrix {
        self.norm
            .layer_norm(ctx, self.cross_state(ctx, x, keys_values, samples))
    }

    /// Cross attention from `x` to `source`, whose sequences may have another length.
    pub fn cross(&self, ctx: &ForwardCtx, x: Matrix, source: Matrix, samples: usize) -> Matrix {
        self.attend(ctx, x, &self.keys_values(ctx, source, samples), samples)
    }

    /// Self-attention over `x`. The last layer computes only the rows that `keep` selects.
    fn self_attend(
        &self,
        ctx: &ForwardCtx,
        x: Matrix,
        samples: usize,
        keep: impl Fn(Matrix) -> Matrix,
    ) -> Matrix {
        let mut x = self.embedding_dropout(ctx, self.embed(ctx, x, samples), "queries");
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = layer.norms[0].layer_norm(ctx, x.clone());
            let mut queries = normed.clone();
            if index + 1 == self.layers.len() {
                x = keep(x);
                queries = keep(queries);
            }
            let keys_values = layer.keys_values(ctx, [normed.clone(), normed]);
            x = layer.forward(ctx, &self.config, [x, queries], keys_values, samples);
        }
        self.norm.layer_norm(ctx, x)
    }

    /// Self-attention over `x`.
    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        self.self_attend(ctx, x, samples, |x| x)
    }

    /// The last step of each sequence of [`Self::forward`]: `[samples, width]`.
    pub fn last_step(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        let steps = x.dims()[0] / samples;
        self.self_attend(ctx, x, samples, |x| {
            gather(ctx, x, (1..=samples).map(|sample| sample * steps - 1))
        })
    }
}
