//! Where W&B is, and who we are there, from the places that its own client reads.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use super::settings::{saved, variable};

const PUBLIC: &str = "https://api.wandb.ai";
/// Two names of the public service. A key that was saved for one holds for the other.
const PUBLIC_HOSTS: [&str; 2] = ["api.wandb.ai", "api.forge.coreweave.com"];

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
    /// `WANDB_ENTITY` beats `entity`, which beats W&B's settings files. The server is never a
    /// recipe's choice, since it gets the key.
    pub fn new(name: &str, entity: Option<&str>) -> Result<Self, String> {
        let is_forbidden = |c: char| "/\\#?%:".contains(c) || c.is_control();
        if name.trim().is_empty() || name.chars().count() > 128 || name.contains(is_forbidden) {
            return Err(format!(
                "`{name}` cannot be a W&B project: it needs 1 to 128 characters, and none of / \\ # ? % :\n(hint: an entity goes in WANDB_ENTITY)"
            ));
        }
        let entity = variable("WANDB_ENTITY").or(entity.map(str::to_owned));
        Ok(Self {
            server: server()?,
            entity: entity.or(saved("entity")?),
            name: name.to_owned(),
        })
    }
}

/// `WANDB_BASE_URL`, or else what `wandb login --host` has saved.
fn server() -> Result<String, String> {
    let address = variable("WANDB_BASE_URL").or(saved("base_url")?);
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
