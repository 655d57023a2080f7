//! TFR-Net's reconstruction of the hidden features. It feeds a loss, and no prediction.

use super::ALIGNMENT;
use crate::baselines::encoder::{Design, Encoder};
use crate::baselines::mult::LETTERS;
use crate::baselines::{Batch, Losses, Parts};
use cover_protocol::baselines::tfr_net::TfrNet;
use cover_protocol::pattern::Modality;
use nn::kernels::Matrix;
use nn::layers::{Linear, total};
use nn::operations::rows::select;
use nn::pass::Pass;

/// Under the root of a length, and beside a count.
const LENGTH_EPSILON: f32 = 1e-12;
const COUNT_EPSILON: f32 = 1e-4;

pub struct Generator {
    encoders: [Encoder; 3],
    outputs: [Linear; 3],
    weights: [f64; 3],
    cmd_weight: f64,
}

/// The first three central moments of `rows` rows, of which all but those of `x` are zeros.
fn moments(pass: &Pass, x: Matrix, rows: usize) -> [Matrix; 3] {
    let (shape, share) = (x.dims(), 1.0 / rows as f32);
    let (mean, zeros) = (pass.sum(x.clone(), 0) * share, (rows - shape[0]) as f32);
    let centred = x - pass.spread(mean.clone(), shape);
    let (squares, mean_square) = (centred.clone().square(), mean.clone().square());
    let second = pass.sum(squares.clone(), 0) + mean_square.clone() * zeros;
    let third = pass.sum(squares * centred, 0) - mean_square * mean.clone() * zeros;
    [mean, second * share, third * share]
}

/// The sum of the Huber losses at a threshold of 1.
fn huber(pass: &Pass, errors: Matrix) -> Matrix {
    // With this constant, the product has both the loss's value and its slope.
    let slope = errors.clone().without_autodiff().clamp(-1.0, 1.0);
    total(pass.sum(errors * slope.clone() - slope.square() * 0.5, 0))
}

impl Generator {
    /// `design` is that of the self encoders.
    pub(super) fn new(parts: &mut Parts, design: Design, settings: &TfrNet) -> Self {
        let design = Design {
            width: parts.frames,
            heads: settings.temporal_heads,
            positions: false,
            ..design
        };
        let layout = &mut parts.layout;
        Self {
            encoders: LETTERS
                .map(|m| Encoder::new(layout, &format!("{ALIGNMENT}trans_{m}_final"), design)),
            outputs: Modality::ALL.map(|modality| {
                let name = format!("generator_{}.Model.linear", modality.letter());
                Linear::new(
                    layout,
                    &name,
                    &[parts.dims[modality.index()], 3 * settings.width],
                )
            }),
            weights: [
                settings.lambda_rec_t,
                settings.lambda_rec_a,
                settings.lambda_rec_v,
            ],
            cmd_weight: settings.lambda_cmd,
        }
    }

    /// Whether the tensor of this name is the generator's.
    pub(super) fn owns(name: &str) -> bool {
        name.starts_with("generator_") || (name.starts_with(ALIGNMENT) && name.contains("_final."))
    }

    /// As published, this encoder's channels are the frames and its sequence is the batch: a
    /// sample reads those before it.
    pub fn mix(&self, pass: &Pass, modality: Modality, aligned: Matrix, samples: usize) -> Matrix {
        let [rows, channels] = aligned.dims();
        let across = aligned
            .transpose()
            .reshape([channels * samples, rows / samples]);
        let mixed = self.encoders[modality.index()].forward(pass, across, channels);
        mixed.reshape([channels, rows]).transpose()
    }

    /// The features that the result of [`Self::mix`] stands for.
    pub fn draw(&self, pass: &Pass, modality: Modality, mixed: Matrix) -> Matrix {
        self.outputs[modality.index()].forward(pass, mixed)
    }

    /// The central moment discrepancy and the whole loss of one modality.
    fn compare(
        &self,
        pass: &Pass,
        batch: &Batch,
        modality: Modality,
        aligned: &Matrix,
    ) -> [Matrix; 2] {
        let hidden = batch.rows(|key| !key.has(modality));
        let Some(samples) = hidden.last().map(|last| last + 1) else {
            let floor = 3.0 * LENGTH_EPSILON.sqrt();
            return [floor, self.cmd_weight as f32 * floor / COUNT_EPSILON]
                .map(|value| pass.backend.row(vec![value]));
        };
        let mixed = self.mix(
            pass,
            modality,
            aligned.clone().narrow(0, 0, samples * batch.frames),
            samples,
        );
        let drawn = self.draw(
            pass,
            modality,
            select(pass, mixed, samples, hidden.iter().copied()),
        );
        let real = batch.sequences(pass, modality, hidden);
        let count = real.shape().num_elements() as f32 + COUNT_EPSILON;

        let [ours, theirs] = [&drawn, &real].map(|x| {
            Matrix::cat(
                moments(pass, x.clone(), batch.size() * batch.frames).into(),
                0,
            )
        });
        let discrepancy = total(((ours - theirs).square().sum_dim(1) + LENGTH_EPSILON).sqrt());
        let loss = (huber(pass, drawn - real) + discrepancy.clone() * self.cmd_weight) / count;
        [discrepancy, loss]
    }

    /// Its terms, and last their weighted sum.
    pub(super) fn losses(&self, pass: &Pass, batch: &Batch, aligned: &[Matrix; 3]) -> Losses {
        const NAMES: [[&str; 2]; 3] = [["cmd_t", "rec_t"], ["cmd_a", "rec_a"], ["cmd_v", "rec_v"]];
        let (mut losses, mut sum) = (Losses::new(), pass.backend.row(vec![0.0]));
        for (m, modality) in Modality::ALL.into_iter().enumerate() {
            let terms = self.compare(pass, batch, modality, &aligned[m]);
            sum = terms[1].clone() * self.weights[m] + sum;
            losses.extend(NAMES[m].into_iter().zip(terms));
        }
        losses.push(("gen", sum));
        losses
    }
}
