//! MMIN: a student imagines a teacher's code of what is missing, and predicts from the latents of
//! that imagining.

mod layers;

pub use layers::{Autoencoder, Encoders, Latents};

use super::views::{NAMES, Source, Views};
use super::{Baseline, Batch, Losses, Parts, Stage, with_total};
use cover_protocol::baselines::mmin;
use cover_protocol::pattern::Key;
use layers::{Chain, JOINT};
use nn::kernels::Matrix;
use nn::layers::mean;
use nn::operations::rows::gather;
use nn::parameters::StateDict;
use nn::pass::Pass;
use nn::training::Clip;
use std::collections::HashMap;
use std::sync::Mutex;

/// The parts of a network whose gradients are clipped apart.
pub const GROUPS: [&str; 6] = ["text", "audio", "vision", "head", "imagine", "cycle"];

/// The teacher or the student.
pub struct Network {
    pub encoders: Encoders,
    head: Chain,
}

impl Network {
    fn new(parts: &mut Parts, name: &str, head_inputs: usize, settings: &mmin::Mmin) -> Self {
        let widths = [head_inputs, settings.head_width_1, settings.head_width_2, 1];
        Self {
            encoders: Encoders::new(&mut parts.layout, name, parts.dims, settings),
            head: Chain::new(
                &mut parts.layout,
                &format!("{name}.head"),
                &["fc1", "fc2", "out"],
                &widths,
            ),
        }
    }
}

/// The frozen teacher's joint codes: of zeros in the first row, then of training samples.
struct Codes {
    table: Matrix,
    /// Each sample's row.
    rows: HashMap<usize, usize>,
}

pub struct Mmin {
    pub teacher: Network,
    pub student: Network,
    pub imagine: Autoencoder,
    cycle: Option<Autoencoder>,
    codes: Mutex<Option<Codes>>,
    reads_hidden: bool,
    settings: mmin::Mmin,
}

impl Mmin {
    pub fn new(parts: &mut Parts, settings: mmin::Mmin) -> Self {
        Self {
            teacher: Network::new(parts, "teacher", JOINT.len() * settings.width, &settings),
            student: Network::new(
                parts,
                "student",
                settings.blocks * settings.block_width_3,
                &settings,
            ),
            imagine: Autoencoder::new(&mut parts.layout, "student.imagine", &settings),
            cycle: (!settings.shared_cycle)
                .then(|| Autoencoder::new(&mut parts.layout, "student.cycle", &settings)),
            codes: Mutex::default(),
            reads_hidden: parts.reads_hidden,
            settings,
        }
    }

    /// The way back from an imagined code.
    pub fn cycled(&self, pass: &Pass, imagined: Matrix) -> Matrix {
        let cycle = self.cycle.as_ref().unwrap_or(&self.imagine);
        cycle.finish(pass, &cycle.encode(pass, imagined))
    }

    /// The teacher's code of what each row hides. A modality that is shown, or that may not be
    /// read, has the code of zeros.
    pub fn targets(&self, pass: &Pass, batch: &Batch) -> Matrix {
        let mut frozen = pass.aside("teacher");
        frozen.draws = None;
        let encode = |sources: &[Source]| self.teacher.encoders.complete(&frozen, batch, sources);
        let mut codes = self.codes.lock().expect("no step has panicked");
        let Codes { table, rows } = codes.get_or_insert_with(|| Codes {
            table: encode(&[None]),
            rows: HashMap::new(),
        });
        let unseen = |&row: &usize| self.reads_hidden && !rows.contains_key(&batch.samples[row]);
        let unseen: Vec<_> = (0..batch.size()).filter(unseen).collect();
        if !unseen.is_empty() {
            // Rounding depends on a product's shape, and a resumed run meets a sample in other
            // company. So every call has the same shape.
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
        let blocks = batch
            .samples
            .iter()
            .zip(&batch.keys)
            .flat_map(|(sample, key)| {
                let hidden = rows.get(sample).copied().unwrap_or(0);
                [0, 1, 2].map(|block| block + 3 * if key.has(JOINT[block]) { 0 } else { hidden })
            });
        let [count, joint] = table.dims();
        gather(pass, table.clone().reshape([3 * count, joint / 3]), blocks)
            .reshape([batch.size(), joint])
    }

    /// The squared error of the imagined codes. A block without a target counts as 0.
    fn imagination_error(&self, pass: &Pass, batch: &Batch, imagined: Matrix) -> Matrix {
        let known = |key: &Key| JOINT.map(|m| f32::from(self.reads_hidden || key.has(m)));
        let (known, blocks) = (
            batch.keys.iter().flat_map(known),
            JOINT.len() * batch.size(),
        );
        let errors = (imagined - self.targets(pass, batch)).reshape([blocks, self.settings.width]);
        mean(errors.square() * pass.backend.matrix(known.collect(), [blocks, 1]))
    }

    fn predict_views(&self, pass: &Pass, stage: usize, batch: &Batch, views: &Views) -> Matrix {
        if stage == 0 {
            let codes = self.teacher.encoders.forward(pass, batch, views);
            return (self.teacher.head).rectified(pass, codes, self.settings.stage1_head_dropout);
        }
        let codes = self.student.encoders.forward(pass, batch, views);
        (self.student.head).rectified(pass, self.imagine.encode(pass, codes).joined(), 0.0)
    }

    /// The rate is flat, and falls in equal steps over the last `decay_share` of the epochs.
    fn stage(&self, epochs: usize, decay_share: f64, beta1: f64, clip: f64) -> Stage {
        let (lr, falling) = (
            self.settings.lr,
            (epochs as f64 * decay_share).round() as usize,
        );
        let fallen = move |epoch: usize| (epoch + 1).saturating_sub(epochs - falling) as f64;
        Stage {
            lr: Box::new(move |epoch| lr * (1.0 - fallen(epoch) / (falling + 1) as f64)),
            beta1,
            clip: Clip::Norm(clip),
            ..Stage::new(epochs, self.settings.batch, lr)
        }
    }
}

/// The place in [`GROUPS`] of a tensor whose name begins with `network`.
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

    fn losses(&self, pass: &Pass, stage: usize, batch: &Batch) -> Losses {
        let (views, settings) = (Views::own(batch), &self.settings);
        if stage == 0 {
            let predictions = self.predict_views(pass, stage, batch, &views);
            return with_total([("task", batch.mean_squared_error(pass, predictions), 1.0)]);
        }
        let codes = self.student.encoders.forward(pass, batch, &views);
        let latents = self.imagine.encode(pass, codes.clone());
        let predictions =
            (self.student.head).rectified(pass, latents.joined(), settings.stage2_head_dropout);
        let imagined = self.imagine.finish(pass, &latents);
        let cycle = mean((self.cycled(pass, imagined.clone()) - codes.without_autodiff()).square());
        with_total([
            ("task", batch.mean_squared_error(pass, predictions), 1.0),
            (
                "imagine",
                self.imagination_error(pass, batch, imagined),
                settings.lambda_imagine,
            ),
            ("cycle", cycle, settings.lambda_cycle),
        ])
    }

    fn predict(&self, pass: &Pass, stage: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        self.predict_views(pass, stage, batch, &Views::under(batch, patterns))
    }

    /// The student starts with the teacher's encoders.
    fn hand_over(&self, weights: &mut StateDict, _: &StateDict) {
        *self.codes.lock().expect("no step has panicked") = None;
        let copies = weights.iter().filter_map(|(name, tensor)| {
            let part = name.strip_prefix("teacher.")?;
            let encoder = NAMES.iter().any(|modality| part.starts_with(modality));
            encoder.then(|| (format!("student.{part}"), tensor.clone()))
        });
        weights.extend(Vec::from_iter(copies));
    }
}
