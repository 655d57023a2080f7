//! MISA: each modality is encoded into a private and a shared representation, and a transformer
//! layer fuses the six.

use super::views::{Source, Views, compute_deduplicated};
use super::{Accumulation, Baseline, Batch, Losses, ModelSpec, Stage, with_total};
use burn::tensor::activation::sigmoid;
use cover_protocol::baselines::misa;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear, mean, sum_all};
use nn::operations::lstm::{Lstm, time_major};
use nn::operations::rows::mean_over_steps;
use nn::operations::{Attention, relu};
use nn::parameters::{Init, ParamLayout};
use nn::training::GradClip;

/// The pairs of modalities that the losses compare.
const PAIRS: [[usize; 2]; 3] = [[0, 2], [0, 1], [1, 2]];
/// The highest central moment in which the shared representations should agree.
const MOMENTS: usize = 5;

/// Two stacked bidirectional LSTMs, whose hidden size is the feature width.
struct BiLstmEncoder {
    lstms: [Lstm; 2],
    norm: Affine,
}

impl BiLstmEncoder {
    fn new(layout: &mut ParamLayout, letter: &str, width: usize) -> Self {
        Self {
            lstms: [1, 2].map(|n| {
                Lstm::new(
                    layout,
                    &format!("{letter}rnn{n}"),
                    Lstm::BIDIRECTIONAL,
                    n * width,
                    width,
                )
            }),
            norm: Affine::new(layout, &format!("{letter}layer_norm"), 2 * width),
        }
    }

    /// The final states of the two forward directions, then of the two backward ones.
    fn forward(&self, ctx: &ForwardCtx, x: Matrix, samples: usize) -> Matrix {
        let [rows, width] = x.dims();
        let first = self.lstms[0].forward(ctx, time_major(ctx, x, samples), samples);
        let second = self.lstms[1].forward(ctx, self.norm.layer_norm(ctx, first.clone()), samples);
        let finals = [[rows - samples, 0], [0, width]].map(|[row, column]| {
            [&first, &second].map(|x| {
                x.clone()
                    .slice([row..row + samples, column..column + width])
            })
        });
        Matrix::cat(finals.concat(), 1)
    }
}

/// One modality's layers.
struct Branch {
    /// `None` for text, whose frames are averaged instead.
    encoder: Option<BiLstmEncoder>,
    project: Linear,
    norm: Affine,
    private: Linear,
    reconstruct: Linear,
}

impl Branch {
    fn new(layout: &mut ParamLayout, modality: Modality, features: usize, width: usize) -> Self {
        let m = modality.letter();
        let encoder = (modality != Modality::Text).then(|| BiLstmEncoder::new(layout, m, features));
        let inputs = if encoder.is_some() {
            4 * features
        } else {
            features
        };
        // The published model numbers this one layer differently.
        let number = if modality == Modality::Audio { 3 } else { 1 };
        Self {
            encoder,
            project: Linear::new(
                layout,
                &format!("project_{m}.project_{m}"),
                &[width, inputs],
            ),
            norm: Affine::new(
                layout,
                &format!("project_{m}.project_{m}_layer_norm"),
                width,
            ),
            private: Linear::new(
                layout,
                &format!("private_{m}.private_{m}_{number}"),
                &[width, width],
            ),
            reconstruct: Linear::new(layout, &format!("recon_{m}.recon_{m}_1"), &[width, width]),
        }
    }
}

/// A post-norm transformer layer.
struct PostNormLayer {
    inputs: [Linear; 3],
    output: Linear,
    hidden: [Linear; 2],
    norms: [Affine; 2],
}

impl PostNormLayer {
    fn new(layout: &mut ParamLayout, width: usize, hidden: usize) -> Self {
        let name = |part: &str| format!("transformer_encoder.layers.0.{part}");
        Self {
            inputs: Linear::packed(layout, &name("self_attn.in_proj"), width),
            output: Linear::with_bias(
                layout,
                &name("self_attn.out_proj"),
                &[width, width],
                Init::Constant(0.0),
            ),
            hidden: [("linear1", [hidden, width]), ("linear2", [width, hidden])]
                .map(|(part, shape)| Linear::new(layout, &name(part), &shape)),
            norms: ["norm1", "norm2"].map(|part| Affine::new(layout, &name(part), width)),
        }
    }

    /// All dropouts use the attention's rate.
    fn forward(&self, ctx: &ForwardCtx, x: Matrix, attention: Attention) -> Matrix {
        let drop = |x, purpose| ctx.dropout(x, attention.dropout, purpose);
        let projected = self.inputs.map(|input| input.forward(ctx, x.clone()));
        let attended = self
            .output
            .forward(ctx, attention.forward(ctx, projected, "attention"));
        let x = self.norms[0].layer_norm(ctx, drop(attended, "attended") + x);
        let hidden = drop(relu(ctx, self.hidden[0].forward(ctx, x.clone())), "hidden");
        self.norms[1].layer_norm(ctx, drop(self.hidden[1].forward(ctx, hidden), "change") + x)
    }
}

/// The representations of one modality, each `[views, width]`.
pub struct Subspaces {
    /// The projected utterance, from which the other two are computed.
    pub whole: Matrix,
    pub private: Matrix,
    pub shared: Matrix,
}

/// The MISA baseline.
pub struct Misa {
    branches: [Branch; 3],
    shared: Linear,
    transformer: PostNormLayer,
    head: [Linear; 2],
    settings: misa::Misa,
}

impl Misa {
    pub fn new(spec: &mut ModelSpec, settings: misa::Misa) -> Self {
        let layout = &mut spec.layout;
        let width = settings.width;
        Self {
            branches: Modality::ALL.map(|m| Branch::new(layout, m, spec.dims[m.index()], width)),
            shared: Linear::new(layout, "shared.shared_1", &[width, width]),
            transformer: PostNormLayer::new(layout, width, settings.feed_forward),
            head: [
                Linear::new(layout, "fusion.fusion_layer_1", &[3 * width, 6 * width]),
                Linear::new(layout, "fusion.fusion_layer_3", &[1, 3 * width]),
            ],
            settings,
        }
    }

    /// Encodes each source's sequence as one vector.
    pub fn utterances(
        &self,
        ctx: &ForwardCtx,
        batch: &Batch,
        modality: Modality,
        sources: &[Source],
    ) -> Matrix {
        let x = batch.sequences(ctx, modality, sources.iter().copied());
        match &self.branches[modality.index()].encoder {
            Some(encoder) => encoder.forward(ctx, x, sources.len()),
            None => mean_over_steps(ctx, x, sources.len()),
        }
    }

    /// The representations of text, audio and visual for each view.
    pub fn subspaces(&self, ctx: &ForwardCtx, batch: &Batch, views: &Views) -> [Subspaces; 3] {
        Modality::ALL.map(|modality| {
            let branch = &self.branches[modality.index()];
            let width = self.settings.width;
            let all = compute_deduplicated(ctx, &views.sources(modality), |sources| {
                let projected = branch
                    .project
                    .forward(ctx, self.utterances(ctx, batch, modality, sources));
                let whole = branch.norm.layer_norm(ctx, relu(ctx, projected));
                let [private, shared] = [branch.private, self.shared]
                    .map(|layer| sigmoid(layer.forward(ctx, whole.clone())));
                Matrix::cat(vec![whole, private, shared], 1)
            });
            let [whole, private, shared] =
                [0, 1, 2].map(|n| all.clone().narrow(1, n * width, width));
            Subspaces {
                whole,
                private,
                shared,
            }
        })
    }

    /// Each view's six tokens after the transformer layer, concatenated: `[views, 6 · width]`.
    pub fn tokens(&self, ctx: &ForwardCtx, [text, audio, visual]: &[Subspaces; 3]) -> Matrix {
        let [samples, width] = text.whole.dims();
        let order = [text, visual, audio];
        let tokens = [
            order.map(|m| m.private.clone()),
            order.map(|m| m.shared.clone()),
        ];
        let tokens = Matrix::cat(tokens.concat(), 1).reshape([6 * samples, width]);
        let attention = Attention {
            samples,
            heads: self.settings.heads,
            causal: false,
            dropout: self.settings.fusion_dropout,
        };
        (self.transformer.forward(ctx, tokens, attention)).reshape([samples, 6 * width])
    }

    /// The predictions, `[views, 1]`.
    fn fuse(&self, ctx: &ForwardCtx, subspaces: &[Subspaces; 3]) -> Matrix {
        let hidden = self.head[0].forward(ctx, self.tokens(ctx, subspaces));
        let hidden = relu(ctx, ctx.dropout(hidden, self.settings.head_dropout, "head"));
        self.head[1].forward(ctx, hidden)
    }
}

/// The mean over the batch, and `x` minus that mean.
fn centre(ctx: &ForwardCtx, x: &Matrix) -> [Matrix; 2] {
    let mean = ctx.mean(x.clone(), 0);
    [mean.clone(), x.clone() - ctx.broadcast(mean, x.dims())]
}

/// The difference loss: how far the private representations are from being orthogonal to the shared
/// ones and to each other.
///
/// The sum of the squares of `AᵀC` equals the sum of `AAᵀ ⊙ CCᵀ`, so each representation needs only
/// one small matmul.
fn difference(ctx: &ForwardCtx, subspaces: &[Subspaces; 3]) -> Matrix {
    let gram = |x: &Matrix| {
        let [_, centred] = centre(ctx, x);
        let centred = Expr::new(centred);
        let unit = (&centred / (centred.detach().l2_norm(0.0) + 1e-6)).evaluate(ctx);
        ctx.linear(unit.clone(), unit)
    };
    let private = subspaces.each_ref().map(|m| gram(&m.private));
    let within = [0, 1, 2].map(|m| private[m].clone() * gram(&subspaces[m].shared));
    let between = PAIRS.map(|[m, n]| private[m].clone() * private[n].clone());
    let width = subspaces[0].private.dims()[1];
    sum_all(Matrix::cat([within, between].concat(), 0)) / (width * width) as f32
}

/// The similarity loss: the central moment discrepancy between the shared representations.
fn similarity(ctx: &ForwardCtx, subspaces: &[Subspaces; 3]) -> Matrix {
    let moments = subspaces.each_ref().map(|Subspaces { shared, .. }| {
        let [mean, centred] = centre(ctx, shared);
        let mut moments = vec![mean];
        let mut power = centred.clone();
        for _ in 2..=MOMENTS {
            power = power * centred.clone();
            moments.push(ctx.mean(power.clone(), 0));
        }
        Matrix::cat(moments, 0)
    });
    let gaps = PAIRS.map(|[m, n]| moments[m].clone() - moments[n].clone());
    // Without a floor, a batch of one sample would have a NaN gradient.
    let lengths = Expr::new(Matrix::cat(gaps.into(), 0)).l2_norm(1e-15);
    sum_all(lengths.evaluate(ctx)) / PAIRS.len() as f32
}

impl Baseline for Misa {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        vec![Stage {
            clip: GradClip::Value(settings.grad_clip),
            accumulation: Accumulation::Every(settings.accumulate),
            early_stop: Some(settings.early_stop),
            ..Stage::new(settings.epochs, settings.batch, settings.lr)
        }]
    }

    fn losses(&self, ctx: &ForwardCtx, _: usize, batch: &Batch) -> Losses {
        let subspaces = self.subspaces(ctx, batch, &Views::from_batch(batch));
        let settings = &self.settings;
        let task = batch.mean_squared_error(ctx, self.fuse(ctx, &subspaces));
        let errors = self.branches.iter().zip(&subspaces).map(|(branch, m)| {
            branch
                .reconstruct
                .forward(ctx, m.private.clone() + m.shared.clone())
                - m.whole.clone()
        });
        let recon = mean(Matrix::cat(errors.collect(), 0).square());
        with_total([
            ("task", task, 1.0),
            ("diff", difference(ctx, &subspaces), settings.lambda_diff),
            ("sim", similarity(ctx, &subspaces), settings.lambda_sim),
            ("recon", recon, settings.lambda_recon),
        ])
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        _: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        self.fuse(
            ctx,
            &self.subspaces(ctx, batch, &Views::for_patterns(batch, patterns)),
        )
    }
}
