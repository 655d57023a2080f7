//! The authors' settings for each method and corpus.

use std::sync::LazyLock;

use sweeps::{Name, Params, Value};

use super::parameters::Readers;
use super::{baselines, text};
use crate::settings::DEMO;

/// What a run has before its method, corpus and preset are considered.
static COMMON: LazyLock<Params> = LazyLock::new(|| {
    let names = [
        ("method", "cover"),
        ("preset", "selected"),
        ("backbone", "Qwen/Qwen3-0.6B"),
        ("precision", "bf16"),
        ("regression", "mse"),
        ("missing", "dynamic"),
        ("norm_over", "all"),
        ("mode", "accuracy"),
        ("steering", "fixed"),
    ];
    let numbers = [
        ("seed", 42.0),
        ("frames", 50.0),
        ("expert_epochs", 40.0),
        ("expert_seeds", 3.0),
        ("num_fusion_tokens", 4.0),
        ("lora_r", 16.0),
        ("lora_dropout", 0.1),
        ("dropout", 0.15),
        ("lambda_task", 10.0),
        ("lambda_con", 1.0),
        ("lambda_reg", 1.0),
        ("gate_warmup", 3.0),
        ("conflict_weight", 1.0),
        ("batch", 32.0),
        ("epochs", 30.0),
        ("lr", 2e-4),
        ("weight_decay", 1e-4),
        ("warmup_epochs", 2.0),
        ("lr_floor", 0.1),
        ("grad_clip", 1.0),
        ("ema", 0.0),
        ("steering_alpha", 0.1),
        ("steering_tau", 0.15),
        ("rate_streams", 2.0),
        ("mask_seed", 0.0),
    ];
    let names = names.map(|(key, name)| (key.into(), name.into()));
    let numbers = numbers.map(|(key, number)| (key.into(), number.into()));
    let flags = ["gate", "share_views"].map(|key| (key.into(), Value::Bool(true)));
    names.into_iter().chain(numbers).chain(flags).collect()
});

/// Whether the run has another value for this key than every run's default.
pub(super) fn is_changed(params: &Params, key: &str) -> bool {
    params
        .get(key)
        .is_some_and(|value| Some(value) != COMMON.get(key))
}

type Numbers = &'static [(&'static str, f64)];

/// The demo and a user's own corpus take MOSI's settings, which are the common ones.
fn of_corpus(dataset: &str) -> Numbers {
    match dataset {
        "mosei" | "meld" => &[("epochs", 15.0), ("rate_streams", 4.0)],
        "iemocap" => &[("epochs", 20.0), ("rate_streams", 4.0)],
        "mustardpp" => &[("rate_streams", 4.0)],
        _ => &[],
    }
}

fn of_method(method: &str, preset: &str, dataset: &str) -> Numbers {
    match (method, preset, dataset) {
        ("cover", "default", _) => &[("tau", 0.3), ("lambda_uni", 1.0)],
        ("cover", _, "sims") => &[
            ("tau", 0.4),
            ("lambda_uni", 2.0),
            ("ema", 0.99),
            ("lora_r", 32.0),
        ],
        ("cover", _, "simsv2") => &[("tau", 0.4), ("lambda_uni", 2.0)],
        ("cover", _, _) => &[("tau", 0.4), ("lambda_uni", 2.0), ("ema", 0.99)],
        ("llm_fusion", "selected", "sims") => &[("ema", 0.99), ("lr", 1e-4), ("epochs", 50.0)],
        ("llm_fusion", "selected", "simsv2") => &[("ema", 0.99), ("lr", 1e-4)],
        ("llm_fusion", "selected", _) => &[("ema", 0.99), ("lora_r", 32.0)],
        _ => &[],
    }
}

fn of_learned_gate(dataset: &str) -> [(Name, Value); 3] {
    let (alpha, targets, agreement) = match dataset {
        "sims" | "simsv2" => (0.5, "unimodal", "polarity"),
        _ => (0.15, "views", "close"),
    };
    [
        ("gate_alpha".into(), alpha.into()),
        ("gate_targets".into(), targets.into()),
        ("gate_agreement".into(), agreement.into()),
    ]
}

/// Adds the default of each key that `given` lacks. `cpu`: the devices were given as `cpu`.
pub(super) fn fill(given: &mut Params, cpu: bool) {
    let baseline = baselines::of(given);
    if let Some(baseline) = baseline {
        baseline.fill(given);
    }
    let chosen = |key| {
        text(
            if given.contains_key(key) {
                given
            } else {
                &COMMON
            },
            key,
        )
    };
    let (method, dataset) = (chosen("method"), chosen("dataset"));
    let mut params = COMMON.clone();
    let numbers = of_corpus(dataset)
        .iter()
        .chain(of_method(method, chosen("preset"), dataset));
    params.extend(numbers.map(|&(key, number)| (key.into(), number.into())));
    if method == "learned_gate" {
        params.extend(of_learned_gate(dataset));
    }
    if cpu || chosen("backbone") == DEMO {
        params.insert("precision".into(), "f32".into());
    }
    if baseline.is_some() {
        // A method of two stages has `epochs` only where it is given.
        params.remove("epochs");
    }
    params.extend(std::mem::take(given));
    if Readers::GatedCover.include(&params)
        && let Some(tau) = params.get("tau").cloned()
    {
        params.entry("tau_test".into()).or_insert(tau);
    }
    *given = params;
}
