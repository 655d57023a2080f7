//! The language models that the fusion model is built around, with the paper's prompts.

pub mod prompt;

use anyhow::{Result, ensure};
use cover_protocol::demo::BACKBONE_LAYERS;
use cover_protocol::modality::ModalityMask;
use formats::backbone::DecoderConfig;
use nn::backbone::Backbone;
use serde_json::json;
use std::path::Path;

/// The length of each prompt under Qwen's tokenizer, in the order of [`ModalityMask::ALL`].
const PROMPT_LENGTHS: [u32; 8] = [80, 74, 74, 72, 74, 72, 72, 74];
/// The vocabulary size of a built-in shape. Only the prompts' rows of the embedding table are ever
/// read.
const VOCABULARY: u32 = 1000;

/// The config of a decoder with these sizes, and defaults for everything else.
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

/// Opens a Hugging Face model's folder. The backbone has a prompt for each of
/// [`ModalityMask::ALL`].
pub fn open(folder: &Path) -> Result<Backbone> {
    Backbone::open(folder, &ModalityMask::ALL.map(prompt::text))
}

/// A tiny Qwen3 with random weights, whose tokens are the words of the prompts.
pub fn demo() -> Backbone {
    let texts = ModalityMask::ALL.map(prompt::text);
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
    let config = config("qwen3", words.len(), [BACKBONE_LAYERS, 32, 64], [2, 1, 16]);
    Backbone::random(config, texts.iter().map(ids).collect(), 0.12)
}

/// Random weights in the shape of a published model, or `None` if `name` is not a built-in shape.
pub fn shape(name: &str) -> Option<Backbone> {
    let (model_type, sizes, heads) = match name {
        "qwen3-0.6b" => ("qwen3", [28, 1024, 3072], [16, 8, 128]),
        "qwen3-1.7b" => ("qwen3", [28, 2048, 6144], [16, 8, 128]),
        "smollm2-135m" => ("llama", [30, 576, 1536], [9, 3, 64]),
        _ => return None,
    };
    let ids =
        |(mask, length): (u32, u32)| (0..length).map(|i| (mask * 97 + i) % VOCABULARY).collect();
    let config = config(model_type, VOCABULARY as usize, sizes, heads);
    Some(Backbone::random(
        config,
        (0..).zip(PROMPT_LENGTHS).map(ids).collect(),
        0.02,
    ))
}

/// Keeps only the backbone's first `layers` layers.
pub(crate) fn truncate(backbone: &mut Backbone, layers: usize) -> Result<()> {
    let all = backbone.config.layers;
    ensure!(
        (1..=all).contains(&layers),
        "`backbone_layers` is {layers}, and the backbone has {all}"
    );
    backbone.config.layers = layers;
    Ok(())
}
