//! Inference with a trained network: predictions, steering, diagnoses and MR-Bench-H's clips.

use anyhow::{Result, bail};
use cover_protocol::annotations::Case;
use cover_protocol::corpus::{Corpus, Split};
use cover_protocol::diagnosis::Diagnosis;
use cover_protocol::modality::ModalityMask;
use cover_protocol::mrbench_h::{self, Clips, Item};
use cover_protocol::prediction_table::{PredictionTable, Predictions};
use cover_protocol::settings::{Steering, SteeringChoice};
use nn::Module;
use nn::parameters::{StateDict, Weights};
use nn::training::Callbacks;

use crate::Network;
use crate::fusion::Fusion;

/// A network with its trained weights and the corpus that it was trained on.
pub struct Predictor {
    network: Network,
    weights: Weights,
    pub corpus: Corpus,
}

impl Predictor {
    /// Fails if the tensors of `state_dict` do not fit the network.
    pub fn new(network: Network, state_dict: StateDict, corpus: Corpus) -> Result<Self> {
        let weights = match &network {
            Network::Fusion(model) => model.load_state_dict(state_dict)?,
            Network::Baseline(model) => model.load_state_dict(state_dict)?,
        };
        Ok(Self {
            network,
            weights,
            corpus,
        })
    }

    /// The fusion model, or an error if the network is a baseline.
    fn fusion(&self) -> Result<&Fusion> {
        match &self.network {
            Network::Fusion(model) => Ok(model),
            Network::Baseline(_) => {
                bail!("a baseline has no language model to steer or to diagnose")
            }
        }
    }

    /// Predicts every sample of a split under each pattern of modalities.
    pub fn predict(
        &self,
        split: &Split,
        steering: Option<Steering>,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        if let (Network::Baseline(model), None) = (&self.network, steering) {
            return model.predict_split(&self.weights, split, callbacks);
        }
        self.fusion()?
            .predict_split(&self.weights, split, steering, callbacks)
    }

    /// The steering strength and threshold: either the given ones, or calibrated on the corpus.
    pub fn steering(&self, choice: SteeringChoice, callbacks: &Callbacks) -> Result<Steering> {
        self.fusion()?
            .steering(&self.weights, &self.corpus, choice, callbacks)
    }

    /// The steered predictions for the corpus's validation and test splits.
    pub fn steered_table(
        &self,
        steering: Steering,
        callbacks: &Callbacks,
    ) -> Result<PredictionTable> {
        self.fusion()?
            .table(&self.weights, &self.corpus, Some(steering), callbacks)
    }

    /// Measures how much each layer relies on each modality on the test split, whose annotations are
    /// `cases`, with the modalities of `pattern` present.
    pub fn diagnose(
        &self,
        pattern: ModalityMask,
        cases: &[Case],
        callbacks: &Callbacks,
    ) -> Result<Diagnosis> {
        let corpus = &self.corpus;
        let probes = self
            .fusion()?
            .probe(&self.weights, corpus.test(), pattern, callbacks)?;
        Ok(Diagnosis::from_probes(
            pattern,
            &probes,
            cases,
            corpus.label_range(),
        ))
    }

    /// Predicts the MR-Bench-H items that come from this predictor's corpus.
    pub fn predict_clips(
        &self,
        items: Vec<Item>,
        steering: Option<Steering>,
        callbacks: &Callbacks,
    ) -> Result<Clips> {
        let predictions = match mrbench_h::gather(&items, &self.corpus)? {
            Some(split) => self.predict(&split, steering, callbacks)?,
            None => Predictions::default(),
        };
        Clips::new(items, &self.corpus, predictions)
    }
}
