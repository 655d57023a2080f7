//! The differentiable operations that the models share. Sequences are matrices with a row for
//! each step, sample after sample.
//!
//! Where burn's CPU form is slow, an operation has one of its own on slices. A GPU runs the plain
//! expression, and a test holds the two together.

#[cfg(test)]
mod agreement;
mod attention;
mod convolution;
pub mod couplings;
mod elementwise;
mod group_norm;
mod gru;
pub mod lstm;
mod norm;
mod peak;
mod product;
pub mod rows;

#[cfg(test)]
pub(crate) use agreement::assert_agree;
pub use attention::Attention;
pub use convolution::{Convolution, Geometry, Taps};
pub use elementwise::{gelu, leaky_relu, relu, tanh};
pub use group_norm::GroupNorm;
pub use gru::Gru;
pub use norm::{layer_norm, standardised};
pub use peak::peak;
pub use product::{affine, batched_product};
