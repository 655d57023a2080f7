//! LNLN: the text leads, and where it seems incomplete a proxy made from the others stands in.

mod layers;

use super::views::{Distinct, NAMES, Source, Views, once_each};
use super::{Baseline, Batch, Losses, Parts, Stage, with_total};
use burn::tensor::activation::{log_softmax, sigmoid};
use cover_protocol::baselines::lnln;
use cover_protocol::pattern::{Key, Modality};
use layers::{HyperLayer, Judge, Layer, Stack, joined, placed, repeated};
use nn::custom::with_gradient;
use nn::kernels::Matrix;
use nn::layers::{Linear, mean, total};
use nn::operations::rows::mean_over_steps;
use nn::parameters::{Init, Slot};
use nn::pass::Pass;
use nn::training::Decay;
use std::f64::consts::PI;

/// Each modality's tokens for every source that a pass needs.
pub type Encoded = [Distinct<Source>; 3];

/// What becomes of each view on the way to its prediction.
pub struct Trace {
    /// How complete the text seems, from 0 to 1.
    pub completeness: Matrix,
    pub proxy: Matrix,
    /// The text's tokens, with as much of the proxy as they seem to lack.
    pub corrected: Matrix,
    pub dominant: Matrix,
    pub hyper: Matrix,
    pub fused: Matrix,
    pub predictions: Matrix,
}

pub struct Lnln {
    encoders: [(Linear, Stack); 3],
    completeness: (Stack, Judge),
    proxy_seed: Slot,
    proxy: Stack,
    dominant: Stack,
    hyper_start: Slot,
    hyper: Vec<HyperLayer>,
    fusion_token: Slot,
    /// Of the source and of the target.
    fusion_positions: [Slot; 2],
    fusion: Vec<Layer>,
    head: Linear,
    reconstructors: [Stack; 3],
    discriminator: Judge,
    reads_hidden: bool,
    settings: lnln::Lnln,
}

/// `x`, with its gradient reversed.
fn reversed(x: Matrix) -> Matrix {
    with_gradient([x.clone()], x.without_autodiff(), |gradient| {
        [Some(-gradient)]
    })
}

impl Lnln {
    pub fn new(parts: &mut Parts, settings: lnln::Lnln) -> Self {
        let (layout, s) = (&mut parts.layout, &settings);
        let (width, n) = (s.width, s.tokens);
        Self {
            encoders: [0, 1, 2].map(|m| {
                let name = format!("encoder.{}", NAMES[m]);
                let input = Linear::new(layout, &format!("{name}.input"), &[width, parts.dims[m]]);
                (input, Stack::new(layout, &name, [parts.frames, n], s))
            }),
            completeness: (
                Stack::new(layout, "completeness", [n, 1], s),
                Judge::new(layout, "completeness", [width, width.div_ceil(2), 1]),
            ),
            proxy_seed: layout.add("proxy.seed", &[n, width], Init::Constant(1.0)),
            proxy: Stack::new(layout, "proxy", [3 * n, n], s),
            dominant: Stack::new(layout, "dominant", [n, 0], s),
            hyper_start: layout.add("hyper.start", &[n, width], Init::Constant(1.0)),
            hyper: (0..=s.levels)
                .map(|index| HyperLayer::new(layout, index, s))
                .collect(),
            fusion_token: layout.add("fusion.tokens", &[1, width], Init::Constant(0.0)),
            fusion_positions: ["fusion.pos_source", "fusion.pos_target"]
                .map(|name| layout.add(name, &[n + 1, width], Init::Normal(1.0))),
            fusion: Layer::many(layout, "fusion", s.fusion_levels, s),
            head: Linear::new(layout, "head", &[1, width]),
            reconstructors: NAMES
                .map(|m| Stack::new(layout, &format!("reconstructor.{m}"), [n, 0], s)),
            discriminator: Judge::new(layout, "discriminator", [width, s.discriminator_width, 2]),
            reads_hidden: parts.reads_hidden,
            settings,
        }
    }

    /// The tokens of what the views show, and with `hidden` also of what the batch's rows hide.
    pub fn encode(&self, pass: &Pass, batch: &Batch, views: &Views, hidden: bool) -> Encoded {
        Modality::ALL.map(|modality| {
            let ((input, stack), mut sources) =
                (&self.encoders[modality.index()], views.sources(modality));
            if hidden {
                sources.extend((0..batch.size()).map(Some));
            }
            Distinct::new(&sources, |sources| {
                let x = batch.sequences(pass, modality, sources.iter().copied());
                stack.forward(pass, input.forward(pass, x), sources.len())
            })
        })
    }

    fn completeness(&self, pass: &Pass, [text, ..]: &Encoded, views: &Views) -> Matrix {
        let (stack, judge) = &self.completeness;
        once_each(pass, &views.sources(Modality::Text), |sources| {
            sigmoid(judge.forward(
                pass,
                stack.forward(pass, text.pick(pass, sources), sources.len()),
            ))
        })
    }

    fn proxy(&self, pass: &Pass, [_, audio, visual]: &Encoded, views: &Views) -> Matrix {
        let pairs = std::iter::zip(
            views.sources(Modality::Audio),
            views.sources(Modality::Visual),
        );
        once_each(pass, &Vec::from_iter(pairs), |pairs| {
            let (of_audio, of_visual): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            let parts = vec![
                repeated(pass, pass.get(self.proxy_seed), pairs.len()),
                audio.pick(pass, &of_audio),
                visual.pick(pass, &of_visual),
            ];
            self.proxy
                .forward(pass, joined(parts, pairs.len()), pairs.len())
        })
    }

    /// The target's tokens do not see each other and its first is never read, so that is left out.
    fn fuse(&self, pass: &Pass, dominant: Matrix, hyper: Matrix, samples: usize) -> Matrix {
        let [of_source, of_target] = self.fusion_positions.map(|slot| pass.get(slot));
        let source = joined(
            vec![repeated(pass, pass.get(self.fusion_token), samples), hyper],
            samples,
        );
        let source = placed(pass, source, of_source);
        let target = placed(pass, dominant, of_target.narrow(0, 1, self.settings.tokens));
        (self.fusion.iter()).fold(target, |x, layer| layer.forward(pass, x, &source, samples))
    }

    pub fn forward(&self, pass: &Pass, encoded: &Encoded, views: &Views) -> Trace {
        let samples = views.count();
        let [text, audio, visual] =
            Modality::ALL.map(|m| encoded[m.index()].pick(pass, &views.sources(m)));
        let (completeness, proxy) = (
            self.completeness(pass, encoded, views),
            self.proxy(pass, encoded, views),
        );
        let [own, other] = [text, reversed(proxy.clone())].map(|x| x.reshape([samples as i64, -1]));
        let share = pass.spread(completeness.clone(), own.dims());
        let corrected = ((own - other.clone()) * share + other).reshape(proxy.dims());

        let states = self.dominant.states(pass, corrected.clone(), samples);
        let start = repeated(pass, pass.get(self.hyper_start), samples);
        let hyper = (self.hyper.iter().zip(&states)).fold(start, |state, (layer, text)| {
            layer.forward(pass, state, [text, &audio, &visual], samples)
        });
        let dominant = states[self.settings.levels].clone();
        let fused = self.fuse(pass, dominant.clone(), hyper.clone(), samples);
        Trace {
            predictions: self
                .head
                .forward(pass, mean_over_steps(pass, fused.clone(), samples)),
            completeness,
            proxy,
            corrected,
            dominant,
            hyper,
            fused,
        }
    }

    /// For the rows whose complete modality may be read, if any: the tokens rebuilt from what they
    /// show, and the complete ones.
    pub fn reconstruct(
        &self,
        pass: &Pass,
        batch: &Batch,
        encoded: &Encoded,
        modality: Modality,
    ) -> Option<[Matrix; 2]> {
        let (tokens, stack) = (
            &encoded[modality.index()],
            &self.reconstructors[modality.index()],
        );
        let (shown, complete): (Vec<_>, Vec<_>) = (Views::own(batch).sources(modality).into_iter())
            .zip((0..).map(Some))
            .filter(|(shown, _)| self.reads_hidden || shown.is_some())
            .unzip();
        let rebuild =
            |sources: &[Source]| stack.forward(pass, tokens.pick(pass, sources), sources.len());
        (!shown.is_empty()).then(|| {
            [
                once_each(pass, &shown, rebuild),
                tokens.pick(pass, &complete),
            ]
        })
    }

    /// The two logits of each token: that it is of a complete text, and that it was corrected.
    pub fn discriminate(&self, pass: &Pass, tokens: Matrix) -> Matrix {
        self.discriminator.forward(pass, tokens)
    }
}

impl Baseline for Lnln {
    /// The rate rises from 0 in the first epoch, stays at its peak for two, and falls as a cosine.
    fn stages(&self) -> Vec<Stage> {
        let lnln::Lnln {
            epochs, batch, lr, ..
        } = self.settings;
        let rising = self.settings.warmup_epochs();
        let factor = move |epoch: usize| match epoch < rising {
            true => epoch as f64 / rising as f64,
            false => {
                0.5 + 0.5
                    * (PI * epoch.saturating_sub(rising + 1) as f64 / (epochs - rising) as f64)
                        .cos()
            }
        };
        vec![Stage {
            lr: Box::new(move |epoch| lr * factor(epoch)),
            decay: Decay::Decoupled(self.settings.weight_decay),
            ..Stage::new(epochs, batch, lr)
        }]
    }

    /// A term without a target counts as 0 in its mean.
    fn losses(&self, pass: &Pass, _: usize, batch: &Batch) -> Losses {
        let (views, settings) = (Views::own(batch), &self.settings);
        let encoded = self.encode(pass, batch, &views, self.reads_hidden);
        let trace = self.forward(pass, &encoded, &views);
        let [tokens, width] = trace.corrected.dims();

        let has_text = batch
            .keys
            .iter()
            .map(|key| f32::from(key.has(Modality::Text)));
        let has_text = pass.backend.matrix(has_text.collect(), [batch.size(), 1]);
        let completeness = mean((trace.completeness - has_text).square());

        let pairs = Modality::ALL.map(|m| self.reconstruct(pass, batch, &encoded, m));
        let likelihood =
            |tokens, class| log_softmax(self.discriminate(pass, tokens), 1).narrow(1, class, 1);
        let mut likelihoods = vec![likelihood(trace.corrected, 1)];
        likelihoods.extend(
            pairs[0]
                .clone()
                .map(|[_, complete]| likelihood(complete, 0)),
        );
        let adversarial = total(Matrix::cat(likelihoods, 0)) / (-2.0 * tokens as f32);

        let errors = pairs
            .into_iter()
            .flatten()
            .map(|[rebuilt, complete]| rebuilt - complete);
        let reconstruction =
            total(Matrix::cat(errors.collect(), 0).square()) / (3 * tokens * width) as f32;
        with_total([
            (
                "task",
                batch.mean_squared_error(pass, trace.predictions),
                1.0,
            ),
            ("completeness", completeness, settings.lambda_completeness),
            ("adversarial", adversarial, settings.lambda_adversarial),
            ("reconstruction", reconstruction, settings.lambda_recon),
        ])
    }

    fn predict(&self, pass: &Pass, _: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        let views = Views::under(batch, patterns);
        self.forward(pass, &self.encode(pass, batch, &views, false), &views)
            .predictions
    }
}
