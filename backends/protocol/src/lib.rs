//! The paper without tensors: parameters, stages, corpora, masks, metrics and MR-Bench.

pub mod backbone;
pub mod corpus;
mod files;
pub mod gate;
pub mod masks;
pub mod metrics;
pub mod pattern;
pub mod schedule;
pub mod settings;
pub mod table;
