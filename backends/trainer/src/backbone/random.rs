//! Backbones with random weights: the demo's, and real models' shapes for benchmarks.

use super::{Backbone, Source, prompt};
use crate::draws::Draws;
use crate::parameters::Init;
use anyhow::Result;
use burn::tensor::DType;
use cover_protocol::pattern::Key;
use formats::backbone::{DEMO_LAYERS, DecoderConfig};
use rayon::prelude::*;
use serde_json::json;
use std::borrow::Cow;

/// The lengths of the prompts under Qwen's tokenizer, by key.
const PROMPT_LENGTHS: [u32; 8] = [80, 74, 74, 72, 74, 72, 72, 74];
/// The ids that those prompts are drawn from. No step reads more of the embedding table.
const VOCABULARY: u32 = 1000;

/// Uniform weights with this standard deviation, the same in every run.
struct Random(f32);

impl Source for Random {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<(Cow<'_, [u8]>, DType)> {
        let init = if shape.len() == 1 {
            Init::Constant(1.0)
        } else {
            Init::Uniform(self.0 * 3f32.sqrt())
        };
        let mut values = vec![0.0; shape.iter().product()];
        let parts = values.par_chunks_mut(1 << 16).enumerate();
        parts.for_each(|(index, part)| init.fill(part, Draws::new(0).nth(name, index)));
        Ok((bytemuck::cast_slice(&values).to_vec().into(), DType::F32))
    }
}

fn config(
    model_type: &str,
    vocabulary: usize,
    [layers, hidden, inner]: [usize; 3],
    [heads, kv_heads, width]: [usize; 3],
) -> DecoderConfig {
    let config = json!({
        "model_type": model_type,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": width,
    });
    DecoderConfig::parse(&config.to_string()).expect("a built-in shape is valid")
}

impl Backbone {
    /// The names that [`Self::shape`] knows.
    pub const SHAPES: [&str; 3] = ["qwen3-0.6b", "qwen3-1.7b", "smollm2-135m"];

    /// A tiny Qwen3 whose tokens are the prompts' words.
    pub fn demo() -> Self {
        let texts = Key::ALL.map(prompt::text);
        let mut words: Vec<&str> = texts
            .iter()
            .flat_map(|text| text.split_whitespace())
            .collect();
        words.sort_unstable();
        words.dedup();
        let ids = |text: &String| {
            text.split_whitespace()
                .map(|word| words.partition_point(|&other| other < word) as u32)
                .collect()
        };
        Self {
            config: config("qwen3", words.len(), [DEMO_LAYERS, 32, 64], [2, 1, 16]),
            prompts: texts.iter().map(ids).collect(),
            source: Box::new(Random(0.12)),
        }
    }

    /// A published model's sizes, by one of [`Self::SHAPES`].
    pub fn shape(name: &str) -> Option<Self> {
        let (model_type, sizes, heads) =
            match Self::SHAPES.iter().position(|&known| known == name)? {
                0 => ("qwen3", [28, 1024, 3072], [16, 8, 128]),
                1 => ("qwen3", [28, 2048, 6144], [16, 8, 128]),
                _ => ("llama", [30, 576, 1536], [9, 3, 64]),
            };
        let ids =
            |(key, length): (u32, u32)| (0..length).map(|i| (key * 97 + i) % VOCABULARY).collect();
        Some(Self {
            config: config(model_type, VOCABULARY as usize, sizes, heads),
            prompts: (0..).zip(PROMPT_LENGTHS).map(ids).collect(),
            source: Box::new(Random(0.02)),
        })
    }
}
