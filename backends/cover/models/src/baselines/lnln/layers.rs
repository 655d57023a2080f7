//! LNLN's transformer layers. They are pre-norm, and have neither masks nor dropout.

use cover_protocol::baselines::lnln::Lnln;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear};
use nn::operations::rows::{gather, select_sequences};
use nn::operations::{Attention, gelu, leaky_relu};
use nn::parameters::{Init, ParamId, ParamLayout};

const LEAK: f32 = 0.1;

/// Repeats the same tokens for each of `samples` samples.
pub fn repeat_tokens(ctx: &ForwardCtx, tokens: Matrix, samples: usize) -> Matrix {
    select_sequences(ctx, tokens, 1, std::iter::repeat_n(0, samples))
}

/// Concatenates sequences along time, sample by sample.
pub fn concat_sequences(parts: Vec<Matrix>, samples: usize) -> Matrix {
    let width = parts[0].dims()[1] as i64;
    let by_sample = parts.into_iter().map(|x| x.reshape([samples as i64, -1]));
    Matrix::cat(by_sample.collect(), 1).reshape([-1, width])
}

/// Adds the position embeddings `positions` to each sequence.
pub fn add_positions(ctx: &ForwardCtx, x: Matrix, positions: Matrix) -> Matrix {
    let samples = x.dims()[0] / positions.dims()[0];
    repeat_tokens(ctx, positions, samples) + x
}

/// Registers the weight of a linear layer that has no bias.
fn weight_only(layout: &mut ParamLayout, name: String, shape: [usize; 2]) -> ParamId {
    layout.add(format!("{name}.weight"), &shape, Init::fan_in(shape[1]))
}

/// Multi-head attention over the projected queries, keys and values.
fn attend(ctx: &ForwardCtx, projected: [Matrix; 3], samples: usize, heads: usize) -> Matrix {
    let attention = Attention {
        samples,
        heads,
        causal: false,
        dropout: 0.0,
    };
    attention.forward(ctx, projected, "")
}

/// Two linear layers with a leaky ReLU between.
pub struct LeakyMlp([Linear; 2]);

impl LeakyMlp {
    pub fn new(
        layout: &mut ParamLayout,
        name: &str,
        [inputs, hidden, outputs]: [usize; 3],
    ) -> Self {
        Self([
            Linear::new(layout, &format!("{name}.fc1"), &[hidden, inputs]),
            Linear::new(layout, &format!("{name}.fc2"), &[outputs, hidden]),
        ])
    }

    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix) -> Matrix {
        self.0[1].forward(ctx, leaky_relu(ctx, self.0[0].forward(ctx, x), LEAK))
    }
}

/// Attention followed by a GELU feed-forward network, each with a residual connection.
pub struct TransformerLayer {
    /// The norm and weight of the query, key and value projections.
    inputs: [(Affine, ParamId); 3],
    output: Linear,
    norm: Affine,
    hidden: [Linear; 2],
    heads: usize,
}

impl TransformerLayer {
    /// Builds `count` layers under `name`.
    pub fn many(layout: &mut ParamLayout, name: &str, count: usize, settings: &Lnln) -> Vec<Self> {
        let width = settings.width;
        let inner = settings.heads * settings.attention_width;
        let layer = |index| {
            let name = |part: &str| format!("{name}.layers.{index}.{part}");
            Self {
                inputs: ["q", "k", "v"].map(|part| {
                    let norm = Affine::new(layout, &name(&format!("norm_{part}")), width);
                    (norm, weight_only(layout, name(part), [inner, width]))
                }),
                output: Linear::new(layout, &name("out"), &[width, inner]),
                norm: Affine::new(layout, &name("norm_ff"), width),
                hidden: ["fc1", "fc2"]
                    .map(|part| Linear::new(layout, &name(part), &[width, width])),
                heads: settings.heads,
            }
        };
        (0..count).map(layer).collect()
    }

    /// `x` attends to `source`.
    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, source: &Matrix, samples: usize) -> Matrix {
        let projected = [0, 1, 2].map(|i| {
            let (norm, weight) = self.inputs[i];
            let input = [&x, source, source][i];
            ctx.linear(norm.layer_norm(ctx, input.clone()), ctx.param(weight))
        });
        let x = self
            .output
            .forward(ctx, attend(ctx, projected, samples, self.heads))
            + x;
        let hidden = self.hidden[0].forward(ctx, self.norm.layer_norm(ctx, x.clone()));
        self.hidden[1].forward(ctx, gelu(ctx, hidden)) + x
    }
}

/// A transformer encoder over a sequence, optionally preceded by learned tokens.
pub struct TokenEncoder {
    tokens: Option<ParamId>,
    positions: ParamId,
    layers: Vec<TransformerLayer>,
    /// The number of leading tokens of each sequence that form the output.
    kept: usize,
}

impl TokenEncoder {
    /// For sequences of `length` steps. With `learned` tokens, only those form the output.
    pub fn new(
        layout: &mut ParamLayout,
        name: &str,
        [length, learned]: [usize; 2],
        settings: &Lnln,
    ) -> Self {
        let width = settings.width;
        Self {
            tokens: (learned > 0).then(|| {
                layout.add(
                    format!("{name}.tokens"),
                    &[learned, width],
                    Init::Constant(0.0),
                )
            }),
            positions: layout.add(
                format!("{name}.pos"),
                &[learned + length, width],
                Init::Normal(1.0),
            ),
            layers: TransformerLayer::many(layout, name, settings.levels, settings),
            kept: if learned > 0 { learned } else { length },
        }
    }

    /// The state before the first layer and after each layer. The last has only the output tokens.
    pub fn states(&self, ctx: &ForwardCtx, mut x: Matrix, samples: usize) -> Vec<Matrix> {
        if let Some(tokens) = self.tokens {
            x = concat_sequences(
                vec![repeat_tokens(ctx, ctx.param(tokens), samples), x],
                samples,
            );
        }
        let length = x.dims()[0] / samples;
        let mut states = vec![add_positions(ctx, x, ctx.param(self.positions))];
        for (index, layer) in self.layers.iter().enumerate() {
            let mut queries = states[index].clone();
            if index + 1 == self.layers.len() && self.kept < length {
                let kept = |sample| sample * length..sample * length + self.kept;
                queries = gather(ctx, queries, (0..samples).flat_map(kept));
            }
            states.push(layer.forward(ctx, queries, &states[index], samples));
        }
        states
    }

    pub fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        self.states(ctx, x, samples).swap_remove(self.layers.len())
    }
}

/// A layer in which the text attends to audio and to visual, and both results are added to a state.
pub struct HyperLayer {
    query: (Affine, ParamId),
    /// For audio and for visual: the norm, and the weights of the keys and the values.
    sources: [(Affine, [ParamId; 2]); 2],
    state_norm: Affine,
    output: Linear,
    heads: usize,
}

impl HyperLayer {
    pub fn new(layout: &mut ParamLayout, index: usize, &Lnln { width, heads, .. }: &Lnln) -> Self {
        let name = |part: &str| format!("hyper.layers.{index}.{part}");
        Self {
            query: (
                Affine::new(layout, &name("norm_q"), width),
                weight_only(layout, name("q"), [width, width]),
            ),
            sources: ["audio", "vision"].map(|m| {
                let weights = ["k", "v"]
                    .map(|part| weight_only(layout, name(&format!("{part}_{m}")), [width, width]));
                (
                    Affine::new(layout, &name(&format!("norm_{m}")), width),
                    weights,
                )
            }),
            state_norm: Affine::new(layout, &name("norm_state"), width),
            output: Linear::new(layout, &name("out"), &[width, width]),
            heads,
        }
    }

    /// The next state, from the tokens of text, audio and visual.
    pub fn forward(
        &self,
        ctx: &ForwardCtx,
        state: Matrix,
        tokens: [&Matrix; 3],
        samples: usize,
    ) -> Matrix {
        let (norm, weight) = self.query;
        let queries = ctx.linear(norm.layer_norm(ctx, tokens[0].clone()), ctx.param(weight));
        let [audio, visual] = [0, 1].map(|m| {
            let (norm, weights) = self.sources[m];
            let normed = norm.layer_norm(ctx, tokens[m + 1].clone());
            let [keys, values] =
                weights.map(|weight| ctx.linear(normed.clone(), ctx.param(weight)));
            attend(ctx, [queries.clone(), keys, values], samples, self.heads)
        });
        self.state_norm.layer_norm(ctx, state) + self.output.forward(ctx, audio + visual)
    }
}
