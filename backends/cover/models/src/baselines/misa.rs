//! MISA: each modality is split into a private and a shared part, and the six are fused.

use super::views::{Source, Views, once_each};
use super::{Baseline, Batch, Losses, Parts, Stage, Updates, with_total};
use burn::tensor::activation::sigmoid;
use cover_protocol::baselines::misa;
use cover_protocol::pattern::{Key, Modality};
use nn::formula::Term;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear, mean, total};
use nn::operations::lstm::{Lstm, by_frame};
use nn::operations::rows::mean_over_steps;
use nn::operations::{Attention, relu};
use nn::parameters::{Init, Layout};
use nn::pass::Pass;
use nn::training::Clip;

/// The pairs of modalities that the losses compare.
const PAIRS: [[usize; 2]; 3] = [[0, 2], [0, 1], [1, 2]];
/// The highest moment in which the shared parts are to agree.
const MOMENTS: usize = 5;

/// Two bidirectional LSTMs as wide as their features.
struct Reader {
    lstms: [Lstm; 2],
    norm: Affine,
}

impl Reader {
    fn new(layout: &mut Layout, letter: &str, width: usize) -> Self {
        Self {
            lstms: [1, 2].map(|n| {
                Lstm::new(
                    layout,
                    &format!("{letter}rnn{n}"),
                    Lstm::BOTH_WAYS,
                    n * width,
                    width,
                )
            }),
            norm: Affine::new(layout, &format!("{letter}layer_norm"), 2 * width),
        }
    }

    /// The final states of the two forward directions, then of the two backward ones.
    fn forward(&self, pass: &Pass, x: Matrix, samples: usize) -> Matrix {
        let [rows, width] = x.dims();
        let first = self.lstms[0].forward(pass, by_frame(pass, x, samples), samples);
        let second =
            self.lstms[1].forward(pass, self.norm.layer_norm(pass, first.clone()), samples);
        let finals = [[rows - samples, 0], [0, width]].map(|[row, column]| {
            [&first, &second].map(|x| {
                x.clone()
                    .slice([row..row + samples, column..column + width])
            })
        });
        Matrix::cat(finals.concat(), 1)
    }
}

/// One modality's layers. The text has no reader: its frames are averaged.
struct Branch {
    reader: Option<Reader>,
    project: Linear,
    norm: Affine,
    private: Linear,
    reconstruct: Linear,
}

impl Branch {
    fn new(layout: &mut Layout, modality: Modality, features: usize, width: usize) -> Self {
        let m = modality.letter();
        let reader = (modality != Modality::Text).then(|| Reader::new(layout, m, features));
        let inputs = if reader.is_some() {
            4 * features
        } else {
            features
        };
        // The published model numbers this one layer differently.
        let number = if modality == Modality::Audio { 3 } else { 1 };
        Self {
            reader,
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
struct Transformer {
    inputs: [Linear; 3],
    output: Linear,
    hidden: [Linear; 2],
    norms: [Affine; 2],
}

impl Transformer {
    fn new(layout: &mut Layout, width: usize, hidden: usize) -> Self {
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

    /// Every dropout has the rate of the attention's.
    fn forward(&self, pass: &Pass, x: Matrix, attention: Attention) -> Matrix {
        let drop = |x, purpose| pass.dropout(x, attention.dropout, purpose);
        let projected = self.inputs.map(|input| input.forward(pass, x.clone()));
        let attended = self
            .output
            .forward(pass, attention.forward(pass, projected, "attention"));
        let x = self.norms[0].layer_norm(pass, drop(attended, "attended") + x);
        let hidden = drop(
            relu(pass, self.hidden[0].forward(pass, x.clone())),
            "hidden",
        );
        self.norms[1].layer_norm(
            pass,
            drop(self.hidden[1].forward(pass, hidden), "change") + x,
        )
    }
}

/// One modality of each view, `[views, width]`.
pub struct Subspaces {
    pub whole: Matrix,
    pub private: Matrix,
    pub shared: Matrix,
}

pub struct Misa {
    branches: [Branch; 3],
    shared: Linear,
    transformer: Transformer,
    head: [Linear; 2],
    settings: misa::Misa,
}

impl Misa {
    pub fn new(parts: &mut Parts, settings: misa::Misa) -> Self {
        let (layout, width) = (&mut parts.layout, settings.width);
        Self {
            branches: Modality::ALL.map(|m| Branch::new(layout, m, parts.dims[m.index()], width)),
            shared: Linear::new(layout, "shared.shared_1", &[width, width]),
            transformer: Transformer::new(layout, width, settings.feed_forward),
            head: [
                Linear::new(layout, "fusion.fusion_layer_1", &[3 * width, 6 * width]),
                Linear::new(layout, "fusion.fusion_layer_3", &[1, 3 * width]),
            ],
            settings,
        }
    }

    /// One vector for each source's whole sequence.
    pub fn utterances(
        &self,
        pass: &Pass,
        batch: &Batch,
        modality: Modality,
        sources: &[Source],
    ) -> Matrix {
        let x = batch.sequences(pass, modality, sources.iter().copied());
        match &self.branches[modality.index()].reader {
            Some(reader) => reader.forward(pass, x, sources.len()),
            None => mean_over_steps(pass, x, sources.len()),
        }
    }

    pub fn subspaces(&self, pass: &Pass, batch: &Batch, views: &Views) -> [Subspaces; 3] {
        Modality::ALL.map(|modality| {
            let (branch, width) = (&self.branches[modality.index()], self.settings.width);
            let all = once_each(pass, &views.sources(modality), |sources| {
                let projected = branch
                    .project
                    .forward(pass, self.utterances(pass, batch, modality, sources));
                let whole = branch.norm.layer_norm(pass, relu(pass, projected));
                let [private, shared] = [branch.private, self.shared]
                    .map(|layer| sigmoid(layer.forward(pass, whole.clone())));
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

    /// Each view's six tokens after the transformer layer, side by side.
    pub fn tokens(&self, pass: &Pass, [text, audio, visual]: &[Subspaces; 3]) -> Matrix {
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
        (self.transformer.forward(pass, tokens, attention)).reshape([samples, 6 * width])
    }

    fn fuse(&self, pass: &Pass, subspaces: &[Subspaces; 3]) -> Matrix {
        let hidden = self.head[0].forward(pass, self.tokens(pass, subspaces));
        let hidden = relu(
            pass,
            pass.dropout(hidden, self.settings.head_dropout, "head"),
        );
        self.head[1].forward(pass, hidden)
    }
}

/// The mean over the batch, and `x` less that.
fn centre(pass: &Pass, x: &Matrix) -> [Matrix; 2] {
    let mean = pass.mean(x.clone(), 0);
    [mean.clone(), x.clone() - pass.spread(mean, x.dims())]
}

/// How far the private parts are from being orthogonal to the shared ones and to each other.
///
/// The squares of `AᵀC` sum to what `AAᵀ ⊙ CCᵀ` does, so each part needs one small product.
fn difference(pass: &Pass, subspaces: &[Subspaces; 3]) -> Matrix {
    let gram = |x: &Matrix| {
        let [_, centred] = centre(pass, x);
        let centred = Term::of(centred);
        let unit = (&centred / (centred.fixed().length(0.0) + 1e-6)).evaluate(pass);
        pass.linear(unit.clone(), unit)
    };
    let private = subspaces.each_ref().map(|m| gram(&m.private));
    let within = [0, 1, 2].map(|m| private[m].clone() * gram(&subspaces[m].shared));
    let between = PAIRS.map(|[m, n]| private[m].clone() * private[n].clone());
    let width = subspaces[0].private.dims()[1];
    total(Matrix::cat([within, between].concat(), 0)) / (width * width) as f32
}

/// The central moment discrepancy between the shared parts.
fn similarity(pass: &Pass, subspaces: &[Subspaces; 3]) -> Matrix {
    let moments = subspaces.each_ref().map(|Subspaces { shared, .. }| {
        let [mean, centred] = centre(pass, shared);
        let (mut moments, mut power) = (vec![mean], centred.clone());
        for _ in 2..=MOMENTS {
            power = power * centred.clone();
            moments.push(pass.mean(power.clone(), 0));
        }
        Matrix::cat(moments, 0)
    });
    let gaps = PAIRS.map(|[m, n]| moments[m].clone() - moments[n].clone());
    // Without a floor, a batch of one sample would have no gradient but NaN.
    let lengths = Term::of(Matrix::cat(gaps.into(), 0)).length(1e-15);
    total(lengths.evaluate(pass)) / PAIRS.len() as f32
}

impl Baseline for Misa {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        vec![Stage {
            clip: Clip::Value(settings.grad_clip),
            updates: Updates::After(settings.accumulate),
            early_stop: Some(settings.early_stop),
            ..Stage::new(settings.epochs, settings.batch, settings.lr)
        }]
    }

    fn losses(&self, pass: &Pass, _: usize, batch: &Batch) -> Losses {
        let (subspaces, settings) = (
            self.subspaces(pass, batch, &Views::own(batch)),
            &self.settings,
        );
        let task = batch.mean_squared_error(pass, self.fuse(pass, &subspaces));
        let errors = self.branches.iter().zip(&subspaces).map(|(branch, m)| {
            branch
                .reconstruct
                .forward(pass, m.private.clone() + m.shared.clone())
                - m.whole.clone()
        });
        let recon = mean(Matrix::cat(errors.collect(), 0).square());
        with_total([
            ("task", task, 1.0),
            ("diff", difference(pass, &subspaces), settings.lambda_diff),
            ("sim", similarity(pass, &subspaces), settings.lambda_sim),
            ("recon", recon, settings.lambda_recon),
        ])
    }

    fn predict(&self, pass: &Pass, _: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        self.fuse(
            pass,
            &self.subspaces(pass, batch, &Views::under(batch, patterns)),
        )
    }
}
