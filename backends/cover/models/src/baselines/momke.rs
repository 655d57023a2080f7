//! MoMKE: an expert for each modality, and routers that mix all three experts' readings of each.

use super::views::{NAMES, Views};
use super::{Baseline, Batch, Losses, Parts, Stage, Start, with_total};
use burn::tensor::activation::softmax;
use cover_protocol::baselines::momke;
use cover_protocol::pattern::{Key, Modality};
use nn::kernels::Matrix;
use nn::layers::{Linear, mean};
use nn::operations::rows::{mean_over_steps, select};
use nn::operations::{Attention, gelu, relu};
use nn::parameters::Layout;
use nn::pass::Pass;
use nn::training::Decay;

/// The order of a router's outputs, and of the modalities side by side.
pub const ORDER: [Modality; 3] = [Modality::Audio, Modality::Text, Modality::Visual];

/// Two linear layers, each followed by dropout, with a GELU between.
struct Perceptron {
    name: String,
    layers: [Linear; 2],
}

impl Perceptron {
    fn new(layout: &mut Layout, name: String, width: usize, outputs: usize) -> Self {
        let layers = [("fc1", width), ("fc2", outputs)].map(|(part, outputs)| {
            Linear::new(layout, &format!("{name}.{part}"), &[outputs, width])
        });
        Self { name, layers }
    }

    fn forward(&self, pass: &Pass, x: Matrix, dropout: f64) -> Matrix {
        let drop = |x, part: &str| pass.dropout(x, dropout, &format!("{}.{part}", self.name));
        let hidden = drop(gelu(pass, self.layers[0].forward(pass, x)), "fc1");
        drop(self.layers[1].forward(pass, hidden), "fc2")
    }
}

/// A layer of an expert. It has no norm, and no projection after its attention.
struct Layer {
    inputs: [Linear; 3],
    perceptron: Perceptron,
}

impl Layer {
    fn new(layout: &mut Layout, name: String, width: usize) -> Self {
        Self {
            inputs: ["q", "k", "v"]
                .map(|part| Linear::new(layout, &format!("{name}.{part}"), &[width, width])),
            perceptron: Perceptron::new(layout, name, width, width),
        }
    }
}

pub struct Momke {
    unimodal: [Linear; 3],
    inputs: [Linear; 3],
    experts: [Vec<Layer>; 3],
    routers: [Perceptron; 3],
    fuse: Linear,
    pub head: Linear,
    reads_hidden: bool,
    settings: momke::Momke,
}

impl Momke {
    pub fn new(parts: &mut Parts, settings: momke::Momke) -> Self {
        let (layout, width) = (&mut parts.layout, settings.width);
        Self {
            unimodal: NAMES
                .map(|name| Linear::new(layout, &format!("unimodal.{name}"), &[1, width])),
            inputs: [0, 1, 2].map(|m| {
                Linear::new(
                    layout,
                    &format!("input.{}", NAMES[m]),
                    &[width, parts.dims[m]],
                )
            }),
            experts: NAMES.map(|name| {
                let layer = |level| Layer::new(layout, format!("expert.{name}.{level}"), width);
                (0..settings.levels).map(layer).collect()
            }),
            routers: NAMES
                .map(|name| Perceptron::new(layout, format!("router.{name}"), width, ORDER.len())),
            fuse: Linear::new(layout, "fuse", &[3 * width, 3 * width]),
            head: Linear::new(layout, "head", &[1, 3 * width]),
            reads_hidden: parts.reads_hidden,
            settings,
        }
    }

    /// The projected frames of at least one row.
    pub fn project(
        &self,
        pass: &Pass,
        batch: &Batch,
        modality: Modality,
        rows: &[usize],
    ) -> Matrix {
        let x = batch.sequences(pass, modality, rows.iter().copied());
        let projected = self.inputs[modality.index()].forward(pass, x);
        pass.dropout(projected, self.settings.dropout, modality.name())
    }

    /// One expert's reading of projected sequences. In training it may run only once in a pass.
    pub fn expert(&self, pass: &Pass, expert: Modality, x: Matrix, samples: usize) -> Matrix {
        let attention = Attention {
            samples,
            heads: self.settings.heads,
            causal: false,
            dropout: 0.0,
        };
        self.experts[expert.index()].iter().fold(x, |x, layer| {
            let projected = layer.inputs.map(|input| input.forward(pass, x.clone()));
            let attended = attention.forward(pass, projected, "");
            layer
                .perceptron
                .forward(pass, attended.clone(), self.settings.dropout)
                + attended
                + x
        })
    }

    /// The experts' shares of each projected frame.
    pub fn route(&self, pass: &Pass, modality: Modality, x: Matrix) -> Matrix {
        softmax(
            self.routers[modality.index()].forward(pass, x, self.settings.dropout),
            1,
        )
    }

    /// The first stage's predictions for at least one row, from one modality and its own expert.
    pub fn alone(&self, pass: &Pass, batch: &Batch, modality: Modality, rows: &[usize]) -> Matrix {
        let read = self.expert(
            pass,
            modality,
            self.project(pass, batch, modality, rows),
            rows.len(),
        );
        self.unimodal[modality.index()].forward(pass, mean_over_steps(pass, read, rows.len()))
    }

    /// Each view's three mixtures side by side, frame by frame, with zeros for what it lacks. The
    /// sequences that the batch's rows have go through each expert as one stack.
    pub fn joint(&self, pass: &Pass, batch: &Batch, views: &Views) -> Matrix {
        let (mut stacked, mut projections, mut shares) = (Vec::new(), Vec::new(), Vec::new());
        for modality in Modality::ALL {
            let rows = batch.having(modality);
            if !rows.is_empty() {
                let projected = self.project(pass, batch, modality, &rows);
                shares.push(self.route(pass, modality, projected.clone()));
                projections.push(projected);
                stacked.extend(rows.into_iter().map(|row| (modality, row)));
            }
        }
        let [x, shares] = [projections, shares].map(|parts| Matrix::cat(parts, 0));
        let [first, second, third] = [0, 1, 2].map(|e| {
            self.expert(pass, ORDER[e], x.clone(), stacked.len())
                * pass.spread(shares.clone().narrow(1, e, 1), x.dims())
        });
        let mixed = first + second + third;
        let blocks = ORDER.map(|modality| {
            let place = |row| {
                stacked
                    .binary_search(&(modality, row))
                    .expect("a shown modality")
            };
            let places = views
                .sources(modality)
                .into_iter()
                .map(|source| source.map(place));
            select(pass, mixed.clone(), stacked.len(), places)
        });
        Matrix::cat(blocks.into(), 1)
    }

    /// What the head reads of each frame of [`Self::joint`].
    pub fn fuse(&self, pass: &Pass, joint: Matrix) -> Matrix {
        let change = relu(pass, self.fuse.forward(pass, joint.clone()));
        pass.dropout(change, self.settings.dropout, "fuse") + joint
    }

    fn predict_views(&self, pass: &Pass, batch: &Batch, views: &Views) -> Matrix {
        let fused = self.fuse(pass, self.joint(pass, batch, views));
        self.head
            .forward(pass, mean_over_steps(pass, fused, views.count()))
    }

    /// The first stage's squared error over the rows that have a modality, or 0 if none has.
    fn error_alone(&self, pass: &Pass, batch: &Batch, modality: Modality) -> Matrix {
        let rows = batch.having(modality);
        if rows.is_empty() {
            return pass.backend.row(vec![0.0]);
        }
        let labels = rows.iter().map(|&row| batch.labels[row]).collect();
        let labels = pass.backend.matrix(labels, [rows.len(), 1]);
        mean((self.alone(pass, batch, modality, &rows) - labels).square())
    }
}

impl Baseline for Momke {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        let stage = |epochs| Stage {
            decay: Decay::Coupled(settings.weight_decay),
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

    fn losses(&self, pass: &Pass, stage: usize, batch: &Batch) -> Losses {
        if stage == 0 {
            return with_total(
                Modality::ALL.map(|m| (NAMES[m.index()], self.error_alone(pass, batch, m), 1.0)),
            );
        }
        let predictions = self.predict_views(pass, batch, &Views::own(batch));
        with_total([("task", batch.mean_squared_error(pass, predictions), 1.0)])
    }

    /// The first stage is never validated, so this is always the whole model.
    fn predict(&self, pass: &Pass, _: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        self.predict_views(pass, batch, &Views::under(batch, patterns))
    }
}
