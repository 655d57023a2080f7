//! MPLMM: MulT is trained and then frozen. Small generators and three kinds of prompt adapt it to
//! missing modalities.

use super::encoder::EncoderConfig;
use super::mult::{LETTERS, MultConfig, MultNetwork, OTHERS};
use super::{Baseline, Batch, Losses, ModelSpec, Plateau, RowView, Stage};
use cover_protocol::baselines::mplmm;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::rows::{mean_rows, select_sequences};
use nn::operations::{affine, bmm, gelu};
use nn::parameters::{Init, ParamId, ParamLayout, StateDict};
use nn::training::GradClip;

/// The name prefixes of MulT's tensors that the second stage freezes.
const FROZEN: [&str; 3] = ["trans_", "proj1.", "proj2."];
/// The name prefixes of MulT's tensors that the second stage initialises again and trains.
const REINITIALISED: [&str; 2] = ["proj_", "out_layer."];
/// The source modalities of each of a target's three generators, as indices into [`OTHERS`].
const SOURCES: [&[usize]; 3] = [&[0], &[1], &[0, 1]];

fn has_prefix(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|start| name.starts_with(start))
}

/// Transposes each of the `samples` blocks of rows of `x`.
fn transpose_blocks(x: Matrix, samples: usize) -> Matrix {
    let [rows, width] = x.dims();
    let blocks = x.reshape([samples, rows / samples, width]).swap_dims(1, 2);
    blocks.reshape([samples * width, rows / samples])
}

/// What the second stage adds for one modality.
struct Adapter {
    /// Project the raw features of each of the modality's [`OTHERS`].
    projections: [Linear; 2],
    /// The generators' layers along time, one for each of [`SOURCES`].
    mixers: [Linear; 3],
    /// The prompts that signal that the modality is missing, and that it is available:
    /// `[width, frames]`.
    signals: [ParamId; 2],
    /// Projects a signal to its contribution to the pattern's matrix.
    to_pattern: ParamId,
}

impl Adapter {
    fn new(
        layout: &mut ParamLayout,
        m: usize,
        dims: [usize; 3],
        [frames, width, prompt]: [usize; 3],
    ) -> Self {
        let own = LETTERS[m];
        let zero = Init::Constant(0.0);
        let names = [["a", "v", "av"], ["l", "v", "lv"], ["l", "a", "al"]][m];
        Self {
            projections: OTHERS[m].map(|n| {
                let name = format!("{}2{own}.conv", LETTERS[n]);
                Linear::new(layout, &name, &[width, dims[n], 1])
            }),
            mixers: [0, 1, 2].map(|i| {
                let shape = [frames, prompt + SOURCES[i].len() * frames, 1];
                Linear::new(layout, &format!("{own}_{}p.conv", names[i]), &shape)
            }),
            signals: ["m", "nm"]
                .map(|s| layout.add(format!("prompt{own}_{s}"), &[width, frames], zero)),
            to_pattern: layout.add(format!("m_{own}"), &[frames, 2 * width], zero),
        }
    }
}

/// One modality's features, for the rows that have it.
struct Available {
    features: Option<Matrix>,
    count: usize,
    /// Each row's index among those rows.
    indices: Vec<Option<usize>>,
}

impl Available {
    fn new(ctx: &ForwardCtx, batch: &Batch, modality: Modality, dropout: f64) -> Self {
        let rows = batch.rows_with(modality);
        let projected = || batch.sequences(ctx, modality, rows.iter().copied());
        Self {
            features: (!rows.is_empty())
                .then(|| ctx.dropout(projected(), dropout, modality.name())),
            count: rows.len(),
            indices: batch.indices_with(modality),
        }
    }
}

/// The MPLMM baseline.
pub struct Mplmm {
    pub network: MultNetwork,
    adapters: [Adapter; 3],
    /// For each modality, `[width, prompt length]` as a row.
    generative_prompts: ParamId,
    /// For each modality, `[prompt length, width]` as a row.
    pattern_prompts: ParamId,
    /// Whether training may use the features that a sample's mask hides.
    reads_hidden: bool,
    settings: mplmm::Mplmm,
}

impl Mplmm {
    pub fn new(spec: &mut ModelSpec, settings: mplmm::Mplmm) -> Self {
        let width = settings.width;
        let prompt = settings.prompt_length;
        let config = MultConfig {
            encoder: EncoderConfig {
                attention_dropout: settings.attention_dropout,
                residual_dropout: settings.residual_dropout,
                relu_dropout: settings.relu_dropout,
                embed_dropout: settings.embed_dropout,
                ..EncoderConfig::new(width, settings.heads, settings.levels)
            },
            attention_dropout_av: [settings.attention_dropout; 2],
            kernels: [1; 3],
            text_dropout: settings.embed_dropout,
            head_dropout: settings.head_dropout,
        };
        let layout = &mut spec.layout;
        let zero = Init::Constant(0.0);
        Self {
            network: MultNetwork::new(layout, spec.dims, &config),
            adapters: [0, 1, 2]
                .map(|m| Adapter::new(layout, m, spec.dims, [spec.frames, width, prompt])),
            generative_prompts: layout.add("generative_prompt", &[3, width, prompt], zero),
            pattern_prompts: layout.add("missing_type_prompt", &[3, prompt, width], zero),
            reads_hidden: spec.reads_hidden,
            settings,
        }
    }

    /// Generates the modality `m` for some views with its generator `index`. `sources` holds the
    /// two other modalities and their projections, transposed to have a row for each channel.
    fn generate(
        &self,
        ctx: &ForwardCtx,
        (m, index): (usize, usize),
        sources: &[(&Available, Option<Matrix>); 2],
        views: &[RowView],
    ) -> Matrix {
        let width = self.settings.width;
        let prompt = self.settings.prompt_length;
        let of_source = |&source: &usize| {
            let (available, projected) = &sources[source];
            let projected = projected
                .clone()
                .expect("a view has only its row's modalities");
            let indices = views.iter().map(|view| available.indices[view.row]);
            select_sequences(ctx, projected, available.count, indices)
        };
        let sources = Matrix::cat(SOURCES[index].iter().map(of_source).collect(), 1);
        let Linear { weight, bias } = self.adapters[m].mixers[index];
        let own = ctx.param(self.generative_prompts).narrow(0, m, 1);
        let for_prompt = ctx.param(weight).narrow(1, 0, prompt);
        let common = affine(
            ctx,
            own.reshape([width, prompt]),
            for_prompt,
            ctx.param(bias),
        );
        let for_sources = ctx.param(weight).narrow(1, prompt, sources.dims()[1]);
        let mixed = ctx.linear(sources, for_sources)
            + select_sequences(ctx, common, 1, vec![0; views.len()]);
        transpose_blocks(gelu(ctx, mixed), views.len())
    }

    /// The modality `m` for each view, projected or generated, plus the signal prompt that says
    /// which.
    fn input(
        &self,
        ctx: &ForwardCtx,
        available: &[Available; 3],
        views: &[RowView],
        m: usize,
    ) -> Matrix {
        let adapter = &self.adapters[m];
        let own = &available[m];
        let convolve = |x| {
            self.network
                .cross_modal
                .convolve(ctx, Modality::ALL[m], x, own.count)
        };
        let mut pool = Vec::from_iter(own.features.clone().map(convolve));
        let mut indices = Vec::from_iter(views.iter().map(|view| own.indices[view.row]));
        let mut count = own.count;

        let projected = [0, 1].map(|i| {
            let source = &available[OTHERS[m][i]];
            let projected = |x| {
                transpose_blocks(
                    gelu(ctx, adapter.projections[i].forward(ctx, x)),
                    source.count,
                )
            };
            (source, source.features.clone().map(projected))
        });
        for (index, sources) in SOURCES.iter().enumerate() {
            let mask = ModalityMask::from_array(
                [0, 1, 2].map(|n| sources.iter().any(|&i| OTHERS[m][i] == n)),
            );
            let mut chosen = Vec::new();
            for (position, &view) in indices
                .iter_mut()
                .zip(views)
                .filter(|(_, view)| view.mask == mask)
            {
                *position = Some(count + chosen.len());
                chosen.push(view);
            }
            if !chosen.is_empty() {
                pool.push(self.generate(ctx, (m, index), &projected, &chosen));
                count += chosen.len();
            }
        }
        let signals = transpose_blocks(
            Matrix::cat(adapter.signals.map(|id| ctx.param(id)).into(), 0),
            2,
        );
        let signals = select_sequences(
            ctx,
            signals,
            2,
            views.iter().map(|view| usize::from(view.has(m))),
        );
        select_sequences(ctx, Matrix::cat(pool, 0), count, indices) + signals
    }

    /// The cross encoders' inputs for each view.
    pub fn inputs(&self, ctx: &ForwardCtx, batch: &Batch, views: &[RowView]) -> [Matrix; 3] {
        let dropouts = [self.settings.embed_dropout, 0.0, 0.0];
        let available = Modality::ALL.map(|m| Available::new(ctx, batch, m, dropouts[m.index()]));
        [0, 1, 2].map(|m| self.input(ctx, &available, views, m))
    }

    /// The projection matrix of each mask in [`ModalityMask::ALL`], stacked:
    /// `[8 · width, 2 · width]`.
    pub fn pattern_matrices(&self, ctx: &ForwardCtx) -> Matrix {
        let shares = self.adapters.iter().flat_map(|adapter| {
            let to_pattern = || ctx.param(adapter.to_pattern);
            adapter
                .signals
                .map(|id| bmm(ctx, ctx.param(id), to_pattern(), 1, false))
        });
        let shares = Matrix::cat(shares.collect(), 0).reshape([6, -1]);
        let of_key =
            |mask: ModalityMask| [0, 1, 2].map(|m| 2 * m + usize::from(mask.to_array()[m]));
        let sums = mean_rows(ctx, shares, ModalityMask::ALL.map(of_key)) * 3.0;
        sums.reshape([-1, 2 * self.settings.width as i64])
    }

    /// The self encoders' inputs: each view's cross encodings, followed by its pattern's prompt.
    /// With the published initialisation the prompt's rows stay 0, but the prediction is still read
    /// from the last row.
    pub fn prompted(
        &self,
        ctx: &ForwardCtx,
        inputs: &[Matrix; 3],
        views: &[RowView],
    ) -> [Matrix; 3] {
        let count = views.len();
        let masks = ModalityMask::ALL.len();
        let width = self.settings.width;
        let crossed = self.network.cross_modal.forward(ctx, inputs, count);
        let matrices = self.pattern_matrices(ctx);
        [0, 1, 2].map(|m| {
            let own = select_sequences(ctx, ctx.param(self.pattern_prompts), 3, vec![m; masks]);
            let own = own.reshape([-1, width as i64]);
            let prompts = bmm(ctx, own, matrices.clone(), masks, false);
            let prompts = select_sequences(
                ctx,
                prompts,
                masks,
                views.iter().map(|view| view.mask.index()),
            );
            let pieces = [crossed[m].clone(), prompts].map(|x| x.reshape([count as i64, -1]));
            Matrix::cat(pieces.into(), 1).reshape([-1, 2 * width as i64])
        })
    }

    fn predictions(&self, ctx: &ForwardCtx, batch: &Batch, views: &[RowView]) -> Matrix {
        let prompted = self.prompted(ctx, &self.inputs(ctx, batch, views), views);
        self.network
            .head(ctx, self.network.pool(ctx, prompted, views.len()))
    }
}

impl Baseline for Mplmm {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        let stage = |epochs, lr| Stage {
            clip: GradClip::Norm(settings.grad_clip),
            plateau: Some(Plateau {
                patience: settings.plateau,
                factor: settings.plateau_factor,
            }),
            ..Stage::new(epochs, settings.batch, lr)
        };
        vec![
            Stage {
                complete: self.reads_hidden,
                group: |name, _| {
                    (has_prefix(name, &FROZEN) || has_prefix(name, &REINITIALISED)).then_some(0)
                },
                ..stage(settings.stage1_epochs, settings.stage1_lr)
            },
            Stage {
                group: |name, _| (!has_prefix(name, &FROZEN)).then_some(0),
                ..stage(settings.stage2_epochs, settings.lr)
            },
        ]
    }

    fn losses(&self, ctx: &ForwardCtx, stage: usize, batch: &Batch) -> Losses {
        if stage == 0 {
            return self.network.losses(ctx, batch);
        }
        let task = batch.mean_absolute_error(
            ctx,
            self.predictions(ctx, batch, &RowView::from_batch(batch)),
        );
        vec![("task", task.clone()), ("total", task)]
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        stage: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        if stage == 0 {
            return self.network.predict(ctx, batch, patterns);
        }
        self.predictions(ctx, batch, &RowView::for_patterns(batch, patterns))
    }

    fn prepare_next_stage(&self, weights: &mut StateDict, initial: &StateDict) {
        let renewed = initial
            .iter()
            .filter(|(name, _)| has_prefix(name, &REINITIALISED));
        weights.extend(renewed.map(|(name, tensor)| (name.clone(), tensor.clone())));
    }
}
