//! From one modality's features to tokens.

use cover_protocol::pattern::Modality;
use nn::formula::Term;
use nn::kernels::Matrix;
use nn::layers::{BatchNorm, Linear};
use nn::parameters::Layout;
use nn::pass::Pass;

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
    /// The batch statistics are those of the rows that are `counted`, or else of all.
    pub fn forward(
        &self,
        pass: &Pass,
        x: Matrix,
        counted: Option<&[bool]>,
        dropout: f64,
    ) -> Matrix {
        let normed = |layer: usize, x, activation| {
            let x = self.linear[layer].term(pass, x);
            self.norms[layer].forward(pass, x, counted, activation)
        };
        let hidden = pass.dropout(normed(0, x, Term::relu), dropout, &self.name);
        normed(1, hidden, Term::clone)
    }
}
