//! Pretrained language models on the host, from which a [`crate::decoder::Decoder`] is loaded.

mod files;

mod random;

use crate::Backend;
use crate::kernels::{Matrix, RmsNorm};
use anyhow::{Result, ensure};
use burn::tensor::{DType, TensorData};
use formats::backbone::DecoderConfig;
use std::borrow::Cow;

const EMBEDDINGS: &str = "embed_tokens.weight";

/// Supplies a backbone's tensors by their Hugging Face names.
trait Source: Send + Sync {
    /// The bytes and element type of the tensor `name`. Fails unless it has this shape.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<(Cow<'_, [u8]>, DType)>;
}

/// A language model whose weights have not yet been uploaded to a device.
pub struct Backbone {
    pub config: DecoderConfig,
    /// The token ids of the fixed prompts that the model is used with.
    pub prompts: Vec<Vec<u32>>,
    source: Box<dyn Source>,
}

/// Modules whose tensors are concatenated: the name and the number of outputs of each.
type Modules<'a> = &'a [(String, usize)];

fn flat(bytes: Vec<u8>, dtype: DType) -> TensorData {
    let length = bytes.len() / dtype.size();
    TensorData::from_bytes_vec(bytes, [length], dtype)
}

impl Backbone {
    /// Uploads the tensor named `tensor` of each module, concatenated into one row of the decoder's
    /// type. Each must have the shape `[outputs, ..rest]`.
    fn joined(
        &self,
        backend: &Backend,
        modules: Modules,
        tensor: &str,
        rest: &[usize],
    ) -> Result<Matrix> {
        let mut joined = Vec::new();
        for (name, outputs) in modules {
            let (bytes, dtype) = self
                .source
                .tensor(&format!("{name}.{tensor}"), &[&[*outputs], rest].concat())?;
            if dtype == backend.dtype {
                joined.extend_from_slice(&bytes);
            } else {
                joined.extend_from_slice(
                    flat(bytes.into_owned(), dtype)
                        .convert_dtype(backend.dtype)
                        .as_bytes(),
                );
            }
        }
        let length = joined.len() / backend.dtype.size();
        Ok(backend.upload(flat(joined, backend.dtype), [1, length]))
    }

    /// The modules' weight matrices, stacked: `[total outputs, inputs]`.
    pub(crate) fn matrix(
        &self,
        backend: &Backend,
        modules: Modules,
        inputs: usize,
    ) -> Result<Matrix> {
        Ok(self
            .joined(backend, modules, "weight", &[inputs])?
            .reshape([-1, inputs as i64]))
    }

    /// The modules' vectors named `tensor`, concatenated: `[1, total outputs]`.
    pub(crate) fn vector(
        &self,
        backend: &Backend,
        modules: Modules,
        tensor: &str,
    ) -> Result<Matrix> {
        self.joined(backend, modules, tensor, &[])
    }

    /// An RMS norm whose scale is the modules' weights, concatenated.
    pub(crate) fn norm(&self, backend: &Backend, modules: Modules) -> Result<RmsNorm> {
        Ok(RmsNorm {
            scale: self.vector(backend, modules, "weight")?,
            epsilon: self.config.rms_norm_eps as f32,
        })
    }

    /// The embeddings of every token of every prompt, in order: `[tokens, hidden_size]`, row-major.
    pub fn prompt_embeddings(&self) -> Result<Vec<f32>> {
        let DecoderConfig {
            vocab_size,
            hidden_size,
            ..
        } = self.config;
        let (table, dtype) = self.source.tensor(EMBEDDINGS, &[vocab_size, hidden_size])?;
        let size = hidden_size * dtype.size();
        let mut rows = Vec::new();
        for &id in self.prompts.iter().flatten() {
            ensure!(
                (id as usize) < vocab_size,
                "the tokenizer gives the id {id}, and the backbone has only {vocab_size} tokens"
            );
            rows.extend_from_slice(&table[id as usize * size..][..size]);
        }
        Ok(flat(rows, dtype).iter::<f32>().collect())
    }
}
