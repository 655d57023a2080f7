//! Models from the Hugging Face hub, kept in the cache that its other clients use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, io};

use anyhow::{Context, Result, bail, ensure};
use ureq::http::{Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::backbone::{
    self, CONFIG, DecoderConfig, TOKENIZER, TOKENIZER_CONFIG, WEIGHT_INDEX, WEIGHTS,
};
use crate::files;

/// The file of a run's weights: the authors', or ours.
pub const RUN_WEIGHTS: [&str; 2] = ["best.pt", "best.safetensors"];

const MAIN: &str = "main";
/// How long the hub may stay silent.
const PATIENCE: Duration = Duration::from_secs(60);

/// `owner/name`, with an optional `@revision`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl ModelName {
    /// `None` if the text is not a hub name. No part of one can lead out of the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, MAIN));
        let is_name = repository.split('/').count() == 2
            && repository
                .split('/')
                .chain(revision.split('/'))
                .all(is_word);
        is_name.then(|| Self {
            repository: repository.into(),
            revision: revision.into(),
        })
    }

    fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.revision {
            MAIN => f.write_str(&self.repository),
            revision => write!(f, "{}@{revision}", self.repository),
        }
    }
}

/// A run's folder in a model repository: `owner/name[@revision]/folder`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunName {
    model: ModelName,
    folder: String,
}

impl RunName {
    /// `None` if the text is not such a name. No part of one can lead out of the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (second, _) = text.match_indices(['/', ':']).nth(1)?;
        let folder = text[second + 1..].trim_end_matches('/');
        folder.split('/').all(is_word).then_some(Self {
            model: ModelName::parse(&text[..second])?,
            folder: folder.into(),
        })
    }
}

fn is_word(word: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
}

/// A hub and its cache. It has no `Debug`, so that the token stays out of logs.
#[derive(Clone)]
pub struct Hub {
    cache: PathBuf,
    endpoint: String,
    offline: bool,
    token: Option<String>,
}

impl Hub {
    /// Follows `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and `HF_TOKEN`.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    /// As [`Self::from_env`], with the variables that `lookup` gives.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let path = |text: String| sweeps::written_path(&text, Path::new("."));
        let caches = variable("XDG_CACHE_HOME").unwrap_or("~/.cache".into());
        let home = path(variable("HF_HOME").unwrap_or(format!("{caches}/huggingface")));
        let is_on = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        Self {
            cache: variable("HF_HUB_CACHE").map_or(home.join("hub"), path),
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            token: token.map(|token| token.trim().into()),
        }
    }

    /// The folder of one commit of a model, which need not exist yet.
    pub fn snapshot(&self, model: &ModelName, commit: &str) -> PathBuf {
        self.cache
            .join(model.folder_name())
            .join("snapshots")
            .join(commit)
    }

    fn reference(&self, model: &ModelName) -> PathBuf {
        self.cache
            .join(model.folder_name())
            .join("refs")
            .join(&model.revision)
    }

    /// The commit that the cache has for this revision, if it has that commit's `config.json`.
    pub fn cached_commit(&self, model: &ModelName) -> Option<String> {
        self.commit_with(model, CONFIG)
    }

    fn commit_with(&self, model: &ModelName, file: &str) -> Option<String> {
        let commit = match is_commit(&model.revision) {
            true => model.revision.clone(),
            false => fs::read_to_string(self.reference(model))
                .ok()?
                .trim()
                .into(),
        };
        (is_commit(&commit) && self.snapshot(model, &commit).join(file).is_file()).then_some(commit)
    }

    /// The revision's commit. The hub is asked only if the cache does not know, so a branch that
    /// moves never renames finished jobs. Of the files, only `config.json` is downloaded.
    pub fn pin(&self, model: &ModelName) -> Result<String> {
        self.pin_by(model, CONFIG)
            .with_context(|| format!("cannot get the backbone `{model}`"))
    }

    fn pin_by(&self, model: &ModelName, file: &str) -> Result<String> {
        if let Some(commit) = self.commit_with(model, file) {
            return Ok(commit);
        }
        let commit = self.ask_commit(model, file)?;
        let _lock = self.lock(model)?;
        self.require(model, &commit, file, &mut |_| {})?;
        if commit != model.revision {
            files::write(&self.reference(model), commit.as_bytes())?;
        }
        Ok(commit)
    }

    /// Downloads what the cache lacks of a run's configuration and weights, and gives its folder.
    pub fn fetch_run(&self, run: &RunName, progress: &mut dyn FnMut(&str)) -> Result<PathBuf> {
        let (model, file) = (&run.model, |name| format!("{}/{name}", run.folder));
        let commit = self.pin_by(model, &file(CONFIG))?;
        let folder = self.snapshot(model, &commit).join(&run.folder);
        if !RUN_WEIGHTS.iter().any(|name| folder.join(name).is_file()) {
            let _lock = self.lock(model)?;
            let [torch, ours] = RUN_WEIGHTS.map(file);
            let found = self.download(model, &commit, &torch, progress)?
                || self.download(model, &commit, &ours, progress)?;
            ensure!(found, "it has no {torch}");
        }
        Ok(folder)
    }

    /// Downloads what the cache lacks of one commit, and gives its folder.
    pub fn fetch(
        &self,
        model: &ModelName,
        commit: &str,
        progress: &mut dyn FnMut(&str),
    ) -> Result<PathBuf> {
        let folder = self.snapshot(model, commit);
        if folder.join(CONFIG).is_file() && backbone::check_files(&folder).is_ok() {
            return Ok(folder);
        }
        let mut attempt = || {
            let _lock = self.lock(model)?;
            self.require(model, commit, CONFIG, progress)?;
            DecoderConfig::read(&folder)?;
            self.require(model, commit, TOKENIZER, progress)?;
            self.download(model, commit, TOKENIZER_CONFIG, progress)?;
            let found = folder.join(WEIGHT_INDEX).is_file()
                || self.download(model, commit, WEIGHTS, progress)?
                || self.download(model, commit, WEIGHT_INDEX, progress)?;
            ensure!(found, "it has no safetensors weights");
            for name in backbone::weight_names(&folder)? {
                self.require(model, commit, &name, progress)?;
            }
            backbone::check_files(&folder)
        };
        attempt().with_context(|| format!("cannot get the backbone `{model}`"))?;
        Ok(folder)
    }

    /// Makes two sweeps that want one model take turns, so that it is downloaded once.
    fn lock(&self, model: &ModelName) -> Result<File> {
        let folder = self.cache.join(".locks").join(model.folder_name());
        let lock =
            fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("orch.lock")));
        let lock =
            lock.with_context(|| format!("cannot write to the cache {}", self.cache.display()))?;
        lock.lock()?;
        Ok(lock)
    }

    fn ask_commit(&self, model: &ModelName, file: &str) -> Result<String> {
        let mut url = self.url(model, &model.revision, file);
        // A redirect to the file's storage has the commit, which its target lacks. One for a
        // renamed model does not.
        for _ in 0..5 {
            let response = self
                .request("HEAD", &url)?
                .context("the hub has no such model or revision, and there is no such folder")?;
            let header = |name| {
                response
                    .headers()
                    .get(name)
                    .and_then(|value| value.to_str().ok())
            };
            match (header("x-repo-commit"), header("location")) {
                (Some(commit), _) if is_commit(commit) => return Ok(commit.into()),
                (_, Some(path)) if path.starts_with('/') => {
                    url = format!("{}{path}", self.endpoint.trim_end_matches('/'))
                }
                _ => break,
            }
        }
        bail!("{} did not say which commit it is", self.endpoint)
    }

    fn require(
        &self,
        model: &ModelName,
        commit: &str,
        name: &str,
        progress: &mut dyn FnMut(&str),
    ) -> Result<()> {
        ensure!(
            self.download(model, commit, name, progress)?,
            "it has no {name}"
        );
        Ok(())
    }

    /// Brings a file into the cache unless it is there, and says whether the model has it.
    /// The caller holds the lock.
    fn download(
        &self,
        model: &ModelName,
        commit: &str,
        name: &str,
        progress: &mut dyn FnMut(&str),
    ) -> Result<bool> {
        let folder = self.snapshot(model, commit);
        if folder.join(name).is_file() {
            return Ok(true);
        }
        let Some(response) = self.request("GET", &self.url(model, commit, name))? else {
            return Ok(false);
        };
        let size = response
            .body()
            .content_length()
            .filter(|&bytes| bytes >= 1_000_000);
        let size = size
            .map(|bytes| format!(" ({} MB)", bytes / 1_000_000))
            .unwrap_or_default();
        progress(&format!("downloading {name} of {model}{size}"));
        // One name for every attempt, so that killed downloads do not pile up.
        let partial = self.cache.join(model.folder_name()).join("orch.incomplete");
        let saved = save(response.into_body(), &partial, &folder.join(name));
        if saved.is_err() {
            // The failure worth reporting is the download's.
            let _ = fs::remove_file(&partial);
        }
        saved
            .map(|()| true)
            .with_context(|| format!("cannot download {name}"))
    }

    fn url(&self, model: &ModelName, revision: &str, name: &str) -> String {
        let (endpoint, revision) = (
            self.endpoint.trim_end_matches('/'),
            revision.replace('/', "%2F"),
        );
        format!("{endpoint}/{}/resolve/{revision}/{name}", model.repository)
    }

    /// `None` if there is no such file. Only a GET follows redirects, and the token never leaves
    /// the hub's host.
    fn request(&self, method: &str, url: &str) -> Result<Option<Response<Body>>> {
        ensure!(
            !self.offline,
            "it is not whole in the cache {}, and HF_HUB_OFFLINE is set",
            self.cache.display()
        );
        let agent: Agent = Agent::config_builder()
            .tls_config(
                TlsConfig::builder()
                    .root_certs(RootCerts::PlatformVerifier)
                    .build(),
            )
            .http_status_as_error(false)
            .max_redirects(if method == "GET" { 10 } else { 0 })
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .build()
            .into();
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = agent
            .run(request.body(())?)
            .with_context(|| format!("cannot reach {}", self.endpoint))?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                bail!(
                    "the hub answered {status}: check the name, and set HF_TOKEN if the model is private or gated"
                )
            }
            status if status.as_u16() >= 400 => bail!("the hub answered {status} for {url}"),
            _ => Ok(Some(response)),
        }
    }
}

/// Writes a body to `partial`, and moves it to `path` once it is whole and on the disk.
fn save(body: Body, partial: &Path, path: &Path) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::create(partial)?;
    io::copy(&mut body.into_reader(), &mut file)?;
    file.sync_all()?;
    // A proxy's error page must not settle in the cache under a model file's name.
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => {
            serde_json::from_slice::<serde::de::IgnoredAny>(&fs::read(partial)?)
                .context("it is not JSON")?;
        }
        Some("pt") => drop(crate::torch::Archive::open(partial)?),
        _ => backbone::check_weights(partial)?,
    }
    Ok(fs::rename(partial, path)?)
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
