//! Scaled dot-product attention with several heads. Queries and keys may differ in length.

mod cpu;

use super::bmm;
use crate::autograd::with_backward;
use crate::context::ForwardCtx;
use crate::expr::Expr;
use crate::kernels::Matrix;
use cpu::AttentionShape;

/// The configuration of one attention call. Head h uses the h-th block of channels.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub samples: usize,
    pub heads: usize,
    /// If true, query i sees key j only if j ≤ i + |keys − queries|.
    pub causal: bool,
    /// The dropout rate of the attention probabilities.
    pub dropout: f64,
}

impl Attention {
    /// Attends with `inputs`, which are `[q, k, v]`. `q` and the result are
    /// `[samples · queries, width]`, and `k` and `v` are `[samples · keys, width]`. `purpose` names
    /// the dropout's random stream.
    pub fn forward(self, ctx: &ForwardCtx, inputs: [Matrix; 3], purpose: &str) -> Matrix {
        let sizes = self.sizes(ctx, &inputs, purpose);
        if ctx.on_cpu() {
            cpu::attention(sizes, self.samples, inputs)
        } else {
            self.tensor_form(ctx, sizes, inputs, purpose)
        }
    }

    /// The sizes and the dropout mask of attention over these inputs.
    fn sizes(self, ctx: &ForwardCtx, [q, k, _]: &[Matrix; 3], purpose: &str) -> AttentionShape {
        let [queries, keys] = [q, k].map(|x| x.dims()[0] / self.samples);
        AttentionShape {
            queries,
            keys,
            heads: self.heads,
            head_dim: q.dims()[1] / self.heads,
            lookahead: if self.causal {
                keys.abs_diff(queries)
            } else {
                keys
            },
            mask: ctx.dropout_mask(self.dropout, purpose),
        }
    }

    /// Computes attention with tensor operations, which run on any device.
    fn tensor_form(
        self,
        ctx: &ForwardCtx,
        sizes: AttentionShape,
        [q, k, v]: [Matrix; 3],
        purpose: &str,
    ) -> Matrix {
        let AttentionShape {
            queries,
            keys,
            heads,
            head_dim,
            lookahead,
            ..
        } = sizes;
        let samples = self.samples;
        // Swaps the step axis and the head axis.
        let swap = |x: Matrix, [outer, inner]: [usize; 2]| {
            (x.reshape([samples, outer, inner, head_dim]).swap_dims(1, 2))
                .reshape([samples * outer * inner, head_dim])
        };
        let q = swap(q, [queries, heads]);
        let [k, v] = [k, v].map(|x| swap(x, [keys, heads]));
        let products = bmm(ctx, q, k, samples * heads, true);
        let scores = products.clone().without_autodiff();
        let mut scores =
            Expr::new(scores.reshape([samples * heads, queries, keys])) * sizes.scale();
        if lookahead + 1 < keys {
            let causal_bias = |at: usize| f32::from(at % keys > at / keys + lookahead) * -1e30;
            let bias = ctx
                .backend
                .row((0..queries * keys).map(causal_bias).collect());
            scores = scores + bias.reshape([1, queries, keys]);
        }
        let probs = scores.softmax(2).evaluate(ctx);
        let backend = ctx.backend.clone();
        let probs = probs.reshape(products.dims());
        // With a custom backward pass the softmax saves only its result, which is most of a model's
        // memory.
        let probs = with_backward([products], probs.clone(), move |gradient| {
            let delta = backend.sum_axis(gradient.clone() * probs.clone(), 1);
            [Some((gradient - delta) * probs * sizes.scale())]
        });
        let probs = ctx.dropout(probs, self.dropout, purpose);
        let attended = bmm(ctx, probs, v, samples * heads, false);
        swap(attended, [heads, queries]).reshape([samples * queries, heads * head_dim])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_forms_agree() {
        // Queries, keys and a head's channels.
        for [queries, keys, head_dim] in [[35, 35, 5], [1, 20, 2], [18, 7, 16], [6, 19, 37]] {
            for (causal, dropout) in [(true, 0.3), (true, 0.0), (false, 0.2)] {
                let attention = Attention {
                    samples: 2,
                    heads: 3,
                    causal,
                    dropout,
                };
                crate::operations::assert_agree(
                    [queries, keys, keys].map(|steps| [2 * steps, 3 * head_dim]),
                    |ctx, inputs| attention.forward(ctx, inputs, ""),
                    |ctx, inputs| {
                        attention.tensor_form(ctx, attention.sizes(ctx, &inputs, ""), inputs, "")
                    },
                );
            }
        }
    }
}
