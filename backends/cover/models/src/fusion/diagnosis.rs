//! Collects the hidden states and single-modality predictions that a diagnosis is computed from.

use super::head::Encoded;
use super::packing::View;
use super::{Fusion, Projected, reference};
use anyhow::{Result, ensure};
use burn::tensor::DType;
use cover_protocol::corpus::Split;
use cover_protocol::diagnosis::Probe;
use cover_protocol::modality::ModalityMask;
use nn::context::ForwardCtx;
use nn::decoder::HiddenState;
use nn::kernels::{CsrMatrix, Matrix};
use nn::parameters::Weights;
use nn::training::Callbacks;
use std::array::from_fn;

impl Fusion {
    /// Probes each sample of a split under the mask `pattern`.
    pub fn probe(
        &self,
        weights: &Weights,
        split: &Split,
        pattern: ModalityMask,
        callbacks: &Callbacks,
    ) -> Result<Vec<Probe>> {
        ensure!(
            self.gates.is_none(),
            "a learned-gate model cannot be diagnosed"
        );
        let mut probes = Vec::new();
        self.for_each_batch(weights, split, callbacks, |ctx, projected| {
            probes.extend(self.probe_batch(ctx, projected, pattern)?);
            Ok(())
        })?;
        Ok(probes)
    }

    /// Runs the decoder on one batch under `pattern`, and returns each sample's probe.
    fn probe_batch(
        &self,
        ctx: &ForwardCtx,
        projected: &Projected,
        pattern: ModalityMask,
    ) -> Result<Vec<Probe>> {
        let backend = ctx.backend;
        let config = &self.decoder.config;
        let samples = projected.samples;
        let full = projected.views(pattern);
        let views = full.iter().copied().chain(reference::views(&full));
        let views: Vec<Option<View>> = views.map(Some).collect();
        let packing = self.sequences.pack(&views, samples, true);
        let mut means = CsrMatrix::default();
        for view_index in 0..views.len() {
            means.push_mean(packing.last_rows(view_index, 0..self.sequences.fusion_tokens));
        }

        let mut states = Vec::new();
        let visit = |depth, state: HiddenState| {
            states.push(backend.sparse_mm(self.hidden(depth, &state), &means, DType::F32));
            state
        };
        let pooled = self
            .decoder
            .infer(ctx, &projected.table, &packing.rows, visit);
        let encoded = Encoded::new(ctx, pooled, &super::contents(&views));
        let y = self.head.forward(ctx, &encoded).y;
        let y = backend.read(y)?;
        let states = backend.read(Matrix::cat(states, 0))?;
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
