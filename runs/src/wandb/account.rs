//! Where W&B is, and who we are there, from the places that its own client reads.

use std::path::PathBuf;
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

const PUBLIC: &str = "https://api.wandb.ai";
/// Two names of the public service. A key that was saved for one holds for the other.
const PUBLIC_HOSTS: [&str; 2] = ["api.wandb.ai", "api.forge.coreweave.com"];

fn variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?.trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// `WANDB_MODE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Runs are uploaded.
    Online,
    /// Runs are written to files.
    Offline,
    /// Nothing is done.
    Disabled,
}

impl Mode {
    /// Fails on a word that W&B does not know: a slip of the pen must not upload anything.
    pub fn from_env() -> Result<Self, String> {
        match variable("WANDB_MODE")
            .map(|word| word.to_lowercase())
            .as_deref()
        {
            None | Some("online" | "run" | "shared") => Ok(Self::Online),
            Some("offline" | "dryrun") => Ok(Self::Offline),
            Some("disabled") => Ok(Self::Disabled),
            Some(other) => Err(format!(
                "WANDB_MODE must be online, offline or disabled, not `{other}`"
            )),
        }
    }
}

/// Where runs go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Project {
    /// The server's address, without a slash at its end.
    pub server: String,
    /// `None` for the account's default.
    pub entity: Option<String>,
    /// The project's name.
    pub name: String,
}

impl Project {
    /// `WANDB_ENTITY` beats `entity`. The server is never a recipe's choice, since it gets the key.
    pub fn new(name: &str, entity: Option<&str>) -> Result<Self, String> {
        let is_forbidden = |c: char| "/\\#?%:".contains(c) || c.is_control();
        if name.trim().is_empty() || name.chars().count() > 128 || name.contains(is_forbidden) {
            return Err(format!(
                "`{name}` cannot be a W&B project: it needs 1 to 128 characters, and none of / \\ # ? % :\n(hint: an entity goes in WANDB_ENTITY)"
            ));
        }
        Ok(Self {
            server: server()?,
            entity: variable("WANDB_ENTITY").or(entity.map(str::to_owned)),
            name: name.to_owned(),
        })
    }
}

/// `WANDB_BASE_URL`, or else what `wandb login --host` has saved.
fn server() -> Result<String, String> {
    let config = variable("WANDB_CONFIG_DIR").map(PathBuf::from);
    let config = config.or_else(|| Some(env::home_dir()?.join(".config/wandb")));
    let saved = |folder: PathBuf| {
        let settings = fs::read_to_string(folder.join("settings")).ok()?;
        let mut lines = settings.lines().filter_map(|line| line.split_once('='));
        Some(
            lines
                .find(|(key, _)| key.trim() == "base_url")?
                .1
                .trim()
                .to_owned(),
        )
    };
    let address = variable("WANDB_BASE_URL")
        .or_else(|| ["wandb".into()].into_iter().chain(config).find_map(saved));
    let address = address.as_deref().unwrap_or(PUBLIC).trim_end_matches('/');
    let is_plain = |uri: Uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && !address.contains(['@', '?'])
    };
    match address.parse().is_ok_and(is_plain) {
        true => Ok(address.to_owned()),
        // The address is not repeated: it may hold a password.
        false => Err(
            "WANDB_BASE_URL must be an address such as https://host, without a user or a query"
                .to_owned(),
        ),
    }
}

/// A key. It has no `Debug` and no `Serialize`, so that it stays out of logs and files.
#[derive(Clone)]
pub struct Account {
    key: String,
    /// Where the key was found.
    pub source: String,
}

impl Account {
    /// `WANDB_API_KEY`, or else netrc's password for the project's server.
    pub fn find(project: &Project) -> Result<Self, String> {
        if let Some(key) = variable("WANDB_API_KEY") {
            return Ok(Self {
                key,
                source: "WANDB_API_KEY".to_owned(),
            });
        }
        let host = project.server.split('/').nth(2).unwrap_or_default();
        let absent = || {
            format!("there is no key for {host}\n(hint: set WANDB_API_KEY, or run `wandb login`)")
        };
        let path = netrc::Netrc::get_file().ok_or_else(absent)?;
        // The parser's own message may quote a password.
        let netrc = netrc::Netrc::from_file(&path)
            .map_err(|_| format!("{} cannot be read as a netrc file", path.display()))?;
        let aliases = PUBLIC_HOSTS
            .into_iter()
            .filter(|_| PUBLIC_HOSTS.contains(&host));
        let entry = [host]
            .into_iter()
            .chain(aliases)
            .find_map(|host| netrc.hosts.get(host));
        let key = entry
            .map(|entry| entry.password.clone())
            .filter(|key| !key.is_empty());
        Ok(Self {
            key: key.ok_or_else(absent)?,
            source: path.display().to_string(),
        })
    }

    fn token(&self) -> String {
        BASE64_STANDARD.encode(format!("api:{}", self.key))
    }

    pub(super) fn authorization(&self) -> String {
        format!("Basic {}", self.token())
    }

    /// A server's words without the key, which it may have repeated.
    pub(super) fn conceal(&self, text: &str) -> String {
        text.replace(&self.token(), "[key]")
            .replace(&self.key, "[key]")
    }
}
