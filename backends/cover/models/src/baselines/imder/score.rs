//! The score network: a U-Net over time that attends to a condition at each level.

use crate::baselines::encoder::{Design, Encoder};
use cover_protocol::baselines::imder::Imder;
use nn::kernels::Matrix;
use nn::layers::{Affine, Linear};
use nn::operations::{Convolution, Geometry, GroupNorm, Taps};
use nn::parameters::{Init, Layout, Slot};
use nn::pass::Pass;
use std::f32::consts::TAU;

/// The deviation of the fixed frequencies that encode the time.
const FREQUENCY_SCALE: f32 = 30.0;
/// The levels on the way down. Each later one but the first also reads one of these.
const DOWN: usize = 4;

/// What ends every level but the last.
struct Ending {
    time: Linear,
    norm: Affine,
    groups: usize,
}

struct Level {
    main: Convolution,
    /// The first level reads the condition as it is.
    condition: Option<Convolution>,
    encoder: Encoder,
    ending: Option<Ending>,
}

impl Level {
    fn new(layout: &mut Layout, prefix: &str, settings: &Imder, index: usize) -> Self {
        let (transposed, last) = (index >= DOWN, index + 1 == 2 * DOWN);
        let (t, number) = match transposed {
            true => ("t", 2 * DOWN - index),
            false => ("", index + 1),
        };
        let widths = settings.score_widths();
        let (inner, outer) = (widths[number - 1], widths[number.saturating_sub(2)]);
        let geometry = Geometry {
            stride: if number == 1 { 1 } else { 2 },
            transposed,
            ..Geometry::same(3)
        };
        let mut convolution = |suffix: &str, first: usize| {
            let name = format!("{prefix}.{t}conv{number}{suffix}");
            Convolution::new(layout, &name, [first, outer], geometry, last)
        };
        let main = convolution("", if index > DOWN { 2 * inner } else { inner });
        let condition = (index > 0).then(|| convolution("_cond", inner));

        let width = if transposed { outer } else { inner };
        let design = Design::new(width, settings.score_heads, settings.score_levels);
        let encoder = Encoder::new(layout, &format!("{prefix}.attention_{t}{number}"), design);
        let ending = (!last).then(|| Ending {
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
            ending,
        }
    }
}

pub struct Score {
    frequencies: Slot,
    time: Linear,
    levels: Vec<Level>,
}

impl Score {
    pub fn new(layout: &mut Layout, name: &str, settings: &Imder) -> Self {
        let (width, init) = (settings.time_width, Init::Normal(FREQUENCY_SCALE));
        Self {
            frequencies: layout.add(format!("{name}.embed.0.W"), &[width / 2], init),
            time: Linear::new(layout, &format!("{name}.embed.1"), &[width, width]),
            levels: Vec::from_iter((0..2 * DOWN).map(|i| Level::new(layout, name, settings, i))),
        }
    }

    /// A row for each of `times`.
    pub fn time_code(&self, pass: &Pass, times: &[f32]) -> Matrix {
        let times = pass.backend.matrix(times.to_vec(), [times.len(), 1]);
        let angles = times * pass.get(self.frequencies).without_autodiff() * TAU;
        let waves = Matrix::cat(vec![angles.clone().sin(), angles.cos()], 1);
        self.time.term(pass, waves).swish().evaluate(pass)
    }

    /// Does once what all calls at `times` share.
    pub fn at<'a>(&'a self, pass: &'a Pass, times: &[f32]) -> Prepared<'a> {
        let code = self.time_code(pass, times);
        let prepare = |level: &'a Level| PreparedLevel {
            level,
            main: level.main.taps(pass),
            condition: level.condition.map(|condition| condition.taps(pass)),
            times: (level.ending.as_ref()).map(|ending| ending.time.forward(pass, code.clone())),
        };
        Prepared {
            pass,
            levels: self.levels.iter().map(prepare).collect(),
        }
    }
}

struct PreparedLevel<'a> {
    level: &'a Level,
    main: Taps,
    condition: Option<Taps>,
    /// What is added at each of the times.
    times: Option<Matrix>,
}

/// For each level, the keys and the values of each of its encoder's layers.
pub struct Conditions(Vec<Vec<[Matrix; 2]>>);

impl Conditions {
    /// One of `parts` equal shares of the samples.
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

/// A score network in one pass, at some times.
pub struct Prepared<'a> {
    pass: &'a Pass<'a>,
    levels: Vec<PreparedLevel<'a>>,
}

impl Prepared<'_> {
    /// Everything that depends on the condition alone.
    pub fn conditions(&self, mut condition: Matrix, samples: usize) -> Conditions {
        let next = |prepared: &PreparedLevel| {
            if let Some(taps) = &prepared.condition {
                condition = taps.forward(self.pass, condition.clone(), samples);
            }
            (prepared.level.encoder).read(self.pass, condition.clone(), samples)
        };
        Conditions(self.levels.iter().map(next).collect())
    }

    /// Each level's output. The last is the score times the noise's deviation. All samples are at
    /// the time of index `time`, or without one, each is at its own.
    pub fn states(
        &self,
        x: Matrix,
        conditions: Conditions,
        samples: usize,
        time: Option<usize>,
    ) -> Vec<Matrix> {
        let (pass, mut states) = (self.pass, Vec::<Matrix>::new());
        for (index, (prepared, condition)) in self.levels.iter().zip(conditions.0).enumerate() {
            let mut input = states.last().unwrap_or(&x).clone();
            if index > DOWN {
                input = Matrix::cat(vec![input, states[2 * DOWN - 1 - index].clone()], 1);
            }
            let Level {
                encoder, ending, ..
            } = prepared.level;
            let state = prepared.main.forward(pass, input, samples);
            let mut state = encoder.attend(pass, state.clone(), &condition, samples) + state;
            if let Some((ending, times)) = ending.as_ref().zip(prepared.times.clone()) {
                let norm = GroupNorm {
                    samples,
                    groups: ending.groups,
                    offsets: time.into_iter().fold(times, |all, at| all.narrow(0, at, 1)),
                    scale: pass.get(ending.norm.scale),
                    shift: pass.get(ending.norm.shift),
                };
                state = norm.with_swish(pass, state);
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
