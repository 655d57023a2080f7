//! MulT: each modality attends to the two others, and a self encoder summarises the result.

use super::encoder::{Encoder, EncoderConfig};
use super::views::{Views, compute_deduplicated};
use super::{Accumulation, Baseline, Batch, Losses, ModelSpec, Plateau, Stage};
use cover_protocol::baselines::mult;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::{Conv1d, ConvGeometry, relu, rows::select_sequences};
use nn::parameters::ParamLayout;
use nn::training::GradClip;

/// The modalities' letters in MulT's tensor names: language, audio and visual.
pub const LETTERS: [&str; 3] = ["l", "a", "v"];
/// For each modality, the two that it attends to.
pub const OTHERS: [[usize; 2]; 3] = [[1, 2], [0, 2], [0, 1]];
/// The minimum number of layers of a self encoder.
pub const MIN_LAYERS: usize = 3;

/// The sizes and dropout rates of a [`MultNetwork`].
#[derive(Clone, Copy, Debug)]
pub struct MultConfig {
    /// The configuration of a cross encoder whose source is text. The self encoders have the same
    /// dropout.
    pub encoder: EncoderConfig,
    /// The attention dropout of the cross encoders whose source is audio, and of those whose source
    /// is visual.
    pub attention_dropout_av: [f64; 2],
    /// The kernel size of each modality's input convolution.
    pub kernels: [usize; 3],
    pub text_dropout: f64,
    pub head_dropout: f64,
}

/// Builds a [`MultConfig`] from any method's settings that have MulT's field names. The kernel
/// sizes may be given separately.
macro_rules! mult_config {
    ($settings:ident) => {
        $crate::baselines::mult::mult_config!(
            $settings,
            [$settings.kernel_t, $settings.kernel_a, $settings.kernel_v]
        )
    };
    ($settings:ident, $kernels:expr) => {
        $crate::baselines::mult::MultConfig {
            encoder: $crate::baselines::encoder::EncoderConfig {
                width: $settings.width,
                heads: $settings.heads,
                layers: $settings.levels,
                positions: true,
                embed_dropout: $settings.embed_dropout,
                attention_dropout: $settings.attention_dropout,
                relu_dropout: $settings.relu_dropout,
                residual_dropout: $settings.residual_dropout,
            },
            attention_dropout_av: [$settings.attention_dropout_a, $settings.attention_dropout_v],
            kernels: $kernels,
            text_dropout: $settings.text_dropout,
            head_dropout: $settings.head_dropout,
        }
    };
}
pub(super) use mult_config;

/// MulT's input convolutions and its six cross encoders.
pub struct CrossModal {
    projections: [Conv1d; 3],
    /// Indexed by the target modality, then by the source's index in [`OTHERS`].
    pub encoders: [[Encoder; 2]; 3],
    text_dropout: f64,
}

impl CrossModal {
    pub fn new(
        layout: &mut ParamLayout,
        prefix: &str,
        dims: [usize; 3],
        config: &MultConfig,
        geometry: fn(usize) -> ConvGeometry,
    ) -> Self {
        let [audio, visual] = config.attention_dropout_av;
        let projections = [0, 1, 2].map(|m| {
            let name = format!("{prefix}proj_{}", LETTERS[m]);
            let channels = [config.encoder.width, dims[m]];
            Conv1d::new(layout, &name, channels, geometry(config.kernels[m]), false)
        });
        let mut encoder = |m: usize, n: usize| {
            let encoder_config = EncoderConfig {
                attention_dropout: [config.encoder.attention_dropout, audio, visual][n],
                ..config.encoder
            };
            Encoder::new(
                layout,
                &format!("{prefix}trans_{}_with_{}", LETTERS[m], LETTERS[n]),
                encoder_config,
            )
        };
        Self {
            projections,
            encoders: [0, 1, 2].map(|m| OTHERS[m].map(|n| encoder(m, n))),
            text_dropout: config.text_dropout,
        }
    }

    /// The convolution of a modality's features, without the text's dropout.
    pub fn convolve(
        &self,
        ctx: &ForwardCtx,
        modality: Modality,
        x: Matrix,
        samples: usize,
    ) -> Matrix {
        self.projections[modality.index()].forward(ctx, x, samples)
    }

    /// Projects one modality of these rows, ignoring their masks. Text gets dropout first. `rows`
    /// must not be empty.
    pub fn project(
        &self,
        ctx: &ForwardCtx,
        batch: &Batch,
        modality: Modality,
        rows: &[usize],
    ) -> Matrix {
        let mut x = batch.sequences(ctx, modality, rows.iter().copied());
        if modality == Modality::Text {
            x = ctx.dropout(x, self.text_dropout, "text");
        }
        self.convolve(ctx, modality, x, rows.len())
    }

    /// Projects every row, with zeros for the modalities that its mask lacks.
    pub fn project_masked(&self, ctx: &ForwardCtx, batch: &Batch) -> [Matrix; 3] {
        Modality::ALL.map(|modality| match &batch.rows_with(modality)[..] {
            [] => self.convolve(ctx, modality, batch.masked(ctx, modality), batch.size()),
            rows => {
                let projected = self.project(ctx, batch, modality, rows);
                select_sequences(ctx, projected, rows.len(), batch.indices_with(modality))
            }
        })
    }

    /// Each modality's two cross encodings, concatenated: `[samples · steps, 2 · width]`.
    pub fn forward(&self, ctx: &ForwardCtx, x: &[Matrix; 3], samples: usize) -> [Matrix; 3] {
        [0, 1, 2].map(|m| {
            let encoders = self.encoders[m].iter().zip(OTHERS[m]);
            let cross = |(encoder, n): (&Encoder, usize)| {
                encoder.cross(ctx, x[m].clone(), x[n].clone(), samples)
            };
            Matrix::cat(encoders.map(cross).collect(), 1)
        })
    }

    /// [`Self::forward`] in evaluation mode, for every sample under each pattern. Missing
    /// modalities are zeros, and each encoder runs once for each distinct pair of inputs.
    pub fn under_patterns(
        &self,
        ctx: &ForwardCtx,
        x: &[Matrix; 3],
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> [Matrix; 3] {
        [0, 1, 2].map(|m| {
            let cross = |(encoder, n): (&Encoder, usize)| {
                let inputs = [(m, &x[m]), (n, &x[n])];
                encode_deduplicated(ctx, inputs, batch, patterns, |[x, source], samples| {
                    encoder.cross(ctx, x, source, samples)
                })
            };
            Matrix::cat(
                self.encoders[m].iter().zip(OTHERS[m]).map(cross).collect(),
                1,
            )
        })
    }
}

/// Applies `encode` to every sample under each pattern, computing equal inputs once. `inputs` are
/// sequences with the index of their modality, and are replaced by zeros where the pattern lacks
/// it.
pub fn encode_deduplicated<const N: usize>(
    ctx: &ForwardCtx,
    inputs: [(usize, &Matrix); N],
    batch: &Batch,
    patterns: &[ModalityMask],
    encode: impl FnOnce([Matrix; N], usize) -> Matrix,
) -> Matrix {
    let views = Views::for_patterns(batch, patterns);
    let sources = inputs.map(|(m, _)| views.sources(Modality::ALL[m]));
    let view_sources = |view| sources.each_ref().map(|sources| sources[view]);
    compute_deduplicated(
        ctx,
        &Vec::from_iter((0..views.count()).map(view_sources)),
        |distinct| {
            let chosen = |i: usize| {
                select_sequences(
                    ctx,
                    inputs[i].1.clone(),
                    batch.size(),
                    distinct.iter().map(|view_sources| view_sources[i]),
                )
            };
            encode(std::array::from_fn(chosen), distinct.len())
        },
    )
}

/// MulT's whole network, which DiCMoR, IMDer and MPLMM also use.
pub struct MultNetwork {
    pub cross_modal: CrossModal,
    pub self_encoders: [Encoder; 3],
    head: [Linear; 3],
    head_dropout: f64,
}

impl MultNetwork {
    pub fn new(layout: &mut ParamLayout, dims: [usize; 3], config: &MultConfig) -> Self {
        let self_encoder = EncoderConfig {
            width: 2 * config.encoder.width,
            layers: config.encoder.layers.max(MIN_LAYERS),
            ..config.encoder
        };
        let width = 3 * self_encoder.width;
        Self {
            cross_modal: CrossModal::new(layout, "", dims, config, ConvGeometry::valid),
            self_encoders: LETTERS
                .map(|m| Encoder::new(layout, &format!("trans_{m}_mem"), self_encoder)),
            head: [("proj1", width), ("proj2", width), ("out_layer", 1)]
                .map(|(name, outputs)| Linear::new(layout, name, &[outputs, width])),
            head_dropout: config.head_dropout,
        }
    }

    /// The last steps of the three self encoders, concatenated: `[samples, 6 · width]`.
    pub fn pool(&self, ctx: &ForwardCtx, crossed: [Matrix; 3], samples: usize) -> Matrix {
        let last = |(self_encoder, x): (&Encoder, Matrix)| self_encoder.last_step(ctx, x, samples);
        Matrix::cat(
            self.self_encoders.iter().zip(crossed).map(last).collect(),
            1,
        )
    }

    /// The predictions from the result of [`Self::pool`].
    pub fn head(&self, ctx: &ForwardCtx, fused: Matrix) -> Matrix {
        let hidden = relu(ctx, self.head[0].forward(ctx, fused.clone()));
        let change = self.head[1].forward(ctx, ctx.dropout(hidden, self.head_dropout, "head"));
        self.head[2].forward(ctx, change + fused)
    }

    /// The predictions from the three projections.
    pub fn forward(&self, ctx: &ForwardCtx, x: &[Matrix; 3], samples: usize) -> Matrix {
        let crossed = self.cross_modal.forward(ctx, x, samples);
        self.head(ctx, self.pool(ctx, crossed, samples))
    }

    /// [`Baseline::losses`] with zeros for what is missing.
    pub fn losses(&self, ctx: &ForwardCtx, batch: &Batch) -> Losses {
        let predictions = self.forward(
            ctx,
            &self.cross_modal.project_masked(ctx, batch),
            batch.size(),
        );
        let task = batch.mean_absolute_error(ctx, predictions);
        vec![("task", task.clone()), ("total", task)]
    }

    /// [`Baseline::predict`] with zeros for what is missing.
    pub fn predict(&self, ctx: &ForwardCtx, batch: &Batch, patterns: &[ModalityMask]) -> Matrix {
        let projected = self.cross_modal.project_masked(ctx, batch);
        let crossed = self
            .cross_modal
            .under_patterns(ctx, &projected, batch, patterns);
        self.head(ctx, self.pool(ctx, crossed, patterns.len() * batch.size()))
    }
}

/// The MulT baseline.
pub struct Mult {
    pub network: MultNetwork,
    settings: mult::Mult,
}

impl Mult {
    pub fn new(spec: &mut ModelSpec, settings: mult::Mult) -> Self {
        let mut config = mult_config!(settings);
        config.encoder.positions = settings.positions;
        Self {
            network: MultNetwork::new(&mut spec.layout, spec.dims, &config),
            settings,
        }
    }
}

impl Baseline for Mult {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        vec![Stage {
            clip: GradClip::Value(settings.grad_clip),
            accumulation: Accumulation::Every(settings.accumulate),
            plateau: Some(Plateau {
                patience: settings.plateau,
                factor: settings.plateau_factor,
            }),
            early_stop: Some(settings.early_stop),
            ..Stage::new(settings.epochs, settings.batch, settings.lr)
        }]
    }

    fn losses(&self, ctx: &ForwardCtx, _: usize, batch: &Batch) -> Losses {
        self.network.losses(ctx, batch)
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        _: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        self.network.predict(ctx, batch, patterns)
    }
}
