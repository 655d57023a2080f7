//! MMIN against the vectors of its authors' modules.

use crate::support::*;
use cover_models::baselines::mmin::{GROUPS, Mmin};
use cover_models::baselines::views::Views;
use cover_models::baselines::{Baseline, Batch, Model};
use cover_protocol::modality::ModalityMask;
use nn::Backend;
use nn::Module;
use nn::parameters::{StateDict, Weights};
use serde_json::{Value, json};

pub const CLOSE: Tolerance = |reference, _| 1e-5 + 1e-4 * reference;

/// The layer sizes that the reference vectors were made with.
pub fn tiny() -> Value {
    json!({
        "width": 8, "text_channels": 10, "block_width_1": 18, "block_width_2": 12,
        "block_width_3": 6, "blocks": 3, "head_width_1": 16, "head_width_2": 14,
    })
}

/// Compares `eval.pred`, and `eval.pred_patterns`, whose patterns are the first seven stored masks.
pub fn assert_patterns<B: Baseline>(case: &Case, model: &Model<B>, weights: &Weights) {
    let stage = model.stages.len() - 1;
    let patterns = &case.batch().masks[..ModalityMask::PATTERNS.len()];
    case.assert_predictions("eval.pred", model, weights, stage, CLOSE);
    let actual = model
        .predict(weights, stage, &case.complete(), patterns)
        .unwrap();
    assert_close(
        "patterns",
        &actual,
        case.values("eval.pred_patterns"),
        CLOSE,
    );
}

/// The two settings of `hidden_features`. Each comes with its name in the vectors, and with a batch
/// for a first stage and one for a later stage. Under `never`, the hidden features are NaN.
pub fn regimes(case: &Case) -> [(&'static str, Value, [Batch; 2]); 2] {
    [
        ("targets", "targets", [case.complete(), case.batch()]),
        ("permanent", "never", [case.blind(), case.blind()]),
    ]
    .map(|(name, setting, batches)| (name, json!({ "hidden_features": setting }), batches))
}

/// Compares every stage's learning rates, as fractions of `lr`, at epochs counted from 1.
pub fn assert_rates(method: &str, lr: f64, expected: &[(usize, f64)]) {
    let model = Model::new(&Backend::cpu(), &settings(method, &[]), 5, [1; 3], 3.0).unwrap();
    for stage in &model.stages {
        for &(epoch, factor) in expected {
            assert!(
                ((stage.lr)(epoch - 1) / lr - factor).abs() < 1e-8,
                "epoch {epoch}"
            );
        }
    }
}

/// Compares the gradient's norm in each of a stage's clipping groups.
fn assert_groups(
    case: &Case,
    prefix: &str,
    model: &Model<Mmin>,
    stage: usize,
    gradient: &StateDict,
) {
    for (index, group) in GROUPS.iter().enumerate() {
        let own = gradient
            .iter()
            .filter(|(name, _)| (model.stages[stage].group)(name, 0) == Some(index));
        let squares: f32 = own.flat_map(|(_, (_, values))| values).map(|x| x * x).sum();
        let name = format!("{prefix}groupnorm.{group}");
        let expected = case.tensors.get(&name).map_or(0.0, |(_, norm)| norm[0]);
        assert_close(&name, &[squares.sqrt()], &[expected], CLOSE);
    }
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "mmin");
    let (model, weights) = case.model(settings("mmin", &[&tiny()]), Mmin::new);
    assert_patterns(&case, &model, &weights);

    let ctx = model.eval_ctx(&weights);
    let mmin = &model.method;
    let batch = case.blind();
    let codes = mmin
        .student
        .encoders
        .forward(&ctx, &batch, &Views::from_batch(&batch));
    let latents = mmin.imagine.encode(&ctx, codes.clone());
    case.assert("eval.embedding", codes, CLOSE);
    case.assert("eval.latent", latents.joined(), CLOSE);
    case.assert("eval.imagined", mmin.imagine.finish(&ctx, &latents), CLOSE);
}

fn teacher_step(backend: &Backend) {
    let case = Case::open(backend, "mmin");
    for (regime, setting, [batch, _]) in regimes(&case) {
        let (model, weights) = case.model(settings("mmin", &[&tiny(), &setting]), Mmin::new);
        let prefix = format!("stage1_{regime}.");
        let ctx = model.eval_ctx(&weights);
        assert_eq!(model.stages[0].complete, regime == "targets");
        let codes = model
            .method
            .teacher
            .encoders
            .forward(&ctx, &batch, &Views::from_batch(&batch));
        case.assert(&format!("{prefix}embedding"), codes, CLOSE);
        if regime == "targets" {
            let actual = model.method.predict(&ctx, 0, &batch, &[ModalityMask::TAV]);
            case.assert("stage1_targets.pred", actual, CLOSE);
        } else {
            case.assert_predictions("stage1_permanent.pred", &model, &weights, 0, CLOSE);
        }
        let gradient = case.assert_step(&prefix, (&model, &weights), 0, &batch, [CLOSE; 2]);
        assert_groups(&case, &prefix, &model, 0, &gradient);
    }
}

fn student_step(backend: &Backend) {
    let case = Case::open(backend, "mmin");
    let separate = json!({ "shared_cycle": false, "lambda_imagine": 4.0, "lambda_cycle": 2.0 });
    for (stage, cycle) in [("stage2", json!({})), ("stage2_separate", separate)] {
        for (regime, setting, [_, batch]) in regimes(&case) {
            let settings = settings("mmin", &[&tiny(), &cycle, &setting]);
            let (model, weights) = case.model(settings, Mmin::new);
            let prefix = format!("{stage}_{regime}.");
            let gradient = case.assert_step(&prefix, (&model, &weights), 1, &batch, [CLOSE; 2]);
            assert_groups(&case, &prefix, &model, 1, &gradient);
            if regime == "targets" {
                let ctx = model.eval_ctx(&weights);
                let mmin = &model.method;
                let imagined = backend.matrix(case.values("eval.imagined").to_vec(), [9, 24]);
                case.assert(
                    &format!("{prefix}target"),
                    mmin.targets(&ctx, &batch),
                    CLOSE,
                );
                case.assert(
                    &format!("{prefix}cycled"),
                    mmin.cycled(&ctx, imagined),
                    CLOSE,
                );
            }
        }
    }
}

/// Uses the real layer sizes, because a matmul's blocking depends on them.
fn kept_targets_do_not_depend_on_the_batch_that_first_had_them(backend: &Backend) {
    let case = Case::open(backend, "mmin");
    let settings = settings("mmin", &[]);
    let [direct, roundabout] = [&[][..], &[7, 2]].map(|earlier: &[usize]| {
        let build = |spec: &mut _| {
            Ok(Box::new(Mmin::new(
                spec,
                serde_json::from_value(settings.clone())?,
            )))
        };
        let model = Model::with(backend, &settings, 10, [11, 5, 7], 3.0, build).unwrap();
        let ctx = model.eval_ctx(&model.initial_weights());
        let all = case.batch();
        for &row in earlier {
            let alone = Batch {
                features: vec![all.features[row].clone()],
                masks: vec![ModalityMask::TAV],
                samples: vec![row],
                ..all.clone()
            };
            model.method.targets(&ctx, &alone);
        }
        backend.read(model.method.targets(&ctx, &all)).unwrap()
    });
    assert_eq!(direct, roundabout);
}

on_devices!(
    forward,
    teacher_step,
    student_step,
    kept_targets_do_not_depend_on_the_batch_that_first_had_them
);

#[test]
fn the_student_starts_with_the_teachers_encoders_and_its_own_head() {
    let case = Case::open(&Backend::cpu(), "mmin");
    let (model, _) = case.model(settings("mmin", &[&tiny()]), Mmin::new);
    let mut handed = case.weights.clone();
    model.method.prepare_next_stage(&mut handed, &case.weights);
    assert!(handed.keys().eq(case.weights.keys()));
    for (name, tensor) in &handed {
        let encoder = GROUPS[..3].contains(&name.split('.').nth(1).unwrap());
        let from = if encoder {
            &name.replace("student", "teacher")
        } else {
            name
        };
        assert_eq!(tensor, &case.weights[from], "{name}");
    }
}

#[test]
fn the_rate_is_flat_and_then_falls() {
    let expected = [
        (1, 1.0),
        (30, 1.0),
        (31, 0.909090909),
        (35, 0.545454545),
        (40, 0.090909091),
    ];
    assert_rates("mmin", 2e-4, &expected);
}
