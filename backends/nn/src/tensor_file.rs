//! Reading and writing state dicts: safetensors files, and PyTorch's `.pt` archives.

use crate::parameters::StateDict;
use anyhow::{Result, ensure};
use formats::files;
use formats::torch::StateDictFile;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use std::collections::HashMap;
use std::path::Path;

/// The free-form strings in a safetensors header.
pub type HeaderMetadata = HashMap<String, String>;

/// Writes a safetensors file atomically.
pub fn write(path: &Path, state_dict: &StateDict, metadata: Option<HeaderMetadata>) -> Result<()> {
    let views = state_dict.iter().map(|(name, (shape, values))| {
        Ok((
            name,
            TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?,
        ))
    });
    files::write(
        path,
        &safetensors::serialize(views.collect::<Result<Vec<_>>>()?, metadata)?,
    )
}

/// Reads a safetensors file of f32 tensors. I64 tensors, such as a batch norm's counter, are
/// skipped.
pub fn read(path: &Path) -> Result<(StateDict, HeaderMetadata)> {
    files::read_mapped(path, |bytes| {
        let mut state_dict = StateDict::new();
        for (name, tensor) in SafeTensors::deserialize(&bytes)?
            .iter()
            .filter(|(_, tensor)| tensor.dtype() != Dtype::I64)
        {
            ensure!(
                tensor.dtype() == Dtype::F32,
                "the tensor `{name}` is {:?}, not F32",
                tensor.dtype()
            );
            state_dict.insert(
                name.to_owned(),
                (
                    tensor.shape().to_vec(),
                    bytemuck::pod_collect_to_vec(tensor.data()),
                ),
            );
        }
        Ok((
            state_dict,
            SafeTensors::read_metadata(&bytes)?
                .1
                .metadata()
                .clone()
                .unwrap_or_default(),
        ))
    })
}

/// Reads a state dict saved by `torch.save`.
pub fn read_torch(path: &Path) -> Result<StateDict> {
    let archive = StateDictFile::open(path)?;
    let tensor = |name: &str| {
        archive
            .tensor(name)
            .map(|tensor| (name.to_owned(), (tensor.shape, tensor.values)))
    };
    archive.names().map(tensor).collect()
}
