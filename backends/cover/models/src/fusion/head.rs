//! The prediction head. A main path reads the fusion tokens, an auxiliary path reads each
//! modality's mean state, and the prediction is a learned blend of the two.

use burn::tensor::Tensor;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear};
use nn::operations::{rows, standardised};
use nn::parameters::{Init, ParamId, ParamLayout};

const ATTENTION_HEADS: usize = 4;

/// The decoder's output for `V` views, which is all that the head reads.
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
    /// Splits the decoder's pooled output, `[(3 + K) · V, D]`. `contents` gives each view's
    /// modalities.
    pub fn new(ctx: &ForwardCtx, pooled: Matrix, contents: &[ModalityMask]) -> Self {
        let [rows, width] = pooled.dims();
        let views = contents.len();
        let pooled = pooled.reshape([rows / views, views, width]);
        let content = contents
            .iter()
            .flat_map(|mask| mask.to_array())
            .map(f32::from)
            .collect();
        Self {
            blocks: pooled.clone().narrow(0, 0, 3),
            fusion: pooled.narrow(0, 3, rows / views - 3),
            content: ctx.backend.matrix(content, [views, 3]),
        }
    }

    /// The views `first..first + count`.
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
pub struct HeadOutput {
    /// The blend of `main` and `auxiliary`.
    pub y: Matrix,
    pub main: Matrix,
    pub auxiliary: Matrix,
}

/// A two-layer MLP with layer norm and GELU, which ends in a sigmoid.
struct Regressor {
    name: &'static str,
    hidden: Linear,
    norm: Affine,
    out: Linear,
}

impl Regressor {
    fn new(layout: &mut ParamLayout, name: &'static str, width: usize) -> Self {
        Self {
            name,
            hidden: Linear::new(layout, &format!("{name}.0"), &[width / 2, width]),
            norm: Affine::new(layout, &format!("{name}.1"), width / 2),
            out: Linear::new(layout, &format!("{name}.4"), &[1, width / 2]),
        }
    }

    fn forward(&self, ctx: &ForwardCtx, x: Matrix, dropout: f64) -> Matrix {
        let normed = standardised(self.hidden.expr(ctx, x));
        let hidden = (normed * ctx.param(self.norm.scale) + ctx.param(self.norm.shift)).gelu();
        let hidden = ctx.dropout(hidden.evaluate(ctx), dropout, self.name);
        self.out.expr(ctx, hidden).sigmoid().evaluate(ctx)
    }
}

/// The head's parameters.
pub struct Head {
    dropout: f64,
    /// The logits of the fusion tokens' weights in the readout.
    token_roles: ParamId,
    readout_norm: Affine,
    condition_gate: Linear,
    condition: [Linear; 2],
    regressor: Regressor,
    block_norms: [Affine; 3],
    attention_in: Linear,
    attention_out: Linear,
    block_gate: [Linear; 2],
    /// The logit of the weight of each modality's block when the modality is missing.
    missing_confidence: ParamId,
    auxiliary_regressor: Regressor,
    /// The weight of the main path in the prediction.
    main_share: ParamId,
}

impl Head {
    pub fn new(layout: &mut ParamLayout, width: usize, fusion_tokens: usize, dropout: f64) -> Self {
        let zero = Init::Constant(0.0);
        let xavier = Init::Uniform((1.5 / width as f32).sqrt());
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

    /// The readout z, `[V, D]`: the layer norm of a weighted mean of the fusion tokens.
    pub fn readout(&self, ctx: &ForwardCtx, encoded: &Encoded) -> Matrix {
        let [tokens, views, width] = encoded.fusion.dims();
        let roles = Expr::new(ctx.param(self.token_roles).reshape([tokens, 1, 1])).softmax(0);
        let mixed = (roles * encoded.fusion.clone()).sum(0).evaluate(ctx);
        self.readout_norm
            .layer_norm(ctx, mixed.reshape([views, width]))
    }

    /// Predicts from `encoded` and its unchanged readout.
    pub fn forward(&self, ctx: &ForwardCtx, encoded: &Encoded) -> HeadOutput {
        self.predict(ctx, encoded, self.readout(ctx, encoded))
    }

    /// Predicts from `encoded` and its `readout`, which the learned gate may have moved.
    pub fn predict(&self, ctx: &ForwardCtx, encoded: &Encoded, readout: Matrix) -> HeadOutput {
        let main = self.main(ctx, encoded, readout);
        let auxiliary = self.auxiliary(ctx, encoded);
        let [first, second] = [&main, &auxiliary].map(|y| Expr::new(y.clone()));
        let y = ((first - &second) * ctx.param(self.main_share) + second).evaluate(ctx);
        HeadOutput { y, main, auxiliary }
    }

    /// The main path: the readout, adjusted for which modalities are present, through a regressor.
    fn main(&self, ctx: &ForwardCtx, encoded: &Encoded, readout: Matrix) -> Matrix {
        let joined = Matrix::cat(vec![readout.clone(), encoded.content.clone()], 1);
        let gate = self.condition_gate.expr(ctx, joined.clone()).sigmoid();
        let hidden = self.condition[0].expr(ctx, joined).gelu().evaluate(ctx);
        let hidden = ctx.dropout(hidden, self.dropout, "cond_head");
        let conditioned = gate * self.condition[1].expr(ctx, hidden) + readout;
        self.regressor
            .forward(ctx, conditioned.evaluate(ctx), self.dropout)
    }

    /// The auxiliary path: attention among the three blocks, a gated sum of them, and a regressor.
    fn auxiliary(&self, ctx: &ForwardCtx, encoded: &Encoded) -> Matrix {
        let [_, views, width] = encoded.blocks.dims();
        let stacked = |params: [ParamId; 3]| {
            rows::stack(ctx, params.map(|id| ctx.param(id))).reshape([1, 3, width])
        };
        let blocks = standardised(Expr::new(encoded.blocks.clone().swap_dims(0, 1)))
            * stacked(self.block_norms.map(|norm| norm.scale))
            + stacked(self.block_norms.map(|norm| norm.shift));
        let blocks = blocks.evaluate(ctx);
        let attended = self.attend(ctx, blocks.clone().reshape([views * 3, width]));

        let hidden = self.block_gate[0].expr(ctx, blocks.reshape([views, 3 * width]));
        let scores = self.block_gate[1].expr(ctx, hidden.gelu().evaluate(ctx));
        let present = Expr::new(encoded.content.clone());
        let confidence =
            (1.0 - &present) * Expr::new(ctx.param(self.missing_confidence)).sigmoid() + present;
        let weights = (scores.softmax(1) * confidence).evaluate(ctx);
        let mixed = Expr::new(attended.reshape([views, 3, width])) * weights.reshape([views, 3, 1]);
        let mixed = mixed.sum(1).evaluate(ctx).reshape([views, width]);
        self.auxiliary_regressor.forward(ctx, mixed, self.dropout)
    }

    /// Self-attention among each view's three blocks, which are consecutive rows.
    fn attend(&self, ctx: &ForwardCtx, blocks: Matrix) -> Matrix {
        let [rows, width] = blocks.dims();
        let views = rows / 3;
        let size = width / ATTENTION_HEADS;
        let qkv = self.attention_in.forward(ctx, blocks);
        // The axes are view, query, key, head and coordinate.
        let part = |i: usize, [queries, keys]: [usize; 2]| {
            let part = qkv.clone().narrow(1, i * width, width);
            Expr::new(part.reshape([views, queries, keys, ATTENTION_HEADS, size]))
        };
        let scores = (part(0, [3, 1]) * part(1, [1, 3])).sum(4) / (size as f32).sqrt();
        let weights = Expr::new(scores.evaluate(ctx)).softmax(2).evaluate(ctx);
        let weights = weights.reshape([rows, 3 * ATTENTION_HEADS]);
        let weights = ctx.dropout(weights, self.dropout, "cross_modal_attn");
        let mixed = part(2, [1, 3]) * weights.reshape([views, 3, 3, ATTENTION_HEADS, 1]);
        self.attention_out
            .forward(ctx, mixed.sum(2).evaluate(ctx).reshape([rows, width]))
    }
}
