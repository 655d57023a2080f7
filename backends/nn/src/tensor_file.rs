//! StateDict f32 tensors in a file: our safetensors, or the authors' PyTorch archives.

use crate::parameters::StateDict;
use anyhow::{Result, ensure};
use formats::files;
use formats::torch::Archive;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use std::collections::HashMap;
use std::path::Path;

/// Texts stored beside the tensors.
pub type Notes = HashMap<String, String>;

/// Writes a safetensors file, whole or not at all.
pub fn write(path: &Path, named: &StateDict, notes: Option<Notes>) -> Result<()> {
    let views = named.iter().map(|(name, (shape, values))| {
        Ok((
            name,
            TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?,
        ))
    });
    files::write(
        path,
        &safetensors::serialize(views.collect::<Result<Vec<_>>>()?, notes)?,
    )
}

/// Reads a safetensors file. Integer tensors, which only count, are left out.
pub fn read(path: &Path) -> Result<(StateDict, Notes)> {
    files::read_mapped(path, |bytes| {
        let mut named = StateDict::new();
        for (name, tensor) in SafeTensors::deserialize(&bytes)?
            .iter()
            .filter(|(_, tensor)| tensor.dtype() != Dtype::I64)
        {
            ensure!(
                tensor.dtype() == Dtype::F32,
                "the tensor `{name}` is {:?}, not F32",
                tensor.dtype()
            );
            named.insert(
                name.to_owned(),
                (
                    tensor.shape().to_vec(),
                    bytemuck::pod_collect_to_vec(tensor.data()),
                ),
            );
        }
        Ok((
            named,
            SafeTensors::read_metadata(&bytes)?
                .1
                .metadata()
                .clone()
                .unwrap_or_default(),
        ))
    })
}

/// Reads a `best.pt`.
pub fn read_torch(path: &Path) -> Result<StateDict> {
    let archive = Archive::open(path)?;
    let tensor = |name: &str| {
        archive
            .tensor(name)
            .map(|tensor| (name.to_owned(), (tensor.shape, tensor.values)))
    };
    archive.names().map(tensor).collect()
}
