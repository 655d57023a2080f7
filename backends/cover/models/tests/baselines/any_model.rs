//! A small generated corpus, and any of the twelve methods behind one interface.

use crate::support::{merge, settings};
use cover_models::Trained;
use cover_models::backbone;
use cover_models::baselines::{Batch, Model};
use cover_models::fusion::{Data, Fusion};
use cover_protocol::SavedRunConfig;
use cover_protocol::corpus::{self, Corpus, CorpusMetadata, LabelRange, Samples, Split, SplitName};
use cover_protocol::masks::RandomState;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::prediction_table::Predictions;
use half::f16;
use nn::Backend;
use nn::parameters::Weights;
use nn::training::{Callbacks, Interrupted};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

const FRAMES: usize = 10;
const DIMS: [usize; 3] = [13, 5, 7];
/// The splits' sizes. Training has nine full batches and a short one, and the test split has more
/// than one batch.
const SAMPLES: [usize; 3] = [76, 12, 35];
const BATCH: usize = 8;

/// Writes and opens a corpus in which each feature is a noisy multiple of the label. `test_label`
/// transforms the stored test labels.
pub fn corpus(path: &Path, test_label: fn(f32) -> f32) -> Corpus {
    let mut random = RandomState::new(1);
    let mut uniform = || 2.0 * random.next_f64() as f32 - 1.0;
    let loadings = DIMS.map(|width| Vec::from_iter((0..width).map(|_| uniform())));
    let mut splits = BTreeMap::new();
    let mut features = Vec::new();
    for (name, count) in SplitName::REQUIRED.into_iter().zip(SAMPLES) {
        let mut labels = Vec::from_iter((0..count).map(|_| 2.5 * uniform()));
        for (modality, loadings) in Modality::ALL.into_iter().zip(&loadings) {
            let frames = labels.iter().flat_map(|label| [label; FRAMES]);
            let values =
                frames.flat_map(|label| loadings.iter().map(move |loading| loading * label));
            let noisy = values.map(|value| f16::from_f32(value + 0.5 * uniform()));
            features.push((name, modality, Vec::from_iter(noisy)));
        }
        if name == SplitName::Test {
            labels = labels.into_iter().map(test_label).collect();
        }
        let ids = (0..count).map(|index| index.to_string()).collect();
        splits.insert(
            name,
            Samples {
                ids,
                labels,
                ..Samples::default()
            },
        );
    }
    let description = CorpusMetadata {
        name: "small".into(),
        label_range: LabelRange::symmetric(3.0),
        frames: FRAMES,
        dims: DIMS,
    };
    corpus::write(path, &description, &splits, |writer| {
        for (split, modality, values) in &features {
            writer.write(*split, *modality, 0, values)?;
        }
        Ok(())
    })
    .unwrap();
    Corpus::open(path).unwrap()
}

/// The model of any method.
pub enum AnyModel {
    Baseline(Box<Model>),
    Fusion(Box<Fusion>),
}

impl AnyModel {
    /// Builds a method from its preset, dropout included, overridden by `sizes`. Every stage has
    /// `epochs` epochs.
    pub fn new(method: &str, sizes: &Value, epochs: usize, hidden_features: &str) -> Self {
        let backend = Backend::cpu();
        let quick = json!({ "batch": BATCH, "lr": 3e-3 });
        if cover_protocol::baselines::find(method).is_none() {
            let set = ["dataset=demo".into(), format!("method={method}")];
            let mut settings = json!(
                SavedRunConfig::preset(&set, true)
                    .unwrap()
                    .training()
                    .unwrap()
            );
            for layer in [&quick, &json!({ "epochs": epochs }), sizes] {
                merge(&mut settings, layer);
            }
            let backbone =
                backbone::open(Path::new("../../../tests/golden/cover/backbones/qwen3")).unwrap();
            let settings = serde_json::from_value(settings).unwrap();
            return Self::Fusion(
                Fusion::new(&backend, backbone, &settings, FRAMES, DIMS)
                    .unwrap()
                    .into(),
            );
        }
        let mut settings = settings(method, &[sizes]);
        for (name, value) in settings.as_object_mut().unwrap() {
            *value = match name.rsplit('_').next().unwrap() {
                "epochs" => json!(epochs),
                "accumulate" => json!(2),
                end @ ("batch" | "lr") => quick[end].clone(),
                _ => continue,
            };
        }
        settings["hidden_features"] = json!(hidden_features);
        Self::Baseline(
            Model::new(&backend, &settings, FRAMES, DIMS, 3.0)
                .unwrap()
                .into(),
        )
    }

    /// Trains the model, or returns `None` if it is interrupted.
    pub fn train(
        &self,
        corpus: &Corpus,
        checkpoint: &Path,
        callbacks: &Callbacks,
    ) -> Option<Trained> {
        let unimodal = Some([(); 3].map(|()| corpus.train().labels().to_vec()));
        let data = Data {
            corpus,
            unimodal,
            conflicts: None,
        };
        let result = match self {
            Self::Baseline(model) => model.train(corpus, checkpoint, callbacks),
            Self::Fusion(model) => model.train(&data, checkpoint, callbacks),
        };
        match result {
            Err(error) if error.is::<Interrupted>() => None,
            result => Some(result.unwrap()),
        }
    }

    pub fn predict_split(&self, weights: &Weights, split: &Split) -> Predictions {
        let predictions = match self {
            Self::Baseline(model) => model.predict_split(weights, split, &Callbacks::NONE),
            Self::Fusion(model) => model.predict_split(weights, split, None, &Callbacks::NONE),
        };
        predictions.unwrap()
    }

    /// One batch's predictions on the [0,1] scale, with NaN in place of the features that `mask`
    /// lacks.
    pub fn predict_blind(
        &self,
        weights: &Weights,
        split: &Split,
        samples: &[usize],
        mask: ModalityMask,
    ) -> Vec<f32> {
        let pattern = mask.pattern_index().unwrap();
        let mut batch = Batch::from_split(split, FRAMES, samples, &vec![mask; samples.len()]);
        match self {
            Self::Baseline(model) => {
                // As in a table, all patterns are asked for together.
                batch.masks.fill(ModalityMask::TAV);
                let all = model
                    .predict(
                        weights,
                        model.stages.len() - 1,
                        &batch,
                        &ModalityMask::PATTERNS,
                    )
                    .unwrap();
                let own = all.chunks(samples.len()).nth(pattern).unwrap();
                own.iter()
                    .map(|&label| LabelRange::symmetric(3.0).to_unit(label))
                    .collect()
            }
            Self::Fusion(model) => {
                let features = [0, 1, 2].map(|m| {
                    let values = batch.features.iter().flat_map(|row| row[m].clone());
                    model
                        .backend
                        .matrix(values.collect(), [samples.len() * FRAMES, DIMS[m]])
                });
                model
                    .predict(weights, [features].into_iter(), None)
                    .unwrap()
                    .patterns[pattern]
                    .clone()
            }
        }
    }
}
