//! Activations.

use crate::kernels::Matrix;
use crate::pass::Pass;

/// The exact GELU.
pub fn gelu(_: &Pass, x: Matrix) -> Matrix {
    crate::layers::gelu(x)
}

/// Its derivative at 0 is 0.
pub fn relu(_: &Pass, x: Matrix) -> Matrix {
    burn::tensor::activation::relu(x)
}
