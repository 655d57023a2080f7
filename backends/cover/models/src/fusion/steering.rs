//! Activation steering: in the last quarter of the layers, a view's fusion states are pushed away
//! from those reference views that they already differ from by more than a threshold.

use super::head::Encoded;
use super::packing::View;
use super::reference;
use super::{Fusion, Projected};
use anyhow::{Result, ensure};
use burn::tensor::{DType, Tensor};
use cover_protocol::corpus::Corpus;
use cover_protocol::metrics::{RegressionMetrics, quantile};
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::settings::{Steering, SteeringChoice};
use nn::context::ForwardCtx;
use nn::decoder::HiddenState;
use nn::expr::Expr;
use nn::kernels::{CsrMatrix, Matrix};
use nn::layers::cosine_distance;
use nn::parameters::Weights;
use nn::training::Callbacks;

/// Calibration sets the threshold to this quantile of the validation samples' distances to their
/// text view.
const QUANTILE: f64 = 0.85;
/// The strengths that calibration tries.
const STRENGTHS: [f64; 3] = [0.1, 0.3, 1.0];

/// The result of steering `V` full views.
pub struct Steered {
    /// The predictions, `[V, 1]`.
    pub y: Matrix,
    /// The distance to each reference at the first steered layer, `[4, V, 1]`.
    pub distances: Tensor<3>,
    /// 1 where the view is pushed away from a reference, `[4, V, 1]`.
    pub fired: Tensor<3>,
}

impl Fusion {
    /// Resolves the steering settings, calibrating them on the validation split unless they are
    /// fixed.
    pub fn steering(
        &self,
        weights: &Weights,
        corpus: &Corpus,
        steer: SteeringChoice,
        callbacks: &Callbacks,
    ) -> Result<Steering> {
        if let SteeringChoice::Fixed(steering) = steer {
            return Ok(steering);
        }
        let measure = |steering, part: fn(Steered) -> Matrix| -> Result<Vec<f32>> {
            let mut values = Vec::new();
            self.for_each_batch(weights, corpus.valid(), callbacks, |ctx, projected| {
                let steered = self.steer(
                    ctx,
                    projected,
                    &projected.views(ModalityMask::TAV),
                    steering,
                )?;
                values.extend(self.backend.read(part(steered))?);
                Ok(())
            })?;
            Ok(values)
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
            for y in y.iter_mut() {
                *y = corpus.label_range().to_label(*y);
            }
            let accuracy = RegressionMetrics::compute(&y, corpus.valid().labels()).acc2;
            if accuracy > highest + 1e-9 {
                highest = accuracy;
                best.alpha = alpha;
            }
        }
        Ok(best)
    }

    /// Predicts `full` while steering it away from its four references, or from the text view
    /// alone.
    pub fn steer(
        &self,
        ctx: &ForwardCtx,
        projected: &Projected,
        full: &[View],
        steering: Steering,
    ) -> Result<Steered> {
        let backend = ctx.backend;
        let layers = self.decoder.config.layers;
        ensure!(
            self.gates.is_none(),
            "a learned-gate model cannot be steered"
        );
        ensure!(
            layers >= 4,
            "steering needs a backbone of at least 4 layers, and this one has {layers}"
        );
        let count = full.len();
        let tokens = self.sequences.fusion_tokens;
        let width = self.decoder.config.hidden_size;
        let steered = full.iter().map(|&view| View {
            steered: true,
            ..view
        });
        let views: Vec<_> = steered.chain(reference::views(full)).map(Some).collect();
        let packing = self.sequences.pack(&views, projected.samples, true);
        let fusion_rows = |view_indices: std::ops::Range<usize>| {
            CsrMatrix::gather(
                view_indices.flat_map(|view_index| packing.last_rows(view_index, 0..tokens)),
            )
        };
        let own_rows = fusion_rows(0..count);
        let reference_rows = fusion_rows(count..views.len());
        let allowed = reference::valid(backend, full)
            * reference::flags(backend, full, |_, modality| {
                !steering.text_only || modality == Some(Modality::Text)
            });

        let mut decision: Option<(Tensor<3>, Tensor<3>)> = None;
        let visit = |depth: usize, state: HiddenState| {
            if depth <= layers - layers / 4 {
                return state;
            }
            let read = |source: &Matrix, rows: &CsrMatrix| {
                backend.sparse_mm(source, rows, DType::F32).reshape([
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
                let distances = cosine_distance(ctx, own, references);
                (
                    distances.clone(),
                    distances.greater_elem(steering.tau_d).float() * allowed.clone(),
                )
            });
            let push = reference::push(
                ctx,
                own.flatten(2, 3),
                references.flatten(2, 3),
                Expr::new(fired.clone()),
                steering.alpha,
            );
            let scatter = own_rows.transposed(packing.rows.input.rows());
            let delta = backend.sparse_mm(
                &push.reshape([count * tokens, width]),
                &scatter,
                backend.dtype,
            );
            self.decoder
                .add_and_norm(backend, depth, &state.residual, &delta)
        };
        let pooled = self
            .decoder
            .infer(ctx, &projected.table, &packing.rows, visit);
        let encoded = Encoded::new(ctx, pooled, &super::contents(&views)).part(0, count);
        let (distances, fired) = decision.expect("a layer was steered");
        Ok(Steered {
            y: self.head.forward(ctx, &encoded).y,
            distances,
            fired,
        })
    }
}
