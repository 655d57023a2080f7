//! Finding and pinning the decoder that a run names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sweeps::{Diagnostic, GraphBuilder, InputId};

use crate::demo;
use crate::parameters::types::is_path;
use crate::settings::DEMO;
use formats::backbone::{self, CONFIG, DecoderConfig, TOKENIZER, TOKENIZER_CONFIG};
use formats::hub::{Hub, ModelName};

/// A backbone whose files have been added to the plan's inputs.
#[derive(Clone, Debug)]
pub(super) struct PinnedBackbone {
    /// The backbone's name in job parameters. It has no path and no branch, which would change job
    /// ids.
    pub name: String,
    pub files: Option<InputId>,
    /// The number of layers; `None` until `config.json` has been downloaded.
    pub layers: Option<usize>,
    /// The approximate number of weights in a layer, for cost estimates.
    pub weights_per_layer: f64,
    /// See [`backbone::overrides_rope_parameters`].
    pub overrides_rope_parameters: bool,
}

impl PinnedBackbone {
    /// The built-in backbone, which has no files.
    pub fn demo() -> Self {
        Self {
            name: DEMO.into(),
            files: None,
            layers: Some(demo::BACKBONE_LAYERS),
            weights_per_layer: 1e5,
            overrides_rope_parameters: false,
        }
    }

    /// Adds a backbone to the plan's inputs, its missing files or its downloads. A hub model is
    /// taken at `stored_commit` if there is one, and else at the commit that the cache has.
    pub fn pin(
        name: &str,
        stored_commit: Option<&str>,
        hub: &Hub,
        graph: &mut GraphBuilder,
    ) -> Result<Self, Diagnostic> {
        if name == DEMO {
            return Ok(Self::demo());
        }
        let Some(model) = ModelName::parse(name) else {
            return Self::pin_folder(name, graph);
        };
        let wanted = stored_commit.map_or(model.clone(), |commit| model.at(commit));
        if let Some(commit) = hub.cached_commit(&wanted) {
            let folder = hub.snapshot(&model, &commit);
            let files = graph.revision(name, &folder, &commit)?;
            return Self::with_config(&model.repository, files, &folder)
                .map_err(Diagnostic::from_error);
        }
        let download = graph.download(&wanted.to_string())?;
        let files = match stored_commit {
            // Job ids depend only on the commit, so a dry run can still tell which jobs are done.
            Some(commit) => graph.revision(name, &hub.snapshot(&model, commit), commit)?,
            None => download,
        };
        Ok(Self::without_config(&model.repository, files))
    }

    /// Checks a local model folder and adds its files as an input, or records that it is missing.
    fn pin_folder(name: &str, graph: &mut GraphBuilder) -> Result<Self, Diagnostic> {
        let folder = Path::new(name);
        if !folder.exists() {
            let source =
                "the model folder that `backbone` names; a hub name looks like Qwen/Qwen3-0.6B";
            return Ok(Self::without_config(
                "folder",
                graph.missing(name, folder, source)?,
            ));
        }
        read_config(folder).map_err(Diagnostic::from_error)?;
        let mut names = backbone::check_files(folder).map_err(Diagnostic::from_error)?;
        names.extend([CONFIG, TOKENIZER, TOKENIZER_CONFIG].map(String::from));
        Self::with_config("folder", graph.folder(name, folder, &names)?, folder)
            .map_err(Diagnostic::from_error)
    }

    /// A backbone whose `config.json` is in `folder`.
    fn with_config(name: &str, files: InputId, folder: &Path) -> Result<Self> {
        let config = read_config(folder)?;
        Ok(Self {
            layers: Some(config.layers),
            weights_per_layer: weights_per_layer(config.hidden_size),
            overrides_rope_parameters: backbone::overrides_rope_parameters(folder)?,
            ..Self::without_config(name, files)
        })
    }

    /// A backbone whose `config.json` is not available yet.
    fn without_config(name: &str, files: InputId) -> Self {
        Self {
            name: name.into(),
            files: Some(files),
            layers: None,
            weights_per_layer: weights_per_layer(1024),
            overrides_rope_parameters: false,
        }
    }
}

/// Reads a backbone's `config.json`, and checks that the fusion head can be built on the backbone.
fn read_config(folder: &Path) -> Result<DecoderConfig> {
    let config = DecoderConfig::read(folder)?;
    ensure!(
        config.hidden_size.is_multiple_of(4),
        "cannot use {}: `hidden_size` must be a multiple of 4 for the fusion head, not {}",
        folder.join(CONFIG).display(),
        config.hidden_size
    );
    Ok(config)
}

fn weights_per_layer(width: usize) -> f64 {
    14.0 * (width as f64).powi(2)
}

/// The folder of a [`super::SavedRunConfig`]'s backbone, which is downloaded first if it has a hub name
/// and is not in the cache. `progress` is told of each file as it starts.
pub fn backbone_folder(name: &str, progress: &mut dyn FnMut(&str)) -> Result<PathBuf> {
    if is_path(name) {
        backbone::check_files(name.as_ref())?;
        read_config(name.as_ref())?;
        return Ok(name.into());
    }
    let hub = Hub::from_env();
    let model = ModelName::parse(name).with_context(|| format!("`{name}` is not a hub name"))?;
    let commit = hub.pin(&model)?;
    read_config(&hub.snapshot(&model, &commit))
        .with_context(|| format!("cannot get the backbone `{model}`"))?;
    hub.fetch(&model, &commit, progress)
}
