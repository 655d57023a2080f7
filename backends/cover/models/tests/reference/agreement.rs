//! Consistency checks for what the reference vectors do not cover, such as dropout and
//! recomputation.

use crate::step::load;
use crate::support::*;
use cover_models::fusion::{Batch, Fusion};
use nn::Backend;
use nn::Module;
use nn::parameters::{StateDict, Weights};
use nn::rng::RngKey;
use nn::self_test;
use serde_json::{Value, json};

fn with_dropout(backend: &Backend, case: &str) -> (Fusion, Weights, Batch) {
    load(
        backend,
        &golden("step/qwen3"),
        case,
        &json!({ "dropout": 0.15, "lora_dropout": 0.3 }),
    )
}

fn loss_and_gradient(
    (model, weights, batch): &(Fusion, Weights, Batch),
    seed: u64,
) -> (f32, Vec<f32>) {
    let step = model.step(weights, batch, 1.0, RngKey::new(seed));
    let [loss, gradient] = [step.losses.last().unwrap().1.clone(), step.gradient]
        .map(|x| model.backend.read(x).unwrap());
    (loss[0], gradient)
}

pub fn with_the_cpu(backend: &Backend) {
    let [actual, expected] = [backend, &Backend::cpu()].map(|backend| {
        let case = with_dropout(backend, "no_gate");
        case.0.layout.unflatten(&loss_and_gradient(&case, 1).1)
    });
    assert_gradients("with dropout", &actual, &expected);
}

/// The relative errors of a backend's LoRA against the CPU's, at the ranks and widths that have
/// fused GPU kernels. The row counts leave a partial tile.
pub fn lora_distances(backend: &Backend) -> Vec<f64> {
    let mut distances = Vec::new();
    for (parts, rank, width, rows) in [(3, 16, 256, 149), (1, 32, 128, 7), (3, 32, 128, 80)] {
        let [actual, expected] = [backend, &Backend::cpu()].map(|backend| {
            self_test::decoder::lora(backend, parts, rank, [rows, width])
                .map(|x| backend.read(x).unwrap())
        });
        distances.extend(
            actual
                .iter()
                .zip(&expected)
                .map(|(actual, expected)| distance(actual, expected)),
        );
    }
    distances
}

pub fn of_lora(backend: &Backend) {
    let distances = lora_distances(backend);
    assert!(
        distances.iter().all(|&distance| distance < 1e-6),
        "{distances:?}"
    );
}

pub fn of_sums(backend: &Backend) {
    for shape @ [outer, length, inner] in [
        [3, 5, 7],
        [2, 100, 33],
        [1, 300, 40],
        [37, 70, 1],
        [2, 5000, 1],
    ] {
        let x = random(backend, "x", [outer, length * inner], 1.0);
        let values = backend.read(x.clone()).unwrap();
        let sum = |i: usize| {
            (0..length)
                .map(|k| f64::from(values[(i / inner * length + k) * inner + i % inner]))
                .sum::<f64>() as f32
        };
        assert_close(
            "sums",
            &backend.read(backend.sum(&x, shape)).unwrap(),
            &Vec::from_iter((0..outer * inner).map(sum)),
            1e-4,
        );
    }
}

pub fn under_recomputation(backend: &Backend) {
    let mut case = with_dropout(backend, "cover");
    case.0.fit_to_memory(u64::MAX);
    assert_eq!(case.0.recomputed_layers, 0);
    let kept = loss_and_gradient(&case, 1);
    for recomputed in 1..=3 {
        case.0.recomputed_layers = recomputed;
        assert_eq!(loss_and_gradient(&case, 1), kept);
    }
}

/// CPU only: a GPU's pool has room for this model in the pages that it already holds.
/// `tests/paper/cuda` tests recomputation there.
#[test]
fn without_free_memory_every_layer_is_recomputed() {
    let (mut model, ..) = with_dropout(&Backend::cpu(), "cover");
    model.fit_to_memory(0);
    assert_eq!(model.recomputed_layers, 3);
}

#[test]
fn the_gradient_under_dropout_is_the_slope_of_the_loss() {
    let backend = Backend::cpu();
    let mut case = with_dropout(&backend, "no_gate");
    let (loss, gradient) = loss_and_gradient(&case, 1);
    assert_ne!(
        loss,
        loss_and_gradient(&case, 2).0,
        "dropout depends on the draws"
    );
    let start = case.1.parameters.clone();
    let gradient = case.0.layout.unflatten(&gradient);
    for part in [
        "lora_A",
        "lora_B",
        "special",
        "proj.t.4.weight",
        "regressor",
    ] {
        let keep = |(name, (shape, values)): (&String, &(Vec<usize>, Vec<f32>))| {
            (
                name.clone(),
                (
                    shape.clone(),
                    if name.contains(part) {
                        values.clone()
                    } else {
                        vec![0.0; values.len()]
                    },
                ),
            )
        };
        let direction = case
            .0
            .layout
            .flatten(&mut gradient.iter().map(keep).collect::<StateDict>())
            .unwrap();
        // Take a step along the gradient that should change the loss by `change`.
        let change = 2e-3;
        let squares = direction.iter().map(|x| x * x).sum::<f32>();
        let [above, below] = [change, -change].map(|change| {
            case.1.parameters = start.clone() + backend.row(direction.clone()) * (change / squares);
            loss_and_gradient(&case, 1).0
        });
        assert_close(part, &[(above - below) / (2.0 * change)], &[1.0], 0.01);
    }
}

#[test]
fn dropout_drops_its_share_independently_in_each_copy() {
    let backend = Backend::cpu();
    let count = 100_000;
    let copies = backend
        .read(backend.dropout(
            &backend.row(vec![1.0; count]),
            2,
            RngKey::new(3).dropout_mask(0.1),
        ))
        .unwrap();
    let share = |test: &dyn Fn(usize) -> bool| {
        (0..count).filter(|&i| test(i)).count() as f32 / count as f32
    };
    assert_close(
        "mean",
        &[copies.iter().sum::<f32>() / copies.len() as f32],
        &[1.0],
        5e-3,
    );
    assert_close("dropped", &[share(&|i| copies[i] == 0.0)], &[0.1], 3e-3);
    for other in [1, 2, count] {
        assert_close(
            "both dropped",
            &[share(&|i| copies[i] == 0.0 && copies[i + other] == 0.0)],
            &[0.01],
            1e-3,
        );
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let run = |threads| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap();
        pool.install(|| loss_and_gradient(&with_dropout(&Backend::cpu(), "cover"), 1))
    };
    assert_eq!(run(1), run(3));
}

#[test]
fn a_checkpoint_that_is_not_the_models_is_refused_by_name() {
    let folder = golden("step/qwen3");
    let none = Value::Object(Default::default());
    let (model, ..) = load(&Backend::cpu(), &folder, "cover", &none);
    let refusal = |name: &str, tensor: Option<(Vec<usize>, Vec<f32>)>| {
        let mut state_dict = tensors(&folder.join("weights.safetensors"));
        state_dict.remove(name);
        if let Some(tensor) = tensor {
            state_dict.insert(name.to_owned(), tensor);
        }
        model.load_state_dict(state_dict).err().unwrap().to_string()
    };
    assert!(refusal("w1", None).contains("`w1` is missing"));
    assert!(refusal("w1", Some((vec![2], vec![0.0; 2]))).contains("`w1` has the shape [2]"));
    assert!(refusal("w2", Some((vec![1], vec![0.0]))).contains("`w2` is not part"));
    assert!(
        refusal("embed.weight", Some((vec![421, 32], vec![1.0; 421 * 32])))
            .contains("another backbone")
    );
}
