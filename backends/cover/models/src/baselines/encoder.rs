//! MulT's encoder: pre-norm, causal, and with a source that stays the same in every layer.

use nn::custom::with_gradient;
use nn::kernels::Matrix;
use nn::kernels::cpu::host::{Values, matrix};
use nn::layers::{Affine, Linear};
use nn::operations::{Attention, relu, rows::gather};
use nn::parameters::{Init, Layout};
use nn::pass::Pass;
use std::collections::HashMap;
use std::sync::Mutex;

/// An encoder's sizes and dropout rates.
#[derive(Clone, Copy, Debug)]
pub struct Design {
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
    pub positions: bool,
    pub embed_dropout: f64,
    pub attention_dropout: f64,
    pub relu_dropout: f64,
    pub residual_dropout: f64,
}

impl Design {
    /// With positions and without dropout.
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

struct Layer {
    name: String,
    /// Of the queries, the keys and the values.
    inputs: [Linear; 3],
    output: Linear,
    hidden: [Linear; 2],
    norms: [Affine; 2],
}

impl Layer {
    fn new(layout: &mut Layout, name: String, width: usize) -> Self {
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

    /// The keys and the values, from their normed inputs.
    fn read(&self, pass: &Pass, [keys, values]: [Matrix; 2]) -> [Matrix; 2] {
        [(1, keys), (2, values)].map(|(i, x)| self.inputs[i].forward(pass, x))
    }

    /// `normed` is what the queries are made from.
    fn forward(
        &self,
        pass: &Pass,
        design: &Design,
        [x, normed]: [Matrix; 2],
        [keys, values]: [Matrix; 2],
        samples: usize,
    ) -> Matrix {
        let purpose = |part: &str| format!("{}.{part}", self.name);
        let attention = Attention {
            samples,
            heads: design.heads,
            causal: true,
            dropout: design.attention_dropout,
        };
        let projected = [self.inputs[0].forward(pass, normed), keys, values];
        let attended = self.output.forward(
            pass,
            attention.forward(pass, projected, &purpose("attention")),
        );
        let x = pass.dropout(attended, design.residual_dropout, &purpose("attended")) + x;
        let hidden = self.hidden[0].forward(pass, self.norms[1].layer_norm(pass, x.clone()));
        let hidden = pass.dropout(relu(pass, hidden), design.relu_dropout, &purpose("relu"));
        let change = self.hidden[1].forward(pass, hidden);
        pass.dropout(change, design.residual_dropout, &purpose("change")) + x
    }
}

/// Its dropout is drawn by its name, so in training it may run only once in a pass.
pub struct Encoder {
    name: String,
    design: Design,
    layers: Vec<Layer>,
    norm: Affine,
    /// The position code for each length that has been asked for.
    codes: Mutex<HashMap<usize, Matrix>>,
}

impl Encoder {
    pub fn new(layout: &mut Layout, name: &str, design: Design) -> Self {
        let layer = |index| Layer::new(layout, format!("{name}.layers.{index}"), design.width);
        Self {
            name: name.to_owned(),
            design,
            codes: Mutex::default(),
            layers: (0..design.layers).map(layer).collect(),
            norm: Affine::new(layout, &format!("{name}.layer_norm"), design.width),
        }
    }

    /// The position code of this many steps, as one row.
    fn code(&self, pass: &Pass, steps: usize) -> Matrix {
        let (width, half) = (self.design.width, self.design.width / 2);
        let value = |at: usize| {
            let frequency = 10_000_f32.powf(-((at % half) as f32) / (half - 1) as f32);
            let angle = (at / width + 1) as f32 * frequency;
            if at % width < half {
                angle.sin()
            } else {
                angle.cos()
            }
        };
        let new = || pass.backend.row((0..steps * width).map(value).collect());
        self.codes
            .lock()
            .expect("no panic")
            .entry(steps)
            .or_insert_with(new)
            .clone()
    }

    /// Scales `x` and adds the position code to each step whose first channel is not exactly 0.
    pub fn embed(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        let ([rows, width], values) = (x.dims(), x.clone().without_autodiff());
        let (scale, steps) = ((width as f32).sqrt(), rows / samples);
        if !self.design.positions {
            return x * scale;
        }
        let code = self.code(pass, steps);
        let output = if pass.on_cpu() {
            let (mut output, code) = (Values::of(&values).to_vec(), Values::of(&code));
            for (row, code) in output.chunks_mut(width).zip(code.chunks(width).cycle()) {
                let present = f32::from(row[0] != 0.0);
                row.iter_mut()
                    .zip(code)
                    .for_each(|(x, code)| *x = *x * scale + code * present);
            }
            matrix(output, [rows, width])
        } else {
            let present = values.clone().narrow(1, 0, 1).not_equal_elem(0.0).float();
            let codes = present.reshape([samples, steps, 1]) * code.reshape([1, steps, width]);
            values * scale + codes.reshape([rows, width])
        };
        with_gradient([x], output, move |gradient| [Some(gradient * scale)])
    }

    fn drop(&self, pass: &Pass, embedded: Matrix, role: &str) -> Matrix {
        pass.dropout(
            embedded,
            self.design.embed_dropout,
            &format!("{}.{role}", self.name),
        )
    }

    /// The keys and the values that each layer of a cross encoder makes of `source`.
    pub fn read(&self, pass: &Pass, source: Matrix, samples: usize) -> Vec<[Matrix; 2]> {
        let source = self.embed(pass, source, samples);
        let [keys, values] = ["keys", "values"].map(|role| self.drop(pass, source.clone(), role));
        let apart = pass.draws.is_some() && self.design.embed_dropout > 0.0;
        let of_layer = |layer: &Layer| {
            let norm = |x: &Matrix| layer.norms[0].layer_norm(pass, x.clone());
            let keys = norm(&keys);
            let values = if apart { norm(&values) } else { keys.clone() };
            layer.read(pass, [keys, values])
        };
        self.layers.iter().map(of_layer).collect()
    }

    /// The state of a cross encoder after as many layers as `read` is long, before the last norm.
    pub fn cross_state(
        &self,
        pass: &Pass,
        x: Matrix,
        read: &[[Matrix; 2]],
        samples: usize,
    ) -> Matrix {
        let x = self.drop(pass, self.embed(pass, x, samples), "queries");
        self.layers.iter().zip(read).fold(x, |x, (layer, read)| {
            let normed = layer.norms[0].layer_norm(pass, x.clone());
            layer.forward(pass, &self.design, [x, normed], read.clone(), samples)
        })
    }

    /// `x` attends to a source that has been through [`Self::read`].
    pub fn attend(&self, pass: &Pass, x: Matrix, read: &[[Matrix; 2]], samples: usize) -> Matrix {
        (self.norm).layer_norm(pass, self.cross_state(pass, x, read, samples))
    }

    /// `x` attends to `source`, whose sequences may have another length.
    pub fn cross(&self, pass: &Pass, x: Matrix, source: Matrix, samples: usize) -> Matrix {
        self.attend(pass, x, &self.read(pass, source, samples), samples)
    }

    /// `x` attends to itself. The last layer computes only the rows that `keep` takes.
    fn alone(
        &self,
        pass: &Pass,
        x: Matrix,
        samples: usize,
        keep: impl Fn(Matrix) -> Matrix,
    ) -> Matrix {
        let mut x = self.drop(pass, self.embed(pass, x, samples), "queries");
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = layer.norms[0].layer_norm(pass, x.clone());
            let mut queries = normed.clone();
            if index + 1 == self.layers.len() {
                (x, queries) = (keep(x), keep(queries));
            }
            let read = layer.read(pass, [normed.clone(), normed]);
            x = layer.forward(pass, &self.design, [x, queries], read, samples);
        }
        self.norm.layer_norm(pass, x)
    }

    /// `x` attends to itself.
    pub fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        self.alone(pass, x, samples, |x| x)
    }

    /// The last step of each sequence of [`Self::forward`]: `[samples, width]`.
    pub fn last_step(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        let steps = x.dims()[0] / samples;
        self.alone(pass, x, samples, |x| {
            gather(pass, x, (1..=samples).map(|sample| sample * steps - 1))
        })
    }
}
