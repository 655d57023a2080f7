//! A training's whole state in one file, written while the next steps run.

use super::Learner;
use crate::Backend;
use crate::kernels::Moments;
use crate::parameters::{StateDict, Weights};
use crate::tensor_file;
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The version of the file's layout.
const FORMAT: u32 = 1;
const NOTE: &str = "checkpoint";
/// Present only in the middle of a group of batches.
const SUM: &str = "sum";
const TENSORS: [&str; 7] = [
    "weights",
    "mean",
    "square",
    "average",
    "statistics",
    "best.trained",
    "best.statistics",
];

/// How far a training has got, and what it has seen.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    /// The current stage, and the epochs of those before it.
    pub stage: usize,
    pub earlier_epochs: usize,
    pub steps_done: u64,
    /// The steps made in the current epoch.
    pub step: usize,
    /// The current epoch's samples, seconds, and sums of each loss part over its samples.
    pub samples: usize,
    pub seconds: f64,
    pub sums: Vec<(String, f64)>,
    /// An entry for each finished epoch.
    pub history: Vec<Value>,
    pub best_score: Option<f64>,
}

#[derive(Clone)]
pub struct State {
    pub learner: Learner,
    pub best: Weights,
    pub record: Record,
}

#[derive(Serialize, Deserialize)]
struct Note {
    format: u32,
    counts: Vec<u64>,
    record: Record,
    /// Of the tensors' values. Older checkpoints have none.
    #[serde(default)]
    checksum: Option<u32>,
}

fn checksum(named: &StateDict) -> u32 {
    let values = named
        .values()
        .map(|(_, values)| bytemuck::cast_slice(values));
    formats::files::crc32(values)
}

impl State {
    pub fn new(initial: Weights) -> Self {
        Self {
            learner: Learner::new(initial.clone()),
            best: initial,
            record: Record::default(),
        }
    }

    fn write(self, backend: &Backend, path: &Path) -> Result<()> {
        let Learner {
            moments:
                Moments {
                    weights,
                    mean,
                    square,
                    average,
                },
            statistics,
            counts,
            sum,
        } = self.learner;
        let mut named = StateDict::new();
        let tensors = TENSORS.into_iter().zip([
            weights,
            mean,
            square,
            average,
            statistics,
            self.best.trained,
            self.best.statistics,
        ]);
        for (name, tensor) in tensors.chain(sum.map(|sum| (SUM, sum))) {
            named.insert(
                name.to_string(),
                (tensor.dims().to_vec(), backend.read(tensor)?),
            );
        }
        let note = serde_json::to_string(&Note {
            format: FORMAT,
            counts,
            record: self.record,
            checksum: Some(checksum(&named)),
        })?;
        tensor_file::write(path, &named, Some([(NOTE.to_owned(), note)].into()))
    }

    /// The state in a file, for a model whose weights are shaped like `like`.
    pub fn read(backend: &Backend, path: &Path, like: &Weights) -> Result<Self> {
        let (mut named, notes) = tensor_file::read(path)?;
        let Note {
            format,
            counts,
            record,
            checksum: recorded,
        } = serde_json::from_str(notes.get(NOTE).context("it is not a checkpoint")?)?;
        ensure!(
            format == FORMAT,
            "it has format {format}, and this release reads format {FORMAT}"
        );
        ensure!(
            recorded.is_none_or(|recorded| recorded == checksum(&named)),
            "its tensors are damaged"
        );
        let has_sum = named.contains_key(SUM);
        let mut tensor = |name: &str| {
            let (shape, values) = named
                .remove(name)
                .with_context(|| format!("it has no `{name}`"))?;
            let wanted = if name.ends_with("statistics") {
                &like.statistics
            } else {
                &like.trained
            };
            ensure!(shape == wanted.dims(), "its `{name}` is of another model");
            Ok(backend.row(values))
        };
        let [
            weights,
            mean,
            square,
            average,
            statistics,
            trained,
            best_statistics,
        ] = TENSORS.map(&mut tensor);
        let moments = Moments {
            weights: weights?,
            mean: mean?,
            square: square?,
            average: average?,
        };
        Ok(Self {
            learner: Learner {
                moments,
                statistics: statistics?,
                counts,
                sum: has_sum.then(|| tensor(SUM)).transpose()?,
            },
            best: Weights {
                trained: trained?,
                statistics: best_statistics?,
            },
            record,
        })
    }
}

/// Writes checkpoints one at a time on a thread of its own. Tensors are values, so the steps that
/// run meanwhile do not change what it writes.
pub struct Saver {
    backend: Backend,
    path: PathBuf,
    last: Instant,
    writing: Option<JoinHandle<Result<()>>>,
}

impl Saver {
    pub fn new(backend: &Backend, path: &Path) -> Self {
        Self {
            backend: backend.clone(),
            path: path.to_owned(),
            last: Instant::now(),
            writing: None,
        }
    }

    /// Starts a checkpoint if the last began at least `interval` ago and is on the disk. A disk
    /// that is slower than an epoch so costs checkpoints, not GPU time.
    pub fn save_after(&mut self, interval: Duration, state: &State) -> Result<()> {
        if self.last.elapsed() >= interval
            && self.writing.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.wait()?;
            let (state, backend, path) = (state.clone(), self.backend.clone(), self.path.clone());
            self.writing = Some(std::thread::spawn(move || state.write(&backend, &path)));
            self.last = Instant::now();
        }
        Ok(())
    }

    pub fn save_now(&mut self, state: State) -> Result<()> {
        self.wait()?;
        state.write(&self.backend, &self.path)
    }

    pub fn wait(&mut self) -> Result<()> {
        let Some(thread) = self.writing.take() else {
            return Ok(());
        };
        thread
            .join()
            .map_err(|_| anyhow!("writing {} panicked", self.path.display()))?
    }
}

impl Drop for Saver {
    /// A failed training still leaves its last checkpoint whole. Its own error is the one to report.
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
