//! From the decoder's states to a prediction, by a main path and an auxiliary one.

use burn::tensor::Tensor;
use cover_protocol::pattern::{Key, Modality};
use nn::formula::Term;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear};
use nn::operations::{rows, standardised};
use nn::parameters::{Init, Layout, Slot};
use nn::pass::Pass;

const ATTENTION_HEADS: usize = 4;

/// All that the head reads of `V` views.
#[derive(Clone)]
pub struct Encoded {
    /// The mean state of each modality's block: `[3, V, D]`.
    pub blocks: Tensor<3>,
    /// The states of the fusion tokens: `[K, V, D]`.
    pub fusion: Tensor<3>,
    /// 1 where a view's block holds features: `[V, 3]`.
    pub content: Matrix,
}

impl Encoded {
    /// From the decoder's result for views with these contents.
    pub fn new(pass: &Pass, pooled: Matrix, contents: &[Key]) -> Self {
        let ([rows, width], views) = (pooled.dims(), contents.len());
        let pooled = pooled.reshape([rows / views, views, width]);
        let content = contents
            .iter()
            .flat_map(|key| key.mask())
            .map(f32::from)
            .collect();
        Self {
            blocks: pooled.clone().narrow(0, 0, 3),
            fusion: pooled.narrow(0, 3, rows / views - 3),
            content: pass.backend.matrix(content, [views, 3]),
        }
    }

    /// `count` of the views, from `first`.
    pub fn part(&self, first: usize, count: usize) -> Self {
        Self {
            blocks: self.blocks.clone().narrow(1, first, count),
            fusion: self.fusion.clone().narrow(1, first, count),
            content: self.content.clone().narrow(0, first, count),
        }
    }
}

/// Predictions on the [0,1] scale, each `[V, 1]`.
#[derive(Clone)]
pub struct Predicted {
    pub y: Matrix,
    pub main: Matrix,
    pub auxiliary: Matrix,
}

struct Regressor {
    name: &'static str,
    hidden: Linear,
    norm: Affine,
    out: Linear,
}

impl Regressor {
    fn new(layout: &mut Layout, name: &'static str, width: usize) -> Self {
        Self {
            name,
            hidden: Linear::new(layout, &format!("{name}.0"), &[width / 2, width]),
            norm: Affine::new(layout, &format!("{name}.1"), width / 2),
            out: Linear::new(layout, &format!("{name}.4"), &[1, width / 2]),
        }
    }

    fn forward(&self, pass: &Pass, x: Matrix, dropout: f64) -> Matrix {
        let normed = standardised(self.hidden.term(pass, x));
        let hidden = (normed * pass.get(self.norm.scale) + pass.get(self.norm.shift)).gelu();
        let hidden = pass.dropout(hidden.evaluate(pass), dropout, self.name);
        self.out.term(pass, hidden).sigmoid().evaluate(pass)
    }
}

pub struct Head {
    dropout: f64,
    token_roles: Slot,
    readout_norm: Affine,
    condition_gate: Linear,
    condition: [Linear; 2],
    regressor: Regressor,
    block_norms: [Affine; 3],
    attention_in: Linear,
    attention_out: Linear,
    block_gate: [Linear; 2],
    missing_confidence: Slot,
    auxiliary_regressor: Regressor,
    main_share: Slot,
}

impl Head {
    pub fn new(layout: &mut Layout, width: usize, fusion_tokens: usize, dropout: f64) -> Self {
        let (zero, xavier) = (
            Init::Constant(0.0),
            Init::Uniform((1.5 / width as f32).sqrt()),
        );
        Self {
            dropout,
            token_roles: layout.add("token_role_weight", &[fusion_tokens], Init::Constant(1.0)),
            readout_norm: Affine::new(layout, "LN", width),
            condition_gate: Linear::new(layout, "cond_gate.0", &[width, width + 3]),
            condition: [
                Linear::new(layout, "cond_head.0", &[width, width + 3]),
                Linear::new(layout, "cond_head.3", &[width, width]),
            ],
            regressor: Regressor::new(layout, "regressor", width),
            block_norms: Modality::ALL.map(|modality| {
                Affine::new(layout, &format!("modal_norms.{}", modality.letter()), width)
            }),
            attention_in: Linear {
                weight: layout.add(
                    "cross_modal_attn.in_proj_weight",
                    &[3 * width, width],
                    xavier,
                ),
                bias: layout.add("cross_modal_attn.in_proj_bias", &[3 * width], zero),
            },
            attention_out: Linear::with_bias(
                layout,
                "cross_modal_attn.out_proj",
                &[width, width],
                zero,
            ),
            block_gate: [
                Linear::new(layout, "modal_gate.0", &[width, 3 * width]),
                Linear::new(layout, "modal_gate.2", &[3, width]),
            ],
            missing_confidence: layout.add("missing_confidence", &[3], Init::Constant(0.6)),
            auxiliary_regressor: Regressor::new(layout, "aux_regressor", width),
            main_share: layout.add("w1", &[1], Init::Constant(0.7)),
        }
    }

    /// z: the fusion tokens as one vector, `[V, D]`.
    pub fn readout(&self, pass: &Pass, encoded: &Encoded) -> Matrix {
        let [tokens, views, width] = encoded.fusion.dims();
        let roles = Term::of(pass.get(self.token_roles).reshape([tokens, 1, 1])).softmax(0);
        let mixed = (roles * encoded.fusion.clone()).sum(0).evaluate(pass);
        self.readout_norm
            .layer_norm(pass, mixed.reshape([views, width]))
    }

    pub fn predict(&self, pass: &Pass, encoded: &Encoded, readout: Matrix) -> Predicted {
        let (main, auxiliary) = (
            self.main(pass, encoded, readout),
            self.auxiliary(pass, encoded),
        );
        let [first, second] = [&main, &auxiliary].map(|y| Term::of(y.clone()));
        let y = ((first - &second) * pass.get(self.main_share) + second).evaluate(pass);
        Predicted { y, main, auxiliary }
    }

    fn main(&self, pass: &Pass, encoded: &Encoded, readout: Matrix) -> Matrix {
        let joined = Matrix::cat(vec![readout.clone(), encoded.content.clone()], 1);
        let gate = self.condition_gate.term(pass, joined.clone()).sigmoid();
        let hidden = self.condition[0].term(pass, joined).gelu().evaluate(pass);
        let hidden = pass.dropout(hidden, self.dropout, "cond_head");
        let conditioned = gate * self.condition[1].term(pass, hidden) + readout;
        self.regressor
            .forward(pass, conditioned.evaluate(pass), self.dropout)
    }

    fn auxiliary(&self, pass: &Pass, encoded: &Encoded) -> Matrix {
        let [_, views, width] = encoded.blocks.dims();
        let of_blocks = |slots: [Slot; 3]| {
            rows::stack(pass, slots.map(|slot| pass.get(slot))).reshape([1, 3, width])
        };
        let blocks = standardised(Term::of(encoded.blocks.clone().swap_dims(0, 1)))
            * of_blocks(self.block_norms.map(|norm| norm.scale))
            + of_blocks(self.block_norms.map(|norm| norm.shift));
        let blocks = blocks.evaluate(pass);
        let attended = self.attend(pass, blocks.clone().reshape([views * 3, width]));

        let hidden = self.block_gate[0].term(pass, blocks.reshape([views, 3 * width]));
        let scores = self.block_gate[1].term(pass, hidden.gelu().evaluate(pass));
        let present = Term::of(encoded.content.clone());
        let confidence =
            (1.0 - &present) * Term::of(pass.get(self.missing_confidence)).sigmoid() + present;
        let shares = (scores.softmax(1) * confidence).evaluate(pass);
        let mixed = Term::of(attended.reshape([views, 3, width])) * shares.reshape([views, 3, 1]);
        let mixed = mixed.sum(1).evaluate(pass).reshape([views, width]);
        self.auxiliary_regressor.forward(pass, mixed, self.dropout)
    }

    /// Self-attention among each view's three blocks, which are consecutive rows.
    fn attend(&self, pass: &Pass, blocks: Matrix) -> Matrix {
        let [rows, width] = blocks.dims();
        let (views, size) = (rows / 3, width / ATTENTION_HEADS);
        let qkv = self.attention_in.forward(pass, blocks);
        // The axes are view, query, key, head and coordinate.
        let part = |i: usize, [queries, keys]: [usize; 2]| {
            let part = qkv.clone().narrow(1, i * width, width);
            Term::of(part.reshape([views, queries, keys, ATTENTION_HEADS, size]))
        };
        let scores = (part(0, [3, 1]) * part(1, [1, 3])).sum(4) / (size as f32).sqrt();
        let shares = Term::of(scores.evaluate(pass)).softmax(2).evaluate(pass);
        let shares = shares.reshape([rows, 3 * ATTENTION_HEADS]);
        let shares = pass.dropout(shares, self.dropout, "cross_modal_attn");
        let mixed = part(2, [1, 3]) * shares.reshape([views, 3, 3, ATTENTION_HEADS, 1]);
        self.attention_out
            .forward(pass, mixed.sum(2).evaluate(pass).reshape([rows, width]))
    }
}
