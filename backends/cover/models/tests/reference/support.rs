//! Reading the reference vectors, and comparing with them.

use burn::tensor::Tensor;
use cover_models::backbone;
use cover_models::fusion::Fusion;
use cover_protocol::pattern::{Key, Modality};
use cover_protocol::settings::Training;
use nn::Backend;
use nn::kernels::Matrix;
use nn::parameters::StateDict;
pub use nn::self_test::{random, relative_error as distance};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// The tolerances of the vectors' README.
pub const PREDICTIONS: f32 = 1e-5;
pub const STATES: f32 = 3e-5;

/// Relative to the package, where cargo runs its tests, so that the binary can be moved.
pub fn golden(path: &str) -> PathBuf {
    Path::new("../../../tests/golden/cover").join(path)
}

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

pub fn numbers(value: &Value) -> Vec<f32> {
    match value {
        Value::Array(items) => items.iter().flat_map(numbers).collect(),
        one => vec![number(one) as f32],
    }
}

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

/// The tensors whose names begin with `prefix`, without it.
pub fn under(named: &StateDict, prefix: &str) -> StateDict {
    named
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.to_owned(), tensor.clone())))
        .collect()
}

/// The settings of a case: each of `layers` on top of those before it.
pub fn settings(layers: &[&Value]) -> Training {
    let mut all = json!({
        "method": "cover", "seed": 0, "backbone": "folder", "precision": "f32", "share_views": true,
        "num_fusion_tokens": 4, "lora_r": 4, "dropout": 0.0, "lambda_task": 10.0, "lambda_con": 1.0,
        "lambda_reg": 1.0, "regression": "mse", "batch": 8, "epochs": 1, "lr": 1e-3,
        "weight_decay": 0.0, "warmup_epochs": 0.0, "lr_floor": 0.1, "grad_clip": 1.0, "ema": 0.0,
        "conflict_weight": 1.0, "gate_targets": "views", "gate_agreement": "close",
    });
    for (key, value) in layers.iter().flat_map(|layer| layer.as_object().unwrap()) {
        all[key] = value.clone();
    }
    serde_json::from_value(all).unwrap()
}

/// The model that `case` describes, with more settings on top.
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
pub fn features(backend: &Backend, named: &StateDict) -> [Matrix; 3] {
    Modality::ALL.map(|modality| {
        let (shape, values) = &named[&format!("x.{}", modality.letter())];
        backend.matrix(values.clone(), [shape[0] * shape[1], shape[2]])
    })
}

pub fn keys(mask: &[f32]) -> Vec<Key> {
    mask.as_chunks()
        .0
        .iter()
        .map(|row: &[f32; 3]| Key::from_mask(row.map(|flag| flag != 0.0)))
        .collect()
}

#[track_caller]
pub fn assert_close(what: &str, found: &[f32], wanted: &[f32], tolerance: f32) {
    assert_eq!(found.len(), wanted.len(), "{what}: lengths");
    assert!(!wanted.is_empty(), "{what}: nothing to compare");
    for (index, (found, wanted)) in found.iter().zip(wanted).enumerate() {
        assert!(
            (found - wanted).abs() <= tolerance,
            "{what}[{index}] is {found}, not {wanted} ± {tolerance}"
        );
    }
}

#[track_caller]
pub fn assert_tensor<const D: usize>(
    backend: &Backend,
    named: &StateDict,
    name: &str,
    found: Tensor<D>,
    tolerance: f32,
) {
    assert_close(
        name,
        &backend.read(found).unwrap(),
        &named[name].1,
        tolerance,
    );
}

/// Every gradient, at 2e-5 plus 1e-4 of its tensor's largest entry.
#[track_caller]
pub fn assert_gradients(what: &str, found: &StateDict, wanted: &StateDict) {
    assert!(found.keys().eq(wanted.keys()), "{what}: the tensors differ");
    for (name, (shape, values)) in wanted {
        let largest = values
            .iter()
            .fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert_eq!(&found[name].0, shape);
        assert_close(
            &format!("{what} {name}"),
            &found[name].1,
            values,
            2e-5 + 1e-4 * largest,
        );
    }
}
