//! The paper without tensors: parameters, stages, corpora, masks, metrics and MR-Bench.

pub mod annotations;
pub mod baselines;
pub mod corpus;
pub mod demo;
pub mod diagnosis;
pub mod evaluate;
pub mod gate;
pub mod masks;
pub mod metrics;
pub mod mrbench_h;
pub mod pattern;
mod planning;
pub mod prepare;
pub mod schedule;
pub mod settings;
mod spelling;
pub mod submission;
pub mod table;

pub use planning::{DataFolder, Paper, RunConfig, backbone_folder, published, vocabulary};
