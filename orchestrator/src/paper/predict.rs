//! What a trained model is asked besides its table: steering, a diagnosis and MR-Bench-H's clips.

use std::path::Path;

use anyhow::{Result, bail};
use cover_models::baselines;
use cover_models::fusion::Fusion;
use cover_protocol::annotations::{self, Case};
use cover_protocol::corpus::{Corpus, Split};
use cover_protocol::diagnosis::Diagnosis;
use cover_protocol::mrbench_h::{self, Clips, Item};
use cover_protocol::pattern::Key;
use cover_protocol::settings::{Predict, Steer, Steering, input, stage};
use cover_protocol::table::{PredictionTable, Predictions};
use nn::parameters::{StateDict, Weights};
use nn::training::Callbacks;
use nn::{Module, tensor_file};
use sweeps::{Params, from_params};

use super::stages::{self, BEST, PREDICTIONS};
use crate::worker::{Device, StageContext};

/// The network of any method.
pub enum Model {
    Fusion(Box<Fusion>),
    Baseline(Box<baselines::Model>),
}

impl Model {
    /// The model of a training's parameters. `backbone` gives its backbone's folder, if it needs one.
    pub fn new<P: AsRef<Path>>(
        device: Device,
        params: &Params,
        corpus: &Corpus,
        backbone: impl FnOnce() -> Result<P> + Send,
    ) -> Result<Self> {
        Ok(match stages::is_baseline(params) {
            true => Self::Baseline(stages::baseline(device, params, corpus)?.into()),
            false => {
                Self::Fusion(stages::model(device, &from_params(params)?, corpus, backbone)?.into())
            }
        })
    }

    /// Gives it a checkpoint's tensors.
    pub fn with(self, named: StateDict, corpus: Corpus) -> Result<Trained> {
        Ok(Trained {
            weights: match &self {
                Self::Fusion(model) => model.load_state_dict(named),
                Self::Baseline(model) => model.load_state_dict(named),
            }?,
            model: self,
            corpus,
        })
    }
}

/// A model with its weights and its corpus.
pub struct Trained {
    model: Model,
    weights: Weights,
    pub corpus: Corpus,
}

impl Trained {
    fn fusion(&self) -> Result<&Fusion> {
        match &self.model {
            Model::Fusion(model) => Ok(model),
            Model::Baseline(_) => bail!("a baseline has no language model to steer or to diagnose"),
        }
    }

    pub fn predict(
        &self,
        split: &Split,
        steering: Option<Steering>,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        match (&self.model, steering) {
            (Model::Baseline(model), None) => model.predict_split(&self.weights, split, callbacks),
            _ => self
                .fusion()?
                .predict_split(&self.weights, split, steering, callbacks),
        }
    }

    pub fn steering(&self, steer: Steer, callbacks: &Callbacks) -> Result<Steering> {
        self.fusion()?
            .steering(&self.weights, &self.corpus, steer, callbacks)
    }

    /// `cases` are those of the test split.
    pub fn diagnose(
        &self,
        pattern: Key,
        cases: &[Case],
        callbacks: &Callbacks,
    ) -> Result<Diagnosis> {
        let probes = self
            .fusion()?
            .probe(&self.weights, self.corpus.test(), pattern, callbacks)?;
        Ok(Diagnosis::of(
            pattern,
            &probes,
            cases,
            self.corpus.label_range(),
        ))
    }

    /// Predicts those of the items that come from its corpus.
    pub fn clips(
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

/// The stage `predict`.
pub fn run(job: &StageContext, callbacks: &Callbacks) -> Result<()> {
    let (training, corpus) = (job.dependency(stage::TRAIN)?, stages::corpus(job)?);
    let model = Model::new(job.device, &training.params, &corpus, || {
        job.input(input::BACKBONE)
    })?;
    let trained = model.with(tensor_file::read(&training.folder.join(BEST))?.0, corpus)?;
    let corpus = &trained.corpus;
    match from_params(&job.job.params)? {
        Predict::Steered(steer) => {
            let steering = trained.steering(steer, callbacks)?;
            eprintln!(
                "steering with α = {} and τ_d = {}",
                steering.alpha, steering.tau_d
            );
            let table =
                trained
                    .fusion()?
                    .table(&trained.weights, corpus, Some(steering), callbacks)?;
            table.save(&job.out.join(PREDICTIONS))
        }
        Predict::Diagnosis { diagnose } => {
            let cases = annotations::cases(
                &job.dependency(stage::ANNOTATE)?.folder,
                corpus,
                corpus.test(),
            )?;
            let diagnosis = trained.diagnose(diagnose.parse()?, &cases, callbacks)?;
            diagnosis.save(&job.out)
        }
        Predict::Clips => {
            let steering = match job.needs.get(stage::PREDICT) {
                Some(steered) => PredictionTable::load(&steered.folder.join(PREDICTIONS))?.steering,
                None => None,
            };
            let clips = trained.clips(
                Item::read_all(job.input(input::ITEMS)?)?,
                steering,
                callbacks,
            )?;
            clips.save(&job.out)
        }
    }
}
