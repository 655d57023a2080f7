//! What every trainable model has in common.

use crate::Backend;
use crate::draws::Draws;
use crate::parameters::{Layouts, StateDict, Weights};
use crate::pass::Pass;
use anyhow::Result;

/// A model's structure. Unlike PyTorch's `Module` it holds no values: those are in [`Weights`].
pub trait Module {
    /// The backend that the model computes on.
    fn backend(&self) -> &Backend;

    /// The layouts of the model's parameters and of its buffers.
    fn layouts(&self) -> Layouts<'_>;

    /// The seed of the initial weights.
    fn seed(&self) -> u64;

    /// The weights before training.
    fn initial_weights(&self) -> Weights {
        let draws = Draws::new(self.seed()).of("initial");
        Weights::initial(self.backend(), self.layouts(), draws)
    }

    /// Uploads tensors by name. A missing, unknown or misshapen tensor is an error.
    fn load_state_dict(&self, state_dict: StateDict) -> Result<Weights> {
        Weights::import(self.backend(), self.layouts(), state_dict)
    }

    /// Downloads `weights` as named tensors.
    fn state_dict(&self, weights: &Weights) -> Result<StateDict> {
        weights.export(self.backend(), self.layouts())
    }

    /// The context for a forward pass over `weights` in evaluation mode.
    fn evaluation(&self, weights: &Weights) -> Pass<'_> {
        let [parameters, buffers] = self.layouts();
        Pass::evaluation(self.backend(), parameters, &weights.trained)
            .with_statistics(buffers, &weights.statistics)
    }
}
