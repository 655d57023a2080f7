//! The `config.json` of a run folder in the authors' layout.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use sweeps::{Params, Value, from_params};

use super::parameters::{self, RENAMED};
use super::{DataFolder, Paper, kinds, presets};
use crate::settings::{Evaluation, Steering, Training};

/// Keys of the file that no recipe has. They are kept as text.
const NAMES_AND_FOLDERS: [&str; 5] = [
    "dataset",
    "name",
    "data_dir",
    "mrbench_dir",
    "judge_labels_dir",
];

/// How a finished run was trained, and how to evaluate it.
#[derive(Clone, Debug, PartialEq)]
pub struct RunConfig {
    /// Its `backbone` is `demo`, a hub name or an absolute path: see [`super::backbone_folder`].
    pub training: Training,
    /// Its `tau_test` is the one that was set, or else the run's own τ, whatever the mode.
    pub evaluation: Evaluation,
    pub steering: Steering,
    pub dataset: String,
    /// The folder of `<dataset>.pt`. The file gives it relative to the working directory.
    pub data_dir: PathBuf,
    /// The folder of the annotations, likewise.
    pub mrbench_dir: PathBuf,
    /// Only if it was set: the authors keep T in the processed file.
    pub frames: Option<usize>,
}

impl RunConfig {
    /// Reads a run's `config.json`, in which unknown keys are passed over, and applies each
    /// `KEY=VALUE` of `set`, in the authors' names or in ours. `cpu` makes f32 the default.
    pub fn read(run_dir: &Path, set: &[String], cpu: bool) -> Result<Self> {
        let path = run_dir.join("config.json");
        let (mut params, mut names) = read_overrides(set, cpu)?;
        read_file(&path, &mut params, &mut names)
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            names.contains_key("dataset"),
            "{} has no `dataset`",
            path.display()
        );
        Self::complete(params, &names, cpu)
    }

    /// The preset of a run that is given by `set` alone.
    pub fn preset(set: &[String], cpu: bool) -> Result<Self> {
        let (params, names) = read_overrides(set, cpu)?;
        Self::complete(params, &names, cpu)
    }

    fn complete(mut params: Params, names: &Params, cpu: bool) -> Result<Self> {
        let name = |key: &str| names.get(key).map(Value::to_string);
        let dataset = name("dataset").context("there is no `dataset`")?;
        let dataset = kinds::corpus(&dataset).map_or(dataset, |known| known.name.into());
        params.insert("dataset".into(), dataset.as_str().into());
        let frames = params
            .get("frames")
            .and_then(Value::as_f64)
            .map(|frames| frames as usize);
        presets::fill(&mut params, cpu);
        let (evaluation, steering) = (from_params(&params)?, from_params(&params)?);
        parameters::keep_read(&mut params);
        let folder = |key, default: &str| {
            sweeps::written_path(&name(key).unwrap_or(default.into()), Path::new("."))
        };
        Ok(Self {
            training: from_params(&params)?,
            evaluation,
            steering,
            dataset,
            data_dir: folder("data_dir", "data/processed"),
            mrbench_dir: folder("mrbench_dir", "data/mrbench_a"),
            frames,
        })
    }
}

fn our_name(key: &str) -> &str {
    RENAMED
        .iter()
        .find(|(theirs, _)| *theirs == key)
        .map_or(key, |(_, ours)| ours)
}

/// The parameters that are set, and the names and folders.
fn read_overrides(set: &[String], cpu: bool) -> Result<(Params, Params)> {
    let paper = Paper::new(DataFolder::default(), cpu);
    let (mut params, mut names) = (Params::new(), Params::new());
    for setting in set {
        let (key, value) = setting
            .split_once('=')
            .with_context(|| format!("--set {setting}: expected KEY=VALUE"))?;
        let key = our_name(key.trim());
        if NAMES_AND_FOLDERS.contains(&key) {
            names.insert(key.into(), value.trim().trim_matches(['"', '\'']).into());
        } else if key == "tau" && value.trim() == "null" {
            params.insert("gate".into(), Value::Bool(false));
        } else {
            let parsed = sweeps::parse_setting(&format!("{key}={value}"), &paper);
            params.extend([parsed.map_err(|error| anyhow!("{error:#}"))?]);
        }
    }
    Ok((params, names))
}

/// Adds what the file says and no override does.
fn read_file(path: &Path, params: &mut Params, names: &mut Params) -> Result<()> {
    let text = fs::read_to_string(path)?;
    let file: serde_json::Map<_, _> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    ensure!(
        file.contains_key("method") || params.contains_key("method"),
        "it has no `method`, so it is not a run's"
    );
    if file.get("tau").is_some_and(|tau| tau.is_null()) && !params.contains_key("tau") {
        params.entry("gate".into()).or_insert(Value::Bool(false));
    }
    for (key, json) in file.into_iter().filter(|(_, json)| !json.is_null()) {
        let key = our_name(&key);
        let value = || Value::try_from(json).map_err(|cause| anyhow!("`{key}`: {cause}"));
        if NAMES_AND_FOLDERS.contains(&key) {
            names.entry(key.into()).or_insert(value()?);
        } else if let Ok(parameter) = parameters::find(key)
            // How training samples were masked makes no difference to the test.
            && key != "missing"
            && !params.contains_key(key)
        {
            params.insert(
                key.into(),
                parameter.kind.read(key, &value()?, Path::new("."))?,
            );
        }
    }
    Ok(())
}
