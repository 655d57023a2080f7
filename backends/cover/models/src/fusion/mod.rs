//! The fusion model of LLM-Fusion, CoVeR and the learned gate: each modality's features are
//! projected to tokens, a frozen decoder with LoRA reads them, and a head predicts the label.
//! `docs/method.md` describes the methods.
//!
//! A *view* is one sample shown with some of its modalities. In shapes, `V` is the number of views,
//! `B` the batch size, `K` the number of fusion tokens and `D` the decoder's width.

mod diagnosis;
mod head;
mod learned_gate;
mod objective;
pub mod packing;
mod predict;
mod projection;
mod reference;
mod steering;
mod train;
mod weights;

pub use head::{Encoded, HeadOutput};
pub use objective::{Batch, Losses};
pub use packing::View;
pub use train::Data;

use anyhow::Result;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::settings::TrainSettings;
use head::Head;
use learned_gate::Gates;
use nn::Backend;
use nn::backbone::Backbone;
use nn::context::ForwardCtx;
use nn::decoder::{Decoder, HiddenState, LoraConfig};
use nn::kernels::Matrix;
use nn::operations::rows;
use nn::parameters::{Init, ParamId, ParamLayout};
use packing::{SPECIAL, Sequences};
use projection::Projection;
use std::sync::Arc;

/// The model's structure and its frozen decoder. The trained values are in
/// [`nn::parameters::Weights`].
pub struct Fusion {
    pub backend: Backend,
    pub settings: TrainSettings,
    /// The layout of the trained parameters.
    pub layout: ParamLayout,
    /// The layout of the batch norms' running statistics.
    pub buffers: ParamLayout,
    pub sequences: Sequences,
    pub decoder: Arc<Decoder>,
    pub head: Head,
    /// Present only for the learned-gate method.
    pub gates: Option<Gates>,
    /// The number of decoder layers whose activations are recomputed in the backward pass, to save
    /// memory.
    pub recomputed_layers: usize,
    /// The token ids of all prompts, concatenated.
    prompt_ids: Vec<u32>,
    /// The embeddings of `prompt_ids`.
    prompts: Matrix,
    /// The learned embeddings of the boundary, placeholder and fusion tokens.
    special: ParamId,
    projections: [Projection; 3],
}

/// The embeddings of every token that the views of one batch can contain.
pub struct Projected {
    /// `[tokens, D]`, with the rows in the order that [`Sequences`] describes.
    pub table: Matrix,
    pub samples: usize,
}

impl Projected {
    /// A view of every sample under one mask.
    fn views(&self, mask: ModalityMask) -> Vec<View> {
        (0..self.samples)
            .map(|sample| View::new(mask, sample))
            .collect()
    }

    fn without_gradient(&self) -> Self {
        Self {
            table: self.table.clone().without_autodiff(),
            ..*self
        }
    }
}

/// The modalities whose features each view contains.
fn contents(views: &[Option<View>]) -> Vec<ModalityMask> {
    views
        .iter()
        .map(|view| view.map_or(ModalityMask::EMPTY, |view| view.content))
        .collect()
}

impl Fusion {
    /// Builds the model and uploads the backbone, for features of `frames` time steps and the
    /// widths `dims`.
    pub fn new(
        backend: &Backend,
        mut backbone: Backbone,
        settings: &TrainSettings,
        frames: usize,
        dims: [usize; 3],
    ) -> Result<Self> {
        if let Some(layers) = settings.backbone_layers {
            crate::backbone::truncate(&mut backbone, layers)?;
        }
        let width = backbone.config.hidden_size;
        let fusion_tokens = settings.num_fusion_tokens;
        let sequences = Sequences {
            prompts: backbone.prompts.iter().map(Vec::len).collect(),
            frames,
            fusion_tokens,
        };
        let mut layout = ParamLayout::default();
        let mut buffers = ParamLayout::default();
        let lora = LoraConfig {
            rank: settings.lora_r,
            dropout: settings.lora_dropout,
        };
        Ok(Self {
            backend: backend.clone(),
            settings: settings.clone(),
            decoder: Arc::new(Decoder::load(
                backend,
                &backbone,
                lora,
                sequences.longest(),
                &mut layout,
            )?),
            prompt_ids: backbone.prompts.concat(),
            prompts: backend.matrix(
                backbone.prompt_embeddings()?,
                [sequences.prompts.iter().sum(), width],
            ),
            special: layout.add(
                "special.weight",
                &[SPECIAL + fusion_tokens, width],
                Init::Normal(0.02),
            ),
            projections: Modality::ALL.map(|modality| {
                Projection::new(
                    &mut layout,
                    &mut buffers,
                    modality,
                    dims[modality.index()],
                    width,
                )
            }),
            head: Head::new(&mut layout, width, fusion_tokens, settings.dropout),
            gates: settings
                .learned_gate
                .map(|gate| Gates::new(&mut layout, width, gate)),
            recomputed_layers: 0,
            layout,
            buffers,
            sequences,
        })
    }

    /// Sets `recomputed_layers` to the fewest with which the largest possible batch fits in `free`
    /// bytes. The batch is never split, because that would change batch norm and the triplet loss.
    pub fn fit_to_memory(&mut self, free: u64) {
        let TrainSettings {
            batch, share_views, ..
        } = self.settings;
        let rows = |masks: &[ModalityMask]| {
            let views = self.training_views(masks);
            self.sequences
                .pack(&views, batch, share_views)
                .rows
                .input
                .rows()
        };
        // Complete samples have the longest suffixes, but each other mask adds a prefix.
        let mixed = ModalityMask::PATTERNS
            .into_iter()
            .chain(std::iter::repeat(ModalityMask::TAV));
        let rows = rows(&vec![ModalityMask::TAV; batch])
            .max(rows(&Vec::from_iter(mixed.take(batch))))
            + self.sequences.longest();
        // The three terms: ten copies of the parameters (Adam's four buffers, twice during a
        // checkpoint, the best weights and a gradient), the projections' activations, and the
        // triplet loss's.
        let floats = 10 * self.layout.numel()
            + 24 * batch * self.sequences.frames * self.decoder.config.hidden_size
            + 4 * (batch * self.sequences.fusion_tokens).pow(2);
        let room = self
            .backend
            .usable_memory(free)
            .saturating_sub(4 * floats as u64);
        self.recomputed_layers = self.decoder.layers_to_recompute(&self.backend, rows, room);
    }

    /// Projects a batch's features, each `[samples · frames, width]`. Also returns the batch norms'
    /// statistics, which start as `running` and are updated in training mode.
    pub fn project(
        &self,
        ctx: &ForwardCtx,
        running: &Matrix,
        features: &[Matrix; 3],
    ) -> (Projected, Matrix) {
        self.project_over(ctx, running, features, None)
    }

    /// Like [`Self::project`]. Given `masks`, only the samples that have a modality enter its batch
    /// statistics.
    fn project_over(
        &self,
        ctx: &ForwardCtx,
        running: &Matrix,
        features: &[Matrix; 3],
        masks: Option<&[ModalityMask]>,
    ) -> (Projected, Matrix) {
        let ctx = &ctx.clone().with_buffers(&self.buffers, running);
        let [text, audio, visual] = Modality::ALL.map(|modality| {
            let frames = |mask: &ModalityMask| {
                std::iter::repeat_n(mask.has(modality), self.sequences.frames)
            };
            let counted = masks.map(|masks| Vec::from_iter(masks.iter().flat_map(frames)));
            self.projections[modality.index()].forward(
                ctx,
                features[modality.index()].clone(),
                counted.as_deref(),
                self.settings.dropout,
            )
        });
        let prompts = self.prompts.clone();
        let special = ctx.param(self.special);
        (
            Projected {
                table: rows::stack(ctx, [prompts, special, text, audio, visual]),
                samples: features[0].dims()[0] / self.sequences.frames,
            },
            ctx.buffers().to_flat(ctx.backend),
        )
    }

    /// The entry `depth` of Hugging Face's `hidden_states`, whose last entry is after the final
    /// norm.
    fn hidden<'a>(&self, depth: usize, state: &'a HiddenState) -> &'a Matrix {
        if depth == self.decoder.config.layers {
            &state.normed
        } else {
            &state.residual
        }
    }

    /// Runs views through the decoder. A `None` is skipped, and gives zeros in the result.
    pub fn encode(
        &self,
        ctx: &ForwardCtx,
        projected: &Projected,
        views: &[Option<View>],
    ) -> Encoded {
        // Without dropout, sharing tokens between views does not change the result.
        let share = self.settings.share_views || !ctx.is_training();
        let rows = self.sequences.pack(views, projected.samples, share).rows;
        Encoded::new(
            ctx,
            self.decoder
                .forward(ctx, projected.table.clone(), rows, self.recomputed_layers),
            &contents(views),
        )
    }
}
