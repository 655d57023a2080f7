//! The jobs of one run: prepare, hide, annotate, train and predict.

use std::collections::BTreeMap;

use serde::Serialize;
use sweeps::{
    Diagnostic, GraphBuilder, InputId, JobId, JobSpec, Name, Params, RunOutputs, ScoringSetup,
    Value,
};

use super::backbones::Backbone;
use super::data_folder::Dataset;
use super::parameters::{Readers, Stage, of_stage};
use super::{baselines, fault, number, presets, text};
use crate::corpus::known::JudgmentSource;
use crate::demo;
use crate::settings::{
    AnnotateSettings, CorpusSource, HideSettings, Method, PrepareSettings, input, role, stage,
    with_trainer_version,
};

/// Raise one whenever that stage's arithmetic changes. Trainings have [`Method::version`].
const PREPARE_VERSION: u32 = 1;
const ANNOTATE_VERSION: u32 = 1;
const HIDE_VERSION: u32 = 1;
const PREDICT_VERSION: u32 = 1;

/// The steered layers are the last quarter, rounded down.
const LAYERS_TO_STEER: usize = 4;

/// One run, with its files found.
pub(super) struct Run<'a> {
    pub params: &'a Params,
    pub dataset: &'a Dataset,
    pub backbone: &'a Backbone,
    /// MR-Bench-H's file.
    pub items: Option<InputId>,
}

/// The jobs that make a run's corpus.
#[derive(Clone, Copy)]
struct Data {
    complete: JobId,
    /// What a method may see of it: less under permanent missingness.
    visible: JobId,
    /// The case types, of the complete corpus.
    annotate: JobId,
}

impl Data {
    /// What the run is scored with.
    fn roles(self) -> BTreeMap<Name, JobId> {
        by_role([
            (stage::PREPARE, Some(self.visible)),
            (stage::ANNOTATE, Some(self.annotate)),
        ])
    }
}

impl Run<'_> {
    pub fn add(&self, graph: &mut GraphBuilder) -> Result<RunOutputs, Diagnostic> {
        self.check_sizes()?;
        let data = self.data(graph)?;
        let train = self.train(data.visible, self.judgments(data, graph)?)?;
        let train = graph.job(train);
        let mut jobs = data.roles();
        jobs.insert(stage::TRAIN.into(), train);
        jobs.extend(self.predictions(data, train, graph));
        Ok(RunOutputs {
            jobs,
            evaluation: of_stage(self.params, Stage::Evaluate),
        })
    }

    /// What a user's program with the parameters `given` needs, and is scored with.
    pub fn add_scoring(
        &self,
        given: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<ScoringSetup, Diagnostic> {
        let data = self.data(graph)?;
        let mut evaluation = of_stage(self.params, Stage::Evaluate);
        let (mut params, experts) = (given.clone(), of_stage(self.params, Stage::Annotate));
        params.retain(|key, _| !evaluation.contains_key(key) && !experts.contains_key(key));
        evaluation.insert("mode".into(), "accuracy".into());
        Ok(ScoringSetup {
            params,
            needs: by_role([(stage::PREPARE, Some(data.visible))]),
            reads: RunOutputs {
                jobs: data.roles(),
                evaluation,
            },
        })
    }

    /// Notes under the table the parameters that the run was given and that none of its jobs reads.
    fn note_unused(&self, graph: &mut GraphBuilder) {
        if self.params.contains_key("eval_batch") {
            graph.note("eval_batch has no effect: samples do not interact in evaluation.");
        }
        if Readers::Permanent.include(self.params) && self.params.contains_key("hidden_features") {
            graph.note("Under permanent missingness hidden_features is always never, so the baselines are not trained as published.");
        }
        let judged_by = match (self.dataset.judges, self.dataset.supplied) {
            (JudgmentSource::Human, _) => "human unimodal labels",
            (JudgmentSource::Experts, Some(_)) if !self.trains_own_experts() => {
                "supplied annotations"
            }
            (JudgmentSource::Experts, _) => return,
        };
        for key in ["expert_epochs", "expert_seeds"] {
            if presets::is_changed(self.params, key) {
                graph.note(&format!(
                    "{key} has no effect on runs that read {judged_by}."
                ));
            }
        }
    }

    /// Whether its unimodal labels come from experts that see only what it may see itself.
    fn trains_own_experts(&self) -> bool {
        Readers::Permanent.include(self.params)
            && self.unimodal_labels() == Some(JudgmentSource::Experts)
    }

    fn data(&self, graph: &mut GraphBuilder) -> Result<Data, Diagnostic> {
        self.note_unused(graph);
        let complete = graph.job(self.prepare()?);
        Ok(Data {
            complete,
            annotate: graph.job(self.annotate(complete, self.dataset.supplied)?),
            visible: match Readers::Permanent.include(self.params) {
                true => graph.job(self.hide(complete)?),
                false => complete,
            },
        })
    }

    /// The annotations that a training may read. Supplied ones have seen every modality.
    fn judgments(&self, data: Data, graph: &mut GraphBuilder) -> Result<JobId, Diagnostic> {
        match self.trains_own_experts() {
            true => Ok(graph.job(self.annotate(data.visible, None)?)),
            false => Ok(data.annotate),
        }
    }

    fn count(&self, key: &str) -> usize {
        number(self.params, key) as usize
    }

    /// The decoder's layers that are used, if that is known yet.
    fn layers(&self) -> Option<usize> {
        Some(self.count("backbone_layers"))
            .filter(|&layers| layers > 0)
            .or(self.backbone.layers)
    }

    fn check_sizes(&self) -> Result<(), Diagnostic> {
        if let Some(baseline) = baselines::of(self.params) {
            let samples = self.dataset.train_samples;
            return samples.map_or(Ok(()), |samples| {
                baseline.check_samples(self.params, samples)
            });
        }
        let (batch, wanted) = (self.count("batch"), self.count("backbone_layers"));
        if let Some(samples) = self
            .dataset
            .train_samples
            .filter(|&samples| samples < batch)
        {
            let message = format!(
                "`batch` is {batch}, but the training split has {samples} samples, so no step would be made"
            );
            return Err(Diagnostic::new(message).about(&["batch", "dataset"]));
        }
        if batch * self.count("frames") == 1 {
            let message = "batch norm needs more than one frame in a batch";
            return Err(Diagnostic::new(message).about(&["batch", "frames"]));
        }
        if let Some(layers) = self.backbone.layers.filter(|&layers| layers < wanted) {
            let message =
                format!("`backbone_layers` is {wanted}, but the backbone has {layers} layers");
            return Err(Diagnostic::new(message).about(&["backbone_layers"]));
        }
        match self.layers() {
            Some(layers) if layers < LAYERS_TO_STEER && text(self.params, "mode") == "steering" => {
                let message = format!(
                    "steering needs a backbone of {LAYERS_TO_STEER} layers or more, not {layers}"
                );
                Err(Diagnostic::new(message)
                    .hint("use a deeper one, or leave this row out with `--only`")
                    .about(&["backbone_layers", "backbone"]))
            }
            _ => Ok(()),
        }
    }

    fn samples(&self) -> f64 {
        self.dataset.train_samples.unwrap_or(5000) as f64
    }

    fn prepare(&self) -> Result<JobSpec, Diagnostic> {
        let given = |end: usize| {
            self.params["label_range"].items()[end]
                .as_f64()
                .unwrap_or_default()
        };
        let mut params = to_params(&PrepareSettings {
            dataset: self.dataset.name.into(),
            source: self.dataset.source,
            frames: self.count("frames"),
            label_range: (self.dataset.label_range)
                .map_or_else(|| [0, 1].map(given), |range| [range.lo, range.hi]),
        })?;
        if self.dataset.source == CorpusSource::Demo {
            params.insert("demo_version".into(), Value::Int(demo::VERSION.into()));
        }
        // A store may hold a corpus that was prepared from this file with the axes mistaken. This
        // key gives the job another id, and leaves those of all other files as they are.
        if self.dataset.transposed_text_bert {
            params.insert("transposed_text_bert".into(), Value::Bool(true));
        }
        Ok(JobSpec {
            stage: stage::PREPARE.into(),
            version: PREPARE_VERSION,
            params,
            inputs: by_role([(input::CORPUS, self.dataset.file)]),
            cost: 1e-3 * self.samples(),
            ..JobSpec::default()
        })
    }

    fn hide(&self, prepare: JobId) -> Result<JobSpec, Diagnostic> {
        let settings: HideSettings =
            sweeps::from_params(self.params).map_err(|error| fault(error.into()))?;
        Ok(JobSpec {
            stage: stage::HIDE.into(),
            version: HIDE_VERSION,
            params: to_params(&settings)?,
            needs: by_role([(stage::PREPARE, Some(prepare))]),
            cost: 1e-4 * self.samples(),
            ..JobSpec::default()
        })
    }

    fn annotate(&self, prepare: JobId, supplied: Option<InputId>) -> Result<JobSpec, Diagnostic> {
        let (expert_epochs, expert_seeds) =
            (self.count("expert_epochs"), self.count("expert_seeds"));
        let (settings, epochs) = match (self.dataset.judges, supplied) {
            (JudgmentSource::Human, _) => (AnnotateSettings::Human, 0),
            (JudgmentSource::Experts, Some(_)) => (
                AnnotateSettings::Supplied {
                    dataset: self.dataset.name.into(),
                },
                0,
            ),
            (JudgmentSource::Experts, None) => (
                AnnotateSettings::Experts {
                    expert_epochs,
                    expert_seeds: expert_seeds as u32,
                },
                expert_epochs * expert_seeds,
            ),
        };
        Ok(JobSpec {
            stage: stage::ANNOTATE.into(),
            version: match settings {
                AnnotateSettings::Experts { .. } => with_trainer_version(ANNOTATE_VERSION),
                AnnotateSettings::Human | AnnotateSettings::Supplied { .. } => ANNOTATE_VERSION,
            },
            params: to_params(&settings)?,
            needs: by_role([(stage::PREPARE, Some(prepare))]),
            inputs: by_role([(input::ANNOTATIONS, supplied)]),
            cost: 0.1 + 5e-5 * self.samples() * (epochs * self.count("frames")) as f64,
            ..JobSpec::default()
        })
    }

    /// Where the training's unimodal labels come from, if it reads any.
    fn unimodal_labels(&self) -> Option<JudgmentSource> {
        let reads = number(self.params, "lambda_uni") > 0.0
            || text(self.params, "gate_targets") == "unimodal";
        reads.then_some(self.dataset.judges)
    }

    fn training_params(&self) -> Params {
        let mut params = of_stage(self.params, Stage::Train);
        params.insert("backbone".into(), self.backbone.name.as_str().into());
        if self.layers() == self.backbone.layers {
            params.remove("backbone_layers");
        }
        // A store may hold trainings of such a backbone that left its `rope_scaling` out.
        if self.backbone.overrides_rope_parameters {
            params.insert("rope_scaling".into(), Value::Bool(true));
        }
        // Stating the default must not give a training another id.
        if text(&params, "valid_mode") == "robust" {
            params.remove("valid_mode");
        }
        if let Some(judges) = self.unimodal_labels() {
            let source = if judges == JudgmentSource::Human {
                "human"
            } else {
                "annotations"
            };
            params.insert("unimodal_labels".into(), source.into());
        }
        params
    }

    /// Roughly the seconds of one view's forward pass over the training split, on a GPU.
    fn pass_cost(&self) -> f64 {
        let tokens = self.samples() * (3 * self.count("frames") + 10) as f64;
        tokens * self.layers().unwrap_or(28) as f64 * self.backbone.layer_size * 2.0 / 5e13
    }

    fn backbone_input(&self) -> BTreeMap<Name, InputId> {
        by_role([(input::BACKBONE, self.backbone.files)])
    }

    fn train(&self, prepare: JobId, annotate: JobId) -> Result<JobSpec, Diagnostic> {
        if let Some(baseline) = baselines::of(self.params) {
            return Ok(JobSpec {
                needs: by_role([(stage::PREPARE, Some(prepare))]),
                ..baseline.training(self.params, self.samples())
            });
        }
        let method: Method = serde_json::from_value(text(self.params, "method").into())
            .map_err(|error| fault(error.into()))?;
        let reads_annotations = self.unimodal_labels() == Some(JudgmentSource::Experts)
            || number(self.params, "conflict_weight") != 1.0;
        // Forward, backward and validation, over the views that the method runs.
        let passes = match method {
            Method::LlmFusion => 3.0,
            Method::Cover => 5.0,
            Method::LearnedGate => 6.0,
        };
        Ok(JobSpec {
            stage: stage::TRAIN.into(),
            version: with_trainer_version(method.version()),
            params: self.training_params(),
            needs: by_role([
                (stage::PREPARE, Some(prepare)),
                (stage::ANNOTATE, reads_annotations.then_some(annotate)),
            ]),
            inputs: self.backbone_input(),
            cost: passes * self.count("epochs") as f64 * self.pass_cost(),
            gpu: true,
            ..JobSpec::default()
        })
    }

    /// The jobs that get from the trained model what its table lacks, by role.
    fn predictions(
        &self,
        data: Data,
        train: JobId,
        graph: &mut GraphBuilder,
    ) -> BTreeMap<Name, JobId> {
        let steered = Readers::Steering.include(self.params).then(|| {
            let mut job = self.predict("steered", data.visible, train);
            job.params.extend(of_stage(self.params, Stage::Predict));
            graph.job(job)
        });
        let diagnosis = self.params.get_key_value("diagnose").map(|(key, pattern)| {
            let mut job = self.predict(role::DIAGNOSIS, data.complete, train);
            job.params.insert(key.clone(), pattern.clone());
            job.needs.insert(stage::ANNOTATE.into(), data.annotate);
            graph.job(job)
        });
        let clips = self.items.map(|items| {
            let mut job = self.predict(role::CLIPS, data.complete, train);
            job.inputs.insert(input::ITEMS.into(), items);
            job.needs.extend(by_role([(stage::PREDICT, steered)]));
            graph.job(job)
        });
        by_role([
            (stage::PREDICT, steered),
            (role::DIAGNOSIS, diagnosis),
            (role::CLIPS, clips),
        ])
    }

    fn predict(&self, output: &str, prepare: JobId, train: JobId) -> JobSpec {
        let mut job = match baselines::of(self.params) {
            Some(baseline) => baseline.training(self.params, self.samples()),
            None => JobSpec {
                params: self.training_params(),
                ..JobSpec::default()
            },
        };
        job.params.insert("output".into(), output.into());
        JobSpec {
            stage: stage::PREDICT.into(),
            version: with_trainer_version(PREDICT_VERSION),
            needs: by_role([(stage::PREPARE, Some(prepare)), (stage::TRAIN, Some(train))]),
            inputs: self.backbone_input(),
            cost: 8.0 * self.pass_cost(),
            gpu: true,
            ..job
        }
    }
}

/// The roles that are filled.
fn by_role<T, const N: usize>(roles: [(&str, Option<T>); N]) -> BTreeMap<Name, T> {
    roles
        .into_iter()
        .filter_map(|(role, filled)| Some((role.into(), filled?)))
        .collect()
}

fn to_params(settings: &impl Serialize) -> Result<Params, Diagnostic> {
    serde_json::to_value(settings)
        .and_then(serde_json::from_value)
        .map_err(|error| fault(error.into()))
}
