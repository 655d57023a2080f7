//! Checks that each `--set` of `orch eval` has an effect.

use cover_protocol::SavedRunConfig;
use cover_protocol::corpus::known;
use cover_protocol::settings::{DEMO, Mode, SteeringChoice};
use diagnostic::UsageError;

use super::Args;
use crate::output::say;

/// Keys that only training reads. [`is_training_only`] matches further ones by their names.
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

/// Whether a key cannot change what a trained model predicts.
fn is_training_only(key: &str) -> bool {
    let prefixes = ["expert_", "lambda_", "stage1_", "stage2_"];
    TRAINING_ONLY.contains(&key)
        || prefixes.iter().any(|prefix| key.starts_with(prefix))
        || key.ends_with("_epochs")
        || key.contains("dropout")
}

/// Fails on an override that asks for other figures than this evaluation prints. Warns of overrides
/// that cannot change any figure, and of unknown keys in `config.json`.
pub fn check(args: &Args, config: &SavedRunConfig) -> Result<(), UsageError> {
    for key in &config.overridden {
        if let Some(hint) = conflict_hint(key, args, config) {
            let message = format!("`{key}` is set, but this evaluation would not use it");
            return Err(UsageError::new(message).hint(hint));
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

/// A hint, if overriding `key` asks for something that the flags of this evaluation rule out.
fn conflict_hint(key: &str, args: &Args, config: &SavedRunConfig) -> Option<&'static str> {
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
        "steering_alpha" | "steering_tau" if config.steering == SteeringChoice::Calibrated => {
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

/// Whether the flags select an evaluation in which robust mode is possible.
fn has_robust_mode(args: &Args) -> bool {
    !args.steering && args.diagnose.is_none()
}

/// Whether overriding `key` can change what this evaluation prints.
fn has_effect(key: &str, args: &Args, config: &SavedRunConfig) -> bool {
    match key {
        "mode" | "tau_test" | "steering" | "steering_alpha" | "steering_tau" => true,
        "corpus_file" | "corpus_digest" | "llm_revision" => true,
        "data_dir" => {
            known::find(&config.dataset).is_some() && !config.is_overridden("corpus_file")
        }
        "mrbench_dir" => args.mrbench_h.is_none(),
        "rate_streams" => has_robust_mode(args) && args.mrbench_h.is_none(),
        // These two keys determine the default of `tau_test`.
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
