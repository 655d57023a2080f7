//! Projects one modality's features to the decoder's width.

use cover_protocol::modality::Modality;
use nn::context::ForwardCtx;
use nn::expr::Expr;
use nn::kernels::Matrix;
use nn::layers::{BatchNorm, Linear};
use nn::parameters::ParamLayout;

/// Two linear layers, each followed by batch norm, with ReLU and dropout between them.
pub struct Projection {
    name: String,
    linear: [Linear; 2],
    norms: [BatchNorm; 2],
}

impl Projection {
    pub fn new(
        layout: &mut ParamLayout,
        buffers: &mut ParamLayout,
        modality: Modality,
        inputs: usize,
        width: usize,
    ) -> Self {
        let name = format!("proj.{}", modality.letter());
        let linear = [(0, inputs), (4, width)]
            .map(|(i, inputs)| Linear::new(layout, &format!("{name}.{i}"), &[width, inputs, 1]));
        let norms = [1, 5].map(|i| BatchNorm::new(layout, buffers, &format!("{name}.{i}"), width));
        Self {
            name,
            linear,
            norms,
        }
    }

    /// `x` has a row for each frame of each sample, whether or not the sample has this modality.
    /// `counted` selects the rows that enter the batch statistics; `None` selects all.
    pub fn forward(
        &self,
        ctx: &ForwardCtx,
        x: Matrix,
        counted: Option<&[bool]>,
        dropout: f64,
    ) -> Matrix {
        let normed = |layer: usize, x, activation| {
            let x = self.linear[layer].expr(ctx, x);
            self.norms[layer].forward(ctx, x, counted, activation)
        };
        let hidden = ctx.dropout(normed(0, x, Expr::relu), dropout, &self.name);
        normed(1, hidden, Expr::clone)
    }
}
