//! A split's prediction table.

use super::packing::View;
use super::{Fusion, Projected};
use anyhow::Result;
use cover_protocol::corpus::Split;
use cover_protocol::pattern::Key;
use cover_protocol::settings::Steering;
use cover_protocol::table::Predictions;
use nn::Module;
use nn::kernels::Matrix;
use nn::parameters::Weights;
use nn::pass::Pass;
use nn::training::Callbacks;

/// Samples predicted at once. They do not interact, so this only trades memory for speed.
pub const EVALUATION_BATCH: usize = 32;

/// Appends a batch's values, which are in blocks of one for each sample, to each block's row.
fn append<T: Clone>(rows: &mut [Vec<T>], values: &[T], samples: usize) {
    rows.iter_mut()
        .zip(values.chunks(samples))
        .for_each(|(row, values)| row.extend_from_slice(values));
}

impl Fusion {
    /// Predicts batches of features under every pattern, steered if that is asked for.
    pub fn predict(
        &self,
        weights: &Weights,
        batches: impl Iterator<Item = [Matrix; 3]>,
        steering: Option<Steering>,
    ) -> Result<Predictions> {
        let (pass, mut table) = (self.evaluation(weights), Predictions::default());
        for features in batches {
            let (projected, _) = self.project(&pass, &weights.statistics, &features);
            self.predict_batch(&pass, &projected, steering, &mut table)?;
        }
        Ok(table)
    }

    /// What `measure` gives for each sample of a split, batch by batch.
    pub(super) fn for_each_sample<T>(
        &self,
        weights: &Weights,
        split: &Split,
        callbacks: &Callbacks,
        measure: impl Fn(&Pass, &Projected) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let (pass, mut values) = (self.evaluation(weights), Vec::new());
        for batch in Vec::from_iter(0..split.len()).chunks(EVALUATION_BATCH) {
            callbacks.check_interrupt()?;
            let features = self.features(split, batch);
            let (projected, _) = self.project(&pass, &weights.statistics, &features);
            values.extend(measure(&pass, &projected)?);
        }
        Ok(values)
    }

    fn predict_batch(
        &self,
        pass: &Pass,
        projected: &Projected,
        steering: Option<Steering>,
        table: &mut Predictions,
    ) -> Result<()> {
        let (backend, samples) = (&self.backend, projected.samples);
        let full: Vec<_> = Key::PATTERNS
            .iter()
            .flat_map(|&key| projected.views(key))
            .collect();
        let values = if let Some(steering) = steering {
            let steered = self.steer(pass, projected, &full, steering)?;
            let fired: Vec<bool> = backend
                .read(steered.fired)?
                .iter()
                .map(|&flag| flag > 0.0)
                .collect();
            append(table.text_gate.get_or_insert_default(), &fired, samples);
            backend.read(steered.y)?
        } else if let Some(gates) = &self.gates {
            let gated = gates.forward(self, pass, projected, &full, 1.0);
            // The first pattern is TAV, which has all three singles.
            append(
                table.singles.get_or_insert_default(),
                &backend.read(gated.references.narrow(1, 0, samples))?,
                samples,
            );
            backend.read(gated.predicted.y)?
        } else {
            // The empty view is the same for every sample, so the first batch has it.
            let empty = table.empty.is_none().then_some(View::of(Key::EMPTY, 0));
            let views: Vec<_> = full.iter().copied().map(Some).chain([empty]).collect();
            let encoded = self.encode(pass, projected, &views);
            let values = backend.read(
                self.head
                    .predict(pass, &encoded, self.head.readout(pass, &encoded))
                    .y,
            )?;
            table.empty.get_or_insert(values[full.len()]);
            values
        };
        append(&mut table.patterns, &values, samples);
        Ok(())
    }
}
