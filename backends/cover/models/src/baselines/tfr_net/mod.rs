//! TFR-Net: MulT's cross encoders feed gated GRUs, and a generator that redraws what is missing.

mod generator;

use super::encoder::{Design, Encoder};
use super::mult::{Crossing, LEAST_LAYERS, LETTERS, once_for_each_case, sizes};
use super::{Baseline, Batch, Losses, Parts, Plateau, Stage, Updates};
use burn::tensor::activation::sigmoid;
use cover_protocol::baselines::tfr_net;
use cover_protocol::pattern::{Key, Modality};
use generator::Generator;
use nn::formula::Term;
use nn::kernels::Matrix;
use nn::layers::{BatchNorm, Linear};
use nn::operations::{Convolution, Geometry, Gru, leaky_relu, tanh};
use nn::parameters::Layout;
use nn::pass::Pass;
use nn::training::{Clip, Decay};

const ALIGNMENT: &str = "align_subnet.Model.";
const FUSION: &str = "fusion_subnet.Model.";
const LEAK: f32 = 0.01;

/// From one modality's aligned sequence to a vector.
pub struct Summary {
    name: String,
    layers: Vec<Gru>,
    gate: Convolution,
    output: Linear,
}

impl Summary {
    fn new(layout: &mut Layout, name: String, inputs: usize, width: usize, layers: usize) -> Self {
        let layer = |index| {
            let inputs = if index == 0 { inputs } else { 2 * width };
            Gru::new(layout, &format!("{name}.gru.gru"), index, inputs, width)
        };
        Self {
            layers: (0..layers).map(layer).collect(),
            gate: Convolution::new(
                layout,
                &format!("{name}.cnn"),
                [1, 2 * width],
                Geometry::same(3),
                true,
            ),
            output: Linear::new(layout, &format!("{name}.fc"), &[width, inputs + 2 * width]),
            name,
        }
    }

    /// The output of the last GRU layer.
    pub fn states(&self, pass: &Pass, aligned: Matrix, samples: usize) -> Matrix {
        (self.layers.iter()).fold(aligned, |x, layer| layer.forward(pass, x, samples))
    }

    fn forward(&self, pass: &Pass, aligned: Matrix, samples: usize) -> Matrix {
        let states = self.states(pass, aligned.clone(), samples);
        let gate = sigmoid(self.gate.forward(pass, states.clone(), samples));
        let gated = pass.spread(gate, states.dims()) * tanh(pass, states);
        let steps = self
            .output
            .forward(pass, Matrix::cat(vec![aligned, gated], 1));
        // tanh keeps the order, so it can follow the maximum.
        let width = steps.dims()[1] as i64;
        let largest = steps.reshape([samples as i64, -1, width]).max_dim(1);
        tanh(pass, largest.reshape([-1, width]))
    }
}

pub struct TfrNet {
    pub crossing: Crossing,
    memories: [Encoder; 3],
    pub summaries: [Summary; 3],
    norm: BatchNorm,
    head: [Linear; 2],
    /// Only where hidden features may be its targets.
    pub generator: Option<Generator>,
    settings: tfr_net::TfrNet,
}

impl TfrNet {
    pub fn new(parts: &mut Parts, settings: tfr_net::TfrNet) -> Self {
        let kernels = [settings.kernel_t, settings.kernel_a, settings.kernel_v];
        let sizes = sizes!(settings, kernels);
        let memory = Design {
            layers: settings.levels.max(LEAST_LAYERS),
            ..sizes.encoder
        };
        let widths = [
            settings.gru_width_t,
            settings.gru_width_a,
            settings.gru_width_v,
        ];
        let (layout, fused) = (&mut parts.layout, widths.iter().sum());
        let head = format!("{FUSION}classifier.linear_trans");
        Self {
            crossing: Crossing::new(layout, ALIGNMENT, parts.dims, &sizes, Geometry::same),
            memories: LETTERS
                .map(|m| Encoder::new(layout, &format!("{ALIGNMENT}trans_{m}_mem"), memory)),
            summaries: [0, 1, 2].map(|m| {
                let name = format!("{FUSION}{}_encoder", super::views::NAMES[m]);
                Summary::new(
                    layout,
                    name,
                    3 * settings.width,
                    widths[m],
                    settings.gru_layers,
                )
            }),
            norm: BatchNorm::new(
                layout,
                &mut parts.statistics,
                &format!("{head}_norm"),
                fused,
            ),
            head: [
                ("hidden", [settings.head_width, fused]),
                ("final", [1, settings.head_width]),
            ]
            .map(|(name, shape)| Linear::new(layout, &format!("{head}_{name}"), &shape)),
            generator: parts
                .reads_hidden
                .then(|| Generator::new(parts, memory, &settings)),
            settings,
        }
    }

    /// Each modality's own encoding and its two cross encodings, side by side.
    pub fn align(&self, pass: &Pass, batch: &Batch) -> [Matrix; 3] {
        let projected = self.crossing.project_masked(pass, batch);
        let crossed = self.crossing.forward(pass, &projected, batch.size());
        [0, 1, 2].map(|m| {
            let own = self.memories[m].forward(pass, projected[m].clone(), batch.size());
            Matrix::cat(vec![own, crossed[m].clone()], 1)
        })
    }

    /// The three summaries, side by side.
    pub fn fuse(&self, pass: &Pass, aligned: &[Matrix; 3], samples: usize) -> Matrix {
        let summarise = |(summary, aligned): (&Summary, &Matrix)| {
            let vector = summary.forward(pass, aligned.clone(), samples);
            pass.dropout(vector, self.settings.fusion_dropout, &summary.name)
        };
        Matrix::cat(
            self.summaries.iter().zip(aligned).map(summarise).collect(),
            1,
        )
    }

    /// The predictions from the result of [`Self::align`].
    pub fn forward(&self, pass: &Pass, aligned: &[Matrix; 3], samples: usize) -> Matrix {
        let fused = Term::of(self.fuse(pass, aligned, samples));
        let normed = self.norm.forward(pass, fused, None, Term::clone);
        let hidden = leaky_relu(pass, self.head[0].forward(pass, normed), LEAK);
        self.head[1].forward(
            pass,
            pass.dropout(hidden, self.settings.head_dropout, "head"),
        )
    }

    /// The losses from the result of [`Self::align`]. The generator's count from the second epoch.
    pub fn losses_of(&self, pass: &Pass, batch: &Batch, aligned: &[Matrix; 3]) -> Losses {
        let task = batch.mean_absolute_error(pass, self.forward(pass, aligned, batch.size()));
        let (mut losses, mut total) = (vec![("task", task.clone())], task);
        if let Some(generator) = self.generator.as_ref().filter(|_| batch.epoch > 0) {
            losses.extend(generator.losses(pass, batch, aligned));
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
            least_batch: 2,
            decay: Decay::Coupled(settings.weight_decay),
            clip: Clip::Value(settings.grad_clip),
            updates: Updates::AlsoAfter(settings.accumulate),
            group: |name, epoch| (epoch > 0 || !Generator::owns(name)).then_some(0),
            plateau: Some(Plateau {
                patience: settings.plateau,
                factor: settings.plateau_factor,
            }),
            early_stop: Some(settings.early_stop),
            ..Stage::new(settings.epochs, settings.batch, settings.lr)
        }]
    }

    fn losses(&self, pass: &Pass, _: usize, batch: &Batch) -> Losses {
        self.losses_of(pass, batch, &self.align(pass, batch))
    }

    fn predict(&self, pass: &Pass, _: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        let (projected, samples) = (self.crossing.project_masked(pass, batch), batch.size());
        let crossed = self
            .crossing
            .under_patterns(pass, &projected, batch, patterns);
        let aligned = Modality::ALL.map(Modality::index).map(|m| {
            let encode = |[x]: [Matrix; 1], samples| self.memories[m].forward(pass, x, samples);
            let own = once_for_each_case(pass, [(m, &projected[m])], batch, patterns, encode);
            Matrix::cat(vec![own, crossed[m].clone()], 1)
        });
        self.forward(pass, &aligned, patterns.len() * samples)
    }
}
