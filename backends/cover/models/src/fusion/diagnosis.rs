//! The hidden states and single views that a diagnosis is made from.

use super::head::Encoded;
use super::packing::View;
use super::{Fusion, Projected, reference};
use anyhow::{Result, ensure};
use burn::tensor::DType;
use cover_protocol::corpus::Split;
use cover_protocol::diagnosis::Probe;
use cover_protocol::pattern::Key;
use nn::decoder::State;
use nn::kernels::{Matrix, RowMix};
use nn::parameters::Weights;
use nn::pass::Pass;
use nn::training::Callbacks;
use std::array::from_fn;

impl Fusion {
    /// Probes each of a split's samples under one pattern.
    pub fn probe(
        &self,
        weights: &Weights,
        split: &Split,
        pattern: Key,
        callbacks: &Callbacks,
    ) -> Result<Vec<Probe>> {
        ensure!(
            self.gates.is_none(),
            "a learned-gate model cannot be diagnosed"
        );
        self.for_each_sample(weights, split, callbacks, |pass, projected| {
            self.probe_batch(pass, projected, pattern)
        })
    }

    fn probe_batch(&self, pass: &Pass, projected: &Projected, pattern: Key) -> Result<Vec<Probe>> {
        let (backend, config, samples) = (pass.backend, &self.decoder.config, projected.samples);
        let full = projected.views(pattern);
        let views = full.iter().copied().chain(reference::views(&full));
        let views: Vec<Option<View>> = views.map(Some).collect();
        let packing = self.sequences.pack(&views, samples, true);
        let mut means = RowMix::default();
        for place in 0..views.len() {
            means.push_mean(packing.last_rows(place, 0..self.sequences.fusion_tokens));
        }

        let mut states = Vec::new();
        let visit = |depth, state: State| {
            states.push(backend.mix_rows(self.hidden(depth, &state), &means, DType::F32));
            state
        };
        let pooled = self
            .decoder
            .infer(pass, &projected.table, &packing.rows, visit);
        let encoded = Encoded::new(pass, pooled, &super::contents(&views));
        let y = self
            .head
            .predict(pass, &encoded, self.head.readout(pass, &encoded))
            .y;
        let (y, states) = (backend.read(y)?, backend.read(Matrix::cat(states, 0))?);
        ensure!(
            y.iter().chain(&states).all(|value| value.is_finite()),
            "a hidden state is not finite: the model has diverged"
        );

        let rows: Vec<&[f32]> = states.chunks(config.hidden_size).collect();
        let probe = |sample: usize| {
            let depths = rows.chunks(views.len());
            Probe::new(
                depths.map(|rows| from_fn(|view| rows[view * samples + sample])),
                from_fn(|modality| y[(1 + modality) * samples + sample]),
            )
        };
        Ok((0..samples).map(probe).collect())
    }
}
