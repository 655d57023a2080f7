//! Operations with gradients that several models share. Where burn's are slow on the CPU, each has
//! a form on slices beside the plain expression that a GPU runs.

pub mod lstm;
pub mod rows;
