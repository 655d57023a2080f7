//! The jobs of one run: prepare, hide, annotate, train and predict.

use std::collections::BTreeMap;

use serde::Serialize;
use sweeps::{
    Diagnostic, GraphBuilder, InputId, JobId, JobSpec, Name, Params, RunOutputs, ScoringSetup,
    Value,
};

use super::backbones::PinnedBackbone;
use super::data_folder::PinnedDataset;
use super::filled;
use crate::corpus::known::JudgmentSource;
use crate::demo;
use crate::parameters::{RunParams, Stage};
use crate::settings::{
    AnnotateSettings, CorpusSource, GateTargets, HideSettings, Method, Mode, PrepareSettings,
    ValidMode, input, role, stage, with_trainer_version,
};

// The versions in job ids. Raise one whenever that stage's arithmetic changes. Trainings use
// `Method::version`.
const PREPARE_VERSION: u32 = 1;
const ANNOTATE_VERSION: u32 = 1;
const HIDE_VERSION: u32 = 1;
const PREDICT_VERSION: u32 = 1;

/// Steering changes the last quarter of the layers, rounded down, so it needs at least four.
const MIN_LAYERS_TO_STEER: usize = 4;
/// For cost estimates, the size of a training split whose file is missing.
const ASSUMED_SAMPLES: usize = 5000;
/// For cost estimates, the depth of a backbone that is not downloaded yet.
const ASSUMED_LAYERS: usize = 28;

/// Builds the jobs of one run, whose input files have been pinned.
pub(super) struct RunBuilder<'a> {
    pub params: RunParams<'a>,
    pub dataset: &'a PinnedDataset,
    pub backbone: &'a PinnedBackbone,
    /// MR-Bench-H's file, if the run predicts its clips.
    pub items: Option<InputId>,
}

/// The jobs that make a run's corpus and its annotations.
#[derive(Clone, Copy)]
struct CorpusJobs {
    /// The `prepare` job, whose corpus has every modality.
    complete: JobId,
    /// The corpus that the method may read: the `hide` job under permanent missingness, and
    /// otherwise `complete`.
    visible: JobId,
    /// The job that annotates the complete corpus.
    annotate: JobId,
}

impl CorpusJobs {
    /// The jobs that scoring reads, by role.
    fn roles(self) -> BTreeMap<Name, JobId> {
        by_role([
            (stage::PREPARE, Some(self.visible)),
            (stage::ANNOTATE, Some(self.annotate)),
        ])
    }
}

impl RunBuilder<'_> {
    /// Adds the jobs of a run of a built-in method.
    pub fn add_run(&self, graph: &mut GraphBuilder) -> Result<RunOutputs, Diagnostic> {
        self.check_sizes()?;
        let corpus = self.add_corpus_jobs(graph)?;
        // Supplied annotations have seen the hidden modalities, so they cannot be used instead.
        let annotate = if self.trains_own_experts() {
            graph.job(self.annotate_job(corpus.visible, None)?)
        } else {
            corpus.annotate
        };
        let train = graph.job(self.train_job(corpus.visible, annotate));
        let mut jobs = corpus.roles();
        jobs.insert(stage::TRAIN.into(), train);
        jobs.extend(self.add_predict_jobs(corpus, train, graph));
        Ok(RunOutputs {
            jobs,
            evaluation: self.params.of_stage(Stage::Evaluate),
        })
    }

    /// Adds the jobs that a user's scored program needs. `given` are all of the program's parameters.
    pub fn add_scoring(
        &self,
        given: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<ScoringSetup, Diagnostic> {
        let corpus = self.add_corpus_jobs(graph)?;
        let mut evaluation = self.params.of_stage(Stage::Evaluate);
        let experts = self.params.of_stage(Stage::Annotate);
        let mut params = given.clone();
        params.retain(|key, _| !evaluation.contains_key(key) && !experts.contains_key(key));
        evaluation.insert("mode".into(), Mode::Accuracy.name().into());
        Ok(ScoringSetup {
            params,
            needs: by_role([(stage::PREPARE, Some(corpus.visible))]),
            outputs: RunOutputs {
                jobs: corpus.roles(),
                evaluation,
            },
        })
    }

    /// Adds a note below the table for each of the run's parameters that has no effect.
    fn note_unused(&self, graph: &mut GraphBuilder) {
        if self.params.eval_batch().is_some() {
            graph.note("eval_batch has no effect: samples do not interact in evaluation.");
        }
        if self.params.has_permanent_missingness() && self.params.hidden_features().is_some() {
            graph.note("Under permanent missingness hidden_features is always never, so the baselines are not trained as published.");
        }
        let judged_by = match (self.dataset.judges, self.dataset.supplied) {
            (JudgmentSource::Human, _) => "human unimodal labels",
            (JudgmentSource::Experts, Some(_)) if !self.trains_own_experts() => {
                "supplied annotations"
            }
            (JudgmentSource::Experts, _) => return,
        };
        for key in self.params.non_default(Stage::Annotate) {
            graph.note(&format!(
                "{key} has no effect on runs that read {judged_by}."
            ));
        }
    }

    /// Whether the run's unimodal labels come from experts that are trained on the masked corpus.
    fn trains_own_experts(&self) -> bool {
        self.params.has_permanent_missingness()
            && self.unimodal_labels() == Some(JudgmentSource::Experts)
    }

    /// Adds the jobs that precede training: prepare, annotate and, for permanent missingness, hide.
    fn add_corpus_jobs(&self, graph: &mut GraphBuilder) -> Result<CorpusJobs, Diagnostic> {
        self.note_unused(graph);
        let complete = graph.job(self.prepare_job()?);
        let annotate = graph.job(self.annotate_job(complete, self.dataset.supplied)?);
        let visible = if self.params.has_permanent_missingness() {
            graph.job(self.hide_job(complete)?)
        } else {
            complete
        };
        Ok(CorpusJobs {
            complete,
            visible,
            annotate,
        })
    }

    /// The number of decoder layers that the run uses, if that is known yet.
    fn layers(&self) -> Option<usize> {
        self.params.backbone_layers().or(self.backbone.layers)
    }

    fn frames(&self) -> usize {
        filled(self.params.frames())
    }

    /// The number of training samples, for cost estimates.
    fn samples(&self) -> f64 {
        self.dataset.train_samples.unwrap_or(ASSUMED_SAMPLES) as f64
    }

    /// Rejects a batch size or a depth that does not fit the corpus or the backbone.
    fn check_sizes(&self) -> Result<(), Diagnostic> {
        if let Some(baseline) = self.params.baseline() {
            return match self.dataset.train_samples {
                Some(samples) => baseline.check_samples(self.params, samples),
                None => Ok(()),
            };
        }
        let batch = filled(self.params.batch());
        if let Some(samples) = self.dataset.train_samples
            && samples < batch
        {
            let message = format!(
                "`batch` is {batch}, but the training split has {samples} samples, so no step would be made"
            );
            return Err(Diagnostic::new(message).about(&["batch", "dataset"]));
        }
        if batch * self.frames() == 1 {
            let message = "batch norm needs more than one frame in a batch";
            return Err(Diagnostic::new(message).about(&["batch", "frames"]));
        }
        if let Some(wanted) = self.params.backbone_layers()
            && let Some(layers) = self.backbone.layers
            && layers < wanted
        {
            let message =
                format!("`backbone_layers` is {wanted}, but the backbone has {layers} layers");
            return Err(Diagnostic::new(message).about(&["backbone_layers"]));
        }
        if let Some(layers) = self.layers()
            && layers < MIN_LAYERS_TO_STEER
            && self.params.mode() == Some(Mode::Steering)
        {
            let message = format!(
                "steering needs a backbone of {MIN_LAYERS_TO_STEER} layers or more, not {layers}"
            );
            return Err(Diagnostic::new(message)
                .hint("use a deeper one, or leave this row out with `--only`")
                .about(&["backbone_layers", "backbone"]));
        }
        Ok(())
    }

    /// The job that converts the dataset into a prepared corpus.
    fn prepare_job(&self) -> Result<JobSpec, Diagnostic> {
        let range = (self.dataset.label_range.or(self.params.label_range()))
            .expect("a pickle without a `label_range` has been rejected");
        let mut params = to_params(&PrepareSettings {
            dataset: self.dataset.name.into(),
            source: self.dataset.source,
            frames: self.frames(),
            label_range: [range.lo, range.hi],
        })?;
        if self.dataset.source == CorpusSource::Demo {
            params.insert("demo_version".into(), Value::Int(demo::VERSION.into()));
        }
        // An older release prepared such a file with its axes mistaken. This key changes the job's
        // id, so that the old result is not reused, and leaves the ids for other files unchanged.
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

    /// The job that permanently hides modalities of the prepared corpus's samples.
    fn hide_job(&self, prepare: JobId) -> Result<JobSpec, Diagnostic> {
        let settings = HideSettings {
            missing: filled(self.params.missing()),
            mask_seed: filled(self.params.mask_seed()),
        };
        Ok(JobSpec {
            stage: stage::HIDE.into(),
            version: HIDE_VERSION,
            params: to_params(&settings)?,
            needs: by_role([(stage::PREPARE, Some(prepare))]),
            cost: 1e-4 * self.samples(),
            ..JobSpec::default()
        })
    }

    /// The job that annotates the corpus, from human labels, a supplied file or trained experts.
    fn annotate_job(
        &self,
        prepare: JobId,
        supplied: Option<InputId>,
    ) -> Result<JobSpec, Diagnostic> {
        let settings = match (self.dataset.judges, supplied) {
            (JudgmentSource::Human, _) => AnnotateSettings::Human,
            (JudgmentSource::Experts, Some(_)) => AnnotateSettings::Supplied {
                dataset: self.dataset.name.into(),
            },
            (JudgmentSource::Experts, None) => AnnotateSettings::Experts {
                expert_epochs: filled(self.params.expert_epochs()),
                expert_seeds: filled(self.params.expert_seeds()),
            },
        };
        let (version, epochs) = match settings {
            AnnotateSettings::Experts {
                expert_epochs,
                expert_seeds,
            } => (
                with_trainer_version(ANNOTATE_VERSION),
                expert_epochs * expert_seeds as usize,
            ),
            AnnotateSettings::Human | AnnotateSettings::Supplied { .. } => (ANNOTATE_VERSION, 0),
        };
        Ok(JobSpec {
            stage: stage::ANNOTATE.into(),
            version,
            params: to_params(&settings)?,
            needs: by_role([(stage::PREPARE, Some(prepare))]),
            inputs: by_role([(input::ANNOTATIONS, supplied)]),
            cost: 0.1 + 5e-5 * self.samples() * (epochs * self.frames()) as f64,
            ..JobSpec::default()
        })
    }

    /// Where the training's unimodal labels come from, if it reads any.
    fn unimodal_labels(&self) -> Option<JudgmentSource> {
        let reads_labels = self.params.lambda_uni().is_some_and(|weight| weight > 0.0)
            || self.params.gate_targets() == Some(GateTargets::Unimodal);
        reads_labels.then_some(self.dataset.judges)
    }

    /// The parameters of a language-model method's `train` job, which determine its id.
    fn training_params(&self) -> Params {
        let mut params = self.params.of_stage(Stage::Train);
        params.insert("backbone".into(), self.backbone.name.as_str().into());
        // Stating a value that is implied anyway must not change the id.
        if self.layers() == self.backbone.layers {
            params.remove("backbone_layers");
        }
        if self.params.valid_mode() == Some(ValidMode::default()) {
            params.remove("valid_mode");
        }
        // An older release ignored such a backbone's `rope_scaling`. This key changes the job's id,
        // so that the old result is not reused.
        if self.backbone.overrides_rope_parameters {
            params.insert("rope_scaling".into(), Value::Bool(true));
        }
        if let Some(judges) = self.unimodal_labels() {
            let source = match judges {
                JudgmentSource::Human => "human",
                JudgmentSource::Experts => "annotations",
            };
            params.insert("unimodal_labels".into(), source.into());
        }
        params
    }

    /// The estimated seconds of one view's forward pass over the training split, on a GPU.
    fn forward_seconds(&self) -> f64 {
        let tokens = self.samples() * (3 * self.frames() + 10) as f64;
        let layers = self.layers().unwrap_or(ASSUMED_LAYERS);
        tokens * layers as f64 * self.backbone.weights_per_layer * 2.0 / 5e13
    }

    fn backbone_input(&self) -> BTreeMap<Name, InputId> {
        by_role([(input::BACKBONE, self.backbone.files)])
    }

    /// The job that trains the run's model. It needs `annotate` only if it reads annotations.
    fn train_job(&self, prepare: JobId, annotate: JobId) -> JobSpec {
        if let Some(baseline) = self.params.baseline() {
            return JobSpec {
                needs: by_role([(stage::PREPARE, Some(prepare))]),
                ..baseline.train_job(self.params, self.samples())
            };
        }
        let method = filled(self.params.method());
        let reads_annotations = self.unimodal_labels() == Some(JudgmentSource::Experts)
            || filled(self.params.conflict_weight()) != 1.0;
        // An epoch's cost in forward passes: training and validation, over the method's views.
        let passes = match method {
            Method::LlmFusion => 3.0,
            Method::Cover => 5.0,
            Method::LearnedGate => 6.0,
        };
        JobSpec {
            stage: stage::TRAIN.into(),
            version: with_trainer_version(method.version()),
            params: self.training_params(),
            needs: by_role([
                (stage::PREPARE, Some(prepare)),
                (stage::ANNOTATE, reads_annotations.then_some(annotate)),
            ]),
            inputs: self.backbone_input(),
            cost: passes * filled(self.params.epochs()) as f64 * self.forward_seconds(),
            gpu: true,
            ..JobSpec::default()
        }
    }

    /// Adds the jobs for steering, the diagnosis and MR-Bench-H, and returns them by role.
    fn add_predict_jobs(
        &self,
        corpus: CorpusJobs,
        train: JobId,
        graph: &mut GraphBuilder,
    ) -> BTreeMap<Name, JobId> {
        let mut jobs = BTreeMap::new();
        if self.params.mode() == Some(Mode::Steering) {
            let mut job = self.predict_job("steered", corpus.visible, train);
            job.params.extend(self.params.of_stage(Stage::Predict));
            jobs.insert(stage::PREDICT.into(), graph.job(job));
        }
        if let Some(pattern) = self.params.diagnose() {
            let mut job = self.predict_job(role::DIAGNOSIS, corpus.complete, train);
            job.params.insert("diagnose".into(), pattern.into());
            job.needs.insert(stage::ANNOTATE.into(), corpus.annotate);
            jobs.insert(role::DIAGNOSIS.into(), graph.job(job));
        }
        if let Some(items) = self.items {
            let mut job = self.predict_job(role::CLIPS, corpus.complete, train);
            job.inputs.insert(input::ITEMS.into(), items);
            if let Some(&steered) = jobs.get(stage::PREDICT) {
                job.needs.insert(stage::PREDICT.into(), steered);
            }
            jobs.insert(role::CLIPS.into(), graph.job(job));
        }
        jobs
    }

    /// A `predict` job. It has the training's parameters, from which it rebuilds the model.
    fn predict_job(&self, output: &str, prepare: JobId, train: JobId) -> JobSpec {
        let mut job = match self.params.baseline() {
            Some(baseline) => baseline.train_job(self.params, self.samples()),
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
            cost: 8.0 * self.forward_seconds(),
            gpu: true,
            ..job
        }
    }
}

/// Builds a map by role, leaving out the roles whose value is `None`.
fn by_role<T, const N: usize>(roles: [(&str, Option<T>); N]) -> BTreeMap<Name, T> {
    roles
        .into_iter()
        .filter_map(|(role, value)| Some((role.into(), value?)))
        .collect()
}

/// The inverse of [`sweeps::from_params`].
fn to_params(settings: &impl Serialize) -> Result<Params, Diagnostic> {
    serde_json::to_value(settings)
        .and_then(serde_json::from_value)
        .map_err(Diagnostic::from_error)
}
