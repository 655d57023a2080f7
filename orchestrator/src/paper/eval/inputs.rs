//! Finds the corpus, the annotations and the backbone of a run folder.
//!
//! A path that was given with `--set` is the only one tried. A path in `config.json` may belong to
//! another machine, so the usual locations are tried after it, and the file that is read is printed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cover_protocol::annotations::{self, Case};
use cover_protocol::corpus::known::{self, KnownCorpus};
use cover_protocol::corpus::{Corpus, LabelRange, SplitName};
use cover_protocol::settings::{CUSTOM, CorpusSource, DEMO, PrepareSettings, input};
use cover_protocol::{DataFolder, SavedRunConfig, backbone_folder, demo, outputs, prepare};
use diagnostic::{Diagnostic, UsageError};
use engine::machine;
use serde_json::json;
use store::Store;
use sweeps::Digest;

use crate::output::say;
use crate::paper::stored_inputs;

/// The number of frames that the authors use. It applies if neither `config.json` nor a processed
/// corpus file gives one.
const DEFAULT_FRAMES: usize = 50;

/// A run folder's configuration, and the locations in which its inputs are looked for.
pub struct RunInputs {
    pub config: SavedRunConfig,
    pub data: DataFolder,
    /// An exported run has no absolute paths, but the store that it was exported from does.
    pub store: Option<Store>,
}

impl RunInputs {
    /// Prepares the run's corpus in the folder `scratch`.
    pub fn corpus(&self, scratch: &Path) -> Result<Corpus> {
        let config = &self.config;
        let bounds = |range: LabelRange| [range.lo, range.hi];
        let known = known::find(&config.dataset);
        let (dataset, label_range) = match (known, config.params.get("label_range")) {
            (Some(known), _) => (known.name, bounds(known.label_range)),
            (None, _) if config.dataset == DEMO => (DEMO, bounds(demo::LABEL_RANGE)),
            (None, Some(range)) => (CUSTOM, serde_json::from_value(json!(range))?),
            (None, None) => bail!(
                "`{}` is neither one of the paper's corpora nor the path of a pickle with a `label_range`",
                config.dataset
            ),
        };
        let file = if dataset == DEMO {
            None
        } else {
            let file = self.corpus_file(known)?;
            say(&format!("reading the corpus from {}", file.display()));
            Some(file)
        };
        let source = file
            .as_deref()
            .map_or(CorpusSource::Demo, CorpusSource::from_path);
        let frames = match (config.frames, source, &file) {
            (Some(frames), ..) => frames,
            (None, CorpusSource::Processed, Some(file)) => prepare::processed_frames(file)?,
            (None, ..) => DEFAULT_FRAMES,
        };
        let settings = PrepareSettings {
            dataset: dataset.into(),
            source,
            frames,
            label_range,
        };
        let out = scratch.join(outputs::CORPUS);
        prepare::run(&settings, file.as_deref(), &out)?;
        Corpus::open(&out)
    }

    /// Finds the corpus's file. `known` is `None` for a user's own corpus.
    fn corpus_file(&self, known: Option<&KnownCorpus>) -> Result<PathBuf> {
        let config = &self.config;
        if config.is_overridden("corpus_file")
            && let Some(file) = &config.corpus_file
        {
            ensure!(
                file.exists(),
                "`corpus_file` is set to {}, which does not exist",
                file.display()
            );
            return Ok(file.clone());
        }
        let mut candidates = Vec::from_iter(config.corpus_file.clone());
        match known {
            Some(known) => {
                let processed = config.data_dir.join(format!("{}.pt", known.name));
                if config.is_overridden("data_dir") {
                    if !processed.exists() {
                        let message = format!(
                            "`data_dir` is set, but {} does not exist",
                            processed.display()
                        );
                        bail!(Diagnostic::new(message).hint("name a pickle with --set corpus_file=FILE, or a data folder with --data DIR"));
                    }
                    return Ok(processed);
                }
                candidates.push(processed);
                let others = self.data.places(known);
                candidates.extend(others.map_err(|error| anyhow!(error.message))?);
            }
            None => candidates.push(config.dataset.clone().into()),
        }
        candidates.retain(|file| file.is_file());
        let found = match config.corpus_digest {
            Some(digest) => self.find_by_digest(&candidates, digest)?,
            None => self.find_by_frames(&candidates)?,
        };
        Ok(found.ok_or_else(|| self.corpus_not_found(known))?)
    }

    /// Finds the file that the run was trained on, among the candidates or through the store. Fails
    /// if there are candidates but all differ from that file.
    fn find_by_digest(&self, candidates: &[PathBuf], digest: Digest) -> Result<Option<PathBuf>> {
        for file in candidates {
            if blake3_of(file)? == digest {
                return Ok(Some(file.clone()));
            }
        }
        if let Some(file) = self.stored_path(input::CORPUS) {
            return Ok(Some(file));
        }
        if let Some(other) = candidates.first() {
            let message = format!(
                "{} is not the file that the run was trained on",
                other.display()
            );
            bail!(
                Diagnostic::new(message)
                    .hint("to evaluate on it all the same, name it with --set corpus_file=FILE")
            );
        }
        Ok(None)
    }

    /// Finds the first candidate that can be prepared with the run's number of frames.
    fn find_by_frames(&self, candidates: &[PathBuf]) -> Result<Option<PathBuf>> {
        for file in candidates {
            let fits = match (self.config.frames, CorpusSource::from_path(file)) {
                (Some(frames), CorpusSource::Processed) => {
                    prepare::processed_frames(file)? == frames
                }
                _ => true,
            };
            if fits {
                return Ok(Some(file.clone()));
            }
        }
        Ok(None)
    }

    /// The error for a corpus that is in none of its locations.
    fn corpus_not_found(&self, known: Option<&KnownCorpus>) -> Diagnostic {
        let config = &self.config;
        let Some(known) = known else {
            return Diagnostic::new(format!("the corpus {} does not exist", config.dataset))
                .hint("use --set corpus_file=FILE");
        };
        let frames = config.frames.map(|frames| format!(" with {frames} frames"));
        let message = format!(
            "{}{} is neither at {}/{}.pt nor in {}",
            known.title,
            frames.unwrap_or_default(),
            config.data_dir.display(),
            known.name,
            self.data.root.display(),
        );
        Diagnostic::new(message).hint(format!(
            "use --data DIR or --set corpus_file=FILE; get it from {}",
            known.source
        ))
    }

    /// The path at which the training read the input with this role, if the store has the training's
    /// plan and the input is unchanged.
    fn stored_path(&self, role: &str) -> Option<PathBuf> {
        let store = self.store.as_ref()?;
        let input = stored_inputs::in_store(store, self.config.job?, role)?;
        let context = machine::planning_host(store, true);
        input.check_at(&input.path, &context).ok()?;
        Some(input.path)
    }

    /// The annotations of the test split, from `mrbench_dir` or else from the data folder.
    pub fn cases(&self, corpus: &Corpus) -> Result<Option<Vec<Case>>, UsageError> {
        let file = |folder: &Path| annotations::file(folder, corpus.name(), SplitName::Test);
        let configured = &self.config.mrbench_dir;
        if self.config.is_overridden("mrbench_dir") && !file(configured).exists() {
            let message = format!(
                "`mrbench_dir` is set, but {} does not exist",
                file(configured).display()
            );
            return Err(UsageError::new(message));
        }
        let folders = [configured.clone(), self.data.annotations()];
        let Some(folder) = folders.iter().find(|folder| file(folder).exists()) else {
            say(&format!(
                "{} has no test annotations of {}, so MR-Bench-A is left out",
                configured.display(),
                corpus.name()
            ));
            return Ok(None);
        };
        say(&format!(
            "reading the annotations from {}",
            file(folder).display()
        ));
        Ok(Some(annotations::cases(folder, corpus, corpus.test())?))
    }

    /// The backbone's folder, which is downloaded first if it has a hub name.
    pub fn backbone(&self) -> Result<PathBuf> {
        let name = self.config.training()?.backbone;
        if Path::new(&name).is_absolute()
            && !self.config.is_overridden("backbone")
            && let Some(folder) = self.stored_path(input::BACKBONE)
        {
            return Ok(folder);
        }
        backbone_folder(&name, &mut say)
            .context("cannot get the backbone (another can be named with --set llm_path=FOLDER)")
    }
}

fn blake3_of(file: &Path) -> Result<Digest> {
    formats::files::read_mapped(file, |bytes| Ok(blake3::hash(&bytes).into()))
}
