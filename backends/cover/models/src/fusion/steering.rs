//! Activation steering: in the last quarter of the layers, a view's fusion states are pushed away
//! from those of the references that they already differ from.

use super::head::Encoded;
use super::packing::View;
use super::reference;
use super::{Fusion, Projected};
use anyhow::{Result, ensure};
use burn::tensor::{DType, Tensor};
use cover_protocol::corpus::Corpus;
use cover_protocol::metrics::{Regression, quantile};
use cover_protocol::pattern::{Key, Modality};
use cover_protocol::settings::{Steer, Steering};
use nn::decoder::State;
use nn::formula::Term;
use nn::kernels::{Matrix, RowMix};
use nn::layers::cosine_distance;
use nn::parameters::Weights;
use nn::pass::Pass;
use nn::training::Callbacks;

/// Calibration steers the validation samples that are further from their text than this share.
const QUANTILE: f64 = 0.85;
/// The strengths that calibration tries.
const STRENGTHS: [f64; 3] = [0.1, 0.3, 1.0];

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
    /// The settings to steer with.
    pub fn steering(
        &self,
        weights: &Weights,
        corpus: &Corpus,
        steer: Steer,
        callbacks: &Callbacks,
    ) -> Result<Steering> {
        if let Steer::Fixed(steering) = steer {
            return Ok(steering);
        }
        let measure = |steering, part: fn(Steered) -> Matrix| {
            self.for_each_sample(weights, corpus.valid(), callbacks, |pass, projected| {
                let steered = self.steer(pass, projected, &projected.views(Key::TAV), steering)?;
                self.backend.read(part(steered))
            })
        };
        let mut best = Steering {
            alpha: STRENGTHS[0],
            tau_d: 0.0,
            text_only: true,
        };
        let from_text = |steered: Steered| steered.distances.narrow(0, 0, 1).squeeze_dim(0);
        let distances = measure(best, from_text)?;
        best.tau_d = quantile(
            &Vec::from_iter(distances.into_iter().map(f64::from)),
            QUANTILE,
        );
        let mut highest = f64::NEG_INFINITY;
        for alpha in STRENGTHS {
            let mut y = measure(Steering { alpha, ..best }, |steered| steered.y)?;
            y.iter_mut()
                .for_each(|y| *y = corpus.label_range().to_label(*y));
            let accuracy = Regression::of(&y, corpus.valid().labels()).acc2;
            if accuracy > highest + 1e-9 {
                (highest, best.alpha) = (accuracy, alpha);
            }
        }
        Ok(best)
    }

    /// Steers `full` away from its text, audio, visual and content-free views, or from the first alone.
    pub fn steer(
        &self,
        pass: &Pass,
        projected: &Projected,
        full: &[View],
        steering: Steering,
    ) -> Result<Steered> {
        let (backend, layers) = (pass.backend, self.decoder.config.layers);
        ensure!(
            self.gates.is_none(),
            "a learned-gate model cannot be steered"
        );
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
        let allowed = reference::valid(backend, full)
            * reference::flags(backend, full, |_, modality| {
                !steering.text_only || modality == Some(Modality::Text)
            });

        let mut decision: Option<(Tensor<3>, Tensor<3>)> = None;
        let visit = |depth: usize, state: State| {
            if depth <= layers - layers / 4 {
                return state;
            }
            let read = |source: &Matrix, rows: &RowMix| {
                backend.mix_rows(source, rows, DType::F32).reshape([
                    rows.rows() / (count * tokens),
                    count,
                    tokens,
                    width,
                ])
            };
            // At the last layer the authors compare a state before the final norm with references
            // after it.
            let references = read(self.hidden(depth, &state), &reference_rows);
            let own = read(&state.residual, &own_rows);
            let (_, fired) = decision.get_or_insert_with(|| {
                let [own, references] = [&own, &references]
                    .map(|states| states.clone().mean_dim(2).squeeze_dim::<3>(2));
                let distances = cosine_distance(pass, own, references);
                (
                    distances.clone(),
                    distances.greater_elem(steering.tau_d).float() * allowed.clone(),
                )
            });
            let push = reference::push(
                pass,
                own.flatten(2, 3),
                references.flatten(2, 3),
                Term::of(fired.clone()),
                steering.alpha,
            );
            let scatter = own_rows.transposed(packing.rows.input.rows());
            let delta = backend.mix_rows(
                &push.reshape([count * tokens, width]),
                &scatter,
                backend.dtype,
            );
            self.decoder.state(backend, depth, &state.residual, &delta)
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
