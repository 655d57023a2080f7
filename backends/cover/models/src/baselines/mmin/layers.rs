//! MMIN's encoders, heads and autoencoders.

use crate::baselines::Batch;
use crate::baselines::views::{NAMES, Source, Views, once_each};
use cover_protocol::baselines::mmin::{KERNELS, Mmin};
use cover_protocol::pattern::Modality;
use nn::formula::Term;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::lstm::{Lstm, by_frame};
use nn::operations::{leaky_relu, peak, relu};
use nn::parameters::{Init, Layout};
use nn::pass::Pass;

/// The order of the modalities in a joint code.
pub const JOINT: [Modality; 3] = [Modality::Audio, Modality::Text, Modality::Visual];
const LEAK: f32 = 0.01;

/// He's normal weights and a bias of 0. `shape` is the outputs, then the axes of the inputs.
fn dense(layout: &mut Layout, name: &str, shape: &[usize]) -> Linear {
    let inputs: usize = shape[1..].iter().product();
    let init = Init::Normal((2.0 / inputs as f32).sqrt());
    Linear {
        weight: layout.add(format!("{name}.weight"), shape, init),
        bias: layout.add(format!("{name}.bias"), &shape[..1], Init::Constant(0.0)),
    }
}

/// Linear layers in a row.
pub struct Chain(Vec<Linear>);

impl Chain {
    /// A layer for each of `names`, from one of `widths` to the next.
    pub fn new(layout: &mut Layout, prefix: &str, names: &[&str], widths: &[usize]) -> Self {
        let layer = |(name, pair): (&&str, &[usize])| {
            dense(layout, &format!("{prefix}.{name}"), &[pair[1], pair[0]])
        };
        Self(names.iter().zip(widths.windows(2)).map(layer).collect())
    }

    /// `between` comes before every layer but the first, and is told that layer's number.
    fn forward(&self, pass: &Pass, x: Matrix, between: impl Fn(Matrix, usize) -> Matrix) -> Matrix {
        (self.0.iter().enumerate()).fold(x, |x, (index, layer)| {
            layer.forward(pass, if index == 0 { x } else { between(x, index) })
        })
    }

    /// With a ReLU and dropout between the layers. Only one chain in a pass may have dropout.
    pub fn rectified(&self, pass: &Pass, x: Matrix, dropout: f64) -> Matrix {
        self.forward(pass, x, |x, index| {
            pass.dropout(relu(pass, x), dropout, &format!("chain.{index}"))
        })
    }
}

/// Convolutions for the text and an LSTM for each of the others, all with a maximum over time.
pub struct Encoders {
    convolutions: [Linear; 3],
    text_out: Linear,
    /// Of audio and visual.
    lstms: [Lstm; 2],
    text_dropout: f64,
}

impl Encoders {
    pub fn new(layout: &mut Layout, prefix: &str, dims: [usize; 3], settings: &Mmin) -> Self {
        let (channels, width) = (settings.text_channels, settings.width);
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

    /// The maxima over time, which nothing random precedes.
    fn maxima(&self, pass: &Pass, batch: &Batch, modality: Modality, sources: &[Source]) -> Matrix {
        let (x, samples) = (
            batch.sequences(pass, modality, sources.iter().copied()),
            sources.len(),
        );
        if modality == Modality::Text {
            let peaks = self.convolutions.map(|Linear { weight, bias }| {
                let peak = Term::of(peak(pass, x.clone(), pass.get(weight), samples));
                (peak + pass.get(bias)).relu().evaluate(pass)
            });
            return Matrix::cat(peaks.into(), 1);
        }
        let outputs =
            self.lstms[modality.index() - 1].forward(pass, by_frame(pass, x, samples), samples);
        let width = outputs.dims()[1];
        (outputs.reshape([batch.frames, samples * width]).max_dim(0)).reshape([samples, width])
    }

    fn join(&self, pass: &Pass, maxima: impl Fn(Modality) -> Matrix) -> Matrix {
        let [audio, text, visual] = JOINT.map(maxima);
        let text = self
            .text_out
            .forward(pass, pass.dropout(text, self.text_dropout, "text"));
        Matrix::cat(vec![audio, relu(pass, text), visual], 1)
    }

    /// Each view's joint code.
    pub fn forward(&self, pass: &Pass, batch: &Batch, views: &Views) -> Matrix {
        self.join(pass, |modality| {
            once_each(pass, &views.sources(modality), |sources| {
                self.maxima(pass, batch, modality, sources)
            })
        })
    }

    /// The joint code of all three modalities of each source, with nothing shared between them.
    pub fn complete(&self, pass: &Pass, batch: &Batch, sources: &[Source]) -> Matrix {
        self.join(pass, |modality| self.maxima(pass, batch, modality, sources))
    }
}

/// Residual autoencoders one after the other.
pub struct Autoencoder {
    /// Each one's encoder and decoder.
    blocks: Vec<[Chain; 2]>,
    transition: Chain,
}

/// The pass through an [`Autoencoder`] up to its last encoder.
pub struct Latents {
    /// Of each block.
    codes: Vec<Matrix>,
    /// What the last block read.
    state: Matrix,
}

impl Latents {
    /// All the blocks' codes side by side.
    pub fn joined(&self) -> Matrix {
        Matrix::cat(self.codes.clone(), 1)
    }
}

impl Autoencoder {
    pub fn new(layout: &mut Layout, name: &str, settings: &Mmin) -> Self {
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
                Chain::new(layout, &format!("{name}.blocks.{index}"), &names, &widths)
            })
        };
        Self {
            blocks: (0..settings.blocks).map(block).collect(),
            transition: Chain::new(
                layout,
                &format!("{name}.transition"),
                &["fc1", "fc2"],
                &[joint; 3],
            ),
        }
    }

    /// The state after the last block that has a code.
    fn advance(&self, pass: &Pass, Latents { codes, state }: &Latents) -> Matrix {
        let Some(code) = codes.last() else {
            return state.clone();
        };
        let [_, decoder] = &self.blocks[codes.len() - 1];
        decoder.rectified(pass, code.clone(), 0.0) + state.clone()
    }

    /// All that a prediction needs.
    pub fn encode(&self, pass: &Pass, state: Matrix) -> Latents {
        let mut latents = Latents {
            codes: Vec::new(),
            state,
        };
        for [encoder, _] in &self.blocks {
            latents.state = self.advance(pass, &latents);
            let code = encoder.forward(pass, latents.state.clone(), |x, _| {
                leaky_relu(pass, x, LEAK)
            });
            latents.codes.push(code);
        }
        latents
    }

    /// The joint code that it imagines.
    pub fn finish(&self, pass: &Pass, latents: &Latents) -> Matrix {
        self.transition
            .rectified(pass, self.advance(pass, latents), 0.0)
    }
}
