//! `orch bench`: times a training step and a validation on synthetic data.
//!
//! The flags and the JSON keys match those of `benches/torch_peer.py time`, the PyTorch reference.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use cover_models::baselines::Model;
use cover_models::bench::{self, BenchConfig};
use cover_models::fusion::Fusion;
use cover_models::{backbone, cuda, lacks_bf16, open_backend};
use cover_protocol::baselines::{self, BASELINES, Baseline};
use cover_protocol::modality::Modality;
use cover_protocol::settings::Precision;
use cover_protocol::{SavedRunConfig, backbone_folder};
use diagnostic::UsageError;
use engine::worker::Device;
use nn::Backend;
use serde_json::{Value, json};

use crate::output::{emit_json, say};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The device to time [default: cuda if there is a usable GPU]
    #[arg(long, value_parser = ["cpu", "cuda"])]
    device: Option<String>,
    /// CPU threads [default: all cores]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// `unshared` and `published` both mean `share_views = false`: every view has its own tokens, without padding [default: packed]
    #[arg(long, value_parser = ["packed", "unshared", "published"])]
    mode: Option<String>,
    /// Has no effect, since the kernels are always compiled; accepted because the PyTorch reference has it
    #[arg(long)]
    compile: bool,
    /// The method to time, with its `selected` preset for MOSI
    #[arg(long, default_value = "cover", value_parser = methods())]
    method: String,
    /// A folder, a hub name, or the shape qwen3-0.6b, qwen3-1.7b or smollm2-135m with random weights [default: qwen3-0.6b]
    #[arg(long)]
    backbone: Option<String>,
    /// Keep only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<NonZeroUsize>,
    /// The precision [default: bf16 on CUDA, f32 on the CPU]
    #[arg(long, value_parser = ["f32", "bf16"])]
    dtype: Option<String>,
    /// Samples in a step [default: the preset's]
    #[arg(long)]
    batch: Option<NonZeroUsize>,
    /// The LoRA rank [default: the preset's]
    #[arg(long)]
    rank: Option<usize>,
    /// Timed steps, of which the median is reported
    #[arg(long, default_value = "7")]
    steps: NonZeroUsize,
    /// Untimed steps before the timed ones
    #[arg(long, default_value_t = 2)]
    warmup: usize,
    /// Samples to validate; 0 for none
    #[arg(long, default_value_t = 32)]
    valid_samples: usize,
    /// Give every sample all three modalities, which takes the most memory
    #[arg(long)]
    complete: bool,
    /// Recompute as if the device had only this much free, such as 22GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Time this modality's expert on the CPU instead; --steps and --warmup then count epochs
    #[arg(long, value_parser = Modality::ALL.map(Modality::name))]
    #[arg(conflicts_with_all = [
        "method", "mode", "compile", "backbone", "layers", "dtype", "batch", "rank", "valid_samples",
        "complete", "memory",
    ])]
    expert: Option<String>,
}

/// The values of `--method`.
fn methods() -> Vec<&'static str> {
    let baselines = BASELINES.iter().map(|baseline| baseline.name);
    ["cover", "llm_fusion", "no_gate", "learned_gate"]
        .into_iter()
        .chain(baselines)
        .collect()
}

impl Args {
    fn mode(&self) -> &str {
        self.mode.as_deref().unwrap_or("packed")
    }

    fn backbone(&self) -> &str {
        self.backbone.as_deref().unwrap_or("qwen3-0.6b")
    }

    /// Warns of flags that are accepted only because the PyTorch reference has them.
    fn warn_of_ignored_flags(&self) {
        if self.compile {
            say("--compile has no effect: the kernels are always compiled");
        }
        if self.mode() == "published" {
            say("--mode published is timed as --mode unshared");
        }
    }

    /// The `KEY=VALUE` overrides of a fusion method's preset that the flags stand for.
    fn overrides(&self) -> Vec<String> {
        let mut overrides = vec![
            "dataset=mosi".to_owned(),
            format!("share_views={}", self.mode() == "packed"),
        ];
        if self.method == "no_gate" {
            overrides.extend(["method=cover".to_owned(), "gate=false".to_owned()]);
        } else {
            overrides.push(format!("method={}", self.method));
        }
        if let Some(dtype) = &self.dtype {
            overrides.push(format!("precision={dtype}"));
        }
        if let Some(batch) = self.batch {
            overrides.push(format!("batch={batch}"));
        }
        if let Some(rank) = self.rank {
            overrides.push(format!("lora_r={rank}"));
        }
        if let Some(layers) = self.layers {
            overrides.push(format!("backbone_layers={layers}"));
        }
        overrides
    }

    /// Builds the fusion model. Also returns the bytes that the device had free before that.
    fn fusion_model(&self, device: Device) -> Result<(Fusion, u64), UsageError> {
        let settings =
            SavedRunConfig::preset(&self.overrides(), lacks_bf16(device)?)?.training()?;
        let backend = open_backend(device, settings.precision)?;
        let backbone = match backbone::shape(self.backbone()) {
            Some(backbone) => backbone,
            None => backbone::open(&backbone_folder(self.backbone(), &mut say)?)?,
        };
        let free = backend.free_memory();
        let mut model = Fusion::new(&backend, backbone, &settings, bench::FRAMES, bench::DIMS)?;
        let margin = self
            .memory
            .map_or(0, |memory| free.saturating_sub(memory.0));
        model.fit_to_memory(backend.free_memory().saturating_sub(margin));
        Ok((model, free))
    }

    /// Builds the fusion model, and measures its speed and peak memory.
    fn time_fusion(&self, device: Device, config: BenchConfig) -> Result<Measurement> {
        let (model, free) = self.fusion_model(device)?;
        let timings = bench::run(&model, config)?;
        let settings = json!({
            "mode": if model.settings.share_views { "packed" } else { "unshared" },
            "compile": self.compile,
            "backbone": self.backbone(),
            "batch": model.settings.batch,
            "layers": model.decoder.config.layers,
            "recomputed_layers": model.recomputed_layers,
            "rank": model.settings.lora_r,
            "dtype": model.settings.precision,
        });
        Ok(Measurement {
            peak_device_memory: free.saturating_sub(timings.min_free_memory),
            entries: [settings, json!(timings)],
            backend: model.backend,
        })
    }

    /// Builds a baseline with its MOSI preset. Fails on flags that only a fusion model has.
    fn baseline_model(&self, baseline: &Baseline, device: Device) -> Result<Model, UsageError> {
        if self.backbone.is_some()
            || self.mode.is_some()
            || self.layers.is_some()
            || self.rank.is_some()
            || self.memory.is_some()
            || self.dtype.as_deref() == Some("bf16")
        {
            return Err(UsageError::new(format!(
                "{} has no decoder and runs in f32: leave out --backbone, --mode, --layers, --rank, --memory and --dtype",
                baseline.title
            )));
        }
        let mut settings = json!(baseline.preset("mosi"));
        settings["method"] = json!(baseline.name);
        settings["seed"] = json!(0);
        settings["hidden_features"] = json!("targets");
        if let Some(batch) = self.batch {
            settings["batch"] = json!(batch);
        }
        let backend = open_backend(device, Precision::F32)?;
        Ok(Model::new(
            &backend,
            &settings,
            bench::FRAMES,
            bench::DIMS,
            3.0,
        )?)
    }

    /// Builds a baseline, and measures its speed and peak memory.
    fn time_baseline(
        &self,
        baseline: &Baseline,
        device: Device,
        config: BenchConfig,
    ) -> Result<Measurement> {
        let model = self.baseline_model(baseline, device)?;
        let free = model.backend.free_memory();
        let timings = cover_models::baselines::bench::run(&model, config)?;
        Ok(Measurement {
            peak_device_memory: free.saturating_sub(timings.min_free_memory),
            entries: [json!({ "dtype": Precision::F32 }), json!(timings)],
            backend: model.backend,
        })
    }
}

/// The result of timing one method.
struct Measurement {
    backend: Backend,
    /// The most bytes of the device's memory that were in use.
    peak_device_memory: u64,
    /// The settings and the timings, as JSON objects that are merged into the output.
    entries: [Value; 2],
}

/// Times one epoch of a modality's expert, and prints the result.
fn time_expert(args: &Args, modality: Modality) -> Result<()> {
    if args.device.as_deref() == Some("cuda") {
        bail!(UsageError::new(
            "experts run on the CPU: leave out --device cuda"
        ));
    }
    let scratch = tempfile::tempdir()?;
    let seconds = cover_models::expert::bench::epoch_seconds(
        modality,
        args.warmup,
        args.steps.get(),
        scratch.path(),
    )?;
    Ok(emit_json(
        &json!({ "expert": args.expert, "epoch_s": seconds }),
    )?)
}

/// Times the requested method or expert, and prints the measurements as JSON.
pub fn run(args: &Args) -> Result<()> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(args.threads.map_or(0, NonZeroUsize::get))
        .build_global()?;
    let is_requested = |modality: &Modality| args.expert.as_deref() == Some(modality.name());
    if let Some(modality) = Modality::ALL.into_iter().find(is_requested) {
        return time_expert(args, modality);
    }
    args.warn_of_ignored_flags();
    let device = match args.device.as_deref() {
        Some("cuda") => cuda::activate().map(|_| Device::Gpu)?,
        Some(_) => Device::Cpu,
        None => super::best_device(),
    };
    let config = BenchConfig {
        steps: args.steps.get(),
        warmup: args.warmup,
        valid_samples: args.valid_samples,
        complete: args.complete,
    };
    let measurement = match baselines::find(&args.method) {
        Some(baseline) => args.time_baseline(baseline, device, config)?,
        None => args.time_fusion(device, config)?,
    };

    // On a GPU the peak includes memory that the allocator has reserved but not handed out.
    let peak = if device == Device::Gpu {
        measurement.peak_device_memory
    } else {
        bench::usage().ru_maxrss as u64 * 1024
    };
    let mut report = json!({
        "method": args.method,
        "steps": args.steps,
        "warmup": args.warmup,
        "valid_samples": args.valid_samples,
        "peak_memory_mib": peak >> 20,
        "device": measurement.backend.name(),
        "threads": rayon::current_num_threads(),
        "versions": { "orch": env!("CARGO_PKG_VERSION") },
    });
    for entries in measurement.entries {
        for (key, value) in serde_json::from_value::<serde_json::Map<_, _>>(entries)? {
            report[key] = value;
        }
    }
    Ok(emit_json(&report)?)
}
