//! The settings of W&B's own client: its environment variables, and the files that its commands
//! `wandb disabled`, `wandb offline`, `wandb init` and `wandb login` write.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use configparser::ini::Ini;

/// An environment variable, unless it is empty.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?.trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn path_variable(name: &str) -> Option<PathBuf> {
    Some(sweeps::written_path(&variable(name)?, Path::new(".")))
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

fn user_file() -> Option<PathBuf> {
    let folder = path_variable("WANDB_CONFIG_DIR");
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".config/wandb")))?;
    Some(folder.join("settings"))
}

/// One value of a settings file. A file that cannot be read is an error, since it may forbid uploads.
fn read(file: &Path, key: &str) -> Result<Option<String>, String> {
    let text = match fs::read_to_string(file) {
        Ok(text) => text,
        Err(error) => {
            return match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(None),
                _ => Err(format!("cannot read {}: {error}", file.display())),
            };
        }
    };
    let mut settings = Ini::new();
    settings
        .read(text.trim_start_matches('\u{feff}').to_owned())
        .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    let value = settings.get("default", key);
    Ok(value.filter(|value| !value.is_empty()))
}

/// A value from the workspace's settings file, or else from the user's.
pub(super) fn saved(key: &str) -> Result<Option<String>, String> {
    let files = workspace_files().into_iter().chain(user_file());
    let mut values = files.filter_map(|file| read(&file, key).transpose());
    values.next().transpose()
}

/// What happens to runs, from the most permissive to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// Runs are uploaded.
    Online,
    /// Runs are written to files.
    Offline,
    /// Nothing is done.
    Disabled,
}

impl Mode {
    /// The mode, and the variable or file that sets it. Variables beat workspaces, which beat the
    /// user's settings. The folder of `recipe` is a workspace too, and the strictest workspace counts.
    pub fn find(recipe: &Path) -> Result<(Self, String), String> {
        if variable("WANDB_DISABLED").is_some_and(|value| is_true(&value)) {
            return Ok((Self::Disabled, "WANDB_DISABLED".to_owned()));
        }
        if let Some(word) = variable("WANDB_MODE") {
            return Ok((Self::parse(&word, "WANDB_MODE")?, "WANDB_MODE".to_owned()));
        }
        let mut workspaces = workspace_files();
        workspaces.extend(recipe.parent().map(workspace_file));
        for files in [workspaces, Vec::from_iter(user_file())] {
            let mut found = Vec::new();
            for file in files {
                found.extend(Self::in_file(&file)?.map(|mode| (mode, file.display().to_string())));
            }
            if let Some(strictest) = found.into_iter().max() {
                return Ok(strictest);
            }
        }
        Ok((Self::Online, "the default".to_owned()))
    }

    fn in_file(file: &Path) -> Result<Option<Self>, String> {
        if let Some(word) = read(file, "mode")? {
            return Self::parse(&word, &format!("`mode` in {}", file.display())).map(Some);
        }
        // Old releases of `wandb off` write only this.
        let is_off = read(file, "disabled")?.is_some_and(|value| is_true(&value));
        Ok(is_off.then_some(Self::Offline))
    }

    /// Fails on a word that W&B does not know, so that a typing error uploads nothing.
    fn parse(word: &str, source: &str) -> Result<Self, String> {
        match &*word.to_lowercase() {
            "online" | "run" | "shared" => Ok(Self::Online),
            "offline" | "dryrun" => Ok(Self::Offline),
            "disabled" => Ok(Self::Disabled),
            other => Err(format!(
                "{source} must be online, offline or disabled, not `{other}`"
            )),
        }
    }

    /// Its value for `WANDB_MODE`.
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
