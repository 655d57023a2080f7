//! The unimodal experts against the authors' vectors, and their resumption.

use crate::support::*;
use cover_models::expert::{ExpertNetwork, judge};
use cover_protocol::corpus::Corpus;
use cover_protocol::metrics::RegressionMetrics;
use nn::Backend;
use nn::context::ForwardCtx;
use nn::rng::RngKey;
use nn::training::{Callbacks, Interrupted};
use std::sync::atomic::{AtomicBool, Ordering};

#[test]
fn prediction_loss_and_gradients_are_the_authors() {
    let backend = Backend::cpu();
    let vectors = tensors(&golden("functions/expert.safetensors"));
    let (shape, x) = &vectors["x"];
    let samples = shape[0];
    let frames = shape[1];
    let width = shape[2];
    let network = ExpertNetwork::new(width, 8, 0.0);
    let weights = backend.row(
        network
            .layout
            .flatten(&mut under(&vectors, "weight."))
            .unwrap(),
    );
    let ctx = ForwardCtx::training(&backend, &network.layout, &weights, RngKey::new(0));
    let time_major = (0..frames * samples)
        .flat_map(|row| x[(row % samples * frames + row / samples) * width..][..width].to_vec());
    let prediction = network.forward(&ctx, time_major.collect(), samples);
    assert_tensor(&backend, &vectors, "prediction", prediction.clone(), 1e-5);
    let loss = (prediction - backend.matrix(vectors["label"].1.clone(), [samples, 1]))
        .abs()
        .mean_dim(0);
    assert_tensor(&backend, &vectors, "loss", loss.clone(), 1e-5);
    let actual = network
        .layout
        .unflatten(&backend.read(ctx.backward(loss)).unwrap());
    let expected = under(&vectors, "grad.");
    assert_eq!(actual.len(), expected.len());
    for (name, (_, values)) in expected {
        assert_close(&name, &actual[&name].1, &values, 1e-5);
    }
}

#[test]
fn experts_learn_out_of_fold_and_continue_where_they_stopped() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    cover_protocol::demo::write(4, &path("corpus")).unwrap();
    let corpus = Corpus::open(&path("corpus")).unwrap();
    let judgments = judge(&corpus, 5, 1, 0, &path("unbroken"), &Callbacks::NONE).unwrap();
    for (split, judged) in corpus.required().iter().zip(&judgments) {
        for modality in judged {
            assert!(RegressionMetrics::compute(modality, split.labels()).corr > 0.3);
        }
    }

    let interrupt = AtomicBool::new(false);
    let callbacks = Callbacks {
        interrupt: &interrupt,
        report: &|done, _, _| interrupt.store(done >= 7, Ordering::Relaxed),
        history: None,
    };
    let stopped = judge(&corpus, 5, 1, 0, &path("broken"), &callbacks);
    assert!(stopped.unwrap_err().is::<Interrupted>());
    assert_eq!(
        judge(&corpus, 5, 1, 3, &path("broken"), &Callbacks::NONE).unwrap(),
        judgments
    );
}
