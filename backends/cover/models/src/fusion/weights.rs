//! A trained model's tensors, to and from the authors' names.

use super::Fusion;
use anyhow::{Result, ensure};
use nn::parameters::{Layouts, StateDict, Weights};
use nn::{Backend, Module};

/// The backbone's own embedding table, which the authors' checkpoints hold by accident.
const EMBEDDINGS: &str = "embed.weight";
/// Batch norms count their batches, and nothing reads the count.
const COUNTER: &str = ".num_batches_tracked";

impl Module for Fusion {
    fn backend(&self) -> &Backend {
        &self.backend
    }

    fn layouts(&self) -> Layouts<'_> {
        [&self.layout, &self.statistics]
    }

    fn seed(&self) -> u64 {
        self.settings.seed
    }

    /// Takes a checkpoint's tensors. One that is missing, unknown or misshapen is an error, and
    /// so is an embedding table that is not the backbone's.
    fn load_state_dict(&self, mut named: StateDict) -> Result<Weights> {
        if let Some(table) = named.remove(EMBEDDINGS) {
            self.check_embeddings(table)?;
        }
        named.retain(|name, _| !name.ends_with(COUNTER));
        Weights::import(&self.backend, self.layouts(), named)
    }
}

impl Fusion {
    fn check_embeddings(&self, (shape, values): (Vec<usize>, Vec<f32>)) -> Result<()> {
        let wanted = [
            self.decoder.config.vocab_size,
            self.decoder.config.hidden_size,
        ];
        ensure!(
            shape == wanted,
            "it was trained on another backbone: `{EMBEDDINGS}` has the shape {shape:?}, not {wanted:?}"
        );
        let stored = self
            .prompt_ids
            .iter()
            .flat_map(|&id| &values[id as usize * wanted[1]..][..wanted[1]]);
        // The table may have been rounded to bf16 on its way.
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
