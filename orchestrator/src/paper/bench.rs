//! `orch bench`: the flags and the JSON keys of `benches/torch_peer.py time`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use cover_models::backbone;
use cover_models::baselines::Model;
use cover_models::bench::{self, BenchConfig};
use cover_models::fusion::Fusion;
use cover_protocol::baselines::{self, BASELINES, Baseline};
use cover_protocol::pattern::Modality;
use cover_protocol::settings::Precision;
use cover_protocol::{RunConfig, backbone_folder};
use nn::Backend;
use serde_json::{Value, json};

use super::stages;
use crate::exit::{refusal, refuse};
use crate::output::{emit_json, say};
use crate::worker::Device;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// [default: cuda if there is a usable card]
    #[arg(long, value_parser = ["cpu", "cuda"])]
    device: Option<String>,
    /// CPU threads [default: all cores]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// All but `packed` are `share_views = false`: every view has its own tokens, and none is padded [default: packed]
    #[arg(long, value_parser = ["packed", "unshared", "tuned", "published"])]
    mode: Option<String>,
    /// Changes nothing: the kernels are always compiled
    #[arg(long)]
    compile: bool,
    /// Its `selected` preset for MOSI is timed
    #[arg(long, default_value = "cover", value_parser = methods())]
    method: String,
    /// A folder, a hub name, or the shape qwen3-0.6b, qwen3-1.7b or smollm2-135m with random weights [default: qwen3-0.6b]
    #[arg(long)]
    backbone: Option<String>,
    /// Keep only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<NonZeroUsize>,
    /// [default: bf16 on CUDA, f32 on the CPU]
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
    /// Untimed steps before them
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

    /// Names the flags that are accepted only because the PyTorch peer has them.
    fn name_flags_without_effect(&self) {
        if self.compile {
            say("--compile has no effect: the kernels are always compiled");
        }
        if let mode @ ("tuned" | "published") = self.mode() {
            say(&format!("--mode {mode} is timed as --mode unshared"));
        }
    }

    fn settings(&self) -> Vec<String> {
        let method = if self.method == "no_gate" {
            "cover"
        } else {
            &self.method
        };
        let always = [
            "dataset=mosi".into(),
            format!("method={method}"),
            format!("share_views={}", self.mode() == "packed"),
        ];
        let optional = [
            (self.method == "no_gate").then(|| "gate=false".into()),
            self.dtype
                .as_ref()
                .map(|dtype| format!("precision={dtype}")),
            self.batch.map(|batch| format!("batch={batch}")),
            self.rank.map(|rank| format!("lora_r={rank}")),
            self.layers
                .map(|layers| format!("backbone_layers={layers}")),
        ];
        always
            .into_iter()
            .chain(optional.into_iter().flatten())
            .collect()
    }

    /// The model, and the memory that the device had free before it.
    fn model(&self, device: Device) -> Result<(Fusion, u64)> {
        let settings =
            RunConfig::preset(&self.settings(), stages::defaults_to_f32(device)?)?.training()?;
        let backend = stages::backend(device, settings.precision)?;
        let backbone = match backbone::shape(self.backbone()) {
            Some(backbone) => backbone,
            None => backbone::open(&backbone_folder(self.backbone(), &mut say)?)?,
        };
        let free = backend.free_memory();
        let mut model = Fusion::new(&backend, backbone, &settings, bench::FRAMES, bench::DIMS)?;
        let withheld = self
            .memory
            .map_or(0, |memory| free.saturating_sub(memory.0));
        model.fit_to_memory(backend.free_memory().saturating_sub(withheld));
        Ok((model, free))
    }

    fn time_fusion(&self, device: Device, work: BenchConfig) -> Result<Measured> {
        let (model, free) = self.model(device).map_err(refusal)?;
        let timings = bench::run(&model, work)?;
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
        Ok(Measured {
            taken: free.saturating_sub(timings.min_free_memory),
            entries: [settings, json!(timings)],
            backend: model.backend,
        })
    }

    fn baseline(&self, baseline: &Baseline, device: Device) -> Result<Model> {
        ensure!(
            self.backbone.is_none()
                && self.mode.is_none()
                && self.layers.is_none()
                && self.rank.is_none()
                && self.memory.is_none()
                && self.dtype.as_deref() != Some("bf16"),
            "{} has no decoder and runs in f32: leave out --backbone, --mode, --layers, --rank, --memory and --dtype",
            baseline.title
        );
        let mut settings = json!(baseline.preset("mosi"));
        (settings["method"], settings["seed"]) = (json!(baseline.name), json!(0));
        settings["hidden_features"] = json!("targets");
        if let Some(batch) = self.batch {
            settings["batch"] = json!(batch);
        }
        let backend = stages::backend(device, Precision::F32)?;
        Model::new(&backend, &settings, bench::FRAMES, bench::DIMS, 3.0)
    }

    fn time_baseline(
        &self,
        baseline: &Baseline,
        device: Device,
        work: BenchConfig,
    ) -> Result<Measured> {
        let model = self.baseline(baseline, device).map_err(refusal)?;
        let free = model.backend.free_memory();
        let timings = cover_models::baselines::bench::run(&model, work)?;
        Ok(Measured {
            taken: free.saturating_sub(timings.min_free_memory),
            entries: [json!({ "dtype": Precision::F32 }), json!(timings)],
            backend: model.backend,
        })
    }
}

struct Measured {
    backend: Backend,
    /// The most of the device's memory that was in use.
    taken: u64,
    /// The settings and the timings, as JSON objects.
    entries: [Value; 2],
}

pub fn run(args: &Args) -> Result<()> {
    let threads =
        rayon::ThreadPoolBuilder::new().num_threads(args.threads.map_or(0, NonZeroUsize::get));
    threads.build_global()?;
    let named = |modality: &Modality| args.expert.as_deref() == Some(modality.name());
    if let Some(modality) = Modality::ALL.into_iter().find(named) {
        if args.device.as_deref() == Some("cuda") {
            refuse!("experts run on the CPU: leave out --device cuda");
        }
        let scratch = tempfile::tempdir()?;
        let seconds = cover_models::expert::bench::epoch_seconds(
            modality,
            args.warmup,
            args.steps.get(),
            scratch.path(),
        )?;
        return Ok(emit_json(
            &json!({ "expert": args.expert, "epoch_s": seconds }),
        )?);
    }
    args.name_flags_without_effect();
    let device = match args.device.as_deref() {
        Some("cuda") => crate::cuda::activate().map(|_| Device::Gpu)?,
        Some(_) => Device::Cpu,
        None => stages::best_device(),
    };
    let work = BenchConfig {
        steps: args.steps.get(),
        warmup: args.warmup,
        valid_samples: args.valid_samples,
        complete: args.complete,
    };
    let measured = match baselines::find(&args.method) {
        Some(baseline) => args.time_baseline(baseline, device, work)?,
        None => args.time_fusion(device, work)?,
    };

    // On a card this is what the allocator holds, used or not.
    let peak = if device == Device::Gpu {
        measured.taken
    } else {
        bench::usage().ru_maxrss as u64 * 1024
    };
    let mut report = json!({
        "method": args.method,
        "steps": args.steps,
        "warmup": args.warmup,
        "valid_samples": args.valid_samples,
        "peak_memory_mib": peak >> 20,
        "device": measured.backend.name(),
        "threads": rayon::current_num_threads(),
        "versions": { "orch": env!("CARGO_PKG_VERSION") },
    });
    for entries in measured.entries {
        for (key, value) in serde_json::from_value::<serde_json::Map<_, _>>(entries)? {
            report[key] = value;
        }
    }
    Ok(emit_json(&report)?)
}
