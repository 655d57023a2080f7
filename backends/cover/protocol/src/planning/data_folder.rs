//! Finding corpora and supplied annotations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sweeps::{Diagnostic, GraphBuilder, InputId};

use crate::corpus::known::{self, JudgmentSource, KnownCorpus};
use crate::corpus::{LabelRange, SplitName};
use crate::mrbench_h::Item;
use crate::parameters::BenchmarkFile;
use crate::parameters::types::{is_path, parse_corpus};
use crate::prepare::CorpusSummary;
use crate::settings::{CUSTOM, CorpusSource, DEMO};
use crate::{demo, prepare};

/// The names of a plan's inputs start with one of these prefixes, followed by the corpus's name.
const CORPUS_PREFIX: &str = "corpus ";
const ANNOTATIONS_PREFIX: &str = "annotations of ";
/// MR-Bench-H's file in the data folder, and the name of that input.
const ITEMS: &str = "mrbench_h/test.jsonl";

/// Where the user keeps the corpora. orch never writes there.
#[derive(Clone, Debug, Default)]
pub struct DataFolder {
    /// A folder in the authors' layout, or MMSA's download unchanged.
    pub root: PathBuf,
    /// The files outside `root`, by corpus, from the `[data]` table of the settings.
    pub files: BTreeMap<String, PathBuf>,
}

/// A corpus whose files have been added to the plan's inputs, for one number of frames.
#[derive(Clone, Debug)]
pub(super) struct PinnedDataset {
    /// The corpus's name in job parameters. It is never a path, which would change job ids.
    pub name: &'static str,
    pub source: CorpusSource,
    /// `None` for a user's own pickle, whose range is a parameter.
    pub label_range: Option<LabelRange>,
    pub judges: JudgmentSource,
    pub train_samples: Option<usize>,
    /// See [`CorpusSummary::transposed_text_bert`].
    pub transposed_text_bert: bool,
    pub file: Option<InputId>,
    /// Annotations that the user supplied, which are used in place of training experts.
    pub supplied: Option<InputId>,
}

impl DataFolder {
    /// Finds a dataset's files and adds them to the plan's inputs, or to its missing files.
    pub(super) fn pin(
        &self,
        dataset: &str,
        frames: usize,
        graph: &mut GraphBuilder,
    ) -> Result<PinnedDataset, Diagnostic> {
        if dataset == DEMO {
            graph.note("The demo corpus is synthetic: its figures show the method at work, and are no result.");
            return Ok(PinnedDataset {
                name: DEMO,
                source: CorpusSource::Demo,
                label_range: Some(demo::LABEL_RANGE),
                judges: JudgmentSource::Human,
                train_samples: Some(demo::SAMPLES[0]),
                transposed_text_bert: false,
                file: None,
                supplied: None,
            });
        }
        if is_path(dataset) {
            return pin_own_pickle(dataset, graph);
        }
        let known = parse_corpus(dataset)?;
        let (source, file, summary) = self.pin_corpus(known, frames, graph)?;
        Ok(PinnedDataset {
            name: known.name,
            source,
            label_range: Some(known.label_range),
            judges: known.judges,
            train_samples: summary
                .map(|summary| summary.train_samples)
                .or(known.train_samples),
            transposed_text_bert: summary.is_some_and(|summary| summary.transposed_text_bert),
            file: Some(file),
            supplied: match known.judges {
                JudgmentSource::Human => None,
                JudgmentSource::Experts => self.pin_annotations(known, graph)?,
            },
        })
    }

    /// Checks MR-Bench-H's file and adds it to the plan's inputs, or to its missing files.
    pub(super) fn pin_items(
        &self,
        file: &BenchmarkFile,
        graph: &mut GraphBuilder,
    ) -> Result<InputId, Diagnostic> {
        let name = match file {
            BenchmarkFile::Path(path) => path,
            BenchmarkFile::InDataFolder | BenchmarkFile::Disabled => ITEMS,
        };
        let path = self.root.join(name);
        if !path.exists() {
            let source = "MR-Bench-H: get it from data/test.jsonl of https://huggingface.co/datasets/Bluexxx/MR-Bench-H";
            return graph.missing(name, &path, source);
        }
        Item::read_all(&path)
            .map_err(|error| Diagnostic::from_error(error).about(&["mrbench_h"]))?;
        graph.file(name, &path)
    }

    /// The paths at which the plan's input of this name could be on this host.
    pub(super) fn locate(&self, input: &str) -> Vec<PathBuf> {
        if input == ITEMS {
            return vec![self.root.join(ITEMS)];
        }
        if input.starts_with(ANNOTATIONS_PREFIX) {
            return vec![self.annotations()];
        }
        let corpus = input
            .strip_prefix(CORPUS_PREFIX)
            .and_then(|rest| rest.split_once(' '));
        let Some((known, kind)) = corpus.and_then(|(name, kind)| Some((known::find(name)?, kind)))
        else {
            return Vec::new();
        };
        let candidates = self.places(known).unwrap_or_default();
        candidates
            .into_iter()
            .filter(|path| input_suffix(CorpusSource::from_path(path)) == kind)
            .collect()
    }

    /// The paths at which a corpus could be, the preferred one first. A path in `[data]` is the
    /// only one.
    pub fn places(&self, known: &KnownCorpus) -> Result<Vec<PathBuf>, Diagnostic> {
        let mut configured = None;
        for (name, path) in &self.files {
            let named = parse_corpus(name).map_err(|error| Diagnostic {
                message: format!("{} in `[data]`", error.message),
                ..error
            })?;
            if named.name == known.name {
                configured = Some(path);
            }
        }
        if let Some(path) = configured {
            return Ok(vec![path.clone()]);
        }
        let processed = self.root.join(format!("processed/{}.pt", known.name));
        let folders = [self.root.join("raw"), self.root.clone()];
        let names = || [&known.raw_file].into_iter().chain(known.downloaded_files);
        let pickles = folders
            .iter()
            .flat_map(|folder| names().map(|name| folder.join(name)));
        Ok([processed].into_iter().chain(pickles).collect())
    }

    /// Pins the first usable file of a corpus. The summary is `None` if the file is missing.
    fn pin_corpus(
        &self,
        known: &KnownCorpus,
        frames: usize,
        graph: &mut GraphBuilder,
    ) -> Result<(CorpusSource, InputId, Option<CorpusSummary>), Diagnostic> {
        let name = |source| format!("{CORPUS_PREFIX}{} {}", known.name, input_suffix(source));
        let candidates = self.places(known)?;
        let mut advice = format!("{}: get it from {}", known.title, known.source);
        for path in candidates.iter().filter(|path| path.exists()) {
            let source = CorpusSource::from_path(path);
            if source == CorpusSource::Processed {
                let found = prepare::processed_frames(path).map_err(Diagnostic::from_error)?;
                if found != frames {
                    let mismatch = format!("{} has {found} frames, not {frames}", path.display());
                    if candidates.len() == 1 {
                        return Err(Diagnostic::new(mismatch).about(&["frames", "dataset"]));
                    }
                    advice = format!("{advice} ({mismatch})");
                    continue;
                }
            }
            let summary = match source {
                CorpusSource::Processed => prepare::inspect_processed(path),
                CorpusSource::Raw | CorpusSource::Demo => prepare::inspect_pickle(path),
            };
            let summary =
                summary.map_err(|error| Diagnostic::from_error(error).about(&["dataset"]))?;
            return Ok((source, graph.file(&name(source), path)?, Some(summary)));
        }
        let expected = candidates
            .iter()
            .find(|path| CorpusSource::from_path(path) == CorpusSource::Raw)
            .unwrap_or(&candidates[0]);
        Ok((
            CorpusSource::Raw,
            graph.missing(&name(CorpusSource::Raw), expected, &advice)?,
            None,
        ))
    }

    /// The folder of supplied MR-Bench-A annotations.
    pub fn annotations(&self) -> PathBuf {
        self.root.join("mrbench_a")
    }

    /// Pins the supplied annotations, if any split has them. The other splits' files are then
    /// required.
    fn pin_annotations(
        &self,
        known: &KnownCorpus,
        graph: &mut GraphBuilder,
    ) -> Result<Option<InputId>, Diagnostic> {
        let folder = self.annotations();
        let names =
            SplitName::REQUIRED.map(|split| format!("{}_{}.jsonl", known.name, split.as_str()));
        let absent: Vec<_> = names
            .iter()
            .filter(|name| !folder.join(name).is_file())
            .collect();
        for name in &absent {
            let compressed = folder.join(format!("{name}.gz"));
            if compressed.is_file() {
                let message = format!(
                    "{} is compressed, and supplied annotations must be plain JSONL",
                    compressed.display()
                );
                return Err(Diagnostic::new(message).hint("unpack it with `gunzip`"));
            }
        }
        if absent.len() == names.len() {
            return Ok(None);
        }
        for name in absent {
            let advice = "MR-Bench-A annotations, which the other splits have: get them from data/mrbench_a of https://github.com/peacelwh/CoVeR";
            graph.missing(name, &folder.join(name), advice)?;
        }
        graph
            .folder(
                &format!("{ANNOTATIONS_PREFIX}{}", known.name),
                &folder,
                &names,
            )
            .map(Some)
    }
}

/// Pins a `dataset` that is a path.
fn pin_own_pickle(dataset: &str, graph: &mut GraphBuilder) -> Result<PinnedDataset, Diagnostic> {
    let path = Path::new(dataset);
    let (file, summary) = if path.exists() {
        let summary = prepare::inspect_pickle(path)
            .map_err(|error| Diagnostic::from_error(error).about(&["dataset"]))?;
        (graph.file(dataset, path)?, Some(summary))
    } else {
        (
            graph.missing(dataset, path, "the pickle that `dataset` names")?,
            None,
        )
    };
    if summary.is_some_and(|summary| summary.has_partial_unimodal_labels) {
        graph.note("A corpus has unimodal labels in only some of its splits, so experts' judgments take their place in all.");
    }
    let human = summary
        .as_ref()
        .is_some_and(|summary| summary.has_unimodal_labels);
    Ok(PinnedDataset {
        name: CUSTOM,
        source: CorpusSource::Raw,
        label_range: None,
        judges: if human {
            JudgmentSource::Human
        } else {
            JudgmentSource::Experts
        },
        train_samples: summary.map(|summary| summary.train_samples),
        transposed_text_bert: summary.is_some_and(|summary| summary.transposed_text_bert),
        file: Some(file),
        supplied: None,
    })
}

fn input_suffix(source: CorpusSource) -> &'static str {
    match source {
        CorpusSource::Processed => "(processed)",
        CorpusSource::Raw | CorpusSource::Demo => "(raw)",
    }
}
