//! LNLN: text is the dominant modality. To the extent that it seems incomplete, it is replaced by a
//! proxy made from audio and visual.

mod layers;

use super::views::{Deduplicated, NAMES, Source, Views, compute_deduplicated};
use super::{Baseline, Batch, Losses, ModelSpec, Stage, with_total};
use burn::tensor::activation::{log_softmax, sigmoid};
use cover_protocol::baselines::lnln;
use cover_protocol::modality::{Modality, ModalityMask};
use layers::{
    HyperLayer, LeakyMlp, TokenEncoder, TransformerLayer, add_positions, concat_sequences,
    repeat_tokens,
};
use nn::autograd::with_backward;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::{Linear, mean, sum_all};
use nn::operations::rows::mean_over_steps;
use nn::parameters::{Init, ParamId};
use nn::training::WeightDecay;
use std::f64::consts::PI;

/// Each modality's tokens for every source that a pass needs.
pub type Encoded = [Deduplicated<Source>; 3];

/// The intermediate results of a forward pass, for each view.
pub struct Activations {
    /// The estimated completeness of the text, from 0 to 1.
    pub completeness: Matrix,
    /// The tokens that stand in for the text, made from audio and visual.
    pub proxy: Matrix,
    /// The text's tokens blended with the proxy, by the estimated completeness.
    pub corrected: Matrix,
    /// The corrected text after its transformer.
    pub dominant: Matrix,
    /// The hyper-modality: what the text's queries gathered from audio and visual.
    pub hyper: Matrix,
    pub fused: Matrix,
    pub predictions: Matrix,
}

/// The LNLN baseline.
pub struct Lnln {
    encoders: [(Linear, TokenEncoder); 3],
    completeness: (TokenEncoder, LeakyMlp),
    proxy_seed: ParamId,
    proxy: TokenEncoder,
    dominant: TokenEncoder,
    hyper_start: ParamId,
    hyper: Vec<HyperLayer>,
    fusion_token: ParamId,
    /// The position embeddings of the fusion's source and of its target.
    fusion_positions: [ParamId; 2],
    fusion: Vec<TransformerLayer>,
    head: Linear,
    reconstructors: [TokenEncoder; 3],
    discriminator: LeakyMlp,
    /// Whether training may use the features that a sample's mask hides.
    reads_hidden: bool,
    settings: lnln::Lnln,
}

/// The identity, with its gradient negated: a gradient reversal layer.
fn reverse_gradient(x: Matrix) -> Matrix {
    with_backward([x.clone()], x.without_autodiff(), |gradient| {
        [Some(-gradient)]
    })
}

impl Lnln {
    pub fn new(spec: &mut ModelSpec, settings: lnln::Lnln) -> Self {
        let layout = &mut spec.layout;
        let s = &settings;
        let width = s.width;
        let n = s.tokens;
        Self {
            encoders: [0, 1, 2].map(|m| {
                let name = format!("encoder.{}", NAMES[m]);
                let input = Linear::new(layout, &format!("{name}.input"), &[width, spec.dims[m]]);
                (input, TokenEncoder::new(layout, &name, [spec.frames, n], s))
            }),
            completeness: (
                TokenEncoder::new(layout, "completeness", [n, 1], s),
                LeakyMlp::new(layout, "completeness", [width, width.div_ceil(2), 1]),
            ),
            proxy_seed: layout.add("proxy.seed", &[n, width], Init::Constant(1.0)),
            proxy: TokenEncoder::new(layout, "proxy", [3 * n, n], s),
            dominant: TokenEncoder::new(layout, "dominant", [n, 0], s),
            hyper_start: layout.add("hyper.start", &[n, width], Init::Constant(1.0)),
            hyper: (0..=s.levels)
                .map(|index| HyperLayer::new(layout, index, s))
                .collect(),
            fusion_token: layout.add("fusion.tokens", &[1, width], Init::Constant(0.0)),
            fusion_positions: ["fusion.pos_source", "fusion.pos_target"]
                .map(|name| layout.add(name, &[n + 1, width], Init::Normal(1.0))),
            fusion: TransformerLayer::many(layout, "fusion", s.fusion_levels, s),
            head: Linear::new(layout, "head", &[1, width]),
            reconstructors: NAMES
                .map(|m| TokenEncoder::new(layout, &format!("reconstructor.{m}"), [n, 0], s)),
            discriminator: LeakyMlp::new(
                layout,
                "discriminator",
                [width, s.discriminator_width, 2],
            ),
            reads_hidden: spec.reads_hidden,
            settings,
        }
    }

    /// Encodes the modalities that the views have and, with `hidden`, also those that the masks
    /// hide.
    pub fn encode(&self, ctx: &ForwardCtx, batch: &Batch, views: &Views, hidden: bool) -> Encoded {
        Modality::ALL.map(|modality| {
            let (input, stack) = &self.encoders[modality.index()];
            let mut sources = views.sources(modality);
            if hidden {
                sources.extend((0..batch.size()).map(Some));
            }
            Deduplicated::new(&sources, |sources| {
                let x = batch.sequences(ctx, modality, sources.iter().copied());
                stack.forward(ctx, input.forward(ctx, x), sources.len())
            })
        })
    }

    /// Estimates how complete each view's text is, from 0 to 1.
    fn completeness(&self, ctx: &ForwardCtx, [text, ..]: &Encoded, views: &Views) -> Matrix {
        let (stack, mlp) = &self.completeness;
        compute_deduplicated(ctx, &views.sources(Modality::Text), |sources| {
            sigmoid(mlp.forward(
                ctx,
                stack.forward(ctx, text.pick(ctx, sources), sources.len()),
            ))
        })
    }

    /// Generates a stand-in for each view's text from its audio and visual features.
    fn proxy(&self, ctx: &ForwardCtx, [_, audio, visual]: &Encoded, views: &Views) -> Matrix {
        let pairs = std::iter::zip(
            views.sources(Modality::Audio),
            views.sources(Modality::Visual),
        );
        compute_deduplicated(ctx, &Vec::from_iter(pairs), |pairs| {
            let (of_audio, of_visual): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            let pieces = vec![
                repeat_tokens(ctx, ctx.param(self.proxy_seed), pairs.len()),
                audio.pick(ctx, &of_audio),
                visual.pick(ctx, &of_visual),
            ];
            self.proxy
                .forward(ctx, concat_sequences(pieces, pairs.len()), pairs.len())
        })
    }

    /// Cross attention from the dominant tokens to the hyper-modality. The published model prepends
    /// a token to the target, which is omitted here: it is never read, and target tokens do not see
    /// each other.
    fn fuse(&self, ctx: &ForwardCtx, dominant: Matrix, hyper: Matrix, samples: usize) -> Matrix {
        let [of_source, of_target] = self.fusion_positions.map(|id| ctx.param(id));
        let source = concat_sequences(
            vec![
                repeat_tokens(ctx, ctx.param(self.fusion_token), samples),
                hyper,
            ],
            samples,
        );
        let source = add_positions(ctx, source, of_source);
        let target = add_positions(ctx, dominant, of_target.narrow(0, 1, self.settings.tokens));
        self.fusion
            .iter()
            .fold(target, |x, layer| layer.forward(ctx, x, &source, samples))
    }

    /// Predicts each view from its encoded modalities.
    pub fn forward(&self, ctx: &ForwardCtx, encoded: &Encoded, views: &Views) -> Activations {
        let samples = views.count();
        let [text, audio, visual] =
            Modality::ALL.map(|m| encoded[m.index()].pick(ctx, &views.sources(m)));
        let completeness = self.completeness(ctx, encoded, views);
        let proxy = self.proxy(ctx, encoded, views);
        let [own, other] =
            [text, reverse_gradient(proxy.clone())].map(|x| x.reshape([samples as i64, -1]));
        let share = ctx.broadcast(completeness.clone(), own.dims());
        let corrected = ((own - other.clone()) * share + other).reshape(proxy.dims());

        let states = self.dominant.states(ctx, corrected.clone(), samples);
        let start = repeat_tokens(ctx, ctx.param(self.hyper_start), samples);
        let hyper = (self.hyper.iter().zip(&states)).fold(start, |state, (layer, text)| {
            layer.forward(ctx, state, [text, &audio, &visual], samples)
        });
        let dominant = states[self.settings.levels].clone();
        let fused = self.fuse(ctx, dominant.clone(), hyper.clone(), samples);
        Activations {
            predictions: self
                .head
                .forward(ctx, mean_over_steps(ctx, fused.clone(), samples)),
            completeness,
            proxy,
            corrected,
            dominant,
            hyper,
            fused,
        }
    }

    /// The tokens reconstructed from the masked input, and the tokens of the complete input. Covers
    /// the rows whose complete modality may be read, and is `None` if there are none.
    pub fn reconstruct(
        &self,
        ctx: &ForwardCtx,
        batch: &Batch,
        encoded: &Encoded,
        modality: Modality,
    ) -> Option<[Matrix; 2]> {
        let tokens = &encoded[modality.index()];
        let stack = &self.reconstructors[modality.index()];
        let (shown, complete): (Vec<_>, Vec<_>) =
            (Views::from_batch(batch).sources(modality).into_iter())
                .zip((0..).map(Some))
                .filter(|(shown, _)| self.reads_hidden || shown.is_some())
                .unzip();
        let rebuild =
            |sources: &[Source]| stack.forward(ctx, tokens.pick(ctx, sources), sources.len());
        (!shown.is_empty()).then(|| {
            [
                compute_deduplicated(ctx, &shown, rebuild),
                tokens.pick(ctx, &complete),
            ]
        })
    }

    /// Two logits for each token: that it comes from a complete text, and that it was corrected.
    pub fn discriminate(&self, ctx: &ForwardCtx, tokens: Matrix) -> Matrix {
        self.discriminator.forward(ctx, tokens)
    }
}

impl Baseline for Lnln {
    /// The learning rate rises from 0 during the warm-up, stays at its peak for two epochs, and
    /// then follows a cosine.
    fn stages(&self) -> Vec<Stage> {
        let lnln::Lnln {
            epochs, batch, lr, ..
        } = self.settings;
        let rising = self.settings.warmup_epochs();
        let factor = move |epoch: usize| {
            if epoch < rising {
                epoch as f64 / rising as f64
            } else {
                0.5 + 0.5
                    * (PI * epoch.saturating_sub(rising + 1) as f64 / (epochs - rising) as f64)
                        .cos()
            }
        };
        vec![Stage {
            lr: Box::new(move |epoch| lr * factor(epoch)),
            decay: WeightDecay::Decoupled(self.settings.weight_decay),
            ..Stage::new(epochs, batch, lr)
        }]
    }

    /// A row without a readable target contributes 0 to a term's mean.
    fn losses(&self, ctx: &ForwardCtx, _: usize, batch: &Batch) -> Losses {
        let views = Views::from_batch(batch);
        let settings = &self.settings;
        let encoded = self.encode(ctx, batch, &views, self.reads_hidden);
        let activations = self.forward(ctx, &encoded, &views);
        let [tokens, width] = activations.corrected.dims();

        let has_text = batch
            .masks
            .iter()
            .map(|mask| f32::from(mask.has(Modality::Text)));
        let has_text = ctx.backend.matrix(has_text.collect(), [batch.size(), 1]);
        let completeness = mean((activations.completeness - has_text).square());

        let pairs = Modality::ALL.map(|m| self.reconstruct(ctx, batch, &encoded, m));
        let likelihood =
            |tokens, class| log_softmax(self.discriminate(ctx, tokens), 1).narrow(1, class, 1);
        let mut likelihoods = vec![likelihood(activations.corrected, 1)];
        if let Some([_, complete]) = &pairs[0] {
            likelihoods.push(likelihood(complete.clone(), 0));
        }
        let adversarial = sum_all(Matrix::cat(likelihoods, 0)) / (-2.0 * tokens as f32);

        let errors = pairs
            .into_iter()
            .flatten()
            .map(|[rebuilt, complete]| rebuilt - complete);
        let reconstruction =
            sum_all(Matrix::cat(errors.collect(), 0).square()) / (3 * tokens * width) as f32;
        with_total([
            (
                "task",
                batch.mean_squared_error(ctx, activations.predictions),
                1.0,
            ),
            ("completeness", completeness, settings.lambda_completeness),
            ("adversarial", adversarial, settings.lambda_adversarial),
            ("reconstruction", reconstruction, settings.lambda_recon),
        ])
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        _: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        let views = Views::for_patterns(batch, patterns);
        self.forward(ctx, &self.encode(ctx, batch, &views, false), &views)
            .predictions
    }
}
