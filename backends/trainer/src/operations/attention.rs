//! Multi-head attention between sequences of two lengths.

use super::batched_product;
use crate::kernels::Matrix;
use crate::pass::Pass;

/// Head h owns the h-th block of channels, and scores are divided by the root of its width.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub samples: usize,
    pub heads: usize,
    /// Query i sees key j only if j ≤ i + |keys − queries|.
    pub causal: bool,
    /// Of the probabilities.
    pub dropout: f64,
}

impl Attention {
    /// `q` is `[samples · queries, width]` like the result; `k` and `v` are `[samples · keys, width]`.
    /// `purpose` names the dropout's draws.
    pub fn forward(self, pass: &Pass, [q, k, v]: [Matrix; 3], purpose: &str) -> Matrix {
        let Self { samples, heads, .. } = self;
        let [rows, width] = q.dims();
        let (queries, keys, own) = (rows / samples, k.dims()[0] / samples, width / heads);
        let [q, k, v] = [q * (own as f32).powf(-0.5), k, v].map(|x| {
            let steps = x.dims()[0] / samples;
            (x.reshape([samples, steps, heads, own]).swap_dims(1, 2))
                .reshape([samples * heads * steps, own])
        });
        let mut scores = batched_product(pass, q, k, samples * heads, true);
        if self.causal {
            let seen = |at: usize| at % keys <= at / keys + keys.abs_diff(queries);
            let bias = (0..queries * keys).map(|at| if seen(at) { 0.0 } else { -1e30 });
            let biased =
                scores.reshape([samples * heads, queries * keys]) + pass.engine.row(bias.collect());
            scores = biased.reshape([rows * heads, keys]);
        }
        let powers = (scores.clone() - scores.without_autodiff().max_dim(1)).exp();
        let shares = pass.dropout(powers.clone() / powers.sum_dim(1), self.dropout, purpose);
        batched_product(pass, shares, v, samples * heads, false)
            .reshape([samples, heads, queries, own])
            .swap_dims(1, 2)
            .reshape([rows, width])
    }
}
