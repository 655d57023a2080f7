//! The user's settings, which say where things run and lie but never what is computed.

use std::collections::BTreeMap;
use std::env;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use figment::error::Kind;
use figment::providers::{Env, Format, Serialized, Toml};
use figment::value::magic::RelativePathBuf;
use figment::{Figment, Provider};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sweeps::Diagnostic;

use crate::exit::refusal;

/// One layer of settings, as JSON.
pub type Layer = serde_json::Map<String, serde_json::Value>;

/// The flags that every command takes.
#[derive(Clone, Debug, clap::Args)]
pub struct Folders {
    /// The folder of plans and results
    #[arg(long, global = true, env = "ORCH_STORE", default_value = ".orch")]
    #[arg(value_name = "DIR", value_parser = folder(), help_heading = "Folders")]
    pub store: PathBuf,
    /// The folder of corpora; nothing is written there
    #[arg(long, global = true, env = "ORCH_DATA", default_value = "data")]
    #[arg(value_name = "DIR", value_parser = folder(), help_heading = "Folders")]
    pub data: PathBuf,
}

/// The shell leaves a `~` after `=`, or in a quoted variable.
fn folder() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

/// The settings that have a flag.
#[derive(Clone, Debug, Default, Serialize, clap::Args)]
pub struct Flags {
    /// The GPUs to use, by nvidia-smi's numbers or by UUID, or `cpu` [default: all that are visible]
    #[arg(long, value_name = "0,2|cpu")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices: Option<String>,
    /// The most jobs to run at once [default: what the GPUs or the cores hold]
    #[arg(long, short, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jobs: Option<NonZeroUsize>,
    /// Where jobs run [default: local]
    #[arg(long, value_enum)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<Place>,
    /// Send the runs to this Weights & Biases project
    #[arg(long, value_name = "PROJECT")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_project")]
    pub wandb: Option<String>,
}

/// Where jobs run.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    #[default]
    Local,
    Slurm,
}

fn as_project<S: serde::Serializer>(project: &Option<String>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map([("project", project)])
}

/// `[wandb]`. It has no place for a key, since a recipe's settings are kept in the store.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wandb {
    pub project: Option<String>,
    pub entity: Option<String>,
}

impl Flags {
    /// Those that were given.
    pub fn layer(&self) -> anyhow::Result<Layer> {
        Ok(serde_json::from_value(serde_json::to_value(self)?)?)
    }
}

/// What the user allows jobs to run on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "serde_json::Value")]
pub enum Devices {
    #[default]
    All,
    Cpu,
    /// Numbers or UUIDs.
    Named(Vec<String>),
}

impl TryFrom<serde_json::Value> for Devices {
    type Error = String;

    /// Takes `"cpu"`, `"0,2"`, `0` and `[0, 2]`.
    fn try_from(json: serde_json::Value) -> Result<Self, String> {
        let items = sweeps::Value::try_from(json)?
            .items()
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>();
        let names: Vec<String> = items
            .join(",")
            .split(',')
            .map(|name| name.trim().to_owned())
            .collect();
        match &names[..] {
            [only] if only.eq_ignore_ascii_case("cpu") => Ok(Self::Cpu),
            [only] if only.eq_ignore_ascii_case("all") => Ok(Self::All),
            _ if names.iter().any(String::is_empty) => {
                Err("expected GPUs such as `0,2`, or `cpu`".to_owned())
            }
            _ => Ok(Self::Named(names)),
        }
    }
}

/// All layers, merged.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[schemars(with = "BTreeMap<String, String>")]
    data: BTreeMap<String, RelativePathBuf>,
    pub devices: Devices,
    pub jobs: Option<NonZeroUsize>,
    pub on: Place,
    pub slurm: launch::slurm::Settings,
    pub wandb: Option<Wandb>,
    #[serde(skip)]
    has_slurm_table: bool,
}

fn environment() -> Env {
    Env::prefixed("ORCH_").only(&["devices", "jobs"])
}

/// A bad setting, with the file or the variable that holds it.
fn describe(error: &figment::Error) -> Diagnostic {
    let key = error.path.join(".");
    let origin = error.metadata.as_ref();
    let place = match origin.and_then(|origin| origin.source.as_ref()?.file_path()) {
        Some(file) => format!(" in {}", file.display()),
        None if origin.is_some_and(|origin| origin.name == environment().metadata().name) => {
            format!(" in ORCH_{}", key.to_uppercase())
        }
        None => String::new(),
    };
    match &error.kind {
        Kind::UnknownField(name, known) => {
            Diagnostic::new(format!("unknown setting `{key}`{place}")).suggest(name, *known)
        }
        cause if key.is_empty() => Diagnostic::new(format!("bad settings{place}: {cause}")),
        cause => Diagnostic::new(format!("bad setting `{key}`{place}: {cause}")),
    }
}

impl Settings {
    /// Later wins: the user's file, `orch.toml`, each of `layers`, the environment, `flags`.
    pub fn load(layers: &[&Layer], flags: &Flags) -> anyhow::Result<Self> {
        let config = env::var_os("XDG_CONFIG_HOME")
            .filter(|folder| !folder.is_empty())
            .map(PathBuf::from);
        let config = config.or_else(|| Some(env::home_dir()?.join(".config")));
        let files = config
            .map(|folder| folder.join("orch/config.toml"))
            .into_iter()
            .chain(["orch.toml".into()]);
        let mut figment = Figment::new();
        for file in files.filter(|file| file.exists()) {
            figment = figment.merge(Toml::file_exact(file));
        }
        for layer in layers {
            figment = figment.merge(Serialized::defaults(layer));
        }
        figment = figment
            .merge(environment())
            .merge(Serialized::defaults(flags));
        Ok(Self {
            has_slurm_table: figment.contains("slurm"),
            ..figment
                .extract_lossy()
                .map_err(|error| refusal(describe(&error)))?
        })
    }

    /// Whether jobs go to Slurm, or could with `--on slurm` and the user's `[slurm]` table.
    pub fn knows_slurm(&self) -> bool {
        self.on == Place::Slurm || self.has_slurm_table
    }

    /// The paths of the `[data]` table, by name. A path in a file is relative to that file.
    pub fn data_files(&self) -> BTreeMap<String, PathBuf> {
        let locate = |path: &RelativePathBuf| {
            let folder = path
                .metadata_path()
                .and_then(Path::parent)
                .unwrap_or(Path::new(""));
            sweeps::written_path(&path.original().to_string_lossy(), folder)
        };
        let files = self
            .data
            .iter()
            .map(|(corpus, path)| (corpus.clone(), locate(path)));
        files.collect()
    }
}
