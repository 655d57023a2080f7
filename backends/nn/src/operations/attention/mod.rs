//! Multi-head attention between sequences of two lengths.

mod cpu;

use super::batched_product;
use crate::custom::with_gradient;
use crate::formula::Term;
use crate::kernels::Matrix;
use crate::pass::Pass;
use cpu::Sizes;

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
    pub fn forward(self, pass: &Pass, inputs: [Matrix; 3], purpose: &str) -> Matrix {
        let sizes = self.sizes(pass, &inputs, purpose);
        match pass.on_cpu() {
            true => cpu::attention(sizes, self.samples, inputs),
            false => self.plain(pass, sizes, inputs, purpose),
        }
    }

    fn sizes(self, pass: &Pass, [q, k, _]: &[Matrix; 3], purpose: &str) -> Sizes {
        let [queries, keys] = [q, k].map(|x| x.dims()[0] / self.samples);
        Sizes {
            queries,
            keys,
            heads: self.heads,
            own: q.dims()[1] / self.heads,
            ahead: if self.causal {
                keys.abs_diff(queries)
            } else {
                keys
            },
            mask: pass.mask(self.dropout, purpose),
        }
    }

    fn plain(self, pass: &Pass, sizes: Sizes, [q, k, v]: [Matrix; 3], purpose: &str) -> Matrix {
        let (
            Sizes {
                queries,
                keys,
                heads,
                own,
                ahead,
                ..
            },
            samples,
        ) = (sizes, self.samples);
        // Exchanges the two axes after the samples'.
        let swap = |x: Matrix, [outer, inner]: [usize; 2]| {
            (x.reshape([samples, outer, inner, own]).swap_dims(1, 2))
                .reshape([samples * outer * inner, own])
        };
        let q = swap(q, [queries, heads]);
        let [k, v] = [k, v].map(|x| swap(x, [keys, heads]));
        let products = batched_product(pass, q, k, samples * heads, true);
        let scores = products.clone().without_autodiff();
        let mut scores = Term::of(scores.reshape([samples * heads, queries, keys])) * sizes.scale();
        if ahead + 1 < keys {
            let hidden = |at: usize| f32::from(at % keys > at / keys + ahead) * -1e30;
            let bias = pass.backend.row((0..queries * keys).map(hidden).collect());
            scores = scores + bias.reshape([1, queries, keys]);
        }
        let shares = scores.softmax(2).evaluate(pass);
        let (backend, shares) = (pass.backend.clone(), shares.reshape(products.dims()));
        // As a node of its own the softmax keeps only its result, which is most of a model's memory.
        let shares = with_gradient([products], shares.clone(), move |gradient| {
            let along = backend.sum_axis(gradient.clone() * shares.clone(), 1);
            [Some((gradient - along) * shares * sizes.scale())]
        });
        let shares = pass.dropout(shares, self.dropout, purpose);
        let attended = batched_product(pass, shares, v, samples * heads, false);
        swap(attended, [heads, queries]).reshape([samples * queries, heads * own])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_forms_agree() {
        // Queries, keys and a head's channels.
        for [queries, keys, own] in [[35, 35, 5], [1, 20, 2], [18, 7, 16], [6, 19, 37]] {
            for (causal, dropout) in [(true, 0.3), (true, 0.0), (false, 0.2)] {
                let attention = Attention {
                    samples: 2,
                    heads: 3,
                    causal,
                    dropout,
                };
                crate::operations::assert_agree(
                    [queries, keys, keys].map(|steps| [2 * steps, 3 * own]),
                    |pass, inputs| attention.forward(pass, inputs, ""),
                    |pass, inputs| {
                        attention.plain(pass, attention.sizes(pass, &inputs, ""), inputs, "")
                    },
                );
            }
        }
    }
}
