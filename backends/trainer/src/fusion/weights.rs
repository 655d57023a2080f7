//! A trained model's tensors, to and from the authors' names.

use super::Fusion;
use crate::draws::Draws;
use crate::parameters::{Layouts, Named, Weights};
use anyhow::{Result, ensure};

/// The backbone's own embedding table, which the authors' checkpoints hold by accident.
const EMBEDDINGS: &str = "embed.weight";
/// Batch norms count their batches, and nothing reads the count.
const COUNTER: &str = ".num_batches_tracked";

impl Fusion {
    fn layouts(&self) -> Layouts<'_> {
        [&self.layout, &self.statistics]
    }

    /// The weights before training.
    pub fn initial_weights(&self) -> Weights {
        let draws = Draws::new(self.settings.seed).of("initial");
        Weights::initial(&self.engine, self.layouts(), draws)
    }

    /// Takes a checkpoint's tensors. One that is missing, unknown or misshapen is an error, and
    /// so is an embedding table that is not the backbone's.
    pub fn import(&self, mut named: Named) -> Result<Weights> {
        if let Some(table) = named.remove(EMBEDDINGS) {
            self.check_embeddings(table)?;
        }
        named.retain(|name, _| !name.ends_with(COUNTER));
        Weights::import(&self.engine, self.layouts(), named)
    }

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
            .zip(self.engine.read(self.prompts.clone())?)
            .all(|(stored, own)| (stored - own).abs() <= own.abs() / 128.0 + 1e-6);
        ensure!(
            same,
            "it was trained on another backbone: `{EMBEDDINGS}` differs from this one's embeddings"
        );
        Ok(())
    }

    pub fn export(&self, weights: &Weights) -> Result<Named> {
        weights.export(&self.engine, self.layouts())
    }
}
