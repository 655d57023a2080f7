//! The paper's workload: its stages, and how its runs are scored.

pub mod stages;
