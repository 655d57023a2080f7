//! What every trainable model has in common.

use crate::Backend;
use crate::context::ForwardCtx;
use crate::parameters::{Layouts, StateDict, Weights};
use crate::rng::RngKey;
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
        let rng = RngKey::new(self.seed()).fold_in("initial");
        Weights::initial(self.backend(), self.layouts(), rng)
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
    fn eval_ctx(&self, weights: &Weights) -> ForwardCtx<'_> {
        let [parameters, buffers] = self.layouts();
        ForwardCtx::evaluation(self.backend(), parameters, &weights.parameters)
            .with_buffers(buffers, &weights.buffers)
    }
}
