//! The `config.json` and the weight files of a decoder in a Hugging Face model folder.

use std::f64::consts::TAU;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::Value;

use crate::files;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHT_INDEX: &str = "model.safetensors.index.json";

/// The shape of a Qwen3, Qwen2 or Llama decoder.
#[derive(Clone, Debug, PartialEq)]
pub struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub rms_norm_eps: f64,
    /// Whether each query and key head has an RMS norm.
    pub qk_norm: bool,
    /// Whether q, k and v have biases. No other projection has one.
    pub qkv_bias: bool,
    /// The rotary embedding's angle per position, for each of the `head_dim / 2` coordinate pairs.
    pub rope_frequencies: Vec<f64>,
}

/// The sizes as `config.json` names them.
#[derive(Deserialize)]
struct RawSizes {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f64>,
}

/// Llama 3's scaling of the rotary frequencies for long contexts.
#[derive(Deserialize)]
struct Llama3RopeScaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl DecoderConfig {
    /// Reads the `config.json` of a model's folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let text =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&text).with_context(|| format!("cannot use {}", path.display()))
    }

    /// Parses a `config.json`. An option that the decoder does not implement is an error that names
    /// the option.
    pub fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let (qk_norm, qkv_bias) = match json["model_type"].as_str() {
            Some("qwen3") => (true, false),
            Some("qwen2") => (false, true),
            Some("llama") => (false, false),
            Some(other) => {
                bail!("model_type `{other}` is not supported, only qwen3, qwen2 and llama")
            }
            None => bail!("it has no `model_type`"),
        };
        reject_unsupported(&json, qkv_bias)?;
        let sizes = RawSizes::deserialize(&json)?;
        let heads = sizes.num_attention_heads;
        let kv_heads = sizes.num_key_value_heads.unwrap_or(heads);
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} attention heads cannot share {kv_heads} key and value heads"
        );
        let head_dim = sizes.head_dim.unwrap_or(sizes.hidden_size / heads);
        ensure!(
            (2..=4096).contains(&head_dim) && head_dim.is_multiple_of(2),
            "`head_dim` must be even and between 2 and 4096, not {head_dim}"
        );
        ensure!(sizes.hidden_size > 0, "`hidden_size` is 0");
        ensure!(sizes.num_hidden_layers > 0, "`num_hidden_layers` is 0");
        Ok(Self {
            vocab_size: sizes.vocab_size,
            hidden_size: sizes.hidden_size,
            intermediate_size: sizes.intermediate_size,
            layers: sizes.num_hidden_layers,
            heads,
            kv_heads,
            head_dim,
            rms_norm_eps: sizes.rms_norm_eps.unwrap_or(1e-6),
            qk_norm,
            qkv_bias,
            rope_frequencies: rope_frequencies(&json, head_dim)?,
        })
    }
}

/// Fails if the config asks for a feature that the decoder does not implement.
fn reject_unsupported(json: &Value, qkv_bias: bool) -> Result<()> {
    if let Some(activation) = json["hidden_act"].as_str() {
        ensure!(
            matches!(activation, "silu" | "swish"),
            "hidden_act `{activation}` is not supported, only silu"
        );
    }
    ensure!(
        json["quantization_config"].is_null(),
        "quantised weights (`quantization_config`) are not supported"
    );
    ensure!(json["mlp_bias"] != true, "`mlp_bias` is not supported");
    // Qwen2 ignores this key. Elsewhere it would put a bias on the output projection too.
    ensure!(
        qkv_bias || json["attention_bias"] != true,
        "`attention_bias` is not supported"
    );
    // Qwen's files state a `sliding_window` that only this flag turns on.
    ensure!(
        json["use_sliding_window"] != true,
        "sliding windows (`use_sliding_window`) are not supported"
    );
    for kind in json["layer_types"].as_array().into_iter().flatten() {
        ensure!(
            kind == "full_attention",
            "{kind} in `layer_types` is not supported"
        );
    }
    Ok(())
}

fn has_entries(json: &Value) -> bool {
    json.as_object().is_some_and(|object| !object.is_empty())
}

/// Whether a model's config has both `rope_scaling` and different `rope_parameters`, which are then
/// ignored.
pub fn overrides_rope_parameters(folder: &Path) -> Result<bool> {
    let text = fs::read_to_string(folder.join(CONFIG))?;
    let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let scaling = &json["rope_scaling"];
    let parameters = &json["rope_parameters"];
    Ok(has_entries(scaling) && !parameters.is_null() && scaling != parameters)
}

/// The RoPE frequency of each pair of a head's channels, after any scaling in the config.
fn rope_frequencies(json: &Value, head_dim: usize) -> Result<Vec<f64>> {
    // As in transformers, `rope_scaling` takes precedence unless it is empty.
    let rope = match &json["rope_scaling"] {
        scaling if has_entries(scaling) => scaling,
        _ => &json["rope_parameters"],
    };
    let number = |key: &str| rope[key].as_f64().or(json[key].as_f64());
    ensure!(
        number("partial_rotary_factor").is_none_or(|factor| factor == 1.0),
        "`partial_rotary_factor` is not supported"
    );
    let theta = number("rope_theta").unwrap_or(10_000.0);
    ensure!(theta > 0.0, "`rope_theta` must be positive, not {theta}");
    let unscaled = (0..head_dim / 2).map(|i| theta.powf(-2.0 * i as f64 / head_dim as f64));
    match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        None | Some("default") => Ok(unscaled.collect()),
        Some("llama3") => {
            let scaling = Llama3RopeScaling::deserialize(rope).context("incomplete llama3 rope")?;
            Ok(unscaled.map(|frequency| scaling.apply(frequency)).collect())
        }
        Some(other) => bail!("rope type `{other}` is not supported, only default and llama3"),
    }
}

impl Llama3RopeScaling {
    /// Keeps high frequencies, divides low ones by `factor`, and blends those in between.
    fn apply(&self, frequency: f64) -> f64 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        let kept = kept.clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}

/// A model's safetensors files: the single one, or else the shards that its index lists.
pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(weight_names(folder)?
        .iter()
        .map(|name| folder.join(name))
        .collect())
}

/// Checks that a model's folder has its tokenizer and complete weights. Returns the names of the
/// weight files.
pub fn check_files(folder: &Path) -> Result<Vec<String>> {
    ensure!(
        folder.is_dir(),
        "the backbone {} is not a folder",
        folder.display()
    );
    ensure!(
        folder.join(TOKENIZER).is_file(),
        "{} has no {TOKENIZER}",
        folder.display()
    );
    let names = weight_names(folder)?;
    for name in &names {
        check_weights(&folder.join(name))?;
    }
    Ok(names)
}

/// Checks that a safetensors file is as long as its header says.
pub(crate) fn check_weights(path: &Path) -> Result<()> {
    files::read_mapped(path, |bytes| {
        // The header's length takes eight bytes, and its JSON follows.
        if bytes.get(8) != Some(&b'{') {
            return Err(files::wrong_format_error(&bytes, "a safetensors file"));
        }
        SafeTensors::read_metadata(&bytes).context("it is not a whole safetensors file")?;
        Ok(())
    })
}

/// The file names of [`weight_files`].
pub(crate) fn weight_names(folder: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: std::collections::BTreeMap<String, String>,
    }

    if folder.join(WEIGHTS).is_file() {
        return Ok(vec![WEIGHTS.into()]);
    }
    let path = folder.join(WEIGHT_INDEX);
    ensure!(
        path.is_file(),
        "{} has neither {WEIGHTS} nor {WEIGHT_INDEX}: only safetensors weights can be read",
        folder.display()
    );
    let index: Index = serde_json::from_slice(&fs::read(&path)?)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let mut names: Vec<_> = index.weight_map.into_values().collect();
    names.sort();
    names.dedup();
    for name in &names {
        // The names become paths to write to when a model is downloaded.
        ensure!(
            name.ends_with(".safetensors") && !name.contains(['/', '\\']),
            "{} lists `{name}`, which is not a safetensors file beside it",
            path.display()
        );
    }
    Ok(names)
}
