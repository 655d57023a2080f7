//! MPLMM: MulT is trained and frozen. Small generators and three kinds of prompt then adapt it to
//! missing modalities.

use super::encoder::Design;
use super::mult::{LETTERS, Network, OTHERS, Sizes};
use super::{Baseline, Batch, Case, Losses, Parts, Plateau, Stage};
use cover_protocol::baselines::mplmm;
use cover_protocol::pattern::{Key, Modality};
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::rows::{means, select};
use nn::operations::{affine, batched_product, gelu};
use nn::parameters::{Init, Layout, Slot, StateDict};
use nn::pass::Pass;
use nn::training::Clip;

/// How the names begin of the backbone's tensors that the second stage freezes.
const FROZEN: [&str; 3] = ["trans_", "proj1.", "proj2."];
/// And of those that it trains afresh.
const RENEWED: [&str; 2] = ["proj_", "out_layer."];
/// The sources of a target's three generators, by their places in [`OTHERS`].
const SOURCES: [&[usize]; 3] = [&[0], &[1], &[0, 1]];

fn among(name: &str, beginnings: &[&str]) -> bool {
    beginnings.iter().any(|start| name.starts_with(start))
}

/// Swaps the rows and the columns of each of the `samples` blocks of `x`.
fn turned(x: Matrix, samples: usize) -> Matrix {
    let [rows, width] = x.dims();
    let blocks = x.reshape([samples, rows / samples, width]).swap_dims(1, 2);
    blocks.reshape([samples * width, rows / samples])
}

/// What the second stage adds for one modality.
struct Adapter {
    /// From the raw features of each of its [`OTHERS`].
    readers: [Linear; 2],
    /// Along time, for each of [`SOURCES`].
    mixers: [Linear; 3],
    /// That it is missing, and that it is available: `[width, frames]`.
    signals: [Slot; 2],
    /// From a signal to its share of the pattern's matrix.
    to_pattern: Slot,
}

impl Adapter {
    fn new(
        layout: &mut Layout,
        m: usize,
        dims: [usize; 3],
        [frames, width, prompt]: [usize; 3],
    ) -> Self {
        let (own, zero) = (LETTERS[m], Init::Constant(0.0));
        let names = [["a", "v", "av"], ["l", "v", "lv"], ["l", "a", "al"]][m];
        Self {
            readers: OTHERS[m].map(|n| {
                let name = format!("{}2{own}.conv", LETTERS[n]);
                Linear::new(layout, &name, &[width, dims[n], 1])
            }),
            mixers: [0, 1, 2].map(|i| {
                let shape = [frames, prompt + SOURCES[i].len() * frames, 1];
                Linear::new(layout, &format!("{own}_{}p.conv", names[i]), &shape)
            }),
            signals: ["m", "nm"]
                .map(|s| layout.add(format!("prompt{own}_{s}"), &[width, frames], zero)),
            to_pattern: layout.add(format!("m_{own}"), &[frames, 2 * width], zero),
        }
    }
}

/// One modality's features, of the rows that have it.
struct Available {
    features: Option<Matrix>,
    count: usize,
    places: Vec<Option<usize>>,
}

impl Available {
    fn of(pass: &Pass, batch: &Batch, modality: Modality, dropout: f64) -> Self {
        let rows = batch.having(modality);
        let read = || batch.sequences(pass, modality, rows.iter().copied());
        Self {
            features: (!rows.is_empty()).then(|| pass.dropout(read(), dropout, modality.name())),
            count: rows.len(),
            places: batch.places(modality),
        }
    }
}

pub struct Mplmm {
    pub network: Network,
    adapters: [Adapter; 3],
    /// For each modality, `[width, prompt length]` as a row.
    generative_prompts: Slot,
    /// For each modality, `[prompt length, width]` as a row.
    pattern_prompts: Slot,
    reads_hidden: bool,
    settings: mplmm::Mplmm,
}

impl Mplmm {
    pub fn new(parts: &mut Parts, settings: mplmm::Mplmm) -> Self {
        let (width, prompt) = (settings.width, settings.prompt_length);
        let sizes = Sizes {
            encoder: Design {
                attention_dropout: settings.attention_dropout,
                residual_dropout: settings.residual_dropout,
                relu_dropout: settings.relu_dropout,
                embed_dropout: settings.embed_dropout,
                ..Design::new(width, settings.heads, settings.levels)
            },
            attention_dropout_av: [settings.attention_dropout; 2],
            kernels: [1; 3],
            text_dropout: settings.embed_dropout,
            head_dropout: settings.head_dropout,
        };
        let (layout, zero) = (&mut parts.layout, Init::Constant(0.0));
        Self {
            network: Network::new(layout, parts.dims, &sizes),
            adapters: [0, 1, 2]
                .map(|m| Adapter::new(layout, m, parts.dims, [parts.frames, width, prompt])),
            generative_prompts: layout.add("generative_prompt", &[3, width, prompt], zero),
            pattern_prompts: layout.add("missing_type_prompt", &[3, prompt, width], zero),
            reads_hidden: parts.reads_hidden,
            settings,
        }
    }

    /// Modality `m` for some cases, from the sources of its generator `index`. `read` are its
    /// readers' results, with a row for each channel.
    fn generate(
        &self,
        pass: &Pass,
        (m, index): (usize, usize),
        read: &[(&Available, Option<Matrix>); 2],
        cases: &[Case],
    ) -> Matrix {
        let (width, prompt) = (self.settings.width, self.settings.prompt_length);
        let of_source = |&source: &usize| {
            let (available, read) = &read[source];
            let read = read.clone().expect("a case has only what its row has");
            let places = cases.iter().map(|case| available.places[case.row]);
            select(pass, read, available.count, places)
        };
        let sources = Matrix::cat(SOURCES[index].iter().map(of_source).collect(), 1);
        let Linear { weight, bias } = self.adapters[m].mixers[index];
        let own = pass.get(self.generative_prompts).narrow(0, m, 1);
        let for_prompt = pass.get(weight).narrow(1, 0, prompt);
        let common = affine(
            pass,
            own.reshape([width, prompt]),
            for_prompt,
            pass.get(bias),
        );
        let for_sources = pass.get(weight).narrow(1, prompt, sources.dims()[1]);
        let mixed =
            pass.linear(sources, for_sources) + select(pass, common, 1, vec![0; cases.len()]);
        turned(gelu(pass, mixed), cases.len())
    }

    /// Modality `m` for each case, projected or generated, plus the signal that says which.
    fn input(&self, pass: &Pass, available: &[Available; 3], cases: &[Case], m: usize) -> Matrix {
        let (adapter, own) = (&self.adapters[m], &available[m]);
        let convolve = |x| {
            self.network
                .crossing
                .convolve(pass, Modality::ALL[m], x, own.count)
        };
        let mut pool = Vec::from_iter(own.features.clone().map(convolve));
        let mut places = Vec::from_iter(cases.iter().map(|case| own.places[case.row]));
        let mut count = own.count;

        let read = [0, 1].map(|i| {
            let source = &available[OTHERS[m][i]];
            let read = |x| {
                turned(
                    gelu(pass, adapter.readers[i].forward(pass, x)),
                    source.count,
                )
            };
            (source, source.features.clone().map(read))
        });
        for (index, sources) in SOURCES.iter().enumerate() {
            let key = Key::from_mask([0, 1, 2].map(|n| sources.iter().any(|&i| OTHERS[m][i] == n)));
            let mut chosen = Vec::new();
            for (place, &case) in places.iter_mut().zip(cases).filter(|(_, c)| c.key == key) {
                *place = Some(count + chosen.len());
                chosen.push(case);
            }
            if !chosen.is_empty() {
                pool.push(self.generate(pass, (m, index), &read, &chosen));
                count += chosen.len();
            }
        }
        let signals = turned(
            Matrix::cat(adapter.signals.map(|slot| pass.get(slot)).into(), 0),
            2,
        );
        let signals = select(
            pass,
            signals,
            2,
            cases.iter().map(|case| usize::from(case.has(m))),
        );
        select(pass, Matrix::cat(pool, 0), count, places) + signals
    }

    /// What the cross encoders read for each case.
    pub fn inputs(&self, pass: &Pass, batch: &Batch, cases: &[Case]) -> [Matrix; 3] {
        let dropouts = [self.settings.embed_dropout, 0.0, 0.0];
        let available = Modality::ALL.map(|m| Available::of(pass, batch, m, dropouts[m.index()]));
        [0, 1, 2].map(|m| self.input(pass, &available, cases, m))
    }

    /// The matrix of each key, `[width, 2 · width]`, in the order of their numbers.
    pub fn pattern_matrices(&self, pass: &Pass) -> Matrix {
        let shares = self.adapters.iter().flat_map(|adapter| {
            let to_pattern = || pass.get(adapter.to_pattern);
            (adapter.signals)
                .map(|slot| batched_product(pass, pass.get(slot), to_pattern(), 1, false))
        });
        let shares = Matrix::cat(shares.collect(), 0).reshape([6, -1]);
        let of_key = |key: Key| [0, 1, 2].map(|m| 2 * m + usize::from(key.mask()[m]));
        let sums = means(pass, shares, Key::ALL.map(of_key)) * 3.0;
        sums.reshape([-1, 2 * self.settings.width as i64])
    }

    /// What the self encoders read: each case's cross encodings, then its pattern's prompt. From
    /// the published start those rows stay 0, but the prediction is still read from the last.
    pub fn prompted(&self, pass: &Pass, inputs: &[Matrix; 3], cases: &[Case]) -> [Matrix; 3] {
        let (count, keys, width) = (cases.len(), Key::ALL.len(), self.settings.width);
        let crossed = self.network.crossing.forward(pass, inputs, count);
        let matrices = self.pattern_matrices(pass);
        [0, 1, 2].map(|m| {
            let own = select(pass, pass.get(self.pattern_prompts), 3, vec![m; keys]);
            let own = own.reshape([-1, width as i64]);
            let prompts = batched_product(pass, own, matrices.clone(), keys, false);
            let prompts = select(
                pass,
                prompts,
                keys,
                cases.iter().map(|case| case.key.index()),
            );
            let parts = [crossed[m].clone(), prompts].map(|x| x.reshape([count as i64, -1]));
            Matrix::cat(parts.into(), 1).reshape([-1, 2 * width as i64])
        })
    }

    fn predictions(&self, pass: &Pass, batch: &Batch, cases: &[Case]) -> Matrix {
        let prompted = self.prompted(pass, &self.inputs(pass, batch, cases), cases);
        (self.network).head(pass, self.network.pool(pass, prompted, cases.len()))
    }
}

impl Baseline for Mplmm {
    fn stages(&self) -> Vec<Stage> {
        let settings = &self.settings;
        let stage = |epochs, lr| Stage {
            clip: Clip::Norm(settings.grad_clip),
            plateau: Some(Plateau {
                patience: settings.plateau,
                factor: settings.plateau_factor,
            }),
            ..Stage::new(epochs, settings.batch, lr)
        };
        vec![
            Stage {
                complete: self.reads_hidden,
                group: |name, _| (among(name, &FROZEN) || among(name, &RENEWED)).then_some(0),
                ..stage(settings.stage1_epochs, settings.stage1_lr)
            },
            Stage {
                group: |name, _| (!among(name, &FROZEN)).then_some(0),
                ..stage(settings.stage2_epochs, settings.lr)
            },
        ]
    }

    fn losses(&self, pass: &Pass, stage: usize, batch: &Batch) -> Losses {
        if stage == 0 {
            return self.network.losses(pass, batch);
        }
        let task =
            batch.mean_absolute_error(pass, self.predictions(pass, batch, &Case::own(batch)));
        vec![("task", task.clone()), ("total", task)]
    }

    fn predict(&self, pass: &Pass, stage: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        match stage {
            0 => self.network.predict(pass, batch, patterns),
            _ => self.predictions(pass, batch, &Case::under(batch, patterns)),
        }
    }

    fn hand_over(&self, weights: &mut StateDict, initial: &StateDict) {
        let renewed = initial.iter().filter(|(name, _)| among(name, &RENEWED));
        weights.extend(renewed.map(|(name, tensor)| (name.clone(), tensor.clone())));
    }
}
