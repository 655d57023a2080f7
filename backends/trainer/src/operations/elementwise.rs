//! Activations.

use crate::kernels::Matrix;
use crate::pass::Pass;

/// `x` times `leak` where it is not positive, which is also its derivative at 0.
pub fn leaky_relu(pass: &Pass, x: Matrix, leak: f32) -> Matrix {
    relu(pass, x.clone()) * (1.0 - leak) + x * leak
}

/// The exact GELU.
pub fn gelu(_: &Pass, x: Matrix) -> Matrix {
    crate::layers::gelu(x)
}

/// Its derivative at 0 is 0.
pub fn relu(_: &Pass, x: Matrix) -> Matrix {
    burn::tensor::activation::relu(x)
}
