//! The self-test that `orch doctor` runs: the kernels of Table 1's backbone, and the baselines'.

use anyhow::{Context, Result};
use cover_models::backbone;
use cover_protocol::RunConfig;
use cover_protocol::settings::Precision;
use nn::self_test::DecoderShape;

use super::stages;
use crate::cuda::self_test::{self, Outcome};
use crate::output::emit_json;
use crate::worker::Device;

/// Tests the first visible GPU, and prints the outcome for the process that started this one.
pub fn main() -> Result<()> {
    let outcome: Outcome = run().map_err(|error| format!("{error:#}"));
    Ok(emit_json(&outcome)?)
}

fn run() -> Result<usize> {
    let cover = ["dataset=mosi".to_owned(), "method=cover".to_owned()];
    let settings = RunConfig::preset(&cover, stages::defaults_to_f32(Device::Gpu)?)?.training()?;
    let backbone = backbone::shape("qwen3-0.6b").context("the shape is not built in")?;
    let decoder = DecoderShape::new(&backbone.config, settings.lora_r);
    let with_decoder = self_test::run(
        &stages::backend(Device::Gpu, settings.precision)?,
        Some(decoder),
    )?;
    let without = self_test::run(&stages::backend(Device::Gpu, Precision::F32)?, None)?;
    Ok(with_decoder + without)
}
