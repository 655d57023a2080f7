//! The CoVeR paper's protocol, apart from its neural networks: parameters, planning, corpora,
//! modality masks, metrics, and the benchmarks MR-Bench-A and MR-Bench-H. The networks are in the
//! crate `cover-models`.

pub mod annotations;
pub mod baselines;
pub mod corpus;
pub mod demo;
pub mod diagnosis;
pub mod evaluate;
pub mod gate;
pub mod masks;
pub mod metrics;
pub mod modality;
pub mod mrbench_h;
pub mod outputs;
mod parameters;
mod planning;
mod polarity_json;
pub mod prediction_table;
pub mod prepare;
mod reporting;
pub mod schedule;
pub mod settings;
mod spelling;
pub mod user_predictions;

pub use parameters::schema::workload_schema;
pub use planning::{
    CoverPlanner, DataFolder, RUN_WEIGHTS, SavedRunConfig, backbone_folder, published, run_folder,
};
pub use reporting::PaperReporter;
