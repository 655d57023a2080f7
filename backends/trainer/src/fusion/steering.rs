//! Activation steering: in the last quarter of the layers, a view's fusion states are pushed away
//! from those of the references that they already differ from.

use super::head::Encoded;
use super::packing::View;
use super::reference::{self, REFERENCES};
use super::{Fusion, Projected};
use crate::decoder::State;
use crate::kernels::{Matrix, RowMix};
use crate::layers::cosine_distance;
use crate::pass::Pass;
use anyhow::{Result, ensure};
use burn::tensor::{DType, Tensor};
use protocol::settings::Steering;

/// What steering makes of `V` full views.
pub struct Steered {
    /// `[V, 1]`
    pub y: Matrix,
    /// The distance to each reference at the first steered layer, `[4, V, 1]`.
    pub distances: Tensor<3>,
    /// 1 where a reference is steered from, `[4, V, 1]`.
    pub fired: Tensor<3>,
}

impl Fusion {
    /// Steers `full` away from those of the text, audio, visual and content-free views that are `used`.
    pub fn steer(
        &self,
        pass: &Pass,
        projected: &Projected,
        full: &[View],
        steering: Steering,
        used: [bool; REFERENCES],
    ) -> Result<Steered> {
        let (engine, layers) = (pass.engine, self.decoder.config.layers);
        ensure!(
            layers >= 4,
            "steering needs a backbone of at least 4 layers, and this one has {layers}"
        );
        let (count, tokens, width) = (
            full.len(),
            self.sequences.fusion_tokens,
            self.decoder.config.hidden_size,
        );
        let steered = full.iter().map(|&view| View {
            steered: true,
            ..view
        });
        let views: Vec<_> = steered.chain(reference::views(full)).map(Some).collect();
        let packing = self.sequences.pack(&views, projected.samples, true);
        let fusion_rows = |places: std::ops::Range<usize>| {
            RowMix::gather(places.flat_map(|place| packing.last_rows(place, 0..tokens)))
        };
        let (own_rows, reference_rows) = (fusion_rows(0..count), fusion_rows(count..views.len()));
        let allowed = reference::valid(engine, full)
            * reference::flags(engine, full, |_, modality| {
                used[modality.map_or(3, |modality| modality.index())]
            });

        let mut decision: Option<(Tensor<3>, Tensor<3>)> = None;
        let visit = |depth: usize, state: State| {
            if depth <= layers - layers / 4 {
                return state;
            }
            let read = |source: &Matrix, rows: &RowMix| {
                engine.mix_rows(source, rows, DType::F32).reshape([
                    rows.rows() / (count * tokens),
                    count,
                    tokens,
                    width,
                ])
            };
            // At the last layer the authors compare a state before the final norm with references
            // after it.
            let references = read(
                if depth == layers {
                    &state.normed
                } else {
                    &state.residual
                },
                &reference_rows,
            );
            let own = read(&state.residual, &own_rows);
            let (_, fired) = decision.get_or_insert_with(|| {
                let [own, references] = [&own, &references]
                    .map(|states| states.clone().mean_dim(2).squeeze_dim::<3>(2));
                let distances = cosine_distance(own, references);
                (
                    distances.clone(),
                    distances.greater_elem(steering.tau_d).float() * allowed.clone(),
                )
            });
            let push = reference::push(
                own.flatten(2, 3),
                references.flatten(2, 3),
                fired.clone(),
                steering.alpha,
            );
            let scatter = own_rows.transposed(packing.rows.input.rows());
            let delta = engine.mix_rows(
                &push.reshape([count * tokens, width]),
                &scatter,
                engine.dtype,
            );
            self.decoder.state(engine, depth, &state.residual, &delta)
        };
        let pooled = self
            .decoder
            .infer(pass, &projected.table, &packing.rows, visit);
        let encoded = Encoded::new(pass, pooled, &super::contents(&views)).part(0, count);
        let (distances, fired) = decision.expect("a layer was steered");
        Ok(Steered {
            y: self
                .head
                .predict(pass, &encoded, self.head.readout(pass, &encoded))
                .y,
            distances,
            fired,
        })
    }
}
