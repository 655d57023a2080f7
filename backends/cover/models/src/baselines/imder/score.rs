//! The score network: a U-Net over time that attends to a condition at each level.

use crate::baselines::encoder::{Encoder, EncoderConfig};
use cover_protocol::baselines::imder::Imder;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear};
use nn::operations::{Conv1d, ConvGeometry, GroupNorm, PreparedConv};
use nn::parameters::{Init, ParamId, ParamLayout};
use std::f32::consts::TAU;

/// The standard deviation of the fixed random frequencies that encode the diffusion time.
const FREQUENCY_SCALE: f32 = 30.0;
/// The number of levels on the way down, and on the way up. Each level on the way up except the
/// first has a skip connection.
const DEPTH: usize = 4;

/// The time embedding and group norm that end every level except the last.
struct LevelNorm {
    time: Linear,
    norm: Affine,
    groups: usize,
}

/// One level of the U-Net: a convolution, and cross attention to the condition.
struct Level {
    main: Conv1d,
    /// Resamples the condition. `None` at the first level.
    condition: Option<Conv1d>,
    encoder: Encoder,
    level_norm: Option<LevelNorm>,
}

impl Level {
    /// Level `index`, counted along the data's path: first the levels down, then those up.
    fn new(layout: &mut ParamLayout, prefix: &str, settings: &Imder, index: usize) -> Self {
        let transposed = index >= DEPTH;
        let last = index + 1 == 2 * DEPTH;
        let (t, number) = if transposed {
            ("t", 2 * DEPTH - index)
        } else {
            ("", index + 1)
        };
        let widths = settings.score_widths();
        let inner = widths[number - 1];
        let outer = widths[number.saturating_sub(2)];
        let geometry = ConvGeometry {
            stride: if number == 1 { 1 } else { 2 },
            transposed,
            ..ConvGeometry::same(3)
        };
        let mut convolution = |suffix: &str, first: usize| {
            let name = format!("{prefix}.{t}conv{number}{suffix}");
            Conv1d::new(layout, &name, [first, outer], geometry, last)
        };
        let main = convolution("", if index > DEPTH { 2 * inner } else { inner });
        let condition = (index > 0).then(|| convolution("_cond", inner));

        let width = if transposed { outer } else { inner };
        let config = EncoderConfig::new(width, settings.score_heads, settings.score_levels);
        let encoder = Encoder::new(layout, &format!("{prefix}.attention_{t}{number}"), config);
        let level_norm = (!last).then(|| LevelNorm {
            time: Linear::new(
                layout,
                &format!("{prefix}.dense{}.dense", index + 1),
                &[width, settings.time_width],
            ),
            norm: Affine::new(layout, &format!("{prefix}.{t}gnorm{number}"), width),
            groups: match index {
                0 => settings.score_first_groups,
                _ => settings.score_groups,
            },
        });
        Self {
            main,
            condition,
            encoder,
            level_norm,
        }
    }
}

/// The score network of one modality.
pub struct ScoreNetwork {
    frequencies: ParamId,
    time: Linear,
    levels: Vec<Level>,
}

impl ScoreNetwork {
    pub fn new(layout: &mut ParamLayout, name: &str, settings: &Imder) -> Self {
        let width = settings.time_width;
        let init = Init::Normal(FREQUENCY_SCALE);
        Self {
            frequencies: layout.add(format!("{name}.embed.0.W"), &[width / 2], init),
            time: Linear::new(layout, &format!("{name}.embed.1"), &[width, width]),
            levels: Vec::from_iter((0..2 * DEPTH).map(|i| Level::new(layout, name, settings, i))),
        }
    }

    /// The embedding of each diffusion time, `[times, time_width]`.
    pub fn time_embedding(&self, ctx: &ForwardCtx, times: &[f32]) -> Matrix {
        let times = ctx.backend.matrix(times.to_vec(), [times.len(), 1]);
        let angles = times * ctx.param(self.frequencies).without_autodiff() * TAU;
        let waves = Matrix::cat(vec![angles.clone().sin(), angles.cos()], 1);
        self.time.expr(ctx, waves).silu().evaluate(ctx)
    }

    /// Precomputes what all calls at these diffusion times share.
    pub fn prepare<'a>(&'a self, ctx: &'a ForwardCtx, times: &[f32]) -> PreparedScore<'a> {
        let embedding = self.time_embedding(ctx, times);
        let prepare = |level: &'a Level| PreparedLevel {
            level,
            main: level.main.prepare(ctx),
            condition: level.condition.map(|condition| condition.prepare(ctx)),
            times: level
                .level_norm
                .as_ref()
                .map(|level_norm| level_norm.time.forward(ctx, embedding.clone())),
        };
        PreparedScore {
            ctx,
            levels: self.levels.iter().map(prepare).collect(),
        }
    }
}

/// A level whose convolutions and time embeddings are ready for one forward pass.
struct PreparedLevel<'a> {
    level: &'a Level,
    main: PreparedConv,
    condition: Option<PreparedConv>,
    /// The offset that the group norm adds at each of the times.
    times: Option<Matrix>,
}

/// For each level, the keys and the values of each of its encoder's layers.
pub struct Conditions(Vec<Vec<[Matrix; 2]>>);

impl Conditions {
    /// Splits the samples into `parts` equal chunks, and returns the chunk `index`.
    pub fn part(&self, index: usize, parts: usize) -> Self {
        let cut = |all: Matrix| {
            let rows = all.dims()[0] / parts;
            all.narrow(0, index * rows, rows)
        };
        let level =
            |layers: &Vec<[Matrix; 2]>| layers.iter().map(|pair| pair.clone().map(cut)).collect();
        Self(self.0.iter().map(level).collect())
    }
}

/// A score network that is ready for one forward pass, at some diffusion times.
pub struct PreparedScore<'a> {
    ctx: &'a ForwardCtx<'a>,
    levels: Vec<PreparedLevel<'a>>,
}

impl PreparedScore<'_> {
    /// Encodes the condition for every level.
    pub fn conditions(&self, mut condition: Matrix, samples: usize) -> Conditions {
        let next = |prepared: &PreparedLevel| {
            if let Some(convolution) = &prepared.condition {
                condition = convolution.forward(self.ctx, condition.clone(), samples);
            }
            prepared
                .level
                .encoder
                .keys_values(self.ctx, condition.clone(), samples)
        };
        Conditions(self.levels.iter().map(next).collect())
    }

    /// Each level's output. The last is the score times the noise's standard deviation. With
    /// `time`, all samples are at the prepared time of that index; without it, sample i is at time
    /// i.
    pub fn states(
        &self,
        x: Matrix,
        conditions: Conditions,
        samples: usize,
        time: Option<usize>,
    ) -> Vec<Matrix> {
        let ctx = self.ctx;
        let mut states = Vec::<Matrix>::new();
        for (index, (prepared, condition)) in self.levels.iter().zip(conditions.0).enumerate() {
            let mut input = states.last().unwrap_or(&x).clone();
            if index > DEPTH {
                input = Matrix::cat(vec![input, states[2 * DEPTH - 1 - index].clone()], 1);
            }
            let Level {
                encoder,
                level_norm,
                ..
            } = prepared.level;
            let state = prepared.main.forward(ctx, input, samples);
            let mut state = encoder.attend(ctx, state.clone(), &condition, samples) + state;
            if let Some((level_norm, times)) = level_norm.as_ref().zip(prepared.times.clone()) {
                let norm = GroupNorm {
                    samples,
                    groups: level_norm.groups,
                    offsets: match time {
                        Some(index) => times.narrow(0, index, 1),
                        None => times,
                    },
                    scale: ctx.param(level_norm.norm.scale),
                    shift: ctx.param(level_norm.norm.shift),
                };
                state = norm.with_silu(ctx, state);
            }
            states.push(state);
        }
        states
    }

    /// The last of [`Self::states`].
    pub fn output(
        &self,
        x: Matrix,
        conditions: Conditions,
        samples: usize,
        time: Option<usize>,
    ) -> Matrix {
        let mut states = self.states(x, conditions, samples, time);
        states.pop().expect("the last level")
    }
}
