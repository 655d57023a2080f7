//! The learned gate: four small networks decide how far to push the readout away from each
//! reference view.

use super::head::{Encoded, HeadOutput};
use super::packing::View;
use super::reference::{self, REFERENCES};
use super::{Fusion, Projected};
use burn::tensor::Tensor;
use cover_protocol::modality::ModalityMask;
use cover_protocol::settings::LearnedGate;
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear, cosine_distance};
use nn::parameters::{Init, ParamLayout};

/// The width that the difference between a readout and its reference is projected to.
const PROJECTED: usize = 32;
/// A gate network's inputs: that projection, three measures of the difference, and seven cues from
/// the references' predictions.
const INPUTS: usize = PROJECTED + 3 + 7;
const HIDDEN: usize = 64;

/// The network that gives one reference's gate logit.
struct GateNetwork {
    norm: Affine,
    projection: Linear,
    mlp: [Linear; 2],
}

/// The learned gate's settings and parameters.
pub struct Gates {
    pub settings: LearnedGate,
    networks: [GateNetwork; REFERENCES],
}

/// The gated model's output for `V` full views.
pub struct GatedOutput {
    pub encoded: Encoded,
    pub predicted: HeadOutput,
    /// The ungated predictions of the references, `[4, V]`.
    pub references: Matrix,
    /// The gates' logits, `[4, V]`.
    pub logits: Matrix,
}

impl Gates {
    pub fn new(layout: &mut ParamLayout, width: usize, settings: LearnedGate) -> Self {
        let network = |name: &str| GateNetwork {
            norm: Affine::new(layout, &format!("gates.{name}.norm"), width),
            projection: Linear::new(layout, &format!("gates.{name}.proj"), &[PROJECTED, width]),
            mlp: [
                Linear::new(layout, &format!("gates.{name}.mlp.0"), &[HIDDEN, INPUTS]),
                Linear::with_bias(
                    layout,
                    &format!("gates.{name}.mlp.2"),
                    &[1, HIDDEN],
                    Init::Constant(-2.0),
                ),
            ],
        };
        Self {
            settings,
            networks: ["t", "a", "v", "prior"].map(network),
        }
    }

    /// The gates' logits, `[4, V]`. No input has a gradient. `readout` is `[1, V, D]`, `references`
    /// `[4, V, D]`, `predictions` `[4, V]` and `valid` `[4, V, 1]`.
    fn logits(
        &self,
        ctx: &ForwardCtx,
        readout: Tensor<3>,
        references: Tensor<3>,
        predictions: Matrix,
        valid: Tensor<3>,
    ) -> Matrix {
        let y = |q: usize| predictions.clone().narrow(0, q, 1);
        let gaps = [(0, 1), (0, 2), (1, 2)].map(|(a, b)| (y(a) - y(b)).abs());
        let cues = Matrix::cat(
            [[predictions.clone() * 2.0 - 1.0].as_slice(), &gaps].concat(),
            0,
        )
        .transpose();
        let difference = readout.clone() - references.clone();
        let length = |x: &Tensor<3>| Expr::new(x.clone()).l2_norm(0.0) + 1e-6;
        let ratio = (length(&difference) / length(&readout)).evaluate(ctx);
        let measures = Tensor::cat(
            vec![
                cosine_distance(ctx, readout, references),
                ratio.log(),
                valid,
            ],
            2,
        );
        let logit = |(q, network): (usize, &GateNetwork)| {
            let [difference, measures] =
                [&difference, &measures].map(|all| all.clone().narrow(0, q, 1).squeeze_dim(0));
            let projected = network
                .projection
                .forward(ctx, network.norm.layer_norm(ctx, difference));
            let inputs = Matrix::cat(vec![projected, measures, cues.clone()], 1);
            let hidden = network.mlp[0].expr(ctx, inputs).gelu().evaluate(ctx);
            network.mlp[1].forward(ctx, hidden).transpose()
        };
        Matrix::cat(self.networks.iter().enumerate().map(logit).collect(), 0)
    }

    /// Predicts `full` with gating. `scale` is the warm-up factor γ.
    pub fn forward(
        &self,
        model: &Fusion,
        ctx: &ForwardCtx,
        projected: &Projected,
        full: &[View],
        scale: f64,
    ) -> GatedOutput {
        let count = full.len();
        let no_grad = ctx.no_grad("references");
        let references: Vec<_> = reference::views(full).map(Some).collect();
        let views: Vec<_> = full.iter().copied().map(Some).collect();
        let (others, encoded) = if ctx.is_training() {
            // Two decoder passes, with independent dropout. In one pass a single-modality sample
            // would share its tokens with its reference, and the push has a derivative of 10⁶ where
            // they are equal.
            (
                model.encode(&no_grad, &projected.without_gradient(), &references),
                model.encode(ctx, projected, &views),
            )
        } else {
            let all = model.encode(ctx, projected, &[references, views].concat());
            (
                all.part(0, REFERENCES * count),
                all.part(REFERENCES * count, count),
            )
        };
        let readouts = model.head.readout(&no_grad, &others);
        let predictions = model
            .head
            .predict(&no_grad, &others, readouts.clone())
            .y
            .reshape([REFERENCES, count]);

        let readout = model.head.readout(ctx, &encoded).unsqueeze::<3>();
        let detached = readout.clone().without_autodiff();
        let mut readouts = readouts.reshape([REFERENCES, count, detached.dims()[2]]);
        let lora = model.decoder.lora;
        if !ctx.is_training() || lora.rank == 0 || lora.dropout == 0.0 {
            // Without LoRA dropout, a single-modality sample's view equals its reference. Make them
            // exactly equal, because the push would magnify any rounding difference.
            let same = reference::flags(ctx.backend, full, |mask, modality| {
                modality.is_some_and(|modality| mask == ModalityMask::only(modality))
            });
            readouts = readouts * (1.0f32 - same.clone()) + detached.clone() * same;
        }
        let valid = reference::valid(ctx.backend, full);
        let logits = self.logits(
            ctx,
            detached,
            readouts.clone(),
            predictions.clone(),
            valid.clone(),
        );
        let gates = Expr::new(logits.clone().unsqueeze_dim(2)).sigmoid() * valid;
        let strength = self.settings.gate_alpha * scale;
        let pushed = readout.clone() + reference::push(ctx, readout, readouts, gates, strength);
        GatedOutput {
            predicted: model.head.predict(ctx, &encoded, pushed.squeeze_dim(0)),
            encoded,
            references: predictions,
            logits,
        }
    }
}
