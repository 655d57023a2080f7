//! TFR-Net: MulT's cross encoders align the modalities, and gated GRUs summarise them. During
//! training, a generator also reconstructs the missing features.

mod generator;

use super::encoder::{Encoder, EncoderConfig};
use super::mult::{CrossModal, LETTERS, MIN_LAYERS, encode_deduplicated, mult_config};
use super::{Accumulation, Baseline, Batch, Losses, ModelSpec, Plateau, Stage};
use burn::tensor::activation::sigmoid;
use cover_protocol::baselines::tfr_net;
use cover_protocol::modality::{Modality, ModalityMask};
use generator::Generator;
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::kernels::Matrix;
use nn::layers::{BatchNorm, Linear};
use nn::operations::{Conv1d, ConvGeometry, Gru, leaky_relu, tanh};
use nn::parameters::ParamLayout;
use nn::training::{GradClip, WeightDecay};

/// The name prefix of the alignment network's tensors.
const ALIGNMENT: &str = "align_subnet.Model.";
/// The name prefix of the fusion network's tensors.
const FUSION: &str = "fusion_subnet.Model.";
const LEAK: f32 = 0.01;

/// Encodes one modality's aligned sequence as a vector: a GRU, a convolutional gate and max
/// pooling.
pub struct GatedGruEncoder {
    name: String,
    layers: Vec<Gru>,
    gate: Conv1d,
    output: Linear,
}

impl GatedGruEncoder {
    fn new(
        layout: &mut ParamLayout,
        name: String,
        inputs: usize,
        width: usize,
        layers: usize,
    ) -> Self {
        let layer = |index| {
            let inputs = if index == 0 { inputs } else { 2 * width };
            Gru::new(layout, &format!("{name}.gru.gru"), index, inputs, width)
        };
        Self {
            layers: (0..layers).map(layer).collect(),
            gate: Conv1d::new(
                layout,
                &format!("{name}.cnn"),
                [1, 2 * width],
                ConvGeometry::same(3),
                true,
            ),
            output: Linear::new(layout, &format!("{name}.fc"), &[width, inputs + 2 * width]),
            name,
        }
    }

    /// The output of the last GRU layer.
    pub fn states(&self, ctx: &ForwardCtx, aligned: Matrix, samples: usize) -> Matrix {
        self.layers
            .iter()
            .fold(aligned, |x, layer| layer.forward(ctx, x, samples))
    }

    /// Summarises each sample's sequence as one row: the maximum over its gated steps.
    fn forward(&self, ctx: &ForwardCtx, aligned: Matrix, samples: usize) -> Matrix {
        let states = self.states(ctx, aligned.clone(), samples);
        let gate = sigmoid(self.gate.forward(ctx, states.clone(), samples));
        let gated = ctx.broadcast(gate, states.dims()) * tanh(ctx, states);
        let steps = self
            .output
            .forward(ctx, Matrix::cat(vec![aligned, gated], 1));
        // tanh is monotonic, so it can be applied after the maximum.
        let width = steps.dims()[1] as i64;
        let largest = steps.reshape([samples as i64, -1, width]).max_dim(1);
        tanh(ctx, largest.reshape([-1, width]))
    }
}

/// The TFR-Net baseline.
pub struct TfrNet {
    pub cross_modal: CrossModal,
    self_encoders: [Encoder; 3],
    pub gru_encoders: [GatedGruEncoder; 3],
    norm: BatchNorm,
    head: [Linear; 2],
    /// Present only if training may read hidden features, which are its targets.
    pub generator: Option<Generator>,
    settings: tfr_net::TfrNet,
}

impl TfrNet {
    pub fn new(spec: &mut ModelSpec, settings: tfr_net::TfrNet) -> Self {
        let mult = mult_config!(settings);
        let self_encoder = EncoderConfig {
            layers: settings.levels.max(MIN_LAYERS),
            ..mult.encoder
        };
        let widths = [
            settings.gru_width_t,
            settings.gru_width_a,
            settings.gru_width_v,
        ];
        let layout = &mut spec.layout;
        let fused = widths.iter().sum();
        let head = format!("{FUSION}classifier.linear_trans");
        Self {
            cross_modal: CrossModal::new(layout, ALIGNMENT, spec.dims, &mult, ConvGeometry::same),
            self_encoders: LETTERS
                .map(|m| Encoder::new(layout, &format!("{ALIGNMENT}trans_{m}_mem"), self_encoder)),
            gru_encoders: [0, 1, 2].map(|m| {
                let name = format!("{FUSION}{}_encoder", super::views::NAMES[m]);
                GatedGruEncoder::new(
                    layout,
                    name,
                    3 * settings.width,
                    widths[m],
                    settings.gru_layers,
                )
            }),
            norm: BatchNorm::new(layout, &mut spec.buffers, &format!("{head}_norm"), fused),
            head: [
                ("hidden", [settings.head_width, fused]),
                ("final", [1, settings.head_width]),
            ]
            .map(|(name, shape)| Linear::new(layout, &format!("{head}_{name}"), &shape)),
            generator: spec
                .reads_hidden
                .then(|| Generator::new(spec, self_encoder, &settings)),
            settings,
        }
    }

    /// Each modality's self encoding and two cross encodings, concatenated:
    /// `[rows · frames, 3 · width]`.
    pub fn align(&self, ctx: &ForwardCtx, batch: &Batch) -> [Matrix; 3] {
        let projected = self.cross_modal.project_masked(ctx, batch);
        let crossed = self.cross_modal.forward(ctx, &projected, batch.size());
        [0, 1, 2].map(|m| {
            let own = self.self_encoders[m].forward(ctx, projected[m].clone(), batch.size());
            Matrix::cat(vec![own, crossed[m].clone()], 1)
        })
    }

    /// The three modalities' summary vectors, concatenated.
    pub fn fuse(&self, ctx: &ForwardCtx, aligned: &[Matrix; 3], samples: usize) -> Matrix {
        let summarise = |(encoder, aligned): (&GatedGruEncoder, &Matrix)| {
            let vector = encoder.forward(ctx, aligned.clone(), samples);
            ctx.dropout(vector, self.settings.fusion_dropout, &encoder.name)
        };
        Matrix::cat(
            self.gru_encoders
                .iter()
                .zip(aligned)
                .map(summarise)
                .collect(),
            1,
        )
    }

    /// The predictions from the result of [`Self::align`].
    pub fn forward(&self, ctx: &ForwardCtx, aligned: &[Matrix; 3], samples: usize) -> Matrix {
        let fused = Expr::new(self.fuse(ctx, aligned, samples));
        let normed = self.norm.forward(ctx, fused, None, Expr::clone);
        let hidden = leaky_relu(ctx, self.head[0].forward(ctx, normed), LEAK);
        self.head[1].forward(ctx, ctx.dropout(hidden, self.settings.head_dropout, "head"))
    }

    /// The losses from the result of [`Self::align`]. The generator's losses start in the second
    /// epoch.
    pub fn losses_of(&self, ctx: &ForwardCtx, batch: &Batch, aligned: &[Matrix; 3]) -> Losses {
        let task = batch.mean_absolute_error(ctx, self.forward(ctx, aligned, batch.size()));
        let mut losses = vec![("task", task.clone())];
        let mut total = task;
        if let Some(generator) = self.generator.as_ref().filter(|_| batch.epoch > 0) {
            losses.extend(generator.losses(ctx, batch, aligned));
            total = total + losses[losses.len() - 1].1.clone();
        }
        losses.push(("total", total));
        losses
    }
}

impl Baseline for TfrNet {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        vec![Stage {
            min_batch: 2,
            decay: WeightDecay::Coupled(settings.weight_decay),
            clip: GradClip::Value(settings.grad_clip),
            accumulation: Accumulation::Running(settings.accumulate),
            group: |name, epoch| (epoch > 0 || !Generator::owns(name)).then_some(0),
            plateau: Some(Plateau {
                patience: settings.plateau,
                factor: settings.plateau_factor,
            }),
            early_stop: Some(settings.early_stop),
            ..Stage::new(settings.epochs, settings.batch, settings.lr)
        }]
    }

    fn losses(&self, ctx: &ForwardCtx, _: usize, batch: &Batch) -> Losses {
        self.losses_of(ctx, batch, &self.align(ctx, batch))
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        _: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        let projected = self.cross_modal.project_masked(ctx, batch);
        let samples = batch.size();
        let crossed = self
            .cross_modal
            .under_patterns(ctx, &projected, batch, patterns);
        let aligned = Modality::ALL.map(Modality::index).map(|m| {
            let encode = |[x]: [Matrix; 1], samples| self.self_encoders[m].forward(ctx, x, samples);
            let own = encode_deduplicated(ctx, [(m, &projected[m])], batch, patterns, encode);
            Matrix::cat(vec![own, crossed[m].clone()], 1)
        });
        self.forward(ctx, &aligned, patterns.len() * samples)
    }
}
