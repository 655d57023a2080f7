//! The paper's implementation of [`sweeps::Workload`].

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use sweeps::{
    Diagnostic, Fingerprint, GraphBuilder, Input, InputId, Params, RunOutputs, ScoringSetup, Value,
    Workload,
};

use super::backbones::PinnedBackbone;
use super::data_folder::{DataFolder, PinnedDataset};
use super::filled;
use super::jobs::RunBuilder;
use crate::evaluate::{self, BEST_EPOCH, VALIDATION_SCORE};
use crate::parameters::choices::SteeringKind;
use crate::parameters::types::ParamType;
use crate::parameters::{self, BenchmarkFile, ReadBy, RunParams};
use crate::settings::{DEMO, Method, Mode, Precision};
use formats::hub::{Hub, ModelName};

/// Looks up the commit that earlier sweeps resolved a hub model's branch or tag to.
type CommitLookup = Box<dyn Fn(&ModelName) -> Option<String> + Send + Sync>;

/// Plans the runs of the paper's methods. Each input is pinned once for a plan, and then cached.
pub struct CoverPlanner {
    data: DataFolder,
    cpu: bool,
    hub: Hub,
    find_stored_commit: CommitLookup,
    /// The cached results of `find_stored_commit`, by backbone.
    stored_commits: HashMap<String, Option<String>>,
    datasets: HashMap<(String, usize), PinnedDataset>,
    backbones: HashMap<String, PinnedBackbone>,
    items: HashMap<BenchmarkFile, InputId>,
}

impl CoverPlanner {
    /// `cpu` is true if the user *chose* the devices `cpu`. It must not reflect whether a GPU was
    /// found, because job ids must not depend on the machine that plans.
    pub fn new(data: DataFolder, cpu: bool) -> Self {
        Self::with_hub(data, cpu, Hub::from_env())
    }

    /// Like [`Self::new`], with `hub` in place of the one that the environment configures.
    pub fn with_hub(data: DataFolder, cpu: bool, hub: Hub) -> Self {
        Self {
            data,
            cpu,
            hub,
            find_stored_commit: Box::new(|_| None),
            stored_commits: HashMap::new(),
            datasets: HashMap::new(),
            backbones: HashMap::new(),
            items: HashMap::new(),
        }
    }

    /// Pins each hub model at the commit that `find` returns. The hub's cache cannot be relied on
    /// for that: any Python program may move its branches, which would change every training's id.
    pub fn with_stored_commits(
        mut self,
        find: impl Fn(&ModelName) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.find_stored_commit = Box::new(find);
        self
    }

    /// Pins MR-Bench-H's file, if the run predicts its clips.
    fn pin_items(
        &mut self,
        run: RunParams,
        graph: &mut GraphBuilder,
    ) -> Result<Option<InputId>, Diagnostic> {
        let Some(file) = run.mrbench_h() else {
            return Ok(None);
        };
        if let Some(&input) = self.items.get(&file) {
            return Ok(Some(input));
        }
        let input = self.data.pin_items(&file, graph)?;
        self.items.insert(file, input);
        Ok(Some(input))
    }
}

impl Workload for CoverPlanner {
    fn check_key(&self, key: &str) -> Result<(), Diagnostic> {
        parameters::find(key).map(drop)
    }

    fn canonical(&self, key: &str, value: &Value, folder: &Path) -> Result<Value, Diagnostic> {
        parameters::find(key)?.param_type.parse(key, value, folder)
    }

    fn takes_list(&self, key: &str) -> bool {
        parameters::find(key)
            .is_ok_and(|parameter| parameter.param_type == ParamType::SymmetricRange)
    }

    fn check_metric(&self, name: &str) -> Result<(), Diagnostic> {
        let known = evaluate::metric_names();
        if known.iter().any(|metric| metric == name) {
            return Ok(());
        }
        Err(Diagnostic::new(format!("unknown metric `{name}`")).suggest(name, known))
    }

    fn check_selection(&self, metric: &str) -> Result<(), Diagnostic> {
        let message = match self.check_metric(metric) {
            _ if metric == VALIDATION_SCORE => return Ok(()),
            _ if metric == BEST_EPOCH => format!("`{metric}` does not say how good a run is"),
            Ok(()) => {
                format!("`{metric}` is measured on the test split, and a search must not see that")
            }
            Err(unknown) => unknown.message,
        };
        Err(Diagnostic::new(message).hint(format!("select on `{VALIDATION_SCORE}`")))
    }

    fn shares(&self, key: &str) -> bool {
        parameters::find(key).is_ok_and(|parameter| parameter.shared)
    }

    fn add_scoring(
        &mut self,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<ScoringSetup, Diagnostic> {
        let mut shared = params.clone();
        shared.retain(|key, _| self.shares(key));
        let run = RunParams(&shared);
        check_combination(run, self.cpu)?;
        let dataset = pin_dataset(&self.data, &mut self.datasets, run, graph)?;
        RunBuilder {
            params: run,
            dataset,
            backbone: &PinnedBackbone::demo(),
            items: None,
        }
        .add_scoring(params, graph)
    }

    fn fill_defaults(&self, _variant: usize, params: &mut Params) {
        parameters::fill_defaults(params, self.cpu);
    }

    fn keep_read(&self, _variant: usize, params: &mut Params) {
        parameters::retain_read(params);
    }

    fn who_reads(&self, key: &str) -> Option<String> {
        Some(format!(
            "it is read by {}",
            parameters::find(key).ok()?.describe_readers()
        ))
    }

    fn begin(&mut self) {
        self.datasets.clear();
        self.backbones.clear();
        self.items.clear();
    }

    fn add_run(
        &mut self,
        _variant: usize,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        let run = RunParams(params);
        check_combination(run, self.cpu)?;
        let items = self.pin_items(run, graph)?;
        let dataset = pin_dataset(&self.data, &mut self.datasets, run, graph)?;
        // A baseline has no backbone, and like the demo needs no files for one.
        let backbone = match self.backbones.entry(run.backbone().unwrap_or(DEMO).into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let commit = self
                    .stored_commits
                    .entry(new.key().clone())
                    .or_insert_with(|| {
                        let model =
                            ModelName::parse(new.key()).filter(|model| !model.is_pinned())?;
                        (self.find_stored_commit)(&model)
                    });
                let backbone = PinnedBackbone::pin(new.key(), commit.as_deref(), &self.hub, graph)
                    .map_err(|error| error.about(&["backbone"]))?;
                new.insert(backbone)
            }
        };
        RunBuilder {
            params: run,
            dataset,
            backbone,
            items,
        }
        .add_run(graph)
    }

    fn pin_download(&mut self, name: &str) -> Result<(), Diagnostic> {
        ModelName::parse(name).map_or(Ok(()), |model| {
            self.hub
                .pin(&model)
                .map(drop)
                .map_err(Diagnostic::from_error)
        })
    }

    fn fetch(&self, input: &Input, progress: &mut dyn FnMut(&str)) -> Result<(), Diagnostic> {
        match hub_model(input) {
            Some((model, commit)) => self
                .hub
                .fetch(&model, commit, progress)
                .map(drop)
                .map_err(Diagnostic::from_error),
            None => Ok(()),
        }
    }

    fn locate(&self, input: &Input) -> Vec<PathBuf> {
        match hub_model(input) {
            Some((model, commit)) => vec![self.hub.snapshot(&model, commit)],
            None => self.data.locate(&input.name),
        }
    }
}

/// The run's dataset, pinned once for each name and number of frames.
fn pin_dataset<'a>(
    data: &DataFolder,
    pinned: &'a mut HashMap<(String, usize), PinnedDataset>,
    run: RunParams,
    graph: &mut GraphBuilder,
) -> Result<&'a PinnedDataset, Diagnostic> {
    let name = run
        .dataset()
        .expect("a run without a `dataset` has been rejected");
    let frames = filled(run.frames());
    Ok(match pinned.entry((name.into(), frames)) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(data.pin(name, frames, graph)?),
    })
}

/// The model and the commit of an input that comes from the hub.
fn hub_model(input: &Input) -> Option<(ModelName, &str)> {
    match &input.content {
        Fingerprint::Revision(commit) => Some((ModelName::parse(&input.name)?, commit)),
        _ => None,
    }
}

/// Rejects parameters that are valid alone but not together. No file is read.
fn check_combination(run: RunParams, cpu: bool) -> Result<(), Diagnostic> {
    let reject =
        |keys, message: &str, hint: &str| Err(Diagnostic::new(message).hint(hint).about(keys));
    if run.dataset().is_none() {
        reject(
            &[],
            "no `dataset` is given",
            "name a corpus, such as `dataset = \"mosi\"`, or write a `[command]`",
        )
    } else if ReadBy::OwnPickle.includes(run) && run.label_range().is_none() {
        reject(
            &["dataset"],
            "a `dataset` that is a path needs a `label_range`",
            "give the ends of its scale, such as `label_range = [-3, 3]`",
        )
    } else if let Some(baseline) = run.baseline() {
        baseline.check_run(run)
    } else if cpu && run.precision() == Some(Precision::Bf16) {
        reject(
            &["precision"],
            "the CPU runs f32 only, and `precision` is bf16",
            "leave `precision` out, add `--set precision=f32`, or use a GPU",
        )
    } else if run.mode() == Some(Mode::Robust) && run.tau_test().is_none() {
        reject(
            &["mode"],
            "robust mode needs a threshold, and this run trains without one",
            "set `tau_test`",
        )
    } else if run.mode() == Some(Mode::Steering) && run.method() == Some(Method::LearnedGate) {
        reject(
            &["mode"],
            "`learned_gate` cannot be steered",
            "steer `llm_fusion` or `cover`",
        )
    } else if run.has_permanent_missingness() && run.steering() == Some(SteeringKind::Calibrated) {
        reject(
            &["steering"],
            "calibration needs complete validation samples, and permanent missingness has hidden them",
            "use `steering = \"fixed\"`",
        )
    } else if run.has_permanent_missingness()
        && run.conflict_weight().is_some_and(|weight| weight != 1.0)
    {
        reject(
            &["conflict_weight"],
            "conflict cases are found from all three modalities, which permanent missingness hides",
            "leave `conflict_weight` out, or this row with `--only`",
        )
    } else {
        Ok(())
    }
}
