//! The user's settings: where jobs run and where files are. No setting changes what is computed.

use std::collections::BTreeMap;
use std::env;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use diagnostic::{Diagnostic, UsageError};
use figment::error::Kind;
use figment::providers::{Env, Format, Serialized, Toml};
use figment::value::magic::RelativePathBuf;
use figment::{Figment, Provider};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The settings from one source, such as a recipe or the flags, as they are stored with a sweep.
pub type SettingsLayer = serde_json::Map<String, serde_json::Value>;

/// The folders that every command takes as flags.
#[derive(Clone, Debug, clap::Args)]
pub struct Folders {
    /// The folder of plans and results
    #[arg(long, global = true, env = "ORCH_STORE", default_value = ".orch")]
    #[arg(value_name = "DIR", value_parser = folder_parser(), help_heading = "Folders")]
    pub store: PathBuf,
    /// The folder of corpora; nothing is written there
    #[arg(long, global = true, env = "ORCH_DATA", default_value = "data")]
    #[arg(value_name = "DIR", value_parser = folder_parser(), help_heading = "Folders")]
    pub data: PathBuf,
}

/// Expands a leading `~`, which the shell does not do after `=` or in a quoted variable.
fn folder_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

/// The settings that can be given as flags.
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
    pub on: Option<ExecutorKind>,
    /// Send the runs to this Weights & Biases project
    #[arg(long, value_name = "PROJECT")]
    #[serde(
        skip_serializing_if = "Option::is_none",
        serialize_with = "as_wandb_table"
    )]
    pub wandb: Option<String>,
}

/// Where jobs run.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum ExecutorKind {
    #[default]
    Local,
    Slurm,
}

/// Serializes `--wandb PROJECT` as the table `{ project = PROJECT }`.
fn as_wandb_table<S: serde::Serializer>(
    project: &Option<String>,
    to: S,
) -> Result<S::Ok, S::Error> {
    to.collect_map([("project", project)])
}

/// The `[wandb]` table. An API key is not accepted, because a recipe's settings are stored.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WandbSettings {
    pub project: Option<String>,
    pub entity: Option<String>,
}

impl Flags {
    /// The flags that were given, as a layer of settings.
    pub fn layer(&self) -> anyhow::Result<SettingsLayer> {
        Ok(serde_json::from_value(serde_json::to_value(self)?)?)
    }
}

/// The devices that jobs may use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "serde_json::Value")]
pub enum Devices {
    #[default]
    All,
    Cpu,
    /// GPUs, by nvidia-smi's numbers or by UUID.
    Named(Vec<String>),
}

impl TryFrom<serde_json::Value> for Devices {
    type Error = String;

    /// Accepts `"all"`, `"cpu"`, `"0,2"`, `0` and `[0, 2]`.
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

/// The settings in effect, merged from all their sources.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[schemars(with = "BTreeMap<String, String>")]
    data: BTreeMap<String, RelativePathBuf>,
    pub devices: Devices,
    pub jobs: Option<NonZeroUsize>,
    pub on: ExecutorKind,
    pub slurm: launch::slurm::Settings,
    pub wandb: Option<WandbSettings>,
    #[serde(skip)]
    has_slurm_table: bool,
}

/// The settings that can be given as `ORCH_*` variables.
fn environment() -> Env {
    Env::prefixed("ORCH_").only(&["devices", "jobs"])
}

/// Describes a bad setting, and names the file or variable that it came from.
fn describe(error: &figment::Error) -> Diagnostic {
    let key = error.path.join(".");
    let origin = error.metadata.as_ref();
    let source = match origin.and_then(|origin| origin.source.as_ref()?.file_path()) {
        Some(file) => format!(" in {}", file.display()),
        None if origin.is_some_and(|origin| origin.name == environment().metadata().name) => {
            format!(" in ORCH_{}", key.to_uppercase())
        }
        None => String::new(),
    };
    match &error.kind {
        Kind::UnknownField(name, known) => {
            Diagnostic::new(format!("unknown setting `{key}`{source}")).suggest(name, *known)
        }
        cause if key.is_empty() => Diagnostic::new(format!("bad settings{source}: {cause}")),
        cause => Diagnostic::new(format!("bad setting `{key}`{source}: {cause}")),
    }
}

impl Settings {
    /// Merges these sources, of which a later one overrides an earlier one: the user's
    /// `orch/config.toml`, `./orch.toml`, each of `layers`, the environment, and `flags`.
    pub fn load(layers: &[&SettingsLayer], flags: &Flags) -> Result<Self, UsageError> {
        let config_home = match env::var_os("XDG_CONFIG_HOME") {
            Some(folder) if !folder.is_empty() => Some(PathBuf::from(folder)),
            _ => env::home_dir().map(|home| home.join(".config")),
        };
        let user_file = config_home.map(|folder| folder.join("orch/config.toml"));
        let mut figment = Figment::new();
        for file in user_file.into_iter().chain(["orch.toml".into()]) {
            if file.exists() {
                figment = figment.merge(Toml::file_exact(file));
            }
        }
        for layer in layers {
            figment = figment.merge(Serialized::defaults(layer));
        }
        figment = figment
            .merge(environment())
            .merge(Serialized::defaults(flags));
        Ok(Self {
            has_slurm_table: figment.contains("slurm"),
            ..figment.extract_lossy().map_err(|error| describe(&error))?
        })
    }

    /// Whether jobs go to Slurm, or could with `--on slurm` and the user's `[slurm]` table.
    pub fn knows_slurm(&self) -> bool {
        self.on == ExecutorKind::Slurm || self.has_slurm_table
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
