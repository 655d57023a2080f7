//! Layer norm.

use crate::kernels::Matrix;
use crate::layers::NORM_EPSILON;
use crate::pass::Pass;

/// Each row less its mean, over its biased deviation, times `scale`, plus `shift`.
pub fn layer_norm(pass: &Pass, x: Matrix, scale: Matrix, shift: Matrix) -> Matrix {
    let shape = x.dims();
    let centred = x.clone() - pass.spread(pass.mean(x, 1), shape);
    let inverse = (pass.mean(centred.clone().square(), 1) + NORM_EPSILON)
        .sqrt()
        .recip();
    pass.spread(shift, shape) + pass.spread(scale, shape) * (centred * pass.spread(inverse, shape))
}
