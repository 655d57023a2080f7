//! TFR-Net's reconstruction of the hidden features. It only feeds a loss, and is not used to
//! predict.

use super::ALIGNMENT;
use crate::baselines::encoder::{Encoder, EncoderConfig};
use crate::baselines::mult::LETTERS;
use crate::baselines::{Batch, Losses, ModelSpec};
use cover_protocol::baselines::tfr_net::TfrNet;
use cover_protocol::modality::Modality;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::{Linear, sum_all};
use nn::operations::rows::select_sequences;

/// Added under the square root of an L2 norm.
const LENGTH_EPSILON: f32 = 1e-12;
/// Added to the number of elements that a loss is divided by.
const COUNT_EPSILON: f32 = 1e-4;

/// For each modality, an encoder and a linear layer that reconstruct its raw features.
pub struct Generator {
    encoders: [Encoder; 3],
    outputs: [Linear; 3],
    /// The weight of each modality's loss.
    weights: [f64; 3],
    /// The weight of the central moment discrepancy.
    cmd_weight: f64,
}

/// The mean and the second and third central moments of `x`, as if it were padded with zeros to
/// `rows` rows.
fn moments(ctx: &ForwardCtx, x: Matrix, rows: usize) -> [Matrix; 3] {
    let shape = x.dims();
    let share = 1.0 / rows as f32;
    let mean = ctx.sum(x.clone(), 0) * share;
    let zeros = (rows - shape[0]) as f32;
    let centred = x - ctx.broadcast(mean.clone(), shape);
    let squares = centred.clone().square();
    let mean_square = mean.clone().square();
    let second = ctx.sum(squares.clone(), 0) + mean_square.clone() * zeros;
    let third = ctx.sum(squares * centred, 0) - mean_square * mean.clone() * zeros;
    [mean, second * share, third * share]
}

/// The sum of the Huber losses at a threshold of 1.
fn huber(ctx: &ForwardCtx, errors: Matrix) -> Matrix {
    // With the slope held constant, this expression has both the Huber loss's value and its
    // derivative.
    let slope = errors.clone().without_autodiff().clamp(-1.0, 1.0);
    sum_all(ctx.sum(errors * slope.clone() - slope.square() * 0.5, 0))
}

impl Generator {
    /// `config` is that of the self encoders.
    pub(super) fn new(spec: &mut ModelSpec, config: EncoderConfig, settings: &TfrNet) -> Self {
        let config = EncoderConfig {
            width: spec.frames,
            heads: settings.temporal_heads,
            positions: false,
            ..config
        };
        let layout = &mut spec.layout;
        Self {
            encoders: LETTERS
                .map(|m| Encoder::new(layout, &format!("{ALIGNMENT}trans_{m}_final"), config)),
            outputs: Modality::ALL.map(|modality| {
                let name = format!("generator_{}.Model.linear", modality.letter());
                Linear::new(
                    layout,
                    &name,
                    &[spec.dims[modality.index()], 3 * settings.width],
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

    /// Runs a modality's encoder. As published, its channels are the frames and its sequence is the
    /// batch, so a sample attends to the samples before it.
    pub fn mix(
        &self,
        ctx: &ForwardCtx,
        modality: Modality,
        aligned: Matrix,
        samples: usize,
    ) -> Matrix {
        let [rows, channels] = aligned.dims();
        let across = aligned
            .transpose()
            .reshape([channels * samples, rows / samples]);
        let mixed = self.encoders[modality.index()].forward(ctx, across, channels);
        mixed.reshape([channels, rows]).transpose()
    }

    /// Reconstructs raw features from the result of [`Self::mix`].
    pub fn reconstruct(&self, ctx: &ForwardCtx, modality: Modality, mixed: Matrix) -> Matrix {
        self.outputs[modality.index()].forward(ctx, mixed)
    }

    /// The central moment discrepancy and the whole loss of one modality.
    fn compare(
        &self,
        ctx: &ForwardCtx,
        batch: &Batch,
        modality: Modality,
        aligned: &Matrix,
    ) -> [Matrix; 2] {
        let hidden = batch.rows(|mask| !mask.has(modality));
        let Some(samples) = hidden.last().map(|last| last + 1) else {
            let floor = 3.0 * LENGTH_EPSILON.sqrt();
            return [floor, self.cmd_weight as f32 * floor / COUNT_EPSILON]
                .map(|value| ctx.backend.row(vec![value]));
        };
        let mixed = self.mix(
            ctx,
            modality,
            aligned.clone().narrow(0, 0, samples * batch.frames),
            samples,
        );
        let reconstructed = self.reconstruct(
            ctx,
            modality,
            select_sequences(ctx, mixed, samples, hidden.iter().copied()),
        );
        let real = batch.sequences(ctx, modality, hidden);
        let count = real.shape().num_elements() as f32 + COUNT_EPSILON;

        let [ours, theirs] = [&reconstructed, &real].map(|x| {
            Matrix::cat(
                moments(ctx, x.clone(), batch.size() * batch.frames).into(),
                0,
            )
        });
        let discrepancy = sum_all(((ours - theirs).square().sum_dim(1) + LENGTH_EPSILON).sqrt());
        let loss =
            (huber(ctx, reconstructed - real) + discrepancy.clone() * self.cmd_weight) / count;
        [discrepancy, loss]
    }

    /// The generator's loss terms, followed by their weighted sum.
    pub(super) fn losses(&self, ctx: &ForwardCtx, batch: &Batch, aligned: &[Matrix; 3]) -> Losses {
        const NAMES: [[&str; 2]; 3] = [["cmd_t", "rec_t"], ["cmd_a", "rec_a"], ["cmd_v", "rec_v"]];
        let mut losses = Losses::new();
        let mut sum = ctx.backend.row(vec![0.0]);
        for (m, modality) in Modality::ALL.into_iter().enumerate() {
            let terms = self.compare(ctx, batch, modality, &aligned[m]);
            sum = terms[1].clone() * self.weights[m] + sum;
            losses.extend(NAMES[m].into_iter().zip(terms));
        }
        losses.push(("gen", sum));
        losses
    }
}
