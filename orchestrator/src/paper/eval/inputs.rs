//! Finding the corpus, the annotations and the backbone of a run folder.
//!
//! A place that was given with `--set` is the only one tried. A place in `config.json` may be of
//! another machine, so others follow it, and the file that is read is named.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cover_protocol::annotations::{self, Case};
use cover_protocol::corpus::known::{self, Known};
use cover_protocol::corpus::{Corpus, LabelRange, SplitName};
use cover_protocol::settings::{CUSTOM, CorpusSource, DEMO, Prepare, input};
use cover_protocol::{DataFolder, RunConfig, backbone_folder, demo, prepare};
use serde_json::json;
use store::Store;
use sweeps::Digest;

use crate::machine;
use crate::output::say;
use crate::paper::{stages, stored_inputs};

/// The authors' T, for a corpus that has no processed file to say it.
const FRAMES: usize = 50;

pub struct Inputs<'a> {
    pub config: &'a RunConfig,
    pub data: &'a DataFolder,
    /// An exported run has no absolute paths, but the store that it came from has.
    pub store: Option<Store>,
}

impl Inputs<'_> {
    /// Prepares the run's corpus in the folder `scratch`.
    pub fn corpus(&self, scratch: &Path) -> Result<Corpus> {
        let config = self.config;
        let ends = |range: LabelRange| [range.lo, range.hi];
        let known = known::find(&config.dataset);
        let (dataset, label_range) = match (known, config.params.get("label_range")) {
            (Some(known), _) => (known.name, ends(known.label_range)),
            (None, _) if config.dataset == DEMO => (DEMO, ends(demo::LABEL_RANGE)),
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
        let source = file.as_deref().map_or(CorpusSource::Demo, CorpusSource::of);
        let frames = match (config.frames, source, &file) {
            (Some(frames), ..) => frames,
            (None, CorpusSource::Processed, Some(file)) => prepare::processed_frames(file)?,
            (None, ..) => FRAMES,
        };
        let settings = Prepare {
            dataset: dataset.into(),
            source,
            frames,
            label_range,
        };
        let out = scratch.join(stages::CORPUS);
        prepare::run(&settings, file.as_deref(), &out)?;
        Corpus::open(&out)
    }

    /// `known` is `None` for a user's own corpus.
    fn corpus_file(&self, known: Option<&Known>) -> Result<PathBuf> {
        let config = self.config;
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
        let mut places = Vec::from_iter(config.corpus_file.clone());
        match known {
            Some(known) => {
                let processed = config.data_dir.join(format!("{}.pt", known.name));
                if config.is_overridden("data_dir") {
                    ensure!(
                        processed.exists(),
                        "`data_dir` is set, but {} does not exist\n(hint: name a pickle with --set corpus_file=FILE, or a data folder with --data DIR)",
                        processed.display()
                    );
                    return Ok(processed);
                }
                places.push(processed);
                let others = self.data.places(known);
                places.extend(others.map_err(|fault| anyhow!(fault.message))?);
            }
            None => places.push(config.dataset.clone().into()),
        }
        places.retain(|file| file.is_file());
        let found = match config.corpus_digest {
            Some(digest) => self.with_digest(&places, digest)?,
            None => self.with_frames(&places)?,
        };
        found.with_context(|| self.describe_absence(known))
    }

    /// The file that the run was trained on. Another file in its place is an error.
    fn with_digest(&self, places: &[PathBuf], digest: Digest) -> Result<Option<PathBuf>> {
        for file in places {
            if blake3_of(file)? == digest {
                return Ok(Some(file.clone()));
            }
        }
        if let Some(file) = self.stored(input::CORPUS) {
            return Ok(Some(file));
        }
        match places.first() {
            Some(other) => bail!(
                "{} is not the file that the run was trained on\n(hint: to evaluate on it all the same, name it with --set corpus_file=FILE)",
                other.display()
            ),
            None => Ok(None),
        }
    }

    /// The first file that can give the run's number of frames.
    fn with_frames(&self, places: &[PathBuf]) -> Result<Option<PathBuf>> {
        for file in places {
            let fits = match (self.config.frames, CorpusSource::of(file)) {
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

    fn describe_absence(&self, known: Option<&Known>) -> String {
        let config = self.config;
        let Some(known) = known else {
            return format!(
                "the corpus {} does not exist\n(hint: use --set corpus_file=FILE)",
                config.dataset
            );
        };
        let frames = config.frames.map(|frames| format!(" with {frames} frames"));
        format!(
            "{}{} is neither at {}/{}.pt nor in {}\n(hint: use --data DIR or --set corpus_file=FILE; get it from {})",
            known.title,
            frames.unwrap_or_default(),
            config.data_dir.display(),
            known.name,
            self.data.root.display(),
            known.source
        )
    }

    /// Where the training read this input, if the store knows and the content is unchanged.
    fn stored(&self, role: &str) -> Option<PathBuf> {
        let store = self.store.as_ref()?;
        let input = stored_inputs::in_store(store, self.config.job?, role)?;
        let host = machine::planning_host(store, true);
        input.check_at(&input.path, &host).ok()?;
        Some(input.path)
    }

    /// The test split's cases, if the run's folder of annotations or the data folder's has them.
    pub fn cases(&self, corpus: &Corpus) -> Result<Option<Vec<Case>>> {
        let file = |folder: &Path| annotations::file(folder, corpus.name(), SplitName::Test);
        let named = &self.config.mrbench_dir;
        ensure!(
            !self.config.is_overridden("mrbench_dir") || file(named).exists(),
            "`mrbench_dir` is set, but {} does not exist",
            file(named).display()
        );
        let folders = [named.clone(), self.data.annotations()];
        let Some(folder) = folders.iter().find(|folder| file(folder).exists()) else {
            say(&format!(
                "{} has no test annotations of {}, so MR-Bench-A is left out",
                named.display(),
                corpus.name()
            ));
            return Ok(None);
        };
        say(&format!(
            "reading the annotations from {}",
            file(folder).display()
        ));
        annotations::cases(folder, corpus, corpus.test()).map(Some)
    }

    /// The backbone's folder, which is downloaded first if it has a hub name.
    pub fn backbone(&self) -> Result<PathBuf> {
        let name = self.config.training()?.backbone;
        if Path::new(&name).is_absolute()
            && !self.config.is_overridden("backbone")
            && let Some(folder) = self.stored(input::BACKBONE)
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
