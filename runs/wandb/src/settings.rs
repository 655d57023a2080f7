//! The settings of the official W&B client: its environment variables, and the files that `wandb
//! disabled`, `wandb offline`, `wandb init` and `wandb login` write.

use std::fmt::Display;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};
use std::{env, fs};

use configparser::ini::Ini;
use diagnostic::UsageError;

/// An environment variable, unless it is empty.
pub(crate) fn env_var(name: &str) -> Option<String> {
    let value = env::var(name).ok()?.trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn path_variable(name: &str) -> Option<PathBuf> {
    Some(sweeps::written_path(&env_var(name)?, Path::new(".")))
}

/// The settings file of the workspace `root`.
fn workspace_file(root: &Path) -> PathBuf {
    if root.join(".wandb").exists() {
        root.join(".wandb/settings")
    } else {
        root.join("wandb/settings")
    }
}

/// The current workspace's settings files. With `WANDB_DIR`, the client reads one or the other,
/// depending on its release.
fn workspace_files() -> Vec<PathBuf> {
    let roots = path_variable("WANDB_DIR").into_iter().chain([".".into()]);
    roots.map(|root| workspace_file(&root)).collect()
}

/// The user's settings file.
fn user_file() -> Option<PathBuf> {
    let folder = path_variable("WANDB_CONFIG_DIR");
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".config/wandb")))?;
    Some(folder.join("settings"))
}

/// Reads one value of a settings file. An unreadable file is an error, since it may forbid uploads.
fn read_setting(file: &Path, key: &str) -> Result<Option<String>, UsageError> {
    let unreadable =
        |error: &dyn Display| UsageError::new(format!("cannot read {}: {error}", file.display()));
    let text = match fs::read_to_string(file) {
        Ok(text) => text,
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(None),
        Err(error) => return Err(unreadable(&error)),
    };
    let mut settings = Ini::new();
    settings
        .read(text.trim_start_matches('\u{feff}').to_owned())
        .map_err(|error| unreadable(&error))?;
    let value = settings.get("default", key);
    Ok(value.filter(|value| !value.is_empty()))
}

/// A value from the workspace's settings file, or else from the user's.
pub(crate) fn saved_setting(key: &str) -> Result<Option<String>, UsageError> {
    let files = workspace_files().into_iter().chain(user_file());
    let mut values = files.filter_map(|file| read_setting(&file, key).transpose());
    values.next().transpose()
}

/// W&B's modes, ordered from the most permissive to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// Runs are uploaded.
    Online,
    /// Runs are written to files.
    Offline,
    /// Runs are neither uploaded nor written.
    Disabled,
}

/// The mode in effect, and where it was set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModeSetting {
    pub mode: Mode,
    /// The variable or file that sets the mode.
    pub source: String,
}

impl ModeSetting {
    /// Finds the mode. Variables override workspace settings, which override the user's settings.
    /// The folder of `recipe` is a workspace too, and the strictest workspace wins.
    pub fn find(recipe: &Path) -> Result<Self, UsageError> {
        if env_var("WANDB_DISABLED").is_some_and(|value| is_true(&value)) {
            return Ok(Self::new(Mode::Disabled, "WANDB_DISABLED"));
        }
        if let Some(word) = env_var("WANDB_MODE") {
            return Ok(Self::new(Mode::parse(&word, "WANDB_MODE")?, "WANDB_MODE"));
        }
        let mut workspaces = workspace_files();
        workspaces.extend(recipe.parent().map(workspace_file));
        for files in [workspaces, Vec::from_iter(user_file())] {
            let mut found = Vec::new();
            for file in files {
                if let Some(mode) = Mode::in_file(&file)? {
                    found.push(Self::new(mode, file.display()));
                }
            }
            if let Some(strictest) = found.into_iter().max() {
                return Ok(strictest);
            }
        }
        Ok(Self::new(Mode::Online, "the default"))
    }

    fn new(mode: Mode, source: impl Display) -> Self {
        Self {
            mode,
            source: source.to_string(),
        }
    }
}

impl Mode {
    /// The mode that a W&B settings file sets, if any.
    fn in_file(file: &Path) -> Result<Option<Self>, UsageError> {
        if let Some(word) = read_setting(file, "mode")? {
            return Self::parse(&word, &format!("`mode` in {}", file.display())).map(Some);
        }
        // Old releases of `wandb off` write only this.
        let is_off = read_setting(file, "disabled")?.is_some_and(|value| is_true(&value));
        Ok(is_off.then_some(Self::Offline))
    }

    /// Parses a mode. An unknown one is an error, so that a typo does not cause an upload.
    fn parse(word: &str, source: &str) -> Result<Self, UsageError> {
        match &*word.to_lowercase() {
            "online" | "run" | "shared" => Ok(Self::Online),
            "offline" | "dryrun" => Ok(Self::Offline),
            "disabled" => Ok(Self::Disabled),
            other => Err(UsageError::new(format!(
                "{source} must be online, offline or disabled, not `{other}`"
            ))),
        }
    }

    /// The mode as a value of `WANDB_MODE`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Online => "online",
            Self::Offline => "offline",
            Self::Disabled => "disabled",
        }
    }
}

fn is_true(value: &str) -> bool {
    !["0", "false", "no", "off", "n", "f"].contains(&&*value.to_lowercase())
}
