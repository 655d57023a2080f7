//! Reading the reference vectors, and comparing with them.

use burn::tensor::Tensor;
use cover_models::backbone;
use cover_models::fusion::Fusion;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::settings::TrainSettings;
use nn::Backend;
use nn::kernels::Matrix;
use nn::parameters::StateDict;
pub use nn::self_test::{random, relative_error as distance};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// The tolerance for predictions and losses, from the vectors' README.
pub const PREDICTIONS: f32 = 1e-5;
/// The tolerance for hidden states and logits.
pub const STATES: f32 = 3e-5;

/// The path of a reference file. It is relative to the package, where cargo runs the tests, so that
/// the test binary can be moved to another machine.
pub fn golden(path: &str) -> PathBuf {
    Path::new("../../../tests/golden/cover").join(path)
}

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// All numbers in a JSON value, flattened.
pub fn numbers(value: &Value) -> Vec<f32> {
    match value {
        Value::Array(items) => items.iter().flat_map(numbers).collect(),
        one => vec![number(one) as f32],
    }
}

/// Reads a safetensors file, converting every tensor to f32.
pub fn tensors(path: &Path) -> StateDict {
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let widened = file.iter().map(|(name, tensor)| {
        let values = match tensor.dtype() {
            Dtype::F32 => bytemuck::pod_collect_to_vec(tensor.data()),
            Dtype::F16 => bytemuck::pod_collect_to_vec::<_, half::f16>(tensor.data())
                .into_iter()
                .map(f32::from)
                .collect(),
            Dtype::I64 => bytemuck::pod_collect_to_vec::<_, i64>(tensor.data())
                .into_iter()
                .map(|x| x as f32)
                .collect(),
            other => panic!("{name} is {other:?}"),
        };
        (name.to_owned(), (tensor.shape().to_vec(), values))
    });
    widened.collect()
}

/// The tensors whose names begin with `prefix`, with the prefix removed.
pub fn under(state_dict: &StateDict, prefix: &str) -> StateDict {
    state_dict
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.to_owned(), tensor.clone())))
        .collect()
}

/// Default training settings, overridden by each of `layers` in turn.
pub fn settings(layers: &[&Value]) -> TrainSettings {
    let mut all = json!({
        "method": "cover", "seed": 0, "backbone": "folder", "precision": "f32", "share_views": true,
        "num_fusion_tokens": 4, "lora_r": 4, "dropout": 0.0, "lambda_task": 10.0, "lambda_con": 1.0,
        "lambda_reg": 1.0, "regression": "mse", "batch": 8, "epochs": 1, "lr": 1e-3,
        "weight_decay": 0.0, "warmup_epochs": 0.0, "lr_floor": 0.1, "grad_clip": 1.0, "ema": 0.0,
        "conflict_weight": 1.0, "gate_targets": "views", "gate_agreement": "close",
    });
    for (name, value) in layers.iter().flat_map(|layer| layer.as_object().unwrap()) {
        all[name] = value.clone();
    }
    serde_json::from_value(all).unwrap()
}

/// The model that `case` describes, with its settings overridden by `more`.
pub fn model(backend: &Backend, case: &Value, more: &[&Value]) -> Fusion {
    let backbone = backbone::open(&golden(case["backbone"].as_str().unwrap())).unwrap();
    let dims = Modality::ALL.map(|modality| number(&case["dims"][modality.letter()]) as usize);
    Fusion::new(
        backend,
        backbone,
        &settings(&[&[case], more].concat()),
        number(&case["T"]) as usize,
        dims,
    )
    .unwrap()
}

/// The tensors `x.t`, `x.a` and `x.v`.
pub fn features(backend: &Backend, state_dict: &StateDict) -> [Matrix; 3] {
    Modality::ALL.map(|modality| {
        let (shape, values) = &state_dict[&format!("x.{}", modality.letter())];
        backend.matrix(values.clone(), [shape[0] * shape[1], shape[2]])
    })
}

/// Converts a `[samples, 3]` tensor of zeros and ones to modality masks.
pub fn to_masks(flags: &[f32]) -> Vec<ModalityMask> {
    flags
        .as_chunks()
        .0
        .iter()
        .map(|row: &[f32; 3]| ModalityMask::from_array(row.map(|flag| flag != 0.0)))
        .collect()
}

#[track_caller]
pub fn assert_close(what: &str, actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len(), "{what}: lengths");
    assert!(!expected.is_empty(), "{what}: nothing to compare");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance,
            "{what}[{index}] is {actual}, not {expected} ± {tolerance}"
        );
    }
}

#[track_caller]
pub fn assert_tensor<const D: usize>(
    backend: &Backend,
    state_dict: &StateDict,
    name: &str,
    actual: Tensor<D>,
    tolerance: f32,
) {
    assert_close(
        name,
        &backend.read(actual).unwrap(),
        &state_dict[name].1,
        tolerance,
    );
}

/// Compares every gradient, to within 2e-5 plus 1e-4 of its tensor's largest entry.
#[track_caller]
pub fn assert_gradients(what: &str, actual: &StateDict, expected: &StateDict) {
    assert!(
        actual.keys().eq(expected.keys()),
        "{what}: the tensors differ"
    );
    for (name, (shape, values)) in expected {
        let largest = values
            .iter()
            .fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert_eq!(&actual[name].0, shape);
        assert_close(
            &format!("{what} {name}"),
            &actual[name].1,
            values,
            2e-5 + 1e-4 * largest,
        );
    }
}
