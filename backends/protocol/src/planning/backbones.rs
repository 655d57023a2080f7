//! Finding and pinning the decoder that a run names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sweeps::{Fault, Graph, InputId};

use super::{fault, is_path};
use crate::backbone::{self, CONFIG, DEMO_LAYERS, DecoderConfig, TOKENIZER, TOKENIZER_CONFIG};
use crate::hub::{Hub, ModelName};
use crate::settings::DEMO;

/// What planning knows of a backbone.
#[derive(Clone, Debug)]
pub(super) struct Backbone {
    /// Its name in a job's parameters, where no path and no branch may appear.
    pub name: String,
    pub files: Option<InputId>,
    /// `None` until its `config.json` is at hand.
    pub layers: Option<usize>,
    /// The weights of one layer, roughly, to estimate costs.
    pub layer_size: f64,
}

impl Backbone {
    /// Adds a backbone to the plan's inputs, its missing files or its downloads.
    pub fn pin(name: &str, hub: &Hub, graph: &mut Graph) -> Result<Self, Fault> {
        // A baseline's run names none, and needs files no more than the demo does.
        if name == DEMO || name.is_empty() {
            return Ok(Self {
                name: DEMO.into(),
                files: None,
                layers: Some(DEMO_LAYERS),
                layer_size: 1e5,
            });
        }
        let Some(model) = ModelName::parse(name) else {
            return Self::pin_folder(name, graph);
        };
        let Some(commit) = hub.cached_commit(&model) else {
            return Ok(Self::new(&model.repository, graph.download(name)?, None));
        };
        let folder = hub.snapshot(&model, &commit);
        let config = DecoderConfig::read(&folder).map_err(fault)?;
        Ok(Self::new(
            &model.repository,
            graph.revision(name, &folder, &commit)?,
            Some(config),
        ))
    }

    fn pin_folder(name: &str, graph: &mut Graph) -> Result<Self, Fault> {
        let folder = Path::new(name);
        if !folder.exists() {
            let source =
                "the model folder that `backbone` names; a hub name looks like Qwen/Qwen3-0.6B";
            return Ok(Self::new(
                "folder",
                graph.missing(name, folder, source)?,
                None,
            ));
        }
        let config = DecoderConfig::read(folder).map_err(fault)?;
        let mut names = backbone::check_files(folder).map_err(fault)?;
        names.extend([CONFIG, TOKENIZER, TOKENIZER_CONFIG].map(String::from));
        Ok(Self::new(
            "folder",
            graph.folder(name, folder, &names)?,
            Some(config),
        ))
    }

    fn new(name: &str, files: InputId, config: Option<DecoderConfig>) -> Self {
        let width = config
            .as_ref()
            .map_or(1024.0, |config| config.hidden_size as f64);
        Self {
            name: name.into(),
            files: Some(files),
            layers: config.map(|config| config.layers),
            layer_size: 14.0 * width * width,
        }
    }
}

/// The folder of a [`super::RunConfig`]'s backbone, which is downloaded first if it has a hub name
/// and is not in the cache. `progress` is told of each file as it starts.
pub fn backbone_folder(name: &str, progress: &mut dyn FnMut(&str)) -> Result<PathBuf> {
    if is_path(name) {
        backbone::check_files(name.as_ref())?;
        return Ok(name.into());
    }
    let hub = Hub::from_env();
    let model = ModelName::parse(name).with_context(|| format!("`{name}` is not a hub name"))?;
    let commit = hub.pin(&model)?;
    hub.fetch(&model, &commit, progress)
}
