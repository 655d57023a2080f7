//! MMIN: a teacher learns joint embeddings of the three modalities. A student's autoencoder then
//! *imagines* the teacher's embedding of the missing modalities, and predicts from the
//! autoencoder's latents.

mod layers;

pub use layers::{Autoencoder, Encoders, Latents};

use super::views::{NAMES, Source, Views};
use super::{Baseline, Batch, Losses, ModelSpec, Stage, with_total};
use cover_protocol::baselines::mmin;
use cover_protocol::modality::ModalityMask;
use layers::{JOINT, Mlp};
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::mean;
use nn::operations::rows::gather;
use nn::parameters::StateDict;
use nn::training::GradClip;
use std::collections::HashMap;
use std::sync::Mutex;

/// The parts of a network whose gradients are clipped separately.
pub const GROUPS: [&str; 6] = ["text", "audio", "vision", "head", "imagine", "cycle"];

/// The teacher or the student.
pub struct MminNetwork {
    pub encoders: Encoders,
    head: Mlp,
}

impl MminNetwork {
    fn new(spec: &mut ModelSpec, name: &str, head_inputs: usize, settings: &mmin::Mmin) -> Self {
        let widths = [head_inputs, settings.head_width_1, settings.head_width_2, 1];
        Self {
            encoders: Encoders::new(&mut spec.layout, name, spec.dims, settings),
            head: Mlp::new(
                &mut spec.layout,
                &format!("{name}.head"),
                &["fc1", "fc2", "out"],
                &widths,
            ),
        }
    }
}

/// A cache of the frozen teacher's joint embeddings.
struct TeacherCache {
    /// The embedding of all-zero features, followed by those of the training samples seen so far.
    table: Matrix,
    /// Each sample's row in `table`.
    rows: HashMap<usize, usize>,
}

/// The MMIN baseline.
pub struct Mmin {
    pub teacher: MminNetwork,
    pub student: MminNetwork,
    pub imagine: Autoencoder,
    /// The autoencoder of the cycle loss, or `None` if it shares `imagine`.
    cycle: Option<Autoencoder>,
    teacher_cache: Mutex<Option<TeacherCache>>,
    /// Whether training may use the features that a sample's mask hides.
    reads_hidden: bool,
    settings: mmin::Mmin,
}

impl Mmin {
    pub fn new(spec: &mut ModelSpec, settings: mmin::Mmin) -> Self {
        Self {
            teacher: MminNetwork::new(spec, "teacher", JOINT.len() * settings.width, &settings),
            student: MminNetwork::new(
                spec,
                "student",
                settings.blocks * settings.block_width_3,
                &settings,
            ),
            imagine: Autoencoder::new(&mut spec.layout, "student.imagine", &settings),
            cycle: (!settings.shared_cycle)
                .then(|| Autoencoder::new(&mut spec.layout, "student.cycle", &settings)),
            teacher_cache: Mutex::default(),
            reads_hidden: spec.reads_hidden,
            settings,
        }
    }

    /// Maps an imagined embedding back to the student's, for the cycle loss.
    pub fn cycled(&self, ctx: &ForwardCtx, imagined: Matrix) -> Matrix {
        let cycle = self.cycle.as_ref().unwrap_or(&self.imagine);
        cycle.finish(ctx, &cycle.encode(ctx, imagined))
    }

    /// The teacher's embedding of the modalities that each row's mask hides. A modality that is
    /// visible, or that may not be read, gets the embedding of zeros.
    pub fn targets(&self, ctx: &ForwardCtx, batch: &Batch) -> Matrix {
        let mut frozen = ctx.no_grad("teacher");
        frozen.rng = None;
        let encode = |sources: &[Source]| self.teacher.encoders.complete(&frozen, batch, sources);
        let mut cache = self.teacher_cache.lock().expect("no step has panicked");
        let TeacherCache { table, rows } = cache.get_or_insert_with(|| TeacherCache {
            table: encode(&[None]),
            rows: HashMap::new(),
        });
        let unseen = |&row: &usize| self.reads_hidden && !rows.contains_key(&batch.samples[row]);
        let unseen: Vec<_> = (0..batch.size()).filter(unseen).collect();
        if !unseen.is_empty() {
            // Rounding depends on a matmul's shape, and a resumed run first sees a sample in
            // another batch. So every call is padded to the same shape.
            let padded =
                (0..self.settings.batch.max(unseen.len())).map(|at| unseen.get(at).copied());
            let new = encode(&Vec::from_iter(padded)).narrow(0, 0, unseen.len());
            rows.extend(
                unseen
                    .iter()
                    .map(|&row| batch.samples[row])
                    .zip(table.dims()[0]..),
            );
            *table = Matrix::cat(vec![table.clone(), new], 0);
        }
        // Each row of the table holds three blocks, one per modality. Row 0 embeds zeros.
        let blocks = batch
            .samples
            .iter()
            .zip(&batch.masks)
            .flat_map(|(sample, mask)| {
                let hidden = rows.get(sample).copied().unwrap_or(0);
                [0, 1, 2].map(|block| block + 3 * if mask.has(JOINT[block]) { 0 } else { hidden })
            });
        let [count, joint] = table.dims();
        gather(ctx, table.clone().reshape([3 * count, joint / 3]), blocks)
            .reshape([batch.size(), joint])
    }

    /// The mean squared error of the imagined embeddings. A modality without a target contributes
    /// 0.
    fn imagination_error(&self, ctx: &ForwardCtx, batch: &Batch, imagined: Matrix) -> Matrix {
        let known =
            |mask: &ModalityMask| JOINT.map(|m| f32::from(self.reads_hidden || mask.has(m)));
        let known = batch.masks.iter().flat_map(known);
        let blocks = JOINT.len() * batch.size();
        let errors = (imagined - self.targets(ctx, batch)).reshape([blocks, self.settings.width]);
        mean(errors.square() * ctx.backend.matrix(known.collect(), [blocks, 1]))
    }

    /// The teacher's predictions in stage 0, and the student's in stage 1.
    fn predict_views(
        &self,
        ctx: &ForwardCtx,
        stage: usize,
        batch: &Batch,
        views: &Views,
    ) -> Matrix {
        if stage == 0 {
            let embeddings = self.teacher.encoders.forward(ctx, batch, views);
            return self.teacher.head.forward_relu(
                ctx,
                embeddings,
                self.settings.stage1_head_dropout,
            );
        }
        let embeddings = self.student.encoders.forward(ctx, batch, views);
        self.student
            .head
            .forward_relu(ctx, self.imagine.encode(ctx, embeddings).joined(), 0.0)
    }

    /// A stage whose learning rate is constant, and then falls linearly over the last `decay_share`
    /// of the epochs.
    fn stage(&self, epochs: usize, decay_share: f64, beta1: f64, clip: f64) -> Stage {
        let lr = self.settings.lr;
        let decay_epochs = (epochs as f64 * decay_share).round() as usize;
        let epochs_decayed =
            move |epoch: usize| (epoch + 1).saturating_sub(epochs - decay_epochs) as f64;
        Stage {
            lr: Box::new(move |epoch| {
                lr * (1.0 - epochs_decayed(epoch) / (decay_epochs + 1) as f64)
            }),
            beta1,
            clip: GradClip::Norm(clip),
            ..Stage::new(epochs, self.settings.batch, lr)
        }
    }
}

/// A tensor's index in [`GROUPS`], or `None` unless its name begins with `network`.
fn group(name: &str, network: &str) -> Option<usize> {
    let part = name.strip_prefix(network)?;
    GROUPS.iter().position(|group| part.starts_with(group))
}

impl Baseline for Mmin {
    fn stages(&self) -> Vec<Stage> {
        let s = &self.settings;
        vec![
            Stage {
                group: |name, _| group(name, "teacher."),
                complete: self.reads_hidden,
                ..self.stage(
                    s.stage1_epochs,
                    s.stage1_decay_share,
                    s.stage1_beta1,
                    s.stage1_grad_clip,
                )
            },
            Stage {
                group: |name, _| group(name, "student."),
                ..self.stage(
                    s.stage2_epochs,
                    s.stage2_decay_share,
                    s.stage2_beta1,
                    s.stage2_grad_clip,
                )
            },
        ]
    }

    fn losses(&self, ctx: &ForwardCtx, stage: usize, batch: &Batch) -> Losses {
        let views = Views::from_batch(batch);
        let settings = &self.settings;
        if stage == 0 {
            let predictions = self.predict_views(ctx, stage, batch, &views);
            return with_total([("task", batch.mean_squared_error(ctx, predictions), 1.0)]);
        }
        let embeddings = self.student.encoders.forward(ctx, batch, &views);
        let latents = self.imagine.encode(ctx, embeddings.clone());
        let predictions =
            self.student
                .head
                .forward_relu(ctx, latents.joined(), settings.stage2_head_dropout);
        let imagined = self.imagine.finish(ctx, &latents);
        let cycle =
            mean((self.cycled(ctx, imagined.clone()) - embeddings.without_autodiff()).square());
        with_total([
            ("task", batch.mean_squared_error(ctx, predictions), 1.0),
            (
                "imagine",
                self.imagination_error(ctx, batch, imagined),
                settings.lambda_imagine,
            ),
            ("cycle", cycle, settings.lambda_cycle),
        ])
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        stage: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        self.predict_views(ctx, stage, batch, &Views::for_patterns(batch, patterns))
    }

    /// The student starts with the teacher's encoders.
    fn prepare_next_stage(&self, weights: &mut StateDict, _: &StateDict) {
        *self.teacher_cache.lock().expect("no step has panicked") = None;
        let copies = weights.iter().filter_map(|(name, tensor)| {
            let part = name.strip_prefix("teacher.")?;
            let encoder = NAMES.iter().any(|modality| part.starts_with(modality));
            encoder.then(|| (format!("student.{part}"), tensor.clone()))
        });
        weights.extend(Vec::from_iter(copies));
    }
}
