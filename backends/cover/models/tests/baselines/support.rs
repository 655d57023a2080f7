//! Reading a baseline's reference vectors, and comparing with them.

use cover_models::baselines::{Baseline, Batch, Model, Parts};
use cover_protocol::corpus::SplitName;
use cover_protocol::pattern::Key;
use nn::Module;
use nn::draws::Draws;
use nn::kernels::Matrix;
use nn::parameters::{StateDict, Weights};
use nn::training::Learner;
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
            #[ignore = "needs a CUDA card, or tests/cuda/run"]
            fn $test() {
                super::$test(&cover_models::cuda_backend(cover_protocol::settings::Precision::F32).unwrap());
            }
        )*}
    };
}
pub(crate) use on_devices;

/// The error allowed to a reference value, given it and the largest magnitude in its tensor.
pub type Tolerance = fn(f32, f32) -> f32;

/// A training's parameters: MOSI's preset, then each of `layers`.
pub fn settings(method: &str, layers: &[&Value]) -> Value {
    let mut all = json!(
        cover_protocol::baselines::find(method)
            .unwrap()
            .preset("mosi")
    );
    let common = json!({ "method": method, "seed": 0, "hidden_features": "targets" });
    merge(&mut all, &common);
    for (key, _) in layers.iter().flat_map(|layer| layer.as_object().unwrap()) {
        assert!(all.get(key).is_some(), "{method} has no `{key}`");
    }
    layers.iter().for_each(|layer| merge(&mut all, layer));
    all
}

pub fn merge(all: &mut Value, layer: &Value) {
    let entries = layer.as_object().unwrap().clone();
    all.as_object_mut().unwrap().extend(entries);
}

#[track_caller]
pub fn assert_close(what: &str, found: &[f32], wanted: &[f32], tolerance: Tolerance) {
    assert_eq!(found.len(), wanted.len(), "{what}: lengths");
    assert!(!wanted.is_empty(), "{what}: nothing to compare");
    let largest = wanted
        .iter()
        .fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (found, &wanted)) in found.iter().zip(wanted).enumerate() {
        let allowed = tolerance(wanted.abs(), largest);
        assert!(
            (found - wanted).abs() <= allowed,
            "{what}[{index}] is {found}, not {wanted} ± {allowed}"
        );
    }
}

pub fn keys(mask: &[f32]) -> Vec<Key> {
    let key = |row: &[f32; 3]| Key::from_mask(row.map(|flag| flag != 0.0));
    mask.as_chunks().0.iter().map(key).collect()
}

/// One method's vectors.
pub struct Case {
    pub backend: Backend,
    pub weights: StateDict,
    pub tensors: StateDict,
}

impl Case {
    /// The folder is relative to the package, where cargo runs its tests.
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

    /// The method as its own type, with these [`settings`] and no dropout. Its weights are the
    /// stored tensors that it has.
    pub fn model<S: DeserializeOwned, B: Baseline>(
        &self,
        mut settings: Value,
        new: impl FnOnce(&mut Parts, S) -> B,
    ) -> (Model<B>, Weights) {
        for (key, value) in settings.as_object_mut().unwrap() {
            if key.contains("dropout") {
                *value = json!(0.0);
            }
        }
        let shapes = ["text", "audio", "vision"].map(|name| &self.tensors[name].0);
        let (frames, dims) = (shapes[0][1], shapes.map(|shape| shape[2]));
        let build = |parts: &mut Parts| Ok(Box::new(new(parts, S::deserialize(&settings)?)));
        let model = Model::with(&self.backend, &settings, frames, dims, 3.0, build).unwrap();
        let own = model.state_dict(&model.initial_weights()).unwrap();
        let mut stored = self.weights.clone();
        stored.retain(|name, _| own.contains_key(name));
        let weights = model.load_state_dict(stored).unwrap();
        (model, weights)
    }

    /// The stored samples under the stored mask, with their hidden features readable.
    pub fn batch(&self) -> Batch {
        let keys = keys(self.values("mask"));
        let of_row = |row: usize| {
            ["text", "audio", "vision"].map(|name| {
                let values = self.values(name);
                values
                    .chunks(values.len() / keys.len())
                    .nth(row)
                    .unwrap()
                    .to_vec()
            })
        };
        Batch {
            frames: self.tensors["text"].0[1],
            features: (0..keys.len()).map(of_row).collect(),
            labels: self.values("label").to_vec(),
            splits: vec![SplitName::Train; keys.len()],
            samples: (0..keys.len()).collect(),
            epoch: 0,
            keys,
        }
    }

    /// The stored samples with all their modalities.
    pub fn complete(&self) -> Batch {
        let mut batch = self.batch();
        batch.keys.fill(Key::TAV);
        batch
    }

    /// [`Self::batch`] with NaN for the hidden features.
    pub fn blind(&self) -> Batch {
        let mut batch = self.batch();
        for (features, key) in batch.features.iter_mut().zip(&batch.keys) {
            for (values, _) in features.iter_mut().zip(key.mask()).filter(|(_, has)| !has) {
                values.fill(f32::NAN);
            }
        }
        batch
    }

    #[track_caller]
    pub fn assert(&self, name: &str, found: Matrix, tolerance: Tolerance) {
        assert_close(
            name,
            &self.backend.read(found).unwrap(),
            self.values(name),
            tolerance,
        );
    }

    /// Predicts all seven patterns at once, and compares each row's under the stored mask.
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
            .predict(weights, stage, &self.complete(), &Key::PATTERNS)
            .unwrap();
        let keys = keys(self.values("mask"));
        let own = |(row, key): (usize, &Key)| all[key.pattern_index().unwrap() * keys.len() + row];
        let found: Vec<_> = keys.iter().enumerate().map(own).collect();
        assert_close(name, &found, self.values(name), tolerance);
    }

    /// The stored tensors whose names begin with `prefix`, by the rest of their names.
    fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a [f32])> {
        (self.tensors.iter())
            .filter_map(move |(name, (_, values))| Some((name.strip_prefix(prefix)?, &values[..])))
    }

    /// Makes a step, and compares every stored `<prefix>loss.*` by the first tolerance and every
    /// `<prefix>grad.*` and `<prefix>gradnorm.*` by the second. A tensor without a stored norm must
    /// get no gradient. Returns the gradient.
    #[track_caller]
    pub fn assert_step<B: Baseline>(
        &self,
        prefix: &str,
        (model, weights): (&Model<B>, &Weights),
        stage: usize,
        batch: &Batch,
        [losses, gradients]: [Tolerance; 2],
    ) -> StateDict {
        let step = model.step(weights, stage, batch, Draws::new(0));
        assert!(self.tensors.contains_key(&format!("{prefix}loss.total")));
        for (name, _) in self.under(&format!("{prefix}loss.")) {
            let part = step.parts.iter().find(|(part, _)| *part == name);
            let (_, found) = part.unwrap_or_else(|| panic!("no loss `{name}`"));
            self.assert(&format!("{prefix}loss.{name}"), found.clone(), losses);
        }
        let found = model
            .parts
            .layout
            .unpack(&self.backend.read(step.gradient).unwrap());
        for (name, wanted) in self.under(&format!("{prefix}grad.")) {
            assert_close(
                &format!("{prefix}grad.{name}"),
                &found[name].1,
                wanted,
                gradients,
            );
        }
        for (name, wanted) in self.under(&format!("{prefix}gradnorm.")) {
            assert!(
                found.contains_key(name) || wanted == [0.0],
                "no tensor `{name}`"
            );
        }
        for (name, (_, values)) in &found {
            let name = format!("{prefix}gradnorm.{name}");
            let norm = values
                .iter()
                .map(|&value| f64::from(value).powi(2))
                .sum::<f64>()
                .sqrt();
            match self.tensors.get(&name) {
                Some((_, wanted)) => assert_close(&name, &[norm as f32], wanted, gradients),
                None => assert_eq!(norm, 0.0, "{name}"),
            }
        }
        found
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
        let (stage, mut batch) = (&model.stages[0], self.batch());
        let (name, masks) = (format!("{prefix}traj.loss"), keys(self.values("traj.mask")));
        let (epochs, steps) = (self.tensors[&name].0[0], masks.len() / batch.size());
        let (mut learner, mut losses) = (Learner::new(weights.clone()), Vec::new());
        for epoch in 0..epochs {
            for (index, keys) in masks.chunks(batch.size()).enumerate() {
                (batch.epoch, batch.keys) = (epoch, keys.to_vec());
                let step = model.step(&learner.live(), 0, &batch, Draws::new(0));
                let optimiser = stage.optimiser(&model.parts.layout, epoch, index, steps);
                let (next, measured) = learner
                    .update(&self.backend, optimiser, step, (stage.lr)(epoch))
                    .unwrap();
                losses.push(measured.parts.last().unwrap().1);
                learner = next;
            }
        }
        assert_close(&name, &losses, self.values(&name), |_, _| 1e-3);
        self.assert_predictions(
            &format!("{prefix}traj.pred"),
            model,
            &learner.averaged(),
            0,
            |_, _| 1e-3,
        );
    }
}
