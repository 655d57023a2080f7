//! TFR-Net against the vectors of the MMSA toolkit.

use crate::mult::{GRADIENTS, VALUES, parameters};
use crate::support::*;
use cover_models::baselines::tfr_net::TfrNet;
use cover_models::baselines::{Baseline, Batch, Losses, Model, Stage};
use cover_protocol::modality::{Modality, ModalityMask};
use nn::Backend;
use nn::Module;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::parameters::Weights;
use nn::rng::RngKey;
use serde_json::{Value, json};

/// A loose tolerance: a missing modality is constant in time, so the generator's layer norm
/// magnifies its rounding errors.
const GENERATED: Tolerance = |_, largest| 5e-3 * largest.max(1.0);
const GENERATOR_GRADIENTS: Tolerance = |_, largest| 0.1 * largest;

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({
        "width": 8, "heads": 2, "levels": 2, "temporal_heads": 5, "head_width": 11,
        "gru_width_t": 4, "gru_width_a": 3, "gru_width_v": 6,
        "lambda_rec_t": 0.5, "lambda_rec_a": 0.2, "lambda_rec_v": 2.0,
    })
}

fn model(case: &Case, hidden_features: &str) -> (Model<TfrNet>, Weights) {
    let more = json!({ "hidden_features": hidden_features, "lr": 1e-4, "grad_clip": 0.1 });
    case.model(settings("tfr_net", &[&tiny(), &more]), TfrNet::new)
}

fn second_epoch(batch: Batch) -> Batch {
    Batch { epoch: 1, ..batch }
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "tfr-net");
    let (model, weights) = model(&case, "targets");
    case.assert_predictions("eval.pred", &model, &weights, 0, VALUES);

    let ctx = model.eval_ctx(&weights);
    let method = &model.method;
    let samples = case.batch().size();
    let aligned = method.align(&ctx, &case.blind());
    case.assert(
        "eval.gru_a",
        method.gru_encoders[1].states(&ctx, aligned[1].clone(), samples),
        VALUES,
    );
    case.assert("eval.fused", method.fuse(&ctx, &aligned, samples), VALUES);
    let generator = method.generator.as_ref().unwrap();
    for (modality, aligned) in Modality::ALL.into_iter().zip(aligned.clone()) {
        case.assert(
            &format!("eval.h_{}", modality.letter()),
            aligned.clone(),
            VALUES,
        );
        let mixed = generator.mix(&ctx, modality, aligned, samples);
        if modality == Modality::Audio {
            case.assert("train.g_a", mixed.clone(), GENERATED);
        }
        let drawn = generator.reconstruct(&ctx, modality, mixed);
        case.assert(
            &format!("train.recon_{}", modality.letter()),
            drawn,
            GENERATED,
        );
    }
    let [_, audio, _] = method.align(&ctx, &case.complete());
    case.assert(
        "probe.train.g_a",
        generator.mix(&ctx, Modality::Audio, audio, samples),
        VALUES,
    );

    let ctx = model.train_ctx(&weights, 0, 0, RngKey::new(0));
    case.assert(
        "train.pred",
        method.forward(&ctx, &aligned, samples),
        VALUES,
    );
    let buffers = model
        .step(&weights, 0, &case.blind(), RngKey::new(0))
        .buffers;
    let moved = model.state_dict(&Weights { buffers, ..weights }).unwrap();
    for kind in ["running_mean", "running_var"] {
        let (_, actual) =
            &moved[&format!("fusion_subnet.Model.classifier.linear_trans_norm.{kind}")];
        assert_close(kind, actual, case.values(&format!("train.{kind}")), VALUES);
    }
}

/// TFR-Net on unmasked inputs, which still reconstructs the features that the masks hide.
struct Probe(TfrNet, Batch);

impl Baseline for Probe {
    fn stages(&self) -> Vec<Stage> {
        self.0.stages()
    }

    fn losses(&self, ctx: &ForwardCtx, _: usize, batch: &Batch) -> Losses {
        self.0.losses_of(ctx, batch, &self.0.align(ctx, &self.1))
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        stage: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        self.0.predict(ctx, stage, batch, patterns)
    }
}

fn step(backend: &Backend) {
    let case = Case::open(backend, "tfr-net");
    let batch = second_epoch(case.batch());
    let blind = second_epoch(case.blind());
    let (plain, weights) = model(&case, "never");
    case.assert_step("nogen.", (&plain, &weights), 0, &blind, [VALUES, GRADIENTS]);

    let (probe, weights) = case.model(settings("tfr_net", &[&tiny()]), |spec, settings| {
        Probe(TfrNet::new(spec, settings), case.complete())
    });
    case.assert_step("probe.", (&probe, &weights), 0, &batch, [VALUES, GRADIENTS]);

    let (published, weights) = model(&case, "targets");
    case.assert_step(
        "",
        (&published, &weights),
        0,
        &batch,
        [GENERATED, GENERATOR_GRADIENTS],
    );
    let (_, task) = published
        .step(&weights, 0, &batch, RngKey::new(0))
        .losses
        .remove(0);
    case.assert("loss.task", task, VALUES);
}

fn trajectory(backend: &Backend) {
    let case = Case::open(backend, "tfr-net");
    for (prefix, hidden_features) in [("nogen.", "never"), ("", "targets")] {
        let (model, weights) = model(&case, hidden_features);
        case.assert_trajectory(prefix, &model, &weights);
    }
}

#[test]
fn with_nothing_hidden_a_reconstruction_is_upstreams_constant() {
    let case = Case::open(&Backend::cpu(), "tfr-net");
    let (model, weights) = model(&case, "targets");
    let step = model.step(&weights, 0, &second_epoch(case.complete()), RngKey::new(0));
    let (_, loss) = step
        .losses
        .into_iter()
        .find(|(name, _)| *name == "rec_a")
        .unwrap();
    assert_close("rec_a", &case.backend.read(loss).unwrap(), &[0.15], VALUES);
}

#[test]
fn the_presets_have_upstreams_sizes() {
    assert_eq!(
        parameters("tfr_net", "targets"),
        [936_345, 955_689, 1_000_662, 902_442]
    );
    assert_eq!(
        parameters("tfr_net", "never"),
        [588_032, 599_732, 587_102, 538_022]
    );
}

on_devices!(forward, step, trajectory);
