//! Finds the W&B server, entity and API key in the places that the official client reads.

use base64::prelude::{BASE64_STANDARD, Engine};
use diagnostic::UsageError;
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use crate::settings::{env_var, saved_setting};

const PUBLIC_SERVER: &str = "https://api.wandb.ai";
/// The host names of the public service. A key saved for one is valid for the other.
const PUBLIC_HOSTS: [&str; 2] = ["api.wandb.ai", "api.forge.coreweave.com"];

/// The W&B project that runs are sent to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Project {
    /// The server's URL, without a trailing slash.
    pub server: String,
    /// The user or team that owns the project; `None` for the API key's default.
    pub entity: Option<String>,
    pub name: String,
}

impl Project {
    /// Validates the project's name, and finds its server and entity. `WANDB_ENTITY` overrides
    /// `entity`, which overrides W&B's settings files. A recipe cannot choose the server, because
    /// the server receives the API key.
    pub fn new(name: &str, entity: Option<&str>) -> Result<Self, UsageError> {
        let is_forbidden = |c: char| "/\\#?%:".contains(c) || c.is_control();
        if name.trim().is_empty() || name.chars().count() > 128 || name.contains(is_forbidden) {
            let message = format!(
                "`{name}` cannot be a W&B project: it needs 1 to 128 characters, \
                 and none of / \\ # ? % :"
            );
            return Err(UsageError::new(message).hint("an entity goes in WANDB_ENTITY"));
        }
        let entity = env_var("WANDB_ENTITY").or(entity.map(str::to_owned));
        Ok(Self {
            server: server()?,
            entity: entity.or(saved_setting("entity")?),
            name: name.to_owned(),
        })
    }
}

/// The server's URL: `WANDB_BASE_URL`, or else what `wandb login --host` has saved, or else the
/// public service.
fn server() -> Result<String, UsageError> {
    let address = env_var("WANDB_BASE_URL").or(saved_setting("base_url")?);
    let address = address
        .as_deref()
        .unwrap_or(PUBLIC_SERVER)
        .trim_end_matches('/');
    let is_valid = |uri: Uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && !address.contains(['@', '?'])
    };
    if !address.parse().is_ok_and(is_valid) {
        // The message does not quote the address, which may contain a password.
        return Err(UsageError::new(
            "WANDB_BASE_URL must be an address such as https://host, without a user or a query",
        ));
    }
    Ok(address.to_owned())
}

/// A W&B API key. The type implements neither `Debug` nor `Serialize`, so that the key stays out of
/// logs and files.
#[derive(Clone)]
pub struct ApiKey {
    key: String,
    /// The variable or file in which the key was found.
    pub source: String,
}

impl ApiKey {
    /// Finds the key in `WANDB_API_KEY`, or else as the netrc password of the project's server.
    pub fn find(project: &Project) -> Result<Self, UsageError> {
        if let Some(key) = env_var("WANDB_API_KEY") {
            return Ok(Self {
                key,
                source: "WANDB_API_KEY".to_owned(),
            });
        }
        let host = project.server.split('/').nth(2).unwrap_or_default();
        let missing = || {
            UsageError::new(format!("there is no key for {host}"))
                .hint("set WANDB_API_KEY, or run `wandb login`")
        };
        let path = netrc::Netrc::get_file().ok_or_else(missing)?;
        // The parser's own message may quote a password.
        let netrc = netrc::Netrc::from_file(&path).map_err(|_| {
            UsageError::new(format!("{} cannot be read as a netrc file", path.display()))
        })?;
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
            key: key.ok_or_else(missing)?,
            source: path.display().to_string(),
        })
    }

    fn token(&self) -> String {
        BASE64_STANDARD.encode(format!("api:{}", self.key))
    }

    /// The value of the `Authorization` header.
    pub(crate) fn authorization(&self) -> String {
        format!("Basic {}", self.token())
    }

    /// Removes the key from a server's reply, which may echo it.
    pub(crate) fn redact(&self, text: &str) -> String {
        text.replace(&self.token(), "[key]")
            .replace(&self.key, "[key]")
    }
}
