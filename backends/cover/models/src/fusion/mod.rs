//! LLM-Fusion and what is built on it: projections, the decoder and the head, with CoVeR's
//! objective, the learned gate and steering. `docs/method.md` describes them.

mod course;
mod diagnosis;
mod head;
mod learned_gate;
mod objective;
pub mod packing;
mod predict;
mod projection;
mod reference;
mod steering;
mod weights;

pub use course::Data;
pub use head::{Encoded, Predicted};
pub use objective::{Batch, Losses};
pub use packing::View;
pub use predict::EVALUATION_BATCH;

use anyhow::Result;
use cover_protocol::pattern::{Key, Modality};
use cover_protocol::settings::Training;
use head::Head;
use learned_gate::Gates;
use nn::Backend;
use nn::backbone::Backbone;
use nn::decoder::{Decoder, Lora, State};
use nn::kernels::Matrix;
use nn::operations::rows;
use nn::parameters::{Init, Layout, Slot};
use nn::pass::Pass;
use packing::{SPECIAL, Sequences};
use projection::Projection;
use std::sync::Arc;

/// The model's structure and its frozen part. What is trained is in [`nn::parameters::Weights`].
pub struct Fusion {
    pub backend: Backend,
    pub settings: Training,
    /// The trained tensors.
    pub layout: Layout,
    /// The batch norms' running statistics.
    pub statistics: Layout,
    pub sequences: Sequences,
    pub decoder: Arc<Decoder>,
    pub head: Head,
    pub gates: Option<Gates>,
    /// The layers that run twice in a training step, to save memory.
    pub recomputed_layers: usize,
    /// The tokens of all prompts, and their embeddings.
    prompt_ids: Vec<u32>,
    prompts: Matrix,
    special: Slot,
    projections: [Projection; 3],
}

/// The tokens that a batch's views are made of.
pub struct Projected {
    /// Laid out as [`Sequences`] says.
    pub table: Matrix,
    pub samples: usize,
}

impl Projected {
    /// Every sample under one pattern.
    fn views(&self, key: Key) -> Vec<View> {
        (0..self.samples)
            .map(|sample| View::of(key, sample))
            .collect()
    }

    fn without_gradient(&self) -> Self {
        Self {
            table: self.table.clone().without_autodiff(),
            ..*self
        }
    }
}

fn contents(views: &[Option<View>]) -> Vec<Key> {
    views
        .iter()
        .map(|view| view.map_or(Key::EMPTY, |view| view.content))
        .collect()
}

impl Fusion {
    /// Uploads the backbone, for features of `frames` time steps and these widths.
    pub fn new(
        backend: &Backend,
        mut backbone: Backbone,
        settings: &Training,
        frames: usize,
        dims: [usize; 3],
    ) -> Result<Self> {
        if let Some(layers) = settings.backbone_layers {
            crate::backbone::truncate(&mut backbone, layers)?;
        }
        let (width, fusion_tokens) = (backbone.config.hidden_size, settings.num_fusion_tokens);
        let sequences = Sequences {
            prompts: backbone.prompts.iter().map(Vec::len).collect(),
            frames,
            fusion_tokens,
        };
        let (mut layout, mut statistics) = (Layout::default(), Layout::default());
        let lora = Lora {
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
                    &mut statistics,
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
            statistics,
            sequences,
        })
    }

    /// Recomputes as few layers as let the largest possible batch fit in `free` bytes. The batch
    /// is never split: batch norm and the triplet loss would make that another experiment.
    pub fn fit_to_memory(&mut self, free: u64) {
        let Training {
            batch, share_views, ..
        } = self.settings;
        let rows = |keys: &[Key]| {
            let views = self.training_views(keys);
            self.sequences
                .pack(&views, batch, share_views)
                .rows
                .input
                .rows()
        };
        // Complete samples have the most tokens of their own, but each other pattern brings a prefix.
        let mixed = Key::PATTERNS.into_iter().chain(std::iter::repeat(Key::TAV));
        let rows = rows(&vec![Key::TAV; batch]).max(rows(&Vec::from_iter(mixed.take(batch))))
            + self.sequences.longest();
        // The weights and three moments, twice while a checkpoint is written, the best weights and
        // a gradient; the projections' graph; and the triplet loss's.
        let floats = 10 * self.layout.length()
            + 24 * batch * self.sequences.frames * self.decoder.config.hidden_size
            + 4 * (batch * self.sequences.fusion_tokens).pow(2);
        let room = self.backend.room(free).saturating_sub(4 * floats as u64);
        self.recomputed_layers = self.decoder.recomputation(&self.backend, rows, room);
    }

    /// Projects a batch's features, each `[samples · frames, width]`. Also returns the running
    /// statistics, which a training pass moves.
    pub fn project(
        &self,
        pass: &Pass,
        running: &Matrix,
        features: &[Matrix; 3],
    ) -> (Projected, Matrix) {
        self.project_over(pass, running, features, None)
    }

    /// With `keys`, only the samples that have a modality enter its batch statistics.
    fn project_over(
        &self,
        pass: &Pass,
        running: &Matrix,
        features: &[Matrix; 3],
        keys: Option<&[Key]>,
    ) -> (Projected, Matrix) {
        let pass = &pass.clone().with_statistics(&self.statistics, running);
        let [text, audio, visual] = Modality::ALL.map(|modality| {
            let frames = |key: &Key| std::iter::repeat_n(key.has(modality), self.sequences.frames);
            let counted = keys.map(|keys| Vec::from_iter(keys.iter().flat_map(frames)));
            self.projections[modality.index()].forward(
                pass,
                features[modality.index()].clone(),
                counted.as_deref(),
                self.settings.dropout,
            )
        });
        let (prompts, special) = (self.prompts.clone(), pass.get(self.special));
        (
            Projected {
                table: rows::stack(pass, [prompts, special, text, audio, visual]),
                samples: features[0].dims()[0] / self.sequences.frames,
            },
            pass.statistics().running(pass.backend),
        )
    }

    /// An entry of Hugging Face's list of hidden states, whose last is after the final norm.
    fn hidden<'a>(&self, depth: usize, state: &'a State) -> &'a Matrix {
        match depth == self.decoder.config.layers {
            true => &state.normed,
            false => &state.residual,
        }
    }

    /// Runs views through the decoder. A `None` only keeps a place.
    pub fn encode(&self, pass: &Pass, projected: &Projected, views: &[Option<View>]) -> Encoded {
        // Without dropout, sharing changes nothing.
        let share = self.settings.share_views || pass.draws.is_none();
        let rows = self.sequences.pack(views, projected.samples, share).rows;
        Encoded::new(
            pass,
            self.decoder
                .forward(pass, projected.table.clone(), rows, self.recomputed_layers),
            &contents(views),
        )
    }
}
