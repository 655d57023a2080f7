//! From one modality's features to tokens.

use crate::kernels::Matrix;
use crate::layers::{Affine, Linear, NORM_EPSILON};
use crate::parameters::{Init, Layout, Slot, Spec};
use crate::pass::Pass;
use burn::tensor::activation::relu;
use protocol::pattern::Modality;

/// The share of a batch's statistics in the running ones.
pub const MOMENTUM: f32 = 0.1;

struct BatchNorm {
    affine: Affine,
    /// The running mean above the running variance.
    running: Slot,
}

impl BatchNorm {
    fn new(layout: &mut Layout, statistics: &mut Layout, name: &str, width: usize) -> Self {
        let running = [("mean", 0.0), ("var", 1.0)].map(|(kind, start)| {
            Spec::new(
                format!("{name}.running_{kind}"),
                &[width],
                Init::Constant(start),
            )
        });
        Self {
            affine: Affine::new(layout, name, width),
            running: statistics.add_joined(running.into(), 2),
        }
    }

    fn forward(&self, pass: &Pass, statistics: &mut Statistics, x: Matrix) -> Matrix {
        let running = statistics.running.get(self.running);
        let shape = x.dims();
        let (centred, variance) = if pass.draws.is_some() {
            let (count, mean) = (shape[0] as f32, pass.mean(x.clone(), 0));
            let centred = x - pass.spread(mean.clone(), shape);
            let variance = pass.mean(centred.clone().square(), 0);
            // The running variance is the unbiased one, though the batch is normalised without.
            let unbiased = variance.clone().without_autodiff() * (count / (count - 1.0));
            statistics.observed.push((
                self.running,
                Matrix::cat(vec![mean.without_autodiff(), unbiased], 0),
            ));
            (centred, variance)
        } else {
            (x - running.clone().narrow(0, 0, 1), running.narrow(0, 1, 1))
        };
        let scale = pass.get(self.affine.scale) / (variance + NORM_EPSILON).sqrt();
        pass.for_rows(self.affine.shift, &centred) + centred * pass.spread(scale, shape)
    }
}

/// The batch norms' running statistics, and what a training pass has seen.
pub struct Statistics<'a> {
    pub running: Pass<'a>,
    pub observed: Vec<(Slot, Matrix)>,
}

pub struct Projection {
    name: String,
    linear: [Linear; 2],
    norms: [BatchNorm; 2],
}

impl Projection {
    pub fn new(
        layout: &mut Layout,
        statistics: &mut Layout,
        modality: Modality,
        inputs: usize,
        width: usize,
    ) -> Self {
        let name = format!("proj.{}", modality.letter());
        let linear = [(0, inputs), (4, width)]
            .map(|(i, inputs)| Linear::new(layout, &format!("{name}.{i}"), &[width, inputs, 1]));
        let norms =
            [1, 5].map(|i| BatchNorm::new(layout, statistics, &format!("{name}.{i}"), width));
        Self {
            name,
            linear,
            norms,
        }
    }

    /// `x` has a row for each frame of each sample, whether or not the sample has this modality.
    pub fn forward(
        &self,
        pass: &Pass,
        statistics: &mut Statistics,
        x: Matrix,
        dropout: f64,
    ) -> Matrix {
        let hidden = relu(self.norms[0].forward(pass, statistics, self.linear[0].forward(pass, x)));
        let hidden = pass.dropout(hidden, dropout, &self.name);
        self.norms[1].forward(pass, statistics, self.linear[1].forward(pass, hidden))
    }
}
