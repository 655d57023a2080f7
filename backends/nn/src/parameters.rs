//! A model's parameters, stored in one flat buffer so that gradient clipping, AdamW and the EMA
//! each take one pass. Tensors keep PyTorch's names and shapes, so they load from its checkpoints
//! as they are.

use crate::Backend;
use crate::kernels::Matrix;
use crate::rng::RngKey;
use anyhow::{Context, Result, bail, ensure};
use rand::RngExt;
use rand_distr::StandardNormal;
use std::collections::BTreeMap;
use std::ops::Range;

/// Parameters start at multiples of this many elements, where a GPU can slice them without a copy.
pub(crate) const ALIGNMENT: usize = 128;

/// Tensors by name, each as its shape and its row-major values.
pub type StateDict = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// A model's values. Each field is one row, arranged by a [`ParamLayout`].
#[derive(Clone)]
pub struct Weights {
    /// The tensors that the optimiser updates.
    pub parameters: Matrix,
    /// State that is not trained, such as a batch norm's running mean.
    pub buffers: Matrix,
}

/// The layouts of [`Weights::parameters`] and of [`Weights::buffers`].
pub type Layouts<'a> = [&'a ParamLayout; 2];

impl Weights {
    /// Copies the parameters and the buffers to the device.
    fn upload(backend: &Backend, [parameters, mut buffers]: [Vec<f32>; 2]) -> Self {
        // A device cannot hold an empty tensor.
        buffers.resize(buffers.len().max(1), 0.0);
        Self {
            parameters: backend.row(parameters),
            buffers: backend.row(buffers),
        }
    }

    /// The weights before training.
    pub fn initial(backend: &Backend, layouts: Layouts, rng: RngKey) -> Self {
        Self::upload(backend, layouts.map(|layout| layout.initial(rng)))
    }

    /// Uploads tensors by name. A missing, unknown or misshapen tensor is an error.
    pub fn import(backend: &Backend, layouts: Layouts, mut state_dict: StateDict) -> Result<Self> {
        let [parameters, buffers] = layouts.map(|layout| layout.flatten(&mut state_dict));
        let flat = [parameters?, buffers?];
        if let Some(name) = state_dict.keys().next() {
            bail!("the tensor `{name}` is not part of this model");
        }
        Ok(Self::upload(backend, flat))
    }

    /// Downloads the weights as named tensors.
    pub fn export(&self, backend: &Backend, [parameters, buffers]: Layouts) -> Result<StateDict> {
        let mut state_dict = parameters.unflatten(&backend.read(self.parameters.clone())?);
        state_dict.extend(buffers.unflatten(&backend.read(self.buffers.clone())?));
        Ok(state_dict)
    }
}

/// How a tensor is initialised.
#[derive(Clone, Copy, Debug)]
pub enum Init {
    Constant(f32),
    /// Uniform between `-limit` and `limit`.
    Uniform(f32),
    /// Normal, with this standard deviation.
    Normal(f32),
}

impl Init {
    /// PyTorch's default for a linear layer with this many inputs.
    pub fn fan_in(inputs: usize) -> Self {
        Self::Uniform((inputs as f32).sqrt().recip())
    }

    /// Xavier (Glorot) uniform initialisation of a matrix.
    pub fn xavier(rows: usize, columns: usize) -> Self {
        Self::Uniform((6.0 / (rows + columns) as f32).sqrt())
    }

    /// Overwrites `values` with numbers from the stream `rng`.
    pub fn fill(self, values: &mut [f32], rng: RngKey) {
        let mut generator = rng.generator();
        match self {
            Self::Constant(value) => values.fill(value),
            Self::Uniform(limit) => {
                values.fill_with(|| (2.0 * generator.random::<f32>() - 1.0) * limit)
            }
            Self::Normal(std) => {
                values.fill_with(|| generator.sample::<f32, _>(StandardNormal) * std)
            }
        }
    }

    /// Draws `length` values from the stream `rng`.
    pub fn sample(self, length: usize, rng: RngKey) -> Vec<f32> {
        let mut values = vec![0.0; length];
        self.fill(&mut values, rng);
        values
    }
}

/// The name, shape and initialisation of one tensor.
#[derive(Clone, Debug)]
pub struct ParamSpec {
    pub name: String,
    pub shape: Vec<usize>,
    pub init: Init,
}

impl ParamSpec {
    pub fn new(name: impl Into<String>, shape: &[usize], init: Init) -> Self {
        Self {
            name: name.into(),
            shape: shape.to_vec(),
            init,
        }
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }
}

/// A handle to a range of the flat buffer that a model reads as one matrix.
#[derive(Clone, Copy, Debug)]
pub struct ParamId(pub(crate) usize);

/// Where each named tensor lies in the flat buffer. A model registers its tensors here when it is
/// built.
#[derive(Clone, Debug, Default)]
pub struct ParamLayout {
    tensors: Vec<(ParamSpec, Range<usize>)>,
    /// The range and matrix shape of each [`ParamId`].
    params: Vec<(Range<usize>, [usize; 2])>,
    /// The index in `tensors` of each segment's first tensor.
    segment_starts: Vec<usize>,
    length: usize,
}

impl ParamLayout {
    /// Registers a tensor. A vector is read as one row; otherwise the first axis gives the rows.
    pub fn add(&mut self, name: impl Into<String>, shape: &[usize], init: Init) -> ParamId {
        let rows = if shape.len() > 1 { shape[0] } else { 1 };
        self.add_joined(vec![ParamSpec::new(name, shape, init)], rows)
    }

    /// Registers tensors that lie end to end and are read together as one matrix of `rows` rows.
    pub fn add_joined(&mut self, specs: Vec<ParamSpec>, rows: usize) -> ParamId {
        let start = self.length;
        self.segment_starts.push(self.tensors.len());
        for spec in specs {
            let range = self.length..self.length + spec.numel();
            self.length = range.end;
            self.tensors.push((spec, range));
        }
        self.params
            .push((start..self.length, [rows, (self.length - start) / rows]));
        self.length = self.length.next_multiple_of(ALIGNMENT);
        ParamId(self.params.len() - 1)
    }

    /// Registers a tensor that is read as `N` equal chunks of its first axis.
    pub fn add_split<const N: usize>(
        &mut self,
        name: impl Into<String>,
        shape: &[usize],
        init: Init,
    ) -> [ParamId; N] {
        self.add(name, shape, init);
        let (range, [rows, _]) = self.params.pop().expect("the slot just added");
        let size = range.len() / N;
        let rows = rows.div_ceil(N);
        std::array::from_fn(|block| {
            let start = range.start + block * size;
            self.params.push((start..start + size, [rows, size / rows]));
            ParamId(self.params.len() - 1)
        })
    }

    /// Partitions the buffer into segments, each given with the name of its first tensor. A segment
    /// holds what one `add*` call registered, and the padding after it.
    pub fn segments(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        let ends = (self.segment_starts.iter().skip(1))
            .map(|&first| self.tensors[first].1.start)
            .chain([self.length]);
        self.segment_starts.iter().zip(ends).map(|(&first, end)| {
            let (spec, range) = &self.tensors[first];
            (spec.name.as_str(), range.start..end)
        })
    }

    /// The number of elements in the buffer, padding included.
    pub fn numel(&self) -> usize {
        self.length
    }

    /// The range and matrix shape of each [`ParamId`].
    pub(crate) fn params(&self) -> &[(Range<usize>, [usize; 2])] {
        &self.params
    }

    /// The buffer's initial values. Each tensor's random stream depends only on its name, so two
    /// models with one seed start with the same values in the tensors that they share.
    pub fn initial(&self, rng: RngKey) -> Vec<f32> {
        let mut flat = vec![0.0; self.length];
        for (spec, range) in &self.tensors {
            spec.init
                .fill(&mut flat[range.clone()], rng.fold_in(&spec.name));
        }
        flat
    }

    /// Moves this layout's tensors out of `state_dict` into a flat buffer. Each tensor must be
    /// present, finite and of the right shape.
    pub fn flatten(&self, state_dict: &mut StateDict) -> Result<Vec<f32>> {
        let mut flat = vec![0.0; self.length];
        for (ParamSpec { name, shape, .. }, range) in &self.tensors {
            let (found, values) = state_dict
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

    /// Splits a flat buffer into named tensors.
    pub fn unflatten(&self, flat: &[f32]) -> StateDict {
        let tensor = |(spec, range): &(ParamSpec, Range<usize>)| {
            (
                spec.name.clone(),
                (spec.shape.clone(), flat[range.clone()].to_vec()),
            )
        };
        self.tensors.iter().map(tensor).collect()
    }
}
