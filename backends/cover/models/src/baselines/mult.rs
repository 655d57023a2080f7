//! MulT: each modality attends to the two others, and then to the result.

use super::encoder::{Design, Encoder};
use super::views::{Views, once_each};
use super::{Baseline, Batch, Losses, Parts, Plateau, Stage, Updates};
use cover_protocol::baselines::mult;
use cover_protocol::pattern::{Key, Modality};
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::{Convolution, Geometry, relu, rows::select};
use nn::parameters::Layout;
use nn::pass::Pass;
use nn::training::Clip;

/// The modalities in the tensors' names.
pub const LETTERS: [&str; 3] = ["l", "a", "v"];
/// For each modality, the two that it attends to.
pub const OTHERS: [[usize; 2]; 3] = [[1, 2], [0, 2], [0, 1]];
/// The least number of layers of a self encoder.
pub const LEAST_LAYERS: usize = 3;

/// The sizes and dropout rates of a [`Network`].
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Of a cross encoder whose source is text. The self encoders have the same rates.
    pub encoder: Design,
    /// Of the cross encoders whose source is audio, and of those whose source is visual.
    pub attention_dropout_av: [f64; 2],
    pub kernels: [usize; 3],
    pub text_dropout: f64,
    pub head_dropout: f64,
}

/// The [`Sizes`] of any method's settings that name these things as MulT's do, with these kernels.
macro_rules! sizes {
    ($settings:ident, $kernels:expr) => {
        $crate::baselines::mult::Sizes {
            encoder: $crate::baselines::encoder::Design {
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
pub(super) use sizes;

/// The projections and the six cross encoders.
pub struct Crossing {
    projections: [Convolution; 3],
    /// By target, then by the source's place in [`OTHERS`].
    pub encoders: [[Encoder; 2]; 3],
    text_dropout: f64,
}

impl Crossing {
    pub fn new(
        layout: &mut Layout,
        prefix: &str,
        dims: [usize; 3],
        sizes: &Sizes,
        geometry: fn(usize) -> Geometry,
    ) -> Self {
        let [audio, visual] = sizes.attention_dropout_av;
        let projections = [0, 1, 2].map(|m| {
            let (name, channels) = (
                format!("{prefix}proj_{}", LETTERS[m]),
                [sizes.encoder.width, dims[m]],
            );
            Convolution::new(layout, &name, channels, geometry(sizes.kernels[m]), false)
        });
        let mut encoder = |m: usize, n: usize| {
            let design = Design {
                attention_dropout: [sizes.encoder.attention_dropout, audio, visual][n],
                ..sizes.encoder
            };
            Encoder::new(
                layout,
                &format!("{prefix}trans_{}_with_{}", LETTERS[m], LETTERS[n]),
                design,
            )
        };
        Self {
            projections,
            encoders: [0, 1, 2].map(|m| OTHERS[m].map(|n| encoder(m, n))),
            text_dropout: sizes.text_dropout,
        }
    }

    /// The convolution of a modality's features, without the text's dropout.
    pub fn convolve(&self, pass: &Pass, modality: Modality, x: Matrix, samples: usize) -> Matrix {
        self.projections[modality.index()].forward(pass, x, samples)
    }

    /// The projections of at least one row of a batch, hidden or not, after the text's dropout.
    pub fn project(
        &self,
        pass: &Pass,
        batch: &Batch,
        modality: Modality,
        rows: &[usize],
    ) -> Matrix {
        let mut x = batch.sequences(pass, modality, rows.iter().copied());
        if modality == Modality::Text {
            x = pass.dropout(x, self.text_dropout, "text");
        }
        self.convolve(pass, modality, x, rows.len())
    }

    /// Every row's projections, with zeros for what its pattern lacks.
    pub fn project_masked(&self, pass: &Pass, batch: &Batch) -> [Matrix; 3] {
        Modality::ALL.map(|modality| match &batch.having(modality)[..] {
            [] => self.convolve(pass, modality, batch.masked(pass, modality), batch.size()),
            rows => {
                let projected = self.project(pass, batch, modality, rows);
                select(pass, projected, rows.len(), batch.places(modality))
            }
        })
    }

    /// Each modality's two cross encodings, side by side.
    pub fn forward(&self, pass: &Pass, x: &[Matrix; 3], samples: usize) -> [Matrix; 3] {
        [0, 1, 2].map(|m| {
            let encoders = self.encoders[m].iter().zip(OTHERS[m]);
            let cross = |(encoder, n): (&Encoder, usize)| {
                encoder.cross(pass, x[m].clone(), x[n].clone(), samples)
            };
            Matrix::cat(encoders.map(cross).collect(), 1)
        })
    }

    /// [`Self::forward`] without dropout for every sample under each pattern, with zeros for what
    /// the pattern lacks. An encoder runs once for each way that its two inputs are present.
    pub fn under_patterns(
        &self,
        pass: &Pass,
        x: &[Matrix; 3],
        batch: &Batch,
        patterns: &[Key],
    ) -> [Matrix; 3] {
        [0, 1, 2].map(|m| {
            let cross = |(encoder, n): (&Encoder, usize)| {
                let inputs = [(m, &x[m]), (n, &x[n])];
                once_for_each_case(pass, inputs, batch, patterns, |[x, source], samples| {
                    encoder.cross(pass, x, source, samples)
                })
            };
            Matrix::cat(
                self.encoders[m].iter().zip(OTHERS[m]).map(cross).collect(),
                1,
            )
        })
    }
}

/// `encode` of every sample under each pattern, where it reads only `inputs`: sequences with the
/// index of their modality, which are zeros if that is missing. Equal cases are computed once.
pub fn once_for_each_case<const N: usize>(
    pass: &Pass,
    inputs: [(usize, &Matrix); N],
    batch: &Batch,
    patterns: &[Key],
    encode: impl FnOnce([Matrix; N], usize) -> Matrix,
) -> Matrix {
    let views = Views::under(batch, patterns);
    let sources = inputs.map(|(m, _)| views.sources(Modality::ALL[m]));
    let case = |view| sources.each_ref().map(|sources| sources[view]);
    once_each(
        pass,
        &Vec::from_iter((0..views.count()).map(case)),
        |cases| {
            let chosen = |i: usize| {
                select(
                    pass,
                    inputs[i].1.clone(),
                    batch.size(),
                    cases.iter().map(|case| case[i]),
                )
            };
            encode(std::array::from_fn(chosen), cases.len())
        },
    )
}

/// The whole model, which DiCMoR, IMDer and MPLMM predict with too.
pub struct Network {
    pub crossing: Crossing,
    pub memories: [Encoder; 3],
    head: [Linear; 3],
    head_dropout: f64,
}

impl Network {
    pub fn new(layout: &mut Layout, dims: [usize; 3], sizes: &Sizes) -> Self {
        let memory = Design {
            width: 2 * sizes.encoder.width,
            layers: sizes.encoder.layers.max(LEAST_LAYERS),
            ..sizes.encoder
        };
        let width = 3 * memory.width;
        Self {
            crossing: Crossing::new(layout, "", dims, sizes, Geometry::valid),
            memories: LETTERS.map(|m| Encoder::new(layout, &format!("trans_{m}_mem"), memory)),
            head: [("proj1", width), ("proj2", width), ("out_layer", 1)]
                .map(|(name, outputs)| Linear::new(layout, name, &[outputs, width])),
            head_dropout: sizes.head_dropout,
        }
    }

    /// The last steps of the three self encoders, side by side. Sequences may have any length.
    pub fn pool(&self, pass: &Pass, crossed: [Matrix; 3], samples: usize) -> Matrix {
        let last = |(memory, x): (&Encoder, Matrix)| memory.last_step(pass, x, samples);
        Matrix::cat(self.memories.iter().zip(crossed).map(last).collect(), 1)
    }

    /// The predictions from the result of [`Self::pool`].
    pub fn head(&self, pass: &Pass, fused: Matrix) -> Matrix {
        let hidden = relu(pass, self.head[0].forward(pass, fused.clone()));
        let change = self.head[1].forward(pass, pass.dropout(hidden, self.head_dropout, "head"));
        self.head[2].forward(pass, change + fused)
    }

    /// The predictions from the three projections.
    pub fn forward(&self, pass: &Pass, x: &[Matrix; 3], samples: usize) -> Matrix {
        let crossed = self.crossing.forward(pass, x, samples);
        self.head(pass, self.pool(pass, crossed, samples))
    }

    /// [`Baseline::losses`] with zeros for what is missing.
    pub fn losses(&self, pass: &Pass, batch: &Batch) -> Losses {
        let predictions = self.forward(
            pass,
            &self.crossing.project_masked(pass, batch),
            batch.size(),
        );
        let task = batch.mean_absolute_error(pass, predictions);
        vec![("task", task.clone()), ("total", task)]
    }

    /// [`Baseline::predict`] with zeros for what is missing.
    pub fn predict(&self, pass: &Pass, batch: &Batch, patterns: &[Key]) -> Matrix {
        let projected = self.crossing.project_masked(pass, batch);
        let crossed = self
            .crossing
            .under_patterns(pass, &projected, batch, patterns);
        self.head(
            pass,
            self.pool(pass, crossed, patterns.len() * batch.size()),
        )
    }
}

pub struct Mult {
    pub network: Network,
    settings: mult::Mult,
}

impl Mult {
    pub fn new(parts: &mut Parts, settings: mult::Mult) -> Self {
        let kernels = [settings.kernel_t, settings.kernel_a, settings.kernel_v];
        let mut sizes = sizes!(settings, kernels);
        sizes.encoder.positions = settings.positions;
        Self {
            network: Network::new(&mut parts.layout, parts.dims, &sizes),
            settings,
        }
    }
}

impl Baseline for Mult {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        vec![Stage {
            clip: Clip::Value(settings.grad_clip),
            updates: Updates::After(settings.accumulate),
            plateau: Some(Plateau {
                patience: settings.plateau,
                factor: settings.plateau_factor,
            }),
            early_stop: Some(settings.early_stop),
            ..Stage::new(settings.epochs, settings.batch, settings.lr)
        }]
    }

    fn losses(&self, pass: &Pass, _: usize, batch: &Batch) -> Losses {
        self.network.losses(pass, batch)
    }

    fn predict(&self, pass: &Pass, _: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        self.network.predict(pass, batch, patterns)
    }
}
