//! MMIN's encoders, heads and autoencoders.

use crate::baselines::Batch;
use crate::baselines::views::{NAMES, Source, Views, compute_deduplicated};
use cover_protocol::baselines::mmin::{KERNELS, Mmin};
use cover_protocol::modality::Modality;
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::lstm::{Lstm, time_major};
use nn::operations::{conv_max_pool, leaky_relu, relu};
use nn::parameters::{Init, ParamLayout};

/// The order of the modalities in a joint embedding.
pub const JOINT: [Modality; 3] = [Modality::Audio, Modality::Text, Modality::Visual];
const LEAK: f32 = 0.01;

/// A linear layer with Kaiming normal weights and a zero bias. `shape` is the outputs, then the
/// axes of the inputs.
fn dense(layout: &mut ParamLayout, name: &str, shape: &[usize]) -> Linear {
    let inputs: usize = shape[1..].iter().product();
    let init = Init::Normal((2.0 / inputs as f32).sqrt());
    Linear {
        weight: layout.add(format!("{name}.weight"), shape, init),
        bias: layout.add(format!("{name}.bias"), &shape[..1], Init::Constant(0.0)),
    }
}

/// A sequence of linear layers.
pub struct Mlp(Vec<Linear>);

impl Mlp {
    /// A layer for each of `names`, from one of `widths` to the next.
    pub fn new(layout: &mut ParamLayout, prefix: &str, names: &[&str], widths: &[usize]) -> Self {
        let layer = |(name, pair): (&&str, &[usize])| {
            dense(layout, &format!("{prefix}.{name}"), &[pair[1], pair[0]])
        };
        Self(names.iter().zip(widths.windows(2)).map(layer).collect())
    }

    /// Applies the layers. `between` runs before every layer except the first, and receives that
    /// layer's index.
    fn forward(
        &self,
        ctx: &ForwardCtx,
        x: Matrix,
        between: impl Fn(Matrix, usize) -> Matrix,
    ) -> Matrix {
        self.0.iter().enumerate().fold(x, |x, (index, layer)| {
            layer.forward(ctx, if index == 0 { x } else { between(x, index) })
        })
    }

    /// Applies the layers with ReLU and dropout between them. Only one MLP in a pass may use
    /// dropout, because they share the streams' names.
    pub fn forward_relu(&self, ctx: &ForwardCtx, x: Matrix, dropout: f64) -> Matrix {
        self.forward(ctx, x, |x, index| {
            ctx.dropout(relu(ctx, x), dropout, &format!("chain.{index}"))
        })
    }
}

/// The encoders of the three modalities: a text CNN and two LSTMs, each max-pooled over time.
pub struct Encoders {
    convolutions: [Linear; 3],
    text_out: Linear,
    /// The LSTMs of audio and of visual.
    lstms: [Lstm; 2],
    text_dropout: f64,
}

impl Encoders {
    pub fn new(layout: &mut ParamLayout, prefix: &str, dims: [usize; 3], settings: &Mmin) -> Self {
        let channels = settings.text_channels;
        let width = settings.width;
        Self {
            convolutions: KERNELS.map(|kernel| {
                dense(
                    layout,
                    &format!("{prefix}.text.conv{kernel}"),
                    &[channels, kernel, dims[0]],
                )
            }),
            text_out: dense(
                layout,
                &format!("{prefix}.text.out"),
                &[width, KERNELS.len() * channels],
            ),
            lstms: [1, 2].map(|m| {
                Lstm::new(
                    layout,
                    &format!("{prefix}.{}", NAMES[m]),
                    &[""],
                    dims[m],
                    width,
                )
            }),
            text_dropout: settings.text_dropout,
        }
    }

    /// One modality's max-pooled encoding. No dropout precedes it, so equal sources give equal
    /// results.
    fn maxima(
        &self,
        ctx: &ForwardCtx,
        batch: &Batch,
        modality: Modality,
        sources: &[Source],
    ) -> Matrix {
        let x = batch.sequences(ctx, modality, sources.iter().copied());
        let samples = sources.len();
        if modality == Modality::Text {
            let peaks = self.convolutions.map(|Linear { weight, bias }| {
                let conv_max_pool =
                    Expr::new(conv_max_pool(ctx, x.clone(), ctx.param(weight), samples));
                (conv_max_pool + ctx.param(bias)).relu().evaluate(ctx)
            });
            return Matrix::cat(peaks.into(), 1);
        }
        let outputs =
            self.lstms[modality.index() - 1].forward(ctx, time_major(ctx, x, samples), samples);
        let width = outputs.dims()[1];
        (outputs.reshape([batch.frames, samples * width]).max_dim(0)).reshape([samples, width])
    }

    /// Builds the joint embedding from each modality's max-pooled encoding.
    fn join(&self, ctx: &ForwardCtx, maxima: impl Fn(Modality) -> Matrix) -> Matrix {
        let [audio, text, visual] = JOINT.map(maxima);
        let text = self
            .text_out
            .forward(ctx, ctx.dropout(text, self.text_dropout, "text"));
        Matrix::cat(vec![audio, relu(ctx, text), visual], 1)
    }

    /// Each view's joint embedding.
    pub fn forward(&self, ctx: &ForwardCtx, batch: &Batch, views: &Views) -> Matrix {
        self.join(ctx, |modality| {
            compute_deduplicated(ctx, &views.sources(modality), |sources| {
                self.maxima(ctx, batch, modality, sources)
            })
        })
    }

    /// The joint embedding of all three modalities of each source, without deduplication.
    pub fn complete(&self, ctx: &ForwardCtx, batch: &Batch, sources: &[Source]) -> Matrix {
        self.join(ctx, |modality| self.maxima(ctx, batch, modality, sources))
    }
}

/// A cascade of residual autoencoders.
pub struct Autoencoder {
    /// Each autoencoder's encoder and decoder.
    blocks: Vec<[Mlp; 2]>,
    transition: Mlp,
}

/// The state of an [`Autoencoder`] after its last encoder.
pub struct Latents {
    /// Each block's latent code.
    codes: Vec<Matrix>,
    /// The input of the last block.
    state: Matrix,
}

impl Latents {
    /// All blocks' latent codes, concatenated.
    pub fn joined(&self) -> Matrix {
        Matrix::cat(self.codes.clone(), 1)
    }
}

impl Autoencoder {
    pub fn new(layout: &mut ParamLayout, name: &str, settings: &Mmin) -> Self {
        let joint = JOINT.len() * settings.width;
        let [first, second, third] = [
            settings.block_width_1,
            settings.block_width_2,
            settings.block_width_3,
        ];
        let block = |index| {
            [
                (["enc1", "enc2", "enc3"], [joint, first, second, third]),
                (["dec1", "dec2", "dec3"], [third, second, first, joint]),
            ]
            .map(|(names, widths)| {
                Mlp::new(layout, &format!("{name}.blocks.{index}"), &names, &widths)
            })
        };
        Self {
            blocks: (0..settings.blocks).map(block).collect(),
            transition: Mlp::new(
                layout,
                &format!("{name}.transition"),
                &["fc1", "fc2"],
                &[joint; 3],
            ),
        }
    }

    /// The output of the last block that has a code, or the input if none has.
    fn advance(&self, ctx: &ForwardCtx, Latents { codes, state }: &Latents) -> Matrix {
        let Some(code) = codes.last() else {
            return state.clone();
        };
        let [_, decoder] = &self.blocks[codes.len() - 1];
        decoder.forward_relu(ctx, code.clone(), 0.0) + state.clone()
    }

    /// Runs up to the last encoder, which is all that a prediction needs.
    pub fn encode(&self, ctx: &ForwardCtx, state: Matrix) -> Latents {
        let mut latents = Latents {
            codes: Vec::new(),
            state,
        };
        for [encoder, _] in &self.blocks {
            latents.state = self.advance(ctx, &latents);
            let code = encoder.forward(ctx, latents.state.clone(), |x, _| leaky_relu(ctx, x, LEAK));
            latents.codes.push(code);
        }
        latents
    }

    /// Runs the last decoder and the transition, which give the imagined joint embedding.
    pub fn finish(&self, ctx: &ForwardCtx, latents: &Latents) -> Matrix {
        self.transition
            .forward_relu(ctx, self.advance(ctx, latents), 0.0)
    }
}
