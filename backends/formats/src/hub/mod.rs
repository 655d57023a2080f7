//! Downloads models from the Hugging Face hub into the cache that `huggingface_hub` uses.

mod client;
mod names;
mod partial;
mod retry;

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use names::{ModelName, Subfolder};

use crate::backbone::{
    self, CONFIG, DecoderConfig, TOKENIZER, TOKENIZER_CONFIG, WEIGHT_INDEX, WEIGHTS,
};
use crate::files;
use client::Client;
use names::is_commit;
use partial::PartialFile;

/// A hub and its local cache. `Debug` is not derived, so that the token stays out of logs.
#[derive(Clone)]
pub struct Hub {
    cache: PathBuf,
    client: Client,
    /// In offline mode, the environment variable that selected it.
    offline: Option<&'static str>,
}

impl Hub {
    /// Reads the cache folder, endpoint, token and offline mode from `huggingface_hub`'s
    /// environment variables.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    /// Like [`Self::from_env`], with the variables that `lookup` returns.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let path = |text: String| {
            let expanded = shellexpand::env_with_context_no_errors(&text, &lookup);
            let path = Path::new(".").join(&*shellexpand::tilde(&expanded));
            std::path::absolute(&path).unwrap_or(path)
        };
        let is_on = |name: &&str| {
            let value = variable(name).unwrap_or_default().to_lowercase();
            ["1", "true", "yes", "on"].contains(&&*value)
        };
        let caches = variable("XDG_CACHE_HOME").unwrap_or("~/.cache".into());
        let home = path(variable("HF_HOME").unwrap_or(format!("{caches}/huggingface")));
        let cache = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let token_file = variable("HF_TOKEN_PATH").map_or(home.join("token"), path);
        let token = variable("HF_TOKEN")
            .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| fs::read_to_string(token_file).ok())
            .filter(|_| !is_on(&"HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let offline_variable = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
            .into_iter()
            .find(|name| variable(name).is_some());
        Self {
            cache: cache.map_or(home.join("hub"), path),
            client: Client::new(variable("HF_ENDPOINT").as_deref(), token.as_deref()),
            offline: offline_variable.filter(is_on),
        }
    }

    /// The folder of one commit of a model, which need not exist yet.
    pub fn snapshot(&self, model: &ModelName, commit: &str) -> PathBuf {
        self.cache
            .join(model.folder_name())
            .join("snapshots")
            .join(commit)
    }

    /// The file in which the cache records the commit of a branch or a tag.
    fn ref_file(&self, model: &ModelName) -> PathBuf {
        self.cache
            .join(model.folder_name())
            .join("refs")
            .join(&model.revision)
    }

    /// The commit that the cache has for this revision, if it has that commit's `config.json`.
    pub fn cached_commit(&self, model: &ModelName) -> Option<String> {
        self.cached_commit_with(model, CONFIG)
    }

    /// The commit of the model's revision, if the cache has `file` at that commit.
    fn cached_commit_with(&self, model: &ModelName, file: &str) -> Option<String> {
        let commit = if model.is_pinned() {
            model.revision.clone()
        } else {
            fs::read_to_string(self.ref_file(model)).ok()?.trim().into()
        };
        (is_commit(&commit) && self.snapshot(model, &commit).join(file).is_file()).then_some(commit)
    }

    /// Resolves the model's revision to a commit, and downloads only its `config.json`. The hub is
    /// asked only if the cache does not know the revision. Other programs that share the cache may
    /// move a branch to a newer commit.
    pub fn pin(&self, model: &ModelName) -> Result<String> {
        self.pin_by_file(model, CONFIG)
            .with_context(|| format!("cannot get the backbone `{model}`"))
    }

    /// Like [`Self::pin`], with another file than `config.json`.
    fn pin_by_file(&self, model: &ModelName, file: &str) -> Result<String> {
        if let Some(commit) = self.cached_commit_with(model, file) {
            return Ok(commit);
        }
        let commit = self.online_client()?.commit(model, file)?;
        let _lock = self.lock(model)?;
        self.download_required(model, &commit, file, &mut |_| {})?;
        if commit != model.revision {
            files::write(&self.ref_file(model), commit.as_bytes())?;
        }
        Ok(commit)
    }

    /// Downloads the `config.json` of a folder in a repository, and the first of `weight_files` that
    /// the folder has. Returns the folder's path in the cache.
    pub fn fetch_subfolder(
        &self,
        subfolder: &Subfolder,
        weight_files: &[&str],
        progress: &mut dyn FnMut(&str),
    ) -> Result<PathBuf> {
        let model = &subfolder.model;
        let in_repository = |name: &str| format!("{}/{name}", subfolder.path);
        let commit = self.pin_by_file(model, &in_repository(CONFIG))?;
        let folder = self.snapshot(model, &commit).join(&subfolder.path);
        if weight_files.iter().any(|name| folder.join(name).is_file()) {
            return Ok(folder);
        }
        let _lock = self.lock(model)?;
        for name in weight_files {
            if self.download(model, &commit, &in_repository(name), progress)? {
                return Ok(folder);
            }
        }
        bail!("it has no {}", in_repository(weight_files[0]))
    }

    /// Downloads the config, tokenizer and weights of one commit, unless they are cached, and
    /// returns their folder. `progress` gets a message as each download starts.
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
            self.download_required(model, commit, CONFIG, progress)?;
            DecoderConfig::read(&folder)?;
            self.download_required(model, commit, TOKENIZER, progress)?;
            self.download(model, commit, TOKENIZER_CONFIG, progress)?;
            let found = folder.join(WEIGHT_INDEX).is_file()
                || self.download(model, commit, WEIGHTS, progress)?
                || self.download(model, commit, WEIGHT_INDEX, progress)?;
            ensure!(found, "it has no safetensors weights");
            for name in backbone::weight_names(&folder)? {
                self.download_required(model, commit, &name, progress)?;
            }
            backbone::check_files(&folder)
        };
        attempt().with_context(|| format!("cannot get the backbone `{model}`"))?;
        Ok(folder)
    }

    /// Locks the model's cache folder, so that concurrent processes download each file once.
    fn lock(&self, model: &ModelName) -> Result<File> {
        let folder = self.cache.join(".locks").join(model.folder_name());
        let lock =
            fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("orch.lock")));
        let lock =
            lock.with_context(|| format!("cannot write to the cache {}", self.cache.display()))?;
        lock.lock()?;
        Ok(lock)
    }

    /// The HTTP client, or an error in offline mode.
    fn online_client(&self) -> Result<&Client> {
        if let Some(variable) = self.offline {
            let cache = self.cache.display();
            bail!("it is not whole in the cache {cache}, and {variable} is set");
        }
        Ok(&self.client)
    }

    /// Downloads a file, and fails if the repository does not have it.
    fn download_required(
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

    /// Downloads a file unless it is cached. Returns false if the model has no such file. The
    /// caller must hold the lock.
    fn download(
        &self,
        model: &ModelName,
        commit: &str,
        name: &str,
        progress: &mut dyn FnMut(&str),
    ) -> Result<bool> {
        let path = self.snapshot(model, commit).join(name);
        if path.is_file() {
            return Ok(true);
        }
        // A commit's files never change, so an earlier attempt's partial file can be continued.
        let partial = format!("blobs/{commit}--{}.incomplete", name.replace('/', "--"));
        let partial = PartialFile(self.cache.join(model.folder_name()).join(partial));
        let failure = || format!("cannot download {name}");
        loop {
            let before = partial.len();
            let Some(transfer) = self.online_client()?.get(model, commit, name, before)? else {
                return Ok(false);
            };
            progress(&format!(
                "downloading {name} of {model}{}",
                transfer.size_note()
            ));
            match partial.receive(transfer) {
                Ok(()) => return partial.finish(&path).map(|()| true).with_context(failure),
                // The transfer broke off but made progress, so continue it.
                Err(_) if partial.len() > before => {}
                Err(error) => return Err(error).with_context(failure),
            }
        }
    }
}
