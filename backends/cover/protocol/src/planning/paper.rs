//! What `sweeps` asks of the paper.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use sweeps::{
    Diagnostic, Fingerprint, GraphBuilder, Input, InputId, Params, RunOutputs, ScoringSetup, Value,
    Workload,
};

use super::backbones::Backbone;
use super::data_folder::{DataFolder, Dataset};
use super::jobs::Run;
use super::{baselines, fault, number, parameters, presets, text};
use crate::evaluate::{self, BEST_EPOCH, VALIDATION_SCORE};
use formats::hub::{Hub, ModelName};

/// Gives the commit at which earlier sweeps took a hub model's branch or tag, if any did.
type CommitLookup = Box<dyn Fn(&ModelName) -> Option<String> + Send + Sync>;

/// The paper's workload.
pub struct CoverPlanner {
    data: DataFolder,
    cpu: bool,
    hub: Hub,
    find_stored_commit: CommitLookup,
    /// What `find_stored_commit` has answered, by backbone.
    stored_commits: HashMap<String, Option<String>>,
    datasets: HashMap<(String, usize), Dataset>,
    backbones: HashMap<String, Backbone>,
    items: HashMap<String, InputId>,
}

impl CoverPlanner {
    /// `cpu` says whether the devices were *given* as `cpu`, never whether a GPU was found: an id
    /// must not depend on the machine that plans.
    pub fn new(data: DataFolder, cpu: bool) -> Self {
        Self::with_hub(data, cpu, Hub::from_env())
    }

    /// As [`Self::new`], with another hub than the environment's.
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

    /// Keeps each hub model at the commit that `find` gives. The cache cannot do that: any Python
    /// program moves its branches, which would give every finished training another id.
    pub fn with_stored_commits(
        mut self,
        find: impl Fn(&ModelName) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.find_stored_commit = Box::new(find);
        self
    }

    /// MR-Bench-H's file, if the run predicts its clips.
    fn pin_items(
        &mut self,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<Option<InputId>, Diagnostic> {
        if !params.contains_key("mrbench_h") {
            return Ok(None);
        }
        Ok(Some(
            match self.items.entry(text(params, "mrbench_h").into()) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    let input = self.data.pin_items(new.key(), graph)?;
                    *new.insert(input)
                }
            },
        ))
    }
}

impl Workload for CoverPlanner {
    fn check_key(&self, key: &str) -> Result<(), Diagnostic> {
        parameters::find(key).map(drop)
    }

    fn canonical(&self, key: &str, value: &Value, folder: &Path) -> Result<Value, Diagnostic> {
        parameters::find(key)?.kind.read(key, value, folder)
    }

    fn takes_list(&self, key: &str) -> bool {
        key == "label_range"
    }

    fn check_metric(&self, name: &str) -> Result<(), Diagnostic> {
        let known = evaluate::metric_names();
        match known.iter().any(|metric| metric == name) {
            true => Ok(()),
            false => Err(Diagnostic::new(format!("unknown metric `{name}`")).suggest(name, known)),
        }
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
        parameters::find(key).is_ok_and(|parameter| parameter.is_shared())
    }

    fn add_scoring(
        &mut self,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<ScoringSetup, Diagnostic> {
        let mut shared = params.clone();
        shared.retain(|key, _| self.shares(key));
        check_choices(&shared, self.cpu)?;
        let dataset = pin_dataset(&self.data, &mut self.datasets, &shared, graph)?;
        Run {
            params: &shared,
            dataset,
            backbone: &Backbone::pin("", None, &self.hub, graph)?,
            items: None,
        }
        .add_scoring(params, graph)
    }

    fn fill_defaults(&self, params: &mut Params) {
        presets::fill(params, self.cpu);
    }

    fn keep_read(&self, params: &mut Params) {
        parameters::keep_read(params);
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
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        check_choices(params, self.cpu)?;
        let items = self.pin_items(params, graph)?;
        let dataset = pin_dataset(&self.data, &mut self.datasets, params, graph)?;
        let backbone = match self.backbones.entry(text(params, "backbone").into()) {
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
                let backbone = Backbone::pin(new.key(), commit.as_deref(), &self.hub, graph)
                    .map_err(|fault| fault.about(&["backbone"]))?;
                new.insert(backbone)
            }
        };
        Run {
            params,
            dataset,
            backbone,
            items,
        }
        .add(graph)
    }

    fn pin_download(&mut self, name: &str) -> Result<(), Diagnostic> {
        ModelName::parse(name).map_or(Ok(()), |model| {
            self.hub.pin(&model).map(drop).map_err(fault)
        })
    }

    fn fetch(&self, input: &Input, progress: &mut dyn FnMut(&str)) -> Result<(), Diagnostic> {
        match hub_model(input) {
            Some((model, commit)) => self
                .hub
                .fetch(&model, commit, progress)
                .map(drop)
                .map_err(fault),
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

fn pin_dataset<'a>(
    data: &DataFolder,
    pinned: &'a mut HashMap<(String, usize), Dataset>,
    params: &Params,
    graph: &mut GraphBuilder,
) -> Result<&'a Dataset, Diagnostic> {
    let (name, frames) = (text(params, "dataset"), number(params, "frames") as usize);
    Ok(match pinned.entry((name.into(), frames)) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(data.pin(name, frames, graph)?),
    })
}

fn hub_model(input: &Input) -> Option<(ModelName, &str)> {
    match &input.content {
        Fingerprint::Revision(commit) => Some((ModelName::parse(&input.name)?, commit)),
        _ => None,
    }
}

/// Refuses parameters that do not go together, before any file is read.
fn check_choices(params: &Params, cpu: bool) -> Result<(), Diagnostic> {
    let is = |key, name| text(params, key) == name;
    let refuse =
        |keys, message: &str, hint: &str| Err(Diagnostic::new(message).hint(hint).about(keys));
    if !params.contains_key("dataset") {
        refuse(
            &[],
            "no `dataset` is given",
            "name a corpus, such as `dataset = \"mosi\"`, or write a `[command]`",
        )
    } else if parameters::Readers::OwnPickle.include(params) && !params.contains_key("label_range")
    {
        refuse(
            &["dataset"],
            "a `dataset` that is a path needs a `label_range`",
            "give the ends of its scale, such as `label_range = [-3, 3]`",
        )
    } else if let Some(baseline) = baselines::of(params) {
        baseline.check_run(params)
    } else if cpu && is("precision", "bf16") {
        refuse(
            &["precision"],
            "the CPU runs f32 only, and `precision` is bf16",
            "leave `precision` out, add `--set precision=f32`, or use a GPU",
        )
    } else if is("mode", "robust") && !params.contains_key("tau_test") {
        refuse(
            &["mode"],
            "robust mode needs a threshold, and this run trains without one",
            "set `tau_test`",
        )
    } else if is("mode", "steering") && is("method", "learned_gate") {
        refuse(
            &["mode"],
            "`learned_gate` cannot be steered",
            "steer `llm_fusion` or `cover`",
        )
    } else if !is("missing", "dynamic") && is("steering", "calibrated") {
        refuse(
            &["steering"],
            "calibration needs complete validation samples, and permanent missingness has hidden them",
            "use `steering = \"fixed\"`",
        )
    } else if !is("missing", "dynamic")
        && params
            .get("conflict_weight")
            .is_some_and(|weight| *weight != Value::Int(1))
    {
        refuse(
            &["conflict_weight"],
            "conflict cases are found from all three modalities, which permanent missingness hides",
            "leave `conflict_weight` out, or this row with `--only`",
        )
    } else {
        Ok(())
    }
}
