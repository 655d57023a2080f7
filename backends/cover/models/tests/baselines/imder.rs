//! IMDer against the vectors of its authors' code, with their random numbers.

use crate::recovery::*;
use crate::support::*;
use cover_models::baselines::imder::{Imder, Noise, NoiseRequest, Purpose};
use cover_models::baselines::recovery::RecoveryBatch;
use cover_models::baselines::{self, Batch, Model};
use cover_protocol::corpus::SplitName;
use cover_protocol::modality::ModalityMask;
use nn::Backend;
use nn::Module;
use nn::context::ForwardCtx;
use nn::parameters::{StateDict, Weights};
use serde_json::{Value, json};

const TOLERANCE: Tolerance = |_, largest| 1e-5 + 2e-4 * largest;

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({
        "width": 8, "heads": 2, "levels": 2, "refiner_blocks": 2, "refiner_reduction": 4,
        "score_width2": 16, "score_width3": 24, "score_width4": 32, "score_heads": 2,
        "time_width": 12, "score_first_groups": 2, "score_groups": 8, "sampler_steps": 6,
    })
}

/// Replays the random numbers that the authors' code drew.
struct Stored(StateDict);

impl Noise for Stored {
    fn fill(
        &self,
        _: &ForwardCtx,
        noise_request: NoiseRequest,
        purpose: Purpose,
        values: &mut [f32],
    ) {
        let (name, step) = match purpose {
            Purpose::Time => ("u", 0),
            Purpose::Loss => ("z", 0),
            Purpose::Start => ("start", 0),
            Purpose::Condition(step) => ("cond", step),
            Purpose::StepOutput(step) => ("step", step),
        };
        let (_, stored) =
            &self.0[&format!("draw.{}.{name}", ["l", "a", "v"][noise_request.target])];
        let start = (step * noise_request.batch.size() + noise_request.request.row) * values.len();
        values.copy_from_slice(&stored[start..start + values.len()]);
    }
}

fn model(case: &Case, regime: &Value) -> (Model<Imder>, Weights) {
    let (mut model, weights) = case.model(settings("imder", &[&tiny(), regime]), Imder::new);
    model.method.generator.noise = Box::new(Stored(case.tensors.clone()));
    (model, weights)
}

fn score(backend: &Backend) {
    let case = Case::open(backend, "imder");
    let (model, weights) = model(&case, &json!({}));
    let diffusion = &model.method.generator;
    let times = case.values("probe.t");
    // With gradients, the group norm uses its tensor form instead of its CPU kernel.
    let training = model.train_ctx(&weights, 1, 0, nn::rng::RngKey::new(0));
    for ctx in [&model.eval_ctx(&weights), &training] {
        case.assert(
            "probe.time",
            diffusion.scores[1].time_embedding(ctx, times),
            TOLERANCE,
        );
        let [x, condition] = ["probe.x", "probe.cond"]
            .map(|name| backend.matrix(case.values(name).to_vec(), [48, 8]));
        let network = diffusion.scores[1].prepare(ctx, times);
        let states = network.states(x, network.conditions(condition, 3), 3, None);
        for (name, level) in [
            ("probe.gnorm1", 0),
            ("probe.gnorm4", 3),
            ("probe.tgnorm4", 4),
        ] {
            let activated = case.values(name).iter().map(|x| x / (1.0 + (-x).exp()));
            let actual = backend.read(states[level].clone()).unwrap();
            assert_close(name, &actual, &Vec::from_iter(activated), TOLERANCE);
        }
        let deviations = times
            .iter()
            .map(|&time| diffusion.deviation(time))
            .collect();
        let score = states[7].clone().reshape([3, -1]) / backend.matrix(deviations, [3, 1]);
        case.assert("probe.score", score, TOLERANCE);
    }
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "imder");
    let (model, weights) = model(&case, &json!({}));
    let ctx = &model.eval_ctx(&weights);
    let batch = case.blind();
    let recovery = RecoveryBatch::evaluation(
        ctx,
        &model.method.network,
        &batch,
        baselines::RowView::from_batch(&batch),
    );
    for (m, name) in ["eval.cond_l", "eval.cond_a", "eval.cond_v"]
        .into_iter()
        .enumerate()
    {
        let conditions =
            model
                .method
                .generator
                .conditions(ctx, &recovery, m, &recovery.requests[m]);
        case.assert(name, by_row(ctx, &recovery, m, conditions), TOLERANCE);
    }
    assert_evaluation(&case, (&model, &weights), TOLERANCE);
}

fn step(backend: &Backend) {
    let case = Case::open(backend, "imder");
    for (name, regime) in regimes() {
        let (model, weights) = model(&case, &regime);
        assert_both_stages(&case, name, (&model, &weights), TOLERANCE);
    }
}

on_devices!(score, forward, step);

#[test]
fn a_batch_of_any_single_pattern_trains() {
    let case = Case::open(&Backend::cpu(), "imder");
    for (_, regime) in regimes() {
        let (model, weights) = model(&case, &regime);
        assert_any_single_pattern_trains(&case, &model, &weights);
    }
}

#[test]
fn the_samplers_noise_belongs_to_the_seed_the_split_and_the_sample() {
    let case = Case::open(&Backend::cpu(), "imder");
    let predict = |seed: u64, batch: &Batch, mask: ModalityMask| {
        let settings = settings("imder", &[&tiny(), &json!({ "seed": seed })]);
        let (model, weights) = case.model(settings, Imder::new);
        model.predict(&weights, 1, batch, &[mask]).unwrap()
    };
    let [batch, mut later, mut elsewhere, mut renumbered] = [(); 4].map(|()| case.complete());
    later.epoch = 3;
    elsewhere.splits.fill(SplitName::Test);
    renumbered.samples.rotate_left(1);
    let usual = predict(0, &batch, ModalityMask::A);
    assert_eq!(predict(0, &later, ModalityMask::A), usual);
    for (seed, other) in [(1, &batch), (0, &elsewhere), (0, &renumbered)] {
        assert_ne!(predict(seed, other, ModalityMask::A), usual);
        assert_eq!(
            predict(seed, other, ModalityMask::TAV),
            predict(0, &batch, ModalityMask::TAV)
        );
    }
}

#[test]
fn sizes_that_the_score_network_cannot_take_are_refused() {
    for (frames, change, message) in [
        (39, json!({}), "a multiple of 8, as from 42 frames"),
        (2, json!({}), "`kernel` needs 3"),
        (50, json!({ "score_width3": 120 }), "`score_groups`, 32"),
        (50, json!({ "sampler_steps": 1 }), "a first and a last step"),
        (50, json!({ "noise_base": 1.0 }), "above 1"),
        (50, json!({ "refiner_reduction": 65 }), "twice `width`"),
    ] {
        let settings = settings("imder", &[&change]);
        let model = Model::new(&Backend::cpu(), &settings, frames, [1; 3], 3.0);
        let error = model.err().expect(message).to_string();
        assert!(error.contains(message), "{error}");
    }
}
