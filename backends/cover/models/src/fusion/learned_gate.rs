//! The learned gate: four small networks decide how far to push the readout from each reference.

use super::head::{Encoded, Predicted};
use super::packing::View;
use super::reference::{self, REFERENCES};
use super::{Fusion, Projected};
use burn::tensor::Tensor;
use cover_protocol::pattern::Key;
use cover_protocol::settings::LearnedGate;
use nn::formula::Term;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear, cosine_distance};
use nn::parameters::{Init, Layout};
use nn::pass::Pass;

/// The widths of the projected difference, of all that a network reads, and of its hidden layer.
const PROJECTED: usize = 32;
const INPUTS: usize = PROJECTED + 3 + 7;
const HIDDEN: usize = 64;

struct Network {
    norm: Affine,
    projection: Linear,
    mlp: [Linear; 2],
}

pub struct Gates {
    pub settings: LearnedGate,
    networks: [Network; REFERENCES],
}

/// What the gated model says of `V` full views.
pub struct Gated {
    pub encoded: Encoded,
    pub predicted: Predicted,
    /// The ungated predictions of the references, `[4, V]`.
    pub references: Matrix,
    /// `[4, V]`
    pub logits: Matrix,
}

impl Gates {
    pub fn new(layout: &mut Layout, width: usize, settings: LearnedGate) -> Self {
        let network = |name: &str| Network {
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

    /// Nothing that the networks read has a gradient. `predictions` is `[4, V]`.
    fn logits(
        &self,
        pass: &Pass,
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
        let length = |x: &Tensor<3>| Term::of(x.clone()).length(0.0) + 1e-6;
        let ratio = (length(&difference) / length(&readout)).evaluate(pass);
        let measures = Tensor::cat(
            vec![
                cosine_distance(pass, readout, references),
                ratio.log(),
                valid,
            ],
            2,
        );
        let logit = |(q, network): (usize, &Network)| {
            let [difference, measures] =
                [&difference, &measures].map(|all| all.clone().narrow(0, q, 1).squeeze_dim(0));
            let projected = network
                .projection
                .forward(pass, network.norm.layer_norm(pass, difference));
            let inputs = Matrix::cat(vec![projected, measures, cues.clone()], 1);
            let hidden = network.mlp[0].term(pass, inputs).gelu().evaluate(pass);
            network.mlp[1].forward(pass, hidden).transpose()
        };
        Matrix::cat(self.networks.iter().enumerate().map(logit).collect(), 0)
    }

    /// `scale` is the ramp γ.
    pub fn forward(
        &self,
        model: &Fusion,
        pass: &Pass,
        projected: &Projected,
        full: &[View],
        scale: f64,
    ) -> Gated {
        let (count, aside) = (full.len(), pass.aside("references"));
        let references: Vec<_> = reference::views(full).map(Some).collect();
        let views: Vec<_> = full.iter().copied().map(Some).collect();
        let (others, encoded) = if pass.draws.is_some() {
            // One pass would make a single-modality sample's two readouts equal under dropout too,
            // and the push has a derivative of 10⁶ there.
            (
                model.encode(&aside, &projected.without_gradient(), &references),
                model.encode(pass, projected, &views),
            )
        } else {
            let all = model.encode(pass, projected, &[references, views].concat());
            (
                all.part(0, REFERENCES * count),
                all.part(REFERENCES * count, count),
            )
        };
        let readouts = model.head.readout(&aside, &others);
        let predictions = model
            .head
            .predict(&aside, &others, readouts.clone())
            .y
            .reshape([REFERENCES, count]);

        let readout = model.head.readout(pass, &encoded).unsqueeze::<3>();
        let fixed = readout.clone().without_autodiff();
        let mut readouts = readouts.reshape([REFERENCES, count, fixed.dims()[2]]);
        let lora = model.decoder.lora;
        if pass.draws.is_none() || lora.rank == 0 || lora.dropout == 0.0 {
            // Here such a sample's view *is* its reference, and the push would magnify rounding.
            let same = reference::flags(pass.backend, full, |key, modality| {
                modality.is_some_and(|modality| key == Key::only(modality))
            });
            readouts = readouts * (1.0f32 - same.clone()) + fixed.clone() * same;
        }
        let valid = reference::valid(pass.backend, full);
        let logits = self.logits(
            pass,
            fixed,
            readouts.clone(),
            predictions.clone(),
            valid.clone(),
        );
        let gates = Term::of(logits.clone().unsqueeze_dim(2)).sigmoid() * valid;
        let strength = self.settings.gate_alpha * scale;
        let pushed = readout.clone() + reference::push(pass, readout, readouts, gates, strength);
        Gated {
            predicted: model.head.predict(pass, &encoded, pushed.squeeze_dim(0)),
            encoded,
            references: predictions,
            logits,
        }
    }
}
