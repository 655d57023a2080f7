//! Opening a backbone from a Hugging Face model's folder.

use super::{Backbone, Source};
use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::tensor::DType;
use formats::backbone::{DecoderConfig, weight_files};
use memmap2::Mmap;
use safetensors::tensor::{Dtype, Metadata, SafeTensors};
use std::borrow::Cow;
use std::fs::File;
use std::path::Path;
use tokenizers::Tokenizer;

/// Memory-mapped safetensors files, each with the offset of its data and its header.
struct Shards(Vec<(Mmap, usize, Metadata)>);

impl Source for Shards {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<(Cow<'_, [u8]>, DType)> {
        // A model that has an output layer stores its decoder under `model`.
        let names = [format!("model.{name}"), name.to_owned()];
        let (data, info) = self
            .0
            .iter()
            .find_map(|(file, start, metadata)| {
                Some((
                    &file[*start..],
                    names.iter().find_map(|name| metadata.info(name))?,
                ))
            })
            .with_context(|| format!("the backbone's weights have no `{name}`"))?;
        ensure!(
            info.shape == shape,
            "the backbone's `{name}` has the shape {:?}, and its config.json says {shape:?}",
            info.shape
        );
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            other => bail!(
                "the backbone's `{name}` is {other:?}, and only F32, BF16 and F16 can be read"
            ),
        };
        Ok((data[info.data_offsets.0..info.data_offsets.1].into(), dtype))
    }
}

/// Maps a safetensors file, and returns it with the offset of its data and its header.
fn open_shard(path: &Path) -> Result<(Mmap, usize, Metadata)> {
    // SAFETY: a model's files are not written while a job reads them.
    let file = unsafe { Mmap::map(&File::open(path)?) }?;
    let (header, metadata) =
        SafeTensors::read_metadata(&file).context("it is not a whole safetensors file")?;
    Ok((file, size_of::<u64>() + header, metadata))
}

/// The token ids of each text, under the tokenizer in the file `path`.
fn tokenize(path: &Path, texts: &[String]) -> tokenizers::Result<Vec<Vec<u32>>> {
    let mut tokenizer = Tokenizer::from_file(path)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    let encode = |text: &String| Ok(tokenizer.encode(text.as_str(), true)?.get_ids().to_vec());
    texts.iter().map(encode).collect()
}

impl Backbone {
    /// Opens a Hugging Face model's folder, and tokenizes `prompts` with its tokenizer.
    pub fn open(folder: &Path, prompts: &[String]) -> Result<Self> {
        let config = DecoderConfig::read(folder)?;
        let shards = weight_files(folder)?.into_iter().map(|path| {
            open_shard(&path).with_context(|| format!("cannot read {}", path.display()))
        });
        let source = Box::new(Shards(shards.collect::<Result<_>>()?));
        let path = folder.join("tokenizer.json");
        let prompts = tokenize(&path, prompts)
            .map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?;
        Ok(Self {
            config,
            prompts,
            source,
        })
    }
}
