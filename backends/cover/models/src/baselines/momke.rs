//! MoMKE: each modality has a transformer expert, and a router mixes all three experts' outputs for
//! it.

use super::views::{NAMES, Views};
use super::{Baseline, Batch, Losses, ModelSpec, Stage, Start, with_total};
use burn::tensor::activation::softmax;
use cover_protocol::baselines::momke;
use cover_protocol::modality::{Modality, ModalityMask};
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::{Linear, mean};
use nn::operations::rows::{mean_over_steps, select_sequences};
use nn::operations::{Attention, gelu, relu};
use nn::parameters::ParamLayout;
use nn::training::WeightDecay;

/// The order of a router's outputs, and of the modalities when they are concatenated.
pub const ORDER: [Modality; 3] = [Modality::Audio, Modality::Text, Modality::Visual];

/// Two linear layers, each followed by dropout, with a GELU between.
struct GeluMlp {
    name: String,
    layers: [Linear; 2],
}

impl GeluMlp {
    fn new(layout: &mut ParamLayout, name: String, width: usize, outputs: usize) -> Self {
        let layers = [("fc1", width), ("fc2", outputs)].map(|(part, outputs)| {
            Linear::new(layout, &format!("{name}.{part}"), &[outputs, width])
        });
        Self { name, layers }
    }

    fn forward(&self, ctx: &ForwardCtx, x: Matrix, dropout: f64) -> Matrix {
        let drop = |x, part: &str| ctx.dropout(x, dropout, &format!("{}.{part}", self.name));
        let hidden = drop(gelu(ctx, self.layers[0].forward(ctx, x)), "fc1");
        drop(self.layers[1].forward(ctx, hidden), "fc2")
    }
}

/// One transformer layer of an expert. It has no norm, and no output projection after attention.
struct ExpertLayer {
    inputs: [Linear; 3],
    mlp: GeluMlp,
}

impl ExpertLayer {
    fn new(layout: &mut ParamLayout, name: String, width: usize) -> Self {
        Self {
            inputs: ["q", "k", "v"]
                .map(|part| Linear::new(layout, &format!("{name}.{part}"), &[width, width])),
            mlp: GeluMlp::new(layout, name, width, width),
        }
    }
}

/// The MoMKE baseline.
pub struct Momke {
    /// The first stage's prediction heads.
    unimodal: [Linear; 3],
    inputs: [Linear; 3],
    experts: [Vec<ExpertLayer>; 3],
    routers: [GeluMlp; 3],
    fuse: Linear,
    pub head: Linear,
    /// Whether training may use the features that a sample's mask hides.
    reads_hidden: bool,
    settings: momke::Momke,
}

impl Momke {
    pub fn new(spec: &mut ModelSpec, settings: momke::Momke) -> Self {
        let layout = &mut spec.layout;
        let width = settings.width;
        Self {
            unimodal: NAMES
                .map(|name| Linear::new(layout, &format!("unimodal.{name}"), &[1, width])),
            inputs: [0, 1, 2].map(|m| {
                Linear::new(
                    layout,
                    &format!("input.{}", NAMES[m]),
                    &[width, spec.dims[m]],
                )
            }),
            experts: NAMES.map(|name| {
                let layer =
                    |level| ExpertLayer::new(layout, format!("expert.{name}.{level}"), width);
                (0..settings.levels).map(layer).collect()
            }),
            routers: NAMES
                .map(|name| GeluMlp::new(layout, format!("router.{name}"), width, ORDER.len())),
            fuse: Linear::new(layout, "fuse", &[3 * width, 3 * width]),
            head: Linear::new(layout, "head", &[1, 3 * width]),
            reads_hidden: spec.reads_hidden,
            settings,
        }
    }

    /// Projects one modality of these rows, which must not be empty.
    pub fn project(
        &self,
        ctx: &ForwardCtx,
        batch: &Batch,
        modality: Modality,
        rows: &[usize],
    ) -> Matrix {
        let x = batch.sequences(ctx, modality, rows.iter().copied());
        let projected = self.inputs[modality.index()].forward(ctx, x);
        ctx.dropout(projected, self.settings.dropout, modality.name())
    }

    /// Runs one expert on projected sequences. In training mode, each expert may run only once in a
    /// pass.
    pub fn expert(&self, ctx: &ForwardCtx, expert: Modality, x: Matrix, samples: usize) -> Matrix {
        let attention = Attention {
            samples,
            heads: self.settings.heads,
            causal: false,
            dropout: 0.0,
        };
        self.experts[expert.index()].iter().fold(x, |x, layer| {
            let projected = layer.inputs.map(|input| input.forward(ctx, x.clone()));
            let attended = attention.forward(ctx, projected, "");
            layer
                .mlp
                .forward(ctx, attended.clone(), self.settings.dropout)
                + attended
                + x
        })
    }

    /// The experts' weights for each projected frame, `[rows · frames, 3]`.
    pub fn route(&self, ctx: &ForwardCtx, modality: Modality, x: Matrix) -> Matrix {
        softmax(
            self.routers[modality.index()].forward(ctx, x, self.settings.dropout),
            1,
        )
    }

    /// The first stage's predictions, from one modality and its own expert. `rows` must not be
    /// empty.
    pub fn predict_unimodal(
        &self,
        ctx: &ForwardCtx,
        batch: &Batch,
        modality: Modality,
        rows: &[usize],
    ) -> Matrix {
        let encoded = self.expert(
            ctx,
            modality,
            self.project(ctx, batch, modality, rows),
            rows.len(),
        );
        self.unimodal[modality.index()].forward(ctx, mean_over_steps(ctx, encoded, rows.len()))
    }

    /// Each view's three expert mixtures, concatenated: `[views · frames, 3 · width]`, with zeros
    /// for missing modalities. All available sequences of the batch go through each expert
    /// together.
    pub fn joint(&self, ctx: &ForwardCtx, batch: &Batch, views: &Views) -> Matrix {
        let mut stacked = Vec::new();
        let mut projections = Vec::new();
        let mut weights = Vec::new();
        for modality in Modality::ALL {
            let rows = batch.rows_with(modality);
            if !rows.is_empty() {
                let projected = self.project(ctx, batch, modality, &rows);
                weights.push(self.route(ctx, modality, projected.clone()));
                projections.push(projected);
                stacked.extend(rows.into_iter().map(|row| (modality, row)));
            }
        }
        let [x, weights] = [projections, weights].map(|pieces| Matrix::cat(pieces, 0));
        let [first, second, third] = [0, 1, 2].map(|e| {
            self.expert(ctx, ORDER[e], x.clone(), stacked.len())
                * ctx.broadcast(weights.clone().narrow(1, e, 1), x.dims())
        });
        let mixed = first + second + third;
        let blocks = ORDER.map(|modality| {
            let index = |row| {
                stacked
                    .binary_search(&(modality, row))
                    .expect("a shown modality")
            };
            let indices = views
                .sources(modality)
                .into_iter()
                .map(|source| source.map(index));
            select_sequences(ctx, mixed.clone(), stacked.len(), indices)
        });
        Matrix::cat(blocks.into(), 1)
    }

    /// A residual layer over [`Self::joint`], whose output the head reads.
    pub fn fuse(&self, ctx: &ForwardCtx, joint: Matrix) -> Matrix {
        let change = relu(ctx, self.fuse.forward(ctx, joint.clone()));
        ctx.dropout(change, self.settings.dropout, "fuse") + joint
    }

    fn predict_views(&self, ctx: &ForwardCtx, batch: &Batch, views: &Views) -> Matrix {
        let fused = self.fuse(ctx, self.joint(ctx, batch, views));
        self.head
            .forward(ctx, mean_over_steps(ctx, fused, views.count()))
    }

    /// The first stage's mean squared error over the rows that have a modality, or 0 if none has
    /// it.
    fn unimodal_loss(&self, ctx: &ForwardCtx, batch: &Batch, modality: Modality) -> Matrix {
        let rows = batch.rows_with(modality);
        if rows.is_empty() {
            return ctx.backend.row(vec![0.0]);
        }
        let labels = rows.iter().map(|&row| batch.labels[row]).collect();
        let labels = ctx.backend.matrix(labels, [rows.len(), 1]);
        mean((self.predict_unimodal(ctx, batch, modality, &rows) - labels).square())
    }
}

impl Baseline for Momke {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        let stage = |epochs| Stage {
            decay: WeightDecay::Coupled(settings.weight_decay),
            ..Stage::new(epochs, settings.batch, settings.lr)
        };
        vec![
            Stage {
                group: |name, _| {
                    let mut trained = ["unimodal.", "input.", "expert."].into_iter();
                    trained.any(|part| name.starts_with(part)).then_some(0)
                },
                complete: self.reads_hidden,
                ..stage(settings.stage1_epochs)
            },
            Stage {
                group: |name, _| (!name.starts_with("unimodal.")).then_some(0),
                start: Start::Last,
                ..stage(settings.stage2_epochs)
            },
        ]
    }

    fn losses(&self, ctx: &ForwardCtx, stage: usize, batch: &Batch) -> Losses {
        if stage == 0 {
            return with_total(
                Modality::ALL.map(|m| (NAMES[m.index()], self.unimodal_loss(ctx, batch, m), 1.0)),
            );
        }
        let predictions = self.predict_views(ctx, batch, &Views::from_batch(batch));
        with_total([("task", batch.mean_squared_error(ctx, predictions), 1.0)])
    }

    /// The first stage is never validated, so this is always the whole model.
    fn predict(
        &self,
        ctx: &ForwardCtx,
        _: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        self.predict_views(ctx, batch, &Views::for_patterns(batch, patterns))
    }
}
