//! The entries of a training's `history.json`, in the authors' format.

pub use cover_protocol::evaluate::{StoredMetrics, ValidationScores};

/// One epoch of a fusion model or a baseline. `valid` is `None` in a stage that is not validated.
pub type EpochRecord = nn::training::EpochRecord<Option<ValidationScores>>;
