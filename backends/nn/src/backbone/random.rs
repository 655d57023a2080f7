//! Backbones with random weights, for demos and benchmarks.

use super::{Backbone, Source};
use crate::parameters::Init;
use crate::rng::RngKey;
use anyhow::Result;
use burn::tensor::DType;
use formats::backbone::DecoderConfig;
use rayon::prelude::*;
use std::borrow::Cow;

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
        parts.for_each(|(index, part)| init.fill(part, RngKey::new(0).fold_in_index(name, index)));
        Ok((bytemuck::cast_slice(&values).to_vec().into(), DType::F32))
    }
}

impl Backbone {
    /// A backbone whose matrices are uniform with the standard deviation `std`, the same in every
    /// run.
    pub fn random(config: DecoderConfig, prompts: Vec<Vec<u32>>, std: f32) -> Self {
        Self {
            config,
            prompts,
            source: Box::new(Random(std)),
        }
    }
}
