//! LNLN's transformer layers. They are pre-norm, and have neither masks nor dropout.

use cover_protocol::baselines::lnln::Lnln;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear};
use nn::operations::rows::{gather, select};
use nn::operations::{Attention, gelu, leaky_relu};
use nn::parameters::{Init, Layout, Slot};
use nn::pass::Pass;

const LEAK: f32 = 0.1;

/// The same learned tokens for each of `samples`.
pub fn repeated(pass: &Pass, tokens: Matrix, samples: usize) -> Matrix {
    select(pass, tokens, 1, std::iter::repeat_n(0, samples))
}

/// For each sample its tokens of the first part, then those of the next.
pub fn joined(parts: Vec<Matrix>, samples: usize) -> Matrix {
    let width = parts[0].dims()[1] as i64;
    let by_sample = parts.into_iter().map(|x| x.reshape([samples as i64, -1]));
    Matrix::cat(by_sample.collect(), 1).reshape([-1, width])
}

/// Each sequence plus the same `positions`.
pub fn placed(pass: &Pass, x: Matrix, positions: Matrix) -> Matrix {
    let samples = x.dims()[0] / positions.dims()[0];
    repeated(pass, positions, samples) + x
}

fn unbiased(layout: &mut Layout, name: String, shape: [usize; 2]) -> Slot {
    layout.add(format!("{name}.weight"), &shape, Init::fan_in(shape[1]))
}

fn attend(pass: &Pass, projected: [Matrix; 3], samples: usize, heads: usize) -> Matrix {
    let attention = Attention {
        samples,
        heads,
        causal: false,
        dropout: 0.0,
    };
    attention.forward(pass, projected, "")
}

/// Two linear layers with a leaky ReLU between.
pub struct Judge([Linear; 2]);

impl Judge {
    pub fn new(layout: &mut Layout, name: &str, [inputs, hidden, outputs]: [usize; 3]) -> Self {
        Self([
            Linear::new(layout, &format!("{name}.fc1"), &[hidden, inputs]),
            Linear::new(layout, &format!("{name}.fc2"), &[outputs, hidden]),
        ])
    }

    pub fn forward(&self, pass: &Pass, x: Matrix) -> Matrix {
        self.0[1].forward(pass, leaky_relu(pass, self.0[0].forward(pass, x), LEAK))
    }
}

pub struct Layer {
    /// Of the queries, the keys and the values.
    inputs: [(Affine, Slot); 3],
    output: Linear,
    norm: Affine,
    hidden: [Linear; 2],
    heads: usize,
}

impl Layer {
    /// `count` layers under `name`.
    pub fn many(layout: &mut Layout, name: &str, count: usize, settings: &Lnln) -> Vec<Self> {
        let (width, inner) = (settings.width, settings.heads * settings.attention_width);
        let layer = |index| {
            let name = |part: &str| format!("{name}.layers.{index}.{part}");
            Self {
                inputs: ["q", "k", "v"].map(|part| {
                    let norm = Affine::new(layout, &name(&format!("norm_{part}")), width);
                    (norm, unbiased(layout, name(part), [inner, width]))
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

    pub fn forward(&self, pass: &Pass, x: Matrix, source: &Matrix, samples: usize) -> Matrix {
        let projected = [0, 1, 2].map(|i| {
            let ((norm, weight), input) = (self.inputs[i], [&x, source, source][i]);
            pass.linear(norm.layer_norm(pass, input.clone()), pass.get(weight))
        });
        let x = self
            .output
            .forward(pass, attend(pass, projected, samples, self.heads))
            + x;
        let hidden = self.hidden[0].forward(pass, self.norm.layer_norm(pass, x.clone()));
        self.hidden[1].forward(pass, gelu(pass, hidden)) + x
    }
}

/// Self-attention over a sequence, which learned tokens may precede.
pub struct Stack {
    tokens: Option<Slot>,
    positions: Slot,
    layers: Vec<Layer>,
    /// The first tokens of each sequence, which are its result.
    kept: usize,
}

impl Stack {
    /// For sequences of `length`. The result is that of the `learned` tokens, if there are any.
    pub fn new(
        layout: &mut Layout,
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
            layers: Layer::many(layout, name, settings.levels, settings),
            kept: if learned > 0 { learned } else { length },
        }
    }

    /// The state before the first layer and after each. The last has only the kept tokens.
    pub fn states(&self, pass: &Pass, mut x: Matrix, samples: usize) -> Vec<Matrix> {
        if let Some(tokens) = self.tokens {
            x = joined(vec![repeated(pass, pass.get(tokens), samples), x], samples);
        }
        let length = x.dims()[0] / samples;
        let mut states = vec![placed(pass, x, pass.get(self.positions))];
        for (index, layer) in self.layers.iter().enumerate() {
            let mut queries = states[index].clone();
            if index + 1 == self.layers.len() && self.kept < length {
                let kept = |sample| sample * length..sample * length + self.kept;
                queries = gather(pass, queries, (0..samples).flat_map(kept));
            }
            states.push(layer.forward(pass, queries, &states[index], samples));
        }
        states
    }

    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        self.states(pass, x, samples).swap_remove(self.layers.len())
    }
}

/// A layer in which the text asks audio and visual, and their answers are added to a state.
pub struct HyperLayer {
    query: (Affine, Slot),
    /// Of audio and visual: the norm, and the keys' and the values' weights.
    sources: [(Affine, [Slot; 2]); 2],
    state_norm: Affine,
    output: Linear,
    heads: usize,
}

impl HyperLayer {
    pub fn new(layout: &mut Layout, index: usize, &Lnln { width, heads, .. }: &Lnln) -> Self {
        let name = |part: &str| format!("hyper.layers.{index}.{part}");
        Self {
            query: (
                Affine::new(layout, &name("norm_q"), width),
                unbiased(layout, name("q"), [width, width]),
            ),
            sources: ["audio", "vision"].map(|m| {
                let weights = ["k", "v"]
                    .map(|part| unbiased(layout, name(&format!("{part}_{m}")), [width, width]));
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
        pass: &Pass,
        state: Matrix,
        tokens: [&Matrix; 3],
        samples: usize,
    ) -> Matrix {
        let (norm, weight) = self.query;
        let queries = pass.linear(norm.layer_norm(pass, tokens[0].clone()), pass.get(weight));
        let [audio, visual] = [0, 1].map(|m| {
            let (norm, weights) = self.sources[m];
            let normed = norm.layer_norm(pass, tokens[m + 1].clone());
            let [keys, values] =
                weights.map(|weight| pass.linear(normed.clone(), pass.get(weight)));
            attend(pass, [queries.clone(), keys, values], samples, self.heads)
        });
        self.state_norm.layer_norm(pass, state) + self.output.forward(pass, audio + visual)
    }
}
