//! The fusion model as a [`Module`], which also loads the authors' checkpoints.

use super::Fusion;
use anyhow::{Result, ensure};
use nn::parameters::{Layouts, StateDict, Weights};
use nn::{Backend, Module};

/// The backbone's own embedding table, which the authors' checkpoints include.
const EMBEDDINGS: &str = "embed.weight";
/// The suffix of a PyTorch batch norm's batch counter, which is not needed.
const COUNTER: &str = ".num_batches_tracked";

impl Module for Fusion {
    fn backend(&self) -> &Backend {
        &self.backend
    }

    fn layouts(&self) -> Layouts<'_> {
        [&self.layout, &self.buffers]
    }

    fn seed(&self) -> u64 {
        self.settings.seed
    }

    /// Also fails if the state dict has an embedding table that is not this backbone's.
    fn load_state_dict(&self, mut state_dict: StateDict) -> Result<Weights> {
        if let Some(table) = state_dict.remove(EMBEDDINGS) {
            self.check_embeddings(table)?;
        }
        state_dict.retain(|name, _| !name.ends_with(COUNTER));
        Weights::import(&self.backend, self.layouts(), state_dict)
    }
}

impl Fusion {
    /// Checks that a checkpoint's embedding table has this backbone's shape and prompt embeddings.
    fn check_embeddings(&self, (shape, values): (Vec<usize>, Vec<f32>)) -> Result<()> {
        let expected = [
            self.decoder.config.vocab_size,
            self.decoder.config.hidden_size,
        ];
        ensure!(
            shape == expected,
            "it was trained on another backbone: `{EMBEDDINGS}` has the shape {shape:?}, not {expected:?}"
        );
        let stored = self
            .prompt_ids
            .iter()
            .flat_map(|&id| &values[id as usize * expected[1]..][..expected[1]]);
        // The stored table may have been rounded to bf16.
        let same = stored
            .zip(self.backend.read(self.prompts.clone())?)
            .all(|(stored, own)| (stored - own).abs() <= own.abs() / 128.0 + 1e-6);
        ensure!(
            same,
            "it was trained on another backbone: `{EMBEDDINGS}` differs from this one's embeddings"
        );
        Ok(())
    }
}
