//! The unimodal experts.

use crate::support::*;
use cover_protocol::corpus::Corpus;
use cover_protocol::metrics::Regression;
use std::sync::atomic::{AtomicBool, Ordering};
use trainer::Engine;
use trainer::draws::Draws;
use trainer::expert::{Network, judge};
use trainer::pass::Pass;
use trainer::training::Watcher;

#[test]
fn prediction_loss_and_gradients_are_the_authors() {
    let (engine, vectors) = (
        Engine::cpu(),
        tensors(&golden("functions/expert.safetensors")),
    );
    let (shape, x) = &vectors["x"];
    let (samples, frames, width) = (shape[0], shape[1], shape[2]);
    let network = Network::new(width, 8, 0.0);
    let weights = engine.row(
        network
            .layout
            .pack(&mut under(&vectors, "weight."))
            .unwrap(),
    );
    let pass = Pass::training(&engine, &network.layout, &weights, Draws::new(0));
    let by_frame = (0..frames * samples)
        .flat_map(|row| x[(row % samples * frames + row / samples) * width..][..width].to_vec());
    let prediction = network.forward(&pass, by_frame.collect(), samples);
    assert_tensor(&engine, &vectors, "prediction", prediction.clone(), 1e-5);
    let loss = (prediction - engine.matrix(vectors["label"].1.clone(), [samples, 1]))
        .abs()
        .mean_dim(0);
    assert_tensor(&engine, &vectors, "loss", loss.clone(), 1e-5);
    let (found, wanted) = (
        network
            .layout
            .unpack(&engine.read(pass.gradient(loss)).unwrap()),
        under(&vectors, "grad."),
    );
    assert_eq!(found.len(), wanted.len());
    for (name, (_, values)) in wanted {
        assert_close(&name, &found[&name].1, &values, 1e-5);
    }
}

#[test]
fn experts_learn_out_of_fold_and_continue_where_they_stopped() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    cover_protocol::demo::write(4, &path("corpus")).unwrap();
    let corpus = Corpus::open(&path("corpus")).unwrap();
    let judgments = judge(&corpus, 5, 1, 0, &path("unbroken"), &Watcher::NONE)
        .unwrap()
        .unwrap();
    for (split, judged) in corpus.required().iter().zip(&judgments) {
        for modality in judged {
            assert!(Regression::of(modality, split.labels()).corr > 0.3);
        }
    }

    let interrupt = AtomicBool::new(false);
    let watcher = Watcher {
        interrupt: &interrupt,
        report: &|done, _, _| interrupt.store(done >= 7, Ordering::Relaxed),
        history: None,
    };
    assert_eq!(
        judge(&corpus, 5, 1, 0, &path("broken"), &watcher).unwrap(),
        None
    );
    assert_eq!(
        judge(&corpus, 5, 1, 3, &path("broken"), &Watcher::NONE).unwrap(),
        Some(judgments)
    );
}
