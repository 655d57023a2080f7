//! Predicting samples under every modality mask.

use super::packing::View;
use super::{Fusion, Projected};
use crate::evaluation;
use anyhow::Result;
use cover_protocol::corpus::Split;
use cover_protocol::modality::ModalityMask;
use cover_protocol::prediction_table::Predictions;
use cover_protocol::settings::Steering;
use nn::Module;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::parameters::Weights;
use nn::training::Callbacks;

/// Splits `values` into chunks of `samples`, and appends each chunk to the corresponding row.
fn append<T: Clone>(rows: &mut [Vec<T>], values: &[T], samples: usize) {
    for (row, values) in rows.iter_mut().zip(values.chunks(samples)) {
        row.extend_from_slice(values);
    }
}

impl Fusion {
    /// Predicts batches of features under every mask, with activation steering if `steering` is
    /// given.
    pub fn predict(
        &self,
        weights: &Weights,
        batches: impl Iterator<Item = [Matrix; 3]>,
        steering: Option<Steering>,
    ) -> Result<Predictions> {
        let ctx = self.eval_ctx(weights);
        let mut table = Predictions::default();
        for features in batches {
            let (projected, _) = self.project(&ctx, &weights.buffers, &features);
            self.predict_batch(&ctx, &projected, steering, &mut table)?;
        }
        Ok(table)
    }

    /// Predicts every sample of a split under every mask.
    pub fn predict_split(
        &self,
        weights: &Weights,
        split: &Split,
        steering: Option<Steering>,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        let mut table = Predictions::default();
        self.for_each_batch(weights, split, callbacks, |ctx, projected| {
            self.predict_batch(ctx, projected, steering, &mut table)
        })?;
        table.check(split.len())?;
        Ok(table)
    }

    /// Projects a split batch by batch in evaluation mode, and calls `evaluate` with each batch.
    pub(super) fn for_each_batch(
        &self,
        weights: &Weights,
        split: &Split,
        callbacks: &Callbacks,
        mut evaluate: impl FnMut(&ForwardCtx, &Projected) -> Result<()>,
    ) -> Result<()> {
        let ctx = self.eval_ctx(weights);
        evaluation::for_each_batch(split, callbacks, |samples| {
            let features = self.features(split, samples);
            let (projected, _) = self.project(&ctx, &weights.buffers, &features);
            evaluate(&ctx, &projected)
        })
    }

    /// Appends one batch's predictions to `table`.
    fn predict_batch(
        &self,
        ctx: &ForwardCtx,
        projected: &Projected,
        steering: Option<Steering>,
        table: &mut Predictions,
    ) -> Result<()> {
        let backend = &self.backend;
        let samples = projected.samples;
        let full: Vec<_> = ModalityMask::PATTERNS
            .iter()
            .flat_map(|&mask| projected.views(mask))
            .collect();
        let values = if let Some(steering) = steering {
            let steered = self.steer(ctx, projected, &full, steering)?;
            let fired: Vec<bool> = backend
                .read(steered.fired)?
                .iter()
                .map(|&flag| flag > 0.0)
                .collect();
            append(table.text_gate.get_or_insert_default(), &fired, samples);
            backend.read(steered.y)?
        } else if let Some(gates) = &self.gates {
            let gated = gates.forward(self, ctx, projected, &full, 1.0);
            // The first mask is TAV, whose references include all three single-modality views.
            append(
                table.singles.get_or_insert_default(),
                &backend.read(gated.references.narrow(1, 0, samples))?,
                samples,
            );
            backend.read(gated.predicted.y)?
        } else {
            // The empty view is the same for every sample, so only the first batch computes it.
            let empty = table
                .empty
                .is_none()
                .then_some(View::new(ModalityMask::EMPTY, 0));
            let views: Vec<_> = full.iter().copied().map(Some).chain([empty]).collect();
            let encoded = self.encode(ctx, projected, &views);
            let values = backend.read(self.head.forward(ctx, &encoded).y)?;
            table.empty.get_or_insert(values[full.len()]);
            values
        };
        append(&mut table.patterns, &values, samples);
        Ok(())
    }
}
