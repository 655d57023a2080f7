//! Builds the network of any of the paper's methods on a device.

use std::path::Path;
use std::{panic, thread};

use anyhow::{Result, ensure};
use cover_protocol::corpus::Corpus;
use cover_protocol::settings::{DEMO, Precision, TrainSettings};
use engine::worker::Device;
use nn::Backend;
use nn::self_test::DecoderShape;
use sweeps::{Params, Value, from_params};

use crate::fusion::Fusion;
use crate::{backbone, baselines, cuda};

/// The network of one method, without trained weights.
pub enum Network {
    Fusion(Box<Fusion>),
    Baseline(Box<baselines::Model>),
}

impl Network {
    /// Builds the network that a `train` job with these parameters trains on `corpus`.
    /// `backbone_folder` is called only if the network reads a backbone from the disk.
    pub fn new<P: AsRef<Path>>(
        device: Device,
        params: &Params,
        corpus: &Corpus,
        backbone_folder: impl FnOnce() -> Result<P> + Send,
    ) -> Result<Self> {
        if is_baseline(params) {
            return Ok(Self::Baseline(new_baseline(device, params, corpus)?.into()));
        }
        let fusion = new_fusion(device, &from_params(params)?, corpus, backbone_folder)?;
        Ok(Self::Fusion(fusion.into()))
    }
}

/// Opens the tensor backend of a device. For a GPU this calls [`cuda::activate`], which may restart
/// the process.
pub fn open_backend(device: Device, precision: Precision) -> Result<Backend> {
    if device == Device::Cpu {
        ensure!(
            precision == Precision::F32,
            "the CPU runs f32 only, not bf16"
        );
        return Ok(Backend::cpu());
    }
    let capability = cuda::activate()?.capability;
    if precision == Precision::Bf16 {
        cuda::check_bf16(capability)?;
    }
    cuda_toolkit::load_cublas()?;
    crate::cuda_backend(precision)
}

/// Whether a device cannot compute in bf16, so that the default precision on it is f32.
pub fn lacks_bf16(device: Device) -> Result<bool> {
    Ok(device == Device::Cpu || cuda::check_bf16(cuda::activate()?.capability).is_err())
}

/// Whether the `method` of these parameters is a baseline.
pub(crate) fn is_baseline(params: &Params) -> bool {
    let method = params.get("method").and_then(Value::as_str);
    method.and_then(cover_protocol::baselines::find).is_some()
}

/// Builds a baseline for `corpus`. A GPU must first pass the self-test.
pub(crate) fn new_baseline(
    device: Device,
    params: &Params,
    corpus: &Corpus,
) -> Result<baselines::Model> {
    let backend = open_backend(device, Precision::F32)?;
    if device == Device::Gpu {
        cuda::self_test::ensure_passed(&backend, None)?;
    }
    baselines::Model::new(
        &backend,
        &serde_json::to_value(params)?,
        corpus.frames(),
        corpus.dims(),
        corpus.label_range().hi as f32,
    )
}

/// Builds a fusion model for `corpus`. A GPU must first pass the self-test. `backbone_folder` is not
/// called for the demo's backbone, which is built in.
pub(crate) fn new_fusion<P: AsRef<Path>>(
    device: Device,
    settings: &TrainSettings,
    corpus: &Corpus,
    backbone_folder: impl FnOnce() -> Result<P> + Send,
) -> Result<Fusion> {
    let load_backbone = || {
        if settings.backbone == DEMO {
            Ok(backbone::demo())
        } else {
            backbone::open(backbone_folder()?.as_ref())
        }
    };
    // Starting a GPU takes about as long as loading a tokenizer, so the two run in parallel.
    let (backend, backbone) = thread::scope(|scope| {
        let loader = scope.spawn(load_backbone);
        let backend = open_backend(device, settings.precision);
        let backbone = loader
            .join()
            .unwrap_or_else(|payload| panic::resume_unwind(payload));
        anyhow::Ok((backend?, backbone?))
    })?;
    if device == Device::Gpu {
        let decoder = DecoderShape::new(&backbone.config, settings.lora_r);
        cuda::self_test::ensure_passed(&backend, Some(decoder))?;
    }
    Fusion::new(&backend, backbone, settings, corpus.frames(), corpus.dims())
}
