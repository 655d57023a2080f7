//! Differentiable operations on sequences. A batch of sequences is a matrix of
//! `[samples · steps, width]`, with one sample's steps after another's.
//!
//! Where burn is slow on the CPU, an operation has a hand-written CPU kernel. A GPU runs the same
//! operation written with tensor operations, and a test checks that the two agree.

#[cfg(test)]
mod agreement;
mod attention;
mod convolution;
pub mod couplings;
mod elementwise;
mod group_norm;
mod gru;
pub mod lstm;
mod matmul;
mod max_pool;
mod norm;
pub mod rows;

#[cfg(test)]
pub(crate) use agreement::assert_agree;
pub use attention::Attention;
pub use convolution::{Conv1d, ConvGeometry, PreparedConv};
pub use elementwise::{gelu, leaky_relu, relu, tanh};
pub use group_norm::GroupNorm;
pub use gru::Gru;
pub use matmul::{affine, bmm};
pub use max_pool::conv_max_pool;
pub use norm::{layer_norm, standardised};
