//! Where a decoder's frozen weights and its prompts' tokens come from.

mod files;
pub mod prompt;
mod random;

use crate::engine::Engine;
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
    /// The token ids of the prompts, by key.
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
    /// Keeps only the first layers, if a number is given.
    pub fn truncated(mut self, layers: Option<usize>) -> Result<Self> {
        let (all, wanted) = (self.config.layers, layers.unwrap_or(self.config.layers));
        ensure!(
            (1..=all).contains(&wanted),
            "`backbone_layers` is {wanted}, and the backbone has {all}"
        );
        self.config.layers = wanted;
        Ok(self)
    }

    /// Each part's `tensor`, of the shape `[outputs, ..rest]`, joined in the decoder's type.
    fn joined(
        &self,
        engine: &Engine,
        parts: Parts,
        tensor: &str,
        rest: &[usize],
    ) -> Result<Matrix> {
        let mut joined = Vec::new();
        for (name, outputs) in parts {
            let (bytes, dtype) = self
                .source
                .tensor(&format!("{name}.{tensor}"), &[&[*outputs], rest].concat())?;
            if dtype == engine.dtype {
                joined.extend_from_slice(&bytes);
            } else {
                joined.extend_from_slice(
                    flat(bytes.into_owned(), dtype)
                        .convert_dtype(engine.dtype)
                        .as_bytes(),
                );
            }
        }
        let length = joined.len() / engine.dtype.size();
        Ok(engine.upload(flat(joined, engine.dtype), [1, length]))
    }

    pub(crate) fn matrix(&self, engine: &Engine, parts: Parts, inputs: usize) -> Result<Matrix> {
        Ok(self
            .joined(engine, parts, "weight", &[inputs])?
            .reshape([-1, inputs as i64]))
    }

    pub(crate) fn vector(&self, engine: &Engine, parts: Parts, tensor: &str) -> Result<Matrix> {
        self.joined(engine, parts, tensor, &[])
    }

    pub(crate) fn norm(&self, engine: &Engine, parts: Parts) -> Result<RmsNorm> {
        Ok(RmsNorm {
            scale: self.vector(engine, parts, "weight")?,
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
