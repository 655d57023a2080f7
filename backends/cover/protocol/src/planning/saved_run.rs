//! Run folders in the authors' layout, which `orch eval` reads and `orch export` writes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use sweeps::{Digest, JobId, KeyValue, Params, Value, from_params};

use super::{CoverPlanner, DataFolder, filled};
use crate::parameters::types::parse_corpus;
use crate::parameters::{self, RunParams};
use crate::settings::{EvalSettings, Precision, SteeringChoice, TrainSettings};
use formats::hub::{Hub, ModelName, Subfolder};

/// The names of a run folder's weights file: the authors' and orch's.
pub const RUN_WEIGHTS: [&str; 2] = ["best.pt", "best.safetensors"];

/// The keys of `config.json` that are kept as text and not validated as parameters.
const NON_PARAMETER_KEYS: [&str; 9] = [
    SavedRunConfig::JOB,
    "corpus_digest",
    "corpus_file",
    "llm_revision",
    "dataset",
    "name",
    "data_dir",
    "mrbench_dir",
    "judge_labels_dir",
];

/// The parameters in which rows that share a training can differ.
const EVALUATION_ONLY: [&str; 7] = [
    "mode",
    "tau_test",
    "steering",
    "steering_alpha",
    "steering_tau",
    "diagnose",
    "mrbench_h",
];
const DATA_DIR: &str = "data/processed";
const MRBENCH_DIR: &str = "data/mrbench_a";

/// A run folder's `config.json` with the user's overrides: how the run was trained, and how to
/// evaluate it.
#[derive(Clone, Debug, PartialEq)]
pub struct SavedRunConfig {
    /// The parameters that the run reads. `backbone` is `demo`, a hub name or an absolute path: see
    /// [`super::backbone_folder`].
    pub params: Params,
    /// `tau_test` is the overridden value or else the run's own τ, whatever the mode.
    pub evaluation: EvalSettings,
    pub steering: SteeringChoice,
    pub method: String,
    pub seed: u64,
    pub dataset: String,
    /// The folder of `<dataset>.pt`. The file gives it relative to the working directory.
    pub data_dir: PathBuf,
    /// The folder of the annotations, also relative to the working directory in the file.
    pub mrbench_dir: PathBuf,
    /// The corpus's file, from an override or from an exported run.
    pub corpus_file: Option<PathBuf>,
    /// The digest of the file that an exported run was trained on, unless `dataset` is overridden.
    pub corpus_digest: Option<Digest>,
    /// The id of an exported run's `train` job in the store that it came from.
    pub job: Option<JobId>,
    /// The keys that were overridden, in orch's names.
    pub overridden: Vec<String>,
    /// The file's keys that orch does not know.
    pub unknown_keys: Vec<String>,
    /// Present only if it was given, because the authors keep it in the processed file and not
    /// here.
    pub frames: Option<usize>,
}

impl SavedRunConfig {
    /// The subfolder of an exported run with the annotations that it was scored with.
    pub const ANNOTATIONS: &str = "mrbench_a";
    /// The key of an exported `config.json` that names the training in the store.
    pub const JOB: &str = "orch_job";

    /// Reads a run's `config.json`, which may have unknown keys, and applies each `KEY=VALUE` of
    /// `set`, in the authors' names or in orch's. `cpu` forces f32.
    pub fn read(run_dir: &Path, set: &[String], cpu: bool) -> Result<Self> {
        let path = run_dir.join("config.json");
        let (mut params, mut extras) = read_overrides(set, cpu)?;
        let overridden = Vec::from_iter(
            params
                .keys()
                .chain(extras.keys())
                .map(|key| key.to_string()),
        );
        let is_set = |key: &str| overridden.iter().any(|set| set == key);
        ensure!(
            !cpu || RunParams(&params).precision() != Some(Precision::Bf16),
            "this device runs f32 only, and `precision` is set to bf16"
        );
        let unknown_keys = read_file(&path, &mut params, &mut extras)
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            extras.contains_key("dataset"),
            "{} has no `dataset`",
            path.display()
        );

        // The file's facts about its corpus and backbone do not apply once those are overridden.
        for (key, replaced_by) in [
            ("corpus_file", "dataset"),
            ("corpus_digest", "dataset"),
            ("llm_revision", "backbone"),
        ] {
            if is_set(replaced_by) && !is_set(key) {
                extras.remove(key);
            }
        }
        let own_annotations = run_dir.join(Self::ANNOTATIONS);
        if !is_set("mrbench_dir") && own_annotations.is_dir() {
            extras.insert(
                "mrbench_dir".into(),
                (*own_annotations.to_string_lossy()).into(),
            );
        }
        if cpu {
            params.remove("precision");
        }
        let mut config = Self::with_defaults(params, &extras, cpu)?;
        if let Some(revision) = extras.get("llm_revision") {
            match RunParams(&config.params)
                .backbone()
                .and_then(ModelName::parse)
            {
                Some(model) => {
                    let pinned = model.at(&revision.to_string()).to_string();
                    config
                        .params
                        .insert("backbone".into(), pinned.as_str().into());
                }
                None => ensure!(
                    !is_set("llm_revision"),
                    "`llm_revision` is set, but the run has no backbone from the hub"
                ),
            }
        }
        Ok(Self {
            overridden,
            unknown_keys,
            ..config
        })
    }

    /// Whether the user overrode `key`, which is orch's name for the parameter.
    pub fn is_overridden(&self, key: &str) -> bool {
        self.overridden.iter().any(|set| set == key)
    }

    /// The configuration of a run that has no folder: the defaults, with the overrides in `set`.
    pub fn preset(set: &[String], cpu: bool) -> Result<Self> {
        let (params, extras) = read_overrides(set, cpu)?;
        Self::with_defaults(params, &extras, cpu)
    }

    /// The settings of a run of one of the language-model methods.
    pub fn training(&self) -> Result<TrainSettings> {
        Ok(from_params(&self.params)?)
    }

    /// The `config.json` of a run of a plan, in the authors' names where they have one.
    pub fn export(params: &Params) -> Result<serde_json::Map<String, serde_json::Value>> {
        let mut params = params.clone();
        let is_language_model = RunParams(&params).baseline().is_none();
        params.retain(|key, _| !EVALUATION_ONLY.contains(&key.as_ref()));
        let mut config = serde_json::Map::new();
        if is_language_model {
            // What the authors write for a setting that the method does not read.
            config = serde_json::from_value(serde_json::json!({
                "tau": null, "lambda_uni": 0.0, "lora_dropout": 0.1, "gate_warmup": 3.0,
                "mask_seed": 0, "eval_batch": 32,
            }))?;
        }
        for (key, value) in params {
            let authors_name = parameters::find(&key)
                .ok()
                .and_then(|found| found.authors_name);
            let key = authors_name.unwrap_or(&key);
            config.insert(key.into(), serde_json::to_value(value)?);
        }
        let folders = [
            ("data_dir", DATA_DIR),
            ("mrbench_dir", MRBENCH_DIR),
            ("judge_labels_dir", MRBENCH_DIR),
        ];
        config.extend(folders.map(|(key, folder)| (key.into(), folder.into())));
        Ok(config)
    }

    /// Fills in the defaults. `extras` holds the values of [`NON_PARAMETER_KEYS`].
    fn with_defaults(mut params: Params, extras: &Params, cpu: bool) -> Result<Self> {
        let name = |key: &str| extras.get(key).map(Value::to_string);
        let dataset = name("dataset").context("there is no `dataset`")?;
        let dataset = if dataset.contains(['/', '.']) {
            absolute_path(&dataset).to_string_lossy().into_owned()
        } else {
            parse_corpus(&dataset).map_or(dataset, |known| known.name.into())
        };
        params.insert("dataset".into(), dataset.as_str().into());
        let frames = RunParams(&params).frames();
        parameters::fill_defaults(&mut params, cpu);
        let evaluation = from_params(&params)?;
        let steering = from_params(&params)?;
        parameters::retain_read(&mut params);
        let folder = |key, default: &str| absolute_path(&name(key).unwrap_or(default.into()));
        let digest = name("corpus_digest").map(|digest| digest.parse::<Digest>());
        Ok(Self {
            seed: filled(RunParams(&params).seed()),
            corpus_file: name("corpus_file").map(|file| absolute_path(&file)),
            corpus_digest: digest
                .transpose()
                .map_err(|cause| anyhow!("`corpus_digest`: {cause}"))?,
            job: name(Self::JOB).and_then(|job| job.parse().ok()),
            overridden: Vec::new(),
            unknown_keys: Vec::new(),
            evaluation,
            steering,
            method: filled(RunParams(&params).method_name()).into(),
            dataset,
            data_dir: folder("data_dir", DATA_DIR),
            mrbench_dir: folder("mrbench_dir", MRBENCH_DIR),
            frames,
            params,
        })
    }
}

/// Finds the run folder that the user named. A name that is not a local path and has the form
/// `owner/name[@revision]/folder` is downloaded from the hub.
pub fn run_folder(name: &Path, progress: &mut dyn FnMut(&str)) -> Result<PathBuf> {
    let first_part = name.iter().next();
    let is_local = first_part.is_some_and(|part| Path::new(part).exists());
    match name.to_str().and_then(Subfolder::parse) {
        Some(subfolder) if !is_local => Hub::from_env()
            .fetch_subfolder(&subfolder, &RUN_WEIGHTS, progress)
            .with_context(|| {
                format!(
                    "there is no folder `{}`, and no such run can be had from the hub",
                    name.display()
                )
            }),
        _ => Ok(name.into()),
    }
}

fn absolute_path(path: &str) -> PathBuf {
    sweeps::written_path(path, Path::new("."))
}

/// orch's name for a key that may be in the authors' vocabulary.
fn parameter_name(key: &str) -> &str {
    parameters::find_by_authors_name(key).map_or(key, |parameter| &parameter.name)
}

/// Parses `KEY=VALUE` overrides into parameters, and the values of [`NON_PARAMETER_KEYS`].
fn read_overrides(set: &[String], cpu: bool) -> Result<(Params, Params)> {
    let planner = CoverPlanner::new(DataFolder::default(), cpu);
    let mut params = Params::new();
    let mut extras = Params::new();
    for setting in set {
        let KeyValue {
            key,
            appends,
            value,
        } = KeyValue::parse(setting)
            .with_context(|| format!("--set {setting}: {}", KeyValue::EXPECTED))?;
        ensure!(
            !appends,
            "--set {setting}: only a single value can be set here"
        );
        let key = parameter_name(key);
        if NON_PARAMETER_KEYS.contains(&key) {
            extras.insert(key.into(), value.trim().trim_matches(['"', '\'']).into());
        } else if key == "tau" && value.trim() == "null" {
            params.insert("gate".into(), Value::Bool(false));
        } else {
            let parsed = sweeps::parse_setting(&format!("{key}={value}"), &planner);
            let (name, value) = parsed.map_err(|error| anyhow!("{error:#}"))?;
            params.insert(name, value);
        }
    }
    Ok((params, extras))
}

/// Adds the file's values for the keys that are not overridden. Returns the file's unknown keys.
fn read_file(path: &Path, params: &mut Params, extras: &mut Params) -> Result<Vec<String>> {
    let json = fs::read_to_string(path)?;
    let file: serde_json::Map<_, _> = serde_json::from_str(json.trim_start_matches('\u{feff}'))?;
    ensure!(
        file.contains_key("method") || params.contains_key("method"),
        "it has no `method`, so it is not a run's"
    );
    if file.get("tau").is_some_and(|tau| tau.is_null()) && !params.contains_key("tau") {
        params.entry("gate".into()).or_insert(Value::Bool(false));
    }
    let mut unknown_keys = Vec::new();
    for (key, json) in file.into_iter().filter(|(_, json)| !json.is_null()) {
        let key = parameter_name(&key);
        let value = || Value::try_from(json).map_err(|cause| anyhow!("`{key}`: {cause}"));
        if NON_PARAMETER_KEYS.contains(&key) {
            extras.entry(key.into()).or_insert(value()?);
        } else if let Ok(parameter) = parameters::find(key) {
            if !params.contains_key(key) {
                let value = parameter.param_type.parse(key, &value()?, Path::new("."))?;
                params.insert(key.into(), value);
            }
        } else {
            unknown_keys.push(key.to_owned());
        }
    }
    Ok(unknown_keys)
}
