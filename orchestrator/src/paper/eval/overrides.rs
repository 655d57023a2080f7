//! Checking that each `--set` of an evaluation has an effect.

use anyhow::{Result, bail};
use cover_protocol::RunConfig;
use cover_protocol::corpus::known;
use cover_protocol::settings::{DEMO, Mode, Steer};

use super::Args;
use crate::output::say;

/// The keys that cannot change what a finished training predicts, besides the families of
/// [`is_training_only`].
const TRAINING_ONLY: [&str; 25] = [
    "accumulate",
    "batch",
    "conflict_weight",
    "early_stop",
    "ema",
    "epochs",
    "eval_batch",
    "gate_agreement",
    "gate_targets",
    "gate_warmup",
    "grad_clip",
    "hidden_features",
    "lr",
    "lr_floor",
    "mask_seed",
    "missing",
    "norm_over",
    "plateau",
    "plateau_factor",
    "preset",
    "recovery_weight",
    "regression",
    "valid_mode",
    "warmup_share",
    "weight_decay",
];

fn is_training_only(key: &str) -> bool {
    let prefixes = ["expert_", "lambda_", "stage1_", "stage2_"];
    TRAINING_ONLY.contains(&key)
        || prefixes.iter().any(|prefix| key.starts_with(prefix))
        || key.ends_with("_epochs")
        || key.contains("dropout")
}

/// Refuses a key that asks for other figures than would be printed, and names those that cannot
/// change a figure.
pub fn check(args: &Args, config: &RunConfig) -> Result<()> {
    for key in &config.overridden {
        if let Some(remedy) = remedy(key, args, config) {
            bail!("`{key}` is set, but this evaluation would not use it\n(hint: {remedy})");
        }
    }
    for key in &config.overridden {
        if !has_effect(key, args, config) {
            say(&format!(
                "`{key}` is set, but has no effect on this evaluation"
            ));
        }
    }
    if !config.unknown_keys.is_empty() {
        let keys = config.unknown_keys.join("`, `");
        say(&format!(
            "config.json has unknown keys, which are not used: `{keys}`"
        ));
    }
    Ok(())
}

/// What to do instead, if the key asks for something that this evaluation does not do.
fn remedy(key: &str, args: &Args, config: &RunConfig) -> Option<&'static str> {
    let is_robust = has_robust_mode(args) && config.evaluation.tau_test.is_some();
    match key {
        "mode" => match config.evaluation.mode {
            Mode::Steering if !args.steering => Some("use --steering"),
            Mode::Robust if !is_robust => Some("use --tau-test"),
            Mode::Accuracy if args.steering => Some("leave --steering out"),
            _ => None,
        },
        "tau_test" if !is_robust => Some("steering and diagnoses have no robust mode"),
        "steering" | "steering_alpha" | "steering_tau" if !args.steering => Some("add --steering"),
        "steering_alpha" | "steering_tau" if config.steering == Steer::Calibrated => {
            Some("calibration finds its own value; add --set steering=fixed")
        }
        "diagnose" => Some("use --diagnose PATTERN"),
        "mrbench_h" => Some("use --mrbench-h ITEMS"),
        "corpus_file" if config.dataset == DEMO => {
            Some("the demo corpus is generated; set `dataset`")
        }
        "label_range" if !config.params.contains_key(key) => {
            Some("a named corpus has its own range")
        }
        _ => None,
    }
}

fn has_robust_mode(args: &Args) -> bool {
    !args.steering && args.diagnose.is_none()
}

fn has_effect(key: &str, args: &Args, config: &RunConfig) -> bool {
    match key {
        "mode" | "tau_test" | "steering" | "steering_alpha" | "steering_tau" => true,
        "corpus_file" | "corpus_digest" | "llm_revision" => true,
        "data_dir" => {
            known::find(&config.dataset).is_some() && !config.is_overridden("corpus_file")
        }
        "mrbench_dir" => args.mrbench_h.is_none(),
        "rate_streams" => has_robust_mode(args) && args.mrbench_h.is_none(),
        // These give `tau_test` its default.
        "tau" | "gate" => {
            config.params.contains_key(key)
                && has_robust_mode(args)
                && !config.is_overridden("tau_test")
        }
        // IMDer draws noise when it predicts.
        "seed" => args.mrbench_h.is_some() || config.method == "imder",
        _ => config.params.contains_key(key) && !is_training_only(key),
    }
}
