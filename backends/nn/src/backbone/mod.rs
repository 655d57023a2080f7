//! Where a decoder's frozen weights and its prompts' tokens come from.

mod files;

mod random;

use crate::Backend;
use crate::kernels::{Matrix, RmsNorm};
use anyhow::{Result, ensure};
use burn::tensor::{DType, TensorData};
use formats::backbone::DecoderConfig;
use std::borrow::Cow;

const EMBEDDINGS: &str = "embed_tokens.weight";

trait Source: Send + Sync {
    /// The bytes and type of a tensor, which must have this shape.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<(Cow<'_, [u8]>, DType)>;
}

/// A language model that is not yet on a device.
pub struct Backbone {
    pub config: DecoderConfig,
    /// The token ids of the fixed prompts that the model is used with.
    pub prompts: Vec<Vec<u32>>,
    source: Box<dyn Source>,
}

/// Modules that are stored one after the other: each one's name and outputs.
type Parts<'a> = &'a [(String, usize)];

fn flat(bytes: Vec<u8>, dtype: DType) -> TensorData {
    let length = bytes.len() / dtype.size();
    TensorData::from_bytes_vec(bytes, [length], dtype)
}

impl Backbone {
    /// Each part's `tensor`, of the shape `[outputs, ..rest]`, joined in the decoder's type.
    fn joined(
        &self,
        backend: &Backend,
        parts: Parts,
        tensor: &str,
        rest: &[usize],
    ) -> Result<Matrix> {
        let mut joined = Vec::new();
        for (name, outputs) in parts {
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

    pub(crate) fn matrix(&self, backend: &Backend, parts: Parts, inputs: usize) -> Result<Matrix> {
        Ok(self
            .joined(backend, parts, "weight", &[inputs])?
            .reshape([-1, inputs as i64]))
    }

    pub(crate) fn vector(&self, backend: &Backend, parts: Parts, tensor: &str) -> Result<Matrix> {
        self.joined(backend, parts, tensor, &[])
    }

    pub(crate) fn norm(&self, backend: &Backend, parts: Parts) -> Result<RmsNorm> {
        Ok(RmsNorm {
            scale: self.vector(backend, parts, "weight")?,
            epsilon: self.config.rms_norm_eps as f32,
        })
    }

    /// The rows of the embedding table for the tokens of all prompts, one prompt after the other.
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
