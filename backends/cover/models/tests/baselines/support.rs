//! Reading a baseline's reference vectors, and comparing with them.

use cover_models::baselines::{Baseline, Batch, Model, ModelSpec};
use cover_protocol::corpus::SplitName;
use cover_protocol::modality::ModalityMask;
use nn::Module;
use nn::kernels::Matrix;
use nn::parameters::{StateDict, Weights};
use nn::rng::RngKey;
use nn::training::TrainState;
use nn::{Backend, tensor_file};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::path::Path;

/// For each `fn name(backend: &Backend)`, a test on the CPU, and an ignored one on CUDA.
macro_rules! on_devices {
    ($($test:ident),* $(,)?) => {
        mod cpu {$(
            #[test]
            fn $test() {
                super::$test(&nn::Backend::cpu());
            }
        )*}
        #[cfg(feature = "cuda")]
        mod cuda {$(
            #[test]
            #[ignore = "needs a CUDA GPU, or tests/cuda/run"]
            fn $test() {
                super::$test(&cover_models::cuda_backend(cover_protocol::settings::Precision::F32).unwrap());
            }
        )*}
    };
}
pub(crate) use on_devices;

/// The error allowed to a reference value, given it and the largest magnitude in its tensor.
pub type Tolerance = fn(f32, f32) -> f32;

/// A training's parameters: MOSI's preset, overridden by each of `layers` in turn.
pub fn settings(method: &str, layers: &[&Value]) -> Value {
    let mut all = json!(
        cover_protocol::baselines::find(method)
            .unwrap()
            .preset("mosi")
    );
    let common = json!({ "method": method, "seed": 0, "hidden_features": "targets" });
    merge(&mut all, &common);
    for (name, _) in layers.iter().flat_map(|layer| layer.as_object().unwrap()) {
        assert!(all.get(name).is_some(), "{method} has no `{name}`");
    }
    for layer in layers.iter() {
        merge(&mut all, layer);
    }
    all
}

/// Overrides the entries of the JSON object `all` with those of `layer`.
pub fn merge(all: &mut Value, layer: &Value) {
    let entries = layer.as_object().unwrap().clone();
    all.as_object_mut().unwrap().extend(entries);
}

#[track_caller]
pub fn assert_close(what: &str, actual: &[f32], expected: &[f32], tolerance: Tolerance) {
    assert_eq!(actual.len(), expected.len(), "{what}: lengths");
    assert!(!expected.is_empty(), "{what}: nothing to compare");
    let largest = expected
        .iter()
        .fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let allowed = tolerance(expected.abs(), largest);
        assert!(
            (actual - expected).abs() <= allowed,
            "{what}[{index}] is {actual}, not {expected} ± {allowed}"
        );
    }
}

/// Converts a `[samples, 3]` tensor of zeros and ones to modality masks.
pub fn to_masks(flags: &[f32]) -> Vec<ModalityMask> {
    let mask = |row: &[f32; 3]| ModalityMask::from_array(row.map(|flag| flag != 0.0));
    flags.as_chunks().0.iter().map(mask).collect()
}

/// One method's reference vectors: its weights, and its inputs and expected outputs.
pub struct Case {
    pub backend: Backend,
    pub weights: StateDict,
    pub tensors: StateDict,
}

impl Case {
    /// Reads a folder of `tests/golden/baselines`. The path is relative to the package, where cargo
    /// runs the tests.
    pub fn open(backend: &Backend, folder: &str) -> Self {
        let folder = Path::new("../../../tests/golden/baselines").join(folder);
        let read = |name: &str| tensor_file::read(&folder.join(name)).unwrap().0;
        Self {
            backend: backend.clone(),
            weights: read("weights.safetensors"),
            tensors: read("case.safetensors"),
        }
    }

    #[track_caller]
    pub fn values(&self, name: &str) -> &[f32] {
        &self
            .tensors
            .get(name)
            .unwrap_or_else(|| panic!("no `{name}`"))
            .1
    }

    /// Builds the method with these [`settings`] and no dropout, and loads the stored weights that
    /// it has.
    pub fn model<S: DeserializeOwned, B: Baseline>(
        &self,
        mut settings: Value,
        new: impl FnOnce(&mut ModelSpec, S) -> B,
    ) -> (Model<B>, Weights) {
        for (name, value) in settings.as_object_mut().unwrap() {
            if name.contains("dropout") {
                *value = json!(0.0);
            }
        }
        let shapes = ["text", "audio", "vision"].map(|name| &self.tensors[name].0);
        let frames = shapes[0][1];
        let dims = shapes.map(|shape| shape[2]);
        let build = |spec: &mut ModelSpec| Ok(Box::new(new(spec, S::deserialize(&settings)?)));
        let model = Model::with(&self.backend, &settings, frames, dims, 3.0, build).unwrap();
        let own = model.state_dict(&model.initial_weights()).unwrap();
        let mut stored = self.weights.clone();
        stored.retain(|name, _| own.contains_key(name));
        let weights = model.load_state_dict(stored).unwrap();
        (model, weights)
    }

    /// The stored samples under the stored mask, with their hidden features readable.
    pub fn batch(&self) -> Batch {
        let masks = to_masks(self.values("mask"));
        let of_row = |row: usize| {
            ["text", "audio", "vision"].map(|name| {
                let values = self.values(name);
                values
                    .chunks(values.len() / masks.len())
                    .nth(row)
                    .unwrap()
                    .to_vec()
            })
        };
        Batch {
            frames: self.tensors["text"].0[1],
            features: (0..masks.len()).map(of_row).collect(),
            labels: self.values("label").to_vec(),
            splits: vec![SplitName::Train; masks.len()],
            samples: (0..masks.len()).collect(),
            epoch: 0,
            masks,
        }
    }

    /// The stored samples with all their modalities.
    pub fn complete(&self) -> Batch {
        let mut batch = self.batch();
        batch.masks.fill(ModalityMask::TAV);
        batch
    }

    /// [`Self::batch`] with NaN for the hidden features.
    pub fn blind(&self) -> Batch {
        let mut batch = self.batch();
        for (features, mask) in batch.features.iter_mut().zip(&batch.masks) {
            for (values, _) in features
                .iter_mut()
                .zip(mask.to_array())
                .filter(|(_, has)| !has)
            {
                values.fill(f32::NAN);
            }
        }
        batch
    }

    /// Compares `actual` with the stored tensor `name`.
    #[track_caller]
    pub fn assert(&self, name: &str, actual: Matrix, tolerance: Tolerance) {
        assert_close(
            name,
            &self.backend.read(actual).unwrap(),
            self.values(name),
            tolerance,
        );
    }

    /// Predicts all seven patterns at once, and compares each row's prediction under its stored
    /// mask.
    #[track_caller]
    pub fn assert_predictions<B: Baseline>(
        &self,
        name: &str,
        model: &Model<B>,
        weights: &Weights,
        stage: usize,
        tolerance: Tolerance,
    ) {
        let all = model
            .predict(weights, stage, &self.complete(), &ModalityMask::PATTERNS)
            .unwrap();
        let masks = to_masks(self.values("mask"));
        let own = |(row, mask): (usize, &ModalityMask)| {
            all[mask.pattern_index().unwrap() * masks.len() + row]
        };
        let actual: Vec<_> = masks.iter().enumerate().map(own).collect();
        assert_close(name, &actual, self.values(name), tolerance);
    }

    /// The stored tensors whose names begin with `prefix`, with the prefix removed.
    fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a [f32])> {
        self.tensors
            .iter()
            .filter_map(move |(name, (_, values))| Some((name.strip_prefix(prefix)?, &values[..])))
    }

    /// Runs a step. Compares every stored `<prefix>loss.*` under the first tolerance, and every
    /// `<prefix>grad.*` and `<prefix>gradnorm.*` under the second. A tensor without a stored norm
    /// must get no gradient. Returns the gradient.
    #[track_caller]
    pub fn assert_step<B: Baseline>(
        &self,
        prefix: &str,
        (model, weights): (&Model<B>, &Weights),
        stage: usize,
        batch: &Batch,
        [losses, gradients]: [Tolerance; 2],
    ) -> StateDict {
        let step = model.step(weights, stage, batch, RngKey::new(0));
        assert!(self.tensors.contains_key(&format!("{prefix}loss.total")));
        for (name, _) in self.under(&format!("{prefix}loss.")) {
            let part = step.losses.iter().find(|(part, _)| *part == name);
            let (_, actual) = part.unwrap_or_else(|| panic!("no loss `{name}`"));
            self.assert(&format!("{prefix}loss.{name}"), actual.clone(), losses);
        }
        let actual = model
            .spec
            .layout
            .unflatten(&self.backend.read(step.gradient).unwrap());
        for (name, expected) in self.under(&format!("{prefix}grad.")) {
            assert_close(
                &format!("{prefix}grad.{name}"),
                &actual[name].1,
                expected,
                gradients,
            );
        }
        for (name, expected) in self.under(&format!("{prefix}gradnorm.")) {
            assert!(
                actual.contains_key(name) || expected == [0.0],
                "no tensor `{name}`"
            );
        }
        for (name, (_, values)) in &actual {
            let name = format!("{prefix}gradnorm.{name}");
            let norm = values
                .iter()
                .map(|&value| f64::from(value).powi(2))
                .sum::<f64>()
                .sqrt();
            match self.tensors.get(&name) {
                Some((_, expected)) => assert_close(&name, &[norm as f32], expected, gradients),
                None => assert_eq!(norm, 0.0, "{name}"),
            }
        }
        actual
    }

    /// Trains the first stage on the stored samples under `traj.mask`, and compares
    /// `<prefix>traj.loss` and `<prefix>traj.pred`.
    #[track_caller]
    pub fn assert_trajectory<B: Baseline>(
        &self,
        prefix: &str,
        model: &Model<B>,
        weights: &Weights,
    ) {
        let stage = &model.stages[0];
        let mut batch = self.batch();
        let name = format!("{prefix}traj.loss");
        let all_masks = to_masks(self.values("traj.mask"));
        let epochs = self.tensors[&name].0[0];
        let steps = all_masks.len() / batch.size();
        let mut train_state = TrainState::new(weights.clone());
        let mut losses = Vec::new();
        for epoch in 0..epochs {
            for (index, masks) in all_masks.chunks(batch.size()).enumerate() {
                batch.epoch = epoch;
                batch.masks = masks.to_vec();
                let step = model.step(&train_state.weights(), 0, &batch, RngKey::new(0));
                let optimiser = stage.optimiser(&model.spec.layout, epoch, index, steps);
                let (next, metrics) = train_state
                    .update(&self.backend, optimiser, step, (stage.lr)(epoch))
                    .unwrap();
                losses.push(metrics.total_loss());
                train_state = next;
            }
        }
        assert_close(&name, &losses, self.values(&name), |_, _| 1e-3);
        self.assert_predictions(
            &format!("{prefix}traj.pred"),
            model,
            &train_state.ema_weights(),
            0,
            |_, _| 1e-3,
        );
    }
}
