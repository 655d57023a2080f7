//! A model's tensors in one flat buffer, so that clipping, AdamW and averaging are one pass each.
//! They keep PyTorch's names and shapes, and so go to and from the authors' checkpoints as they are.

use crate::Backend;
use crate::draws::Draws;
use crate::kernels::Matrix;
use anyhow::{Context, Result, bail, ensure};
use rand::RngExt;
use rand_distr::StandardNormal;
use std::collections::BTreeMap;
use std::ops::Range;

/// Slots start at multiples of this, where a GPU can refer to them without a copy.
pub(crate) const ALIGNMENT: usize = 128;

/// Tensors by name: each one's shape and row-major values.
pub type StateDict = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// What training changes. Each is one row, in the order of a [`Layout`].
#[derive(Clone)]
pub struct Weights {
    pub trained: Matrix,
    /// What is measured rather than trained, such as a batch norm's running mean.
    pub statistics: Matrix,
}

/// The layouts of [`Weights::trained`] and of [`Weights::statistics`].
pub type Layouts<'a> = [&'a Layout; 2];

impl Weights {
    fn upload(backend: &Backend, [trained, mut statistics]: [Vec<f32>; 2]) -> Self {
        // A device has no empty tensors.
        statistics.resize(statistics.len().max(1), 0.0);
        Self {
            trained: backend.row(trained),
            statistics: backend.row(statistics),
        }
    }

    /// The weights before training.
    pub fn initial(backend: &Backend, layouts: Layouts, draws: Draws) -> Self {
        Self::upload(backend, layouts.map(|layout| layout.initial(draws)))
    }

    /// Takes tensors by name. One that is missing, unknown or misshapen is an error.
    pub fn import(backend: &Backend, layouts: Layouts, mut named: StateDict) -> Result<Self> {
        let [trained, statistics] = layouts.map(|layout| layout.pack(&mut named));
        let buffers = [trained?, statistics?];
        if let Some(name) = named.keys().next() {
            bail!("the tensor `{name}` is not part of this model");
        }
        Ok(Self::upload(backend, buffers))
    }

    pub fn export(&self, backend: &Backend, [trained, statistics]: Layouts) -> Result<StateDict> {
        let mut named = trained.unpack(&backend.read(self.trained.clone())?);
        named.extend(statistics.unpack(&backend.read(self.statistics.clone())?));
        Ok(named)
    }
}

/// A tensor's values before training.
#[derive(Clone, Copy, Debug)]
pub enum Init {
    Constant(f32),
    /// Uniform between minus this and this.
    Uniform(f32),
    /// Normal, with this standard deviation.
    Normal(f32),
}

impl Init {
    /// PyTorch's default for a linear map.
    pub fn fan_in(inputs: usize) -> Self {
        Self::Uniform((inputs as f32).sqrt().recip())
    }

    /// Glorot's uniform values for a matrix.
    pub fn xavier(rows: usize, columns: usize) -> Self {
        Self::Uniform((6.0 / (rows + columns) as f32).sqrt())
    }

    pub fn fill(self, values: &mut [f32], draws: Draws) {
        let mut generator = draws.generator();
        match self {
            Self::Constant(value) => values.fill(value),
            Self::Uniform(limit) => {
                values.fill_with(|| (2.0 * generator.random::<f32>() - 1.0) * limit)
            }
            Self::Normal(deviation) => {
                values.fill_with(|| generator.sample::<f32, _>(StandardNormal) * deviation)
            }
        }
    }
}

/// One named tensor.
#[derive(Clone, Debug)]
pub struct Spec {
    pub name: String,
    pub shape: Vec<usize>,
    pub init: Init,
}

impl Spec {
    pub fn new(name: impl Into<String>, shape: &[usize], init: Init) -> Self {
        Self {
            name: name.into(),
            shape: shape.to_vec(),
            init,
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// A part of the buffer that the model reads as one matrix.
#[derive(Clone, Copy, Debug)]
pub struct Slot(pub(crate) usize);

/// Where each tensor lies in the buffer.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    tensors: Vec<(Spec, Range<usize>)>,
    slots: Vec<(Range<usize>, [usize; 2])>,
    /// The first tensor of each stretch.
    firsts: Vec<usize>,
    length: usize,
}

impl Layout {
    /// Adds a tensor. It is read as a row if it has one axis, else with its first axis as rows.
    pub fn add(&mut self, name: impl Into<String>, shape: &[usize], init: Init) -> Slot {
        let rows = if shape.len() > 1 { shape[0] } else { 1 };
        self.add_joined(vec![Spec::new(name, shape, init)], rows)
    }

    /// Adds tensors that lie end to end, and are read together as a matrix of `rows` rows.
    pub fn add_joined(&mut self, specs: Vec<Spec>, rows: usize) -> Slot {
        let start = self.length;
        self.firsts.push(self.tensors.len());
        for spec in specs {
            let range = self.length..self.length + spec.elements();
            self.length = range.end;
            self.tensors.push((spec, range));
        }
        self.slots
            .push((start..self.length, [rows, (self.length - start) / rows]));
        self.length = self.length.next_multiple_of(ALIGNMENT);
        Slot(self.slots.len() - 1)
    }

    /// Adds a tensor that is read as `N` equal blocks of its first axis.
    pub fn add_split<const N: usize>(
        &mut self,
        name: impl Into<String>,
        shape: &[usize],
        init: Init,
    ) -> [Slot; N] {
        self.add(name, shape, init);
        let (range, [rows, _]) = self.slots.pop().expect("the slot just added");
        let (size, rows) = (range.len() / N, rows.div_ceil(N));
        std::array::from_fn(|block| {
            let start = range.start + block * size;
            self.slots.push((start..start + size, [rows, size / rows]));
            Slot(self.slots.len() - 1)
        })
    }

    /// The buffer in stretches, each with the name of its first tensor: what was added by one call,
    /// and the padding after it.
    pub fn stretches(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        let ends = (self.firsts.iter().skip(1))
            .map(|&first| self.tensors[first].1.start)
            .chain([self.length]);
        self.firsts.iter().zip(ends).map(|(&first, end)| {
            let (spec, range) = &self.tensors[first];
            (spec.name.as_str(), range.start..end)
        })
    }

    /// The elements of the buffer, padding included.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Each slot's place and shape.
    pub(crate) fn slots(&self) -> &[(Range<usize>, [usize; 2])] {
        &self.slots
    }

    /// Each tensor is drawn by its name, so methods with one seed start alike where they can.
    pub fn initial(&self, draws: Draws) -> Vec<f32> {
        let mut flat = vec![0.0; self.length];
        for (spec, range) in &self.tensors {
            spec.init
                .fill(&mut flat[range.clone()], draws.of(&spec.name));
        }
        flat
    }

    /// Takes this layout's tensors out of `named`. Each must be there, in its shape.
    pub fn pack(&self, named: &mut StateDict) -> Result<Vec<f32>> {
        let mut flat = vec![0.0; self.length];
        for (Spec { name, shape, .. }, range) in &self.tensors {
            let (found, values) = named
                .remove(name)
                .with_context(|| format!("the tensor `{name}` is missing"))?;
            ensure!(
                found == *shape,
                "the tensor `{name}` has the shape {found:?}, and the model needs {shape:?}"
            );
            if values.iter().any(|value| !value.is_finite()) {
                bail!("the tensor `{name}` is not finite");
            }
            flat[range.clone()].copy_from_slice(&values);
        }
        Ok(flat)
    }

    pub fn unpack(&self, flat: &[f32]) -> StateDict {
        let tensor = |(spec, range): &(Spec, Range<usize>)| {
            (
                spec.name.clone(),
                (spec.shape.clone(), flat[range.clone()].to_vec()),
            )
        };
        self.tensors.iter().map(tensor).collect()
    }
}
