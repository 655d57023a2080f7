//! MMIN against the vectors of its authors' modules.

use crate::support::*;
use cover_models::baselines::mmin::{GROUPS, Mmin};
use cover_models::baselines::views::Views;
use cover_models::baselines::{Baseline, Batch, Model};
use cover_protocol::pattern::Key;
use nn::Backend;
use nn::Module;
use nn::parameters::{StateDict, Weights};
use serde_json::{Value, json};

pub const CLOSE: Tolerance = |reference, _| 1e-5 + 1e-4 * reference;

/// The sizes of the vectors.
pub fn tiny() -> Value {
    json!({
        "width": 8, "text_channels": 10, "block_width_1": 18, "block_width_2": 12,
        "block_width_3": 6, "blocks": 3, "head_width_1": 16, "head_width_2": 14,
    })
}

/// Compares `eval.pred`, and `eval.pred_patterns`, whose patterns are the first of the mask.
pub fn assert_patterns<B: Baseline>(case: &Case, model: &Model<B>, weights: &Weights) {
    let (stage, patterns) = (
        model.stages.len() - 1,
        &case.batch().keys[..Key::PATTERNS.len()],
    );
    case.assert_predictions("eval.pred", model, weights, stage, CLOSE);
    let found = model
        .predict(weights, stage, &case.complete(), patterns)
        .unwrap();
    assert_close("patterns", &found, case.values("eval.pred_patterns"), CLOSE);
}

/// The vectors' two regimes: the name there, the setting, and a batch for a first stage and for a
/// later one. Under the second, the hidden features are NaN.
pub fn regimes(case: &Case) -> [(&'static str, Value, [Batch; 2]); 2] {
    [
        ("targets", "targets", [case.complete(), case.batch()]),
        ("permanent", "never", [case.blind(), case.blind()]),
    ]
    .map(|(name, setting, batches)| (name, json!({ "hidden_features": setting }), batches))
}

/// Compares a stage's learning rates, as shares of `lr`, at epochs counted from 1.
pub fn assert_rates(method: &str, lr: f64, wanted: &[(usize, f64)]) {
    let model = Model::new(&Backend::cpu(), &settings(method, &[]), 5, [1; 3], 3.0).unwrap();
    for stage in &model.stages {
        for &(epoch, factor) in wanted {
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
        let own = (gradient.iter())
            .filter(|(name, _)| (model.stages[stage].group)(name, 0) == Some(index));
        let squares: f32 = own.flat_map(|(_, (_, values))| values).map(|x| x * x).sum();
        let name = format!("{prefix}groupnorm.{group}");
        let wanted = case.tensors.get(&name).map_or(0.0, |(_, norm)| norm[0]);
        assert_close(&name, &[squares.sqrt()], &[wanted], CLOSE);
    }
}

fn forward(backend: &Backend) {
    let case = Case::open(backend, "mmin");
    let (model, weights) = case.model(settings("mmin", &[&tiny()]), Mmin::new);
    assert_patterns(&case, &model, &weights);

    let (pass, mmin, batch) = (model.evaluation(&weights), &model.method, case.blind());
    let codes = mmin
        .student
        .encoders
        .forward(&pass, &batch, &Views::own(&batch));
    let latents = mmin.imagine.encode(&pass, codes.clone());
    case.assert("eval.embedding", codes, CLOSE);
    case.assert("eval.latent", latents.joined(), CLOSE);
    case.assert("eval.imagined", mmin.imagine.finish(&pass, &latents), CLOSE);
}

fn teacher_step(backend: &Backend) {
    let case = Case::open(backend, "mmin");
    for (regime, setting, [batch, _]) in regimes(&case) {
        let (model, weights) = case.model(settings("mmin", &[&tiny(), &setting]), Mmin::new);
        let (prefix, pass) = (format!("stage1_{regime}."), model.evaluation(&weights));
        assert_eq!(model.stages[0].complete, regime == "targets");
        let codes = (model.method.teacher.encoders).forward(&pass, &batch, &Views::own(&batch));
        case.assert(&format!("{prefix}embedding"), codes, CLOSE);
        if regime == "targets" {
            let found = model.method.predict(&pass, 0, &batch, &[Key::TAV]);
            case.assert("stage1_targets.pred", found, CLOSE);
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
            let ((model, weights), prefix) = (
                case.model(settings, Mmin::new),
                format!("{stage}_{regime}."),
            );
            let gradient = case.assert_step(&prefix, (&model, &weights), 1, &batch, [CLOSE; 2]);
            assert_groups(&case, &prefix, &model, 1, &gradient);
            if regime == "targets" {
                let (pass, mmin) = (model.evaluation(&weights), &model.method);
                let imagined = backend.matrix(case.values("eval.imagined").to_vec(), [9, 24]);
                case.assert(
                    &format!("{prefix}target"),
                    mmin.targets(&pass, &batch),
                    CLOSE,
                );
                case.assert(
                    &format!("{prefix}cycled"),
                    mmin.cycled(&pass, imagined),
                    CLOSE,
                );
            }
        }
    }
}

/// At the real sizes, since a product's blocking depends on them.
fn kept_targets_do_not_depend_on_the_batch_that_first_had_them(backend: &Backend) {
    let (case, settings) = (Case::open(backend, "mmin"), settings("mmin", &[]));
    let [direct, roundabout] = [&[][..], &[7, 2]].map(|earlier: &[usize]| {
        let build = |parts: &mut _| {
            Ok(Box::new(Mmin::new(
                parts,
                serde_json::from_value(settings.clone())?,
            )))
        };
        let model = Model::with(backend, &settings, 10, [11, 5, 7], 3.0, build).unwrap();
        let (pass, all) = (model.evaluation(&model.initial_weights()), case.batch());
        for &row in earlier {
            let alone = Batch {
                features: vec![all.features[row].clone()],
                keys: vec![Key::TAV],
                samples: vec![row],
                ..all.clone()
            };
            model.method.targets(&pass, &alone);
        }
        backend.read(model.method.targets(&pass, &all)).unwrap()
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
    model.method.hand_over(&mut handed, &case.weights);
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
    let wanted = [
        (1, 1.0),
        (30, 1.0),
        (31, 0.909090909),
        (35, 0.545454545),
        (40, 0.090909091),
    ];
    assert_rates("mmin", 2e-4, &wanted);
}
