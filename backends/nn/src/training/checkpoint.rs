//! Checkpoints: a training's whole state in one safetensors file, written in the background.

use super::TrainState;
use super::progress::Progress;
use crate::Backend;
use crate::kernels::AdamState;
use crate::parameters::{StateDict, Weights};
use crate::tensor_file;
use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The version of the file's layout.
const FORMAT: u32 = 1;
/// The key of the [`Header`] in the file's metadata.
const HEADER_KEY: &str = "checkpoint";
/// The name of the accumulated gradient, which is stored only in the middle of an accumulation.
const ACCUMULATED: &str = "sum";
/// The stored names of Adam's four buffers, the model's buffers, and the best weights.
const TENSORS: [&str; 7] = [
    "weights",
    "mean",
    "square",
    "average",
    "statistics",
    "best.trained",
    "best.statistics",
];

/// Everything needed to resume a training.
#[derive(Clone)]
pub struct Checkpoint<V> {
    pub train_state: TrainState,
    /// The weights of the current stage's best epoch so far.
    pub best: Weights,
    pub progress: Progress<V>,
}

/// The part of a checkpoint that is stored as JSON.
#[derive(Serialize, Deserialize)]
struct Header<V> {
    format: u32,
    #[serde(rename = "counts")]
    step_counts: Vec<u64>,
    #[serde(rename = "record")]
    progress: Progress<V>,
    /// The CRC-32 of the tensors' values. Older checkpoints have none.
    #[serde(default)]
    checksum: Option<u32>,
}

fn checksum(state_dict: &StateDict) -> u32 {
    let values = state_dict
        .values()
        .map(|(_, values)| bytemuck::cast_slice(values));
    formats::files::crc32(values)
}

impl<V: Serialize + DeserializeOwned> Checkpoint<V> {
    pub fn new(initial: Weights) -> Self {
        Self {
            train_state: TrainState::new(initial.clone()),
            best: initial,
            progress: Progress::new(),
        }
    }

    /// Reads the tensors from the device, and writes them to `path` with a header and a checksum.
    fn write(self, backend: &Backend, path: &Path) -> Result<()> {
        let TrainState {
            adam,
            buffers,
            step_counts,
            accumulated,
        } = self.train_state;
        let mut state_dict = StateDict::new();
        let tensors = TENSORS.into_iter().zip([
            adam.weights,
            adam.exp_avg,
            adam.exp_avg_sq,
            adam.ema,
            buffers,
            self.best.parameters,
            self.best.buffers,
        ]);
        let accumulated = accumulated.map(|gradient| (ACCUMULATED, gradient));
        for (name, tensor) in tensors.chain(accumulated) {
            state_dict.insert(
                name.to_string(),
                (tensor.dims().to_vec(), backend.read(tensor)?),
            );
        }
        let header = serde_json::to_string(&Header {
            format: FORMAT,
            step_counts,
            progress: self.progress,
            checksum: Some(checksum(&state_dict)),
        })?;
        tensor_file::write(
            path,
            &state_dict,
            Some([(HEADER_KEY.to_owned(), header)].into()),
        )
    }

    /// Reads the checkpoint of a model whose weights have the shapes of `like`.
    pub fn read(backend: &Backend, path: &Path, like: &Weights) -> Result<Self> {
        let (mut state_dict, metadata) = tensor_file::read(path)?;
        let Header {
            format,
            step_counts,
            progress,
            checksum: recorded,
        } = serde_json::from_str(metadata.get(HEADER_KEY).context("it is not a checkpoint")?)?;
        ensure!(
            format == FORMAT,
            "it has format {format}, and this release reads format {FORMAT}"
        );
        ensure!(
            recorded.is_none_or(|recorded| recorded == checksum(&state_dict)),
            "its tensors are damaged"
        );
        let has_accumulated = state_dict.contains_key(ACCUMULATED);
        let mut tensor = |name: &str| {
            let (shape, values) = state_dict
                .remove(name)
                .with_context(|| format!("it has no `{name}`"))?;
            let expected = if name.ends_with("statistics") {
                &like.buffers
            } else {
                &like.parameters
            };
            ensure!(shape == expected.dims(), "its `{name}` is of another model");
            Ok(backend.row(values))
        };
        let [
            weights,
            exp_avg,
            exp_avg_sq,
            ema,
            buffers,
            parameters,
            best_buffers,
        ] = TENSORS.map(&mut tensor);
        let adam = AdamState {
            weights: weights?,
            exp_avg: exp_avg?,
            exp_avg_sq: exp_avg_sq?,
            ema: ema?,
        };
        Ok(Self {
            train_state: TrainState {
                adam,
                buffers: buffers?,
                step_counts,
                accumulated: has_accumulated.then(|| tensor(ACCUMULATED)).transpose()?,
            },
            best: Weights {
                parameters: parameters?,
                buffers: best_buffers?,
            },
            progress,
        })
    }
}

/// Writes checkpoints one at a time on a background thread. Tensors are immutable values, so the
/// steps that run meanwhile do not change what is written.
pub struct CheckpointWriter {
    backend: Backend,
    path: PathBuf,
    /// When the last checkpoint was started.
    last: Instant,
    writing: Option<JoinHandle<Result<()>>>,
}

impl CheckpointWriter {
    pub fn new(backend: &Backend, path: &Path) -> Self {
        Self {
            backend: backend.clone(),
            path: path.to_owned(),
            last: Instant::now(),
            writing: None,
        }
    }

    /// Starts a checkpoint if the last one was started at least `interval` ago and is complete. A
    /// slow disk therefore costs checkpoints, not GPU time.
    pub fn save_after<V>(&mut self, interval: Duration, state: &Checkpoint<V>) -> Result<()>
    where
        V: Clone + Send + Serialize + DeserializeOwned + 'static,
    {
        if self.last.elapsed() >= interval
            && self.writing.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.wait()?;
            let state = state.clone();
            let backend = self.backend.clone();
            let path = self.path.clone();
            self.writing = Some(std::thread::spawn(move || state.write(&backend, &path)));
            self.last = Instant::now();
        }
        Ok(())
    }

    /// Writes a checkpoint, and returns when it is complete.
    pub fn save_now<V: Serialize + DeserializeOwned>(
        &mut self,
        state: Checkpoint<V>,
    ) -> Result<()> {
        self.wait()?;
        state.write(&self.backend, &self.path)
    }

    /// Waits for the checkpoint that is being written, if any.
    pub fn wait(&mut self) -> Result<()> {
        let Some(thread) = self.writing.take() else {
            return Ok(());
        };
        thread
            .join()
            .map_err(|_| anyhow!("writing {} panicked", self.path.display()))?
    }
}

impl Drop for CheckpointWriter {
    /// Completes the last checkpoint even if the training failed. A write error is ignored here,
    /// because the training's own error is the one to report.
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
