//! Parsing a decoder's `config.json`.

use std::fs;

use formats::backbone::DecoderConfig;
use serde_json::{Value, json};

use crate::{assert_mentions, golden};

fn config(name: &str) -> DecoderConfig {
    DecoderConfig::read(&golden("backbones").join(name)).unwrap()
}

#[test]
fn each_model_family_has_its_own_options() {
    let options = |c: DecoderConfig| {
        (
            c.head_dim,
            c.kv_heads,
            c.qk_norm,
            c.qkv_bias,
            c.rms_norm_eps,
        )
    };
    assert_eq!(options(config("qwen3")), (16, 2, true, false, 1e-6));
    assert_eq!(options(config("qwen2")), (8, 2, false, true, 1e-6));
    assert_eq!(options(config("llama")), (12, 1, false, false, 1e-3));
}

#[test]
fn rotary_frequencies_follow_theta_and_llama3_scaling() {
    let close = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-12;
    let plain = config("qwen2").rope_frequencies;
    assert!(
        plain.len() == 4
            && plain
                .iter()
                .zip([1.0, 0.1, 0.01, 0.001])
                .all(|(&a, b)| close(a, b))
    );
    // Short waves are kept, long ones are slowed by the factor, and those between are blended.
    let scaled = config("llama").rope_frequencies;
    let unscaled = |i: f64| 500f64.powf(-i / 6.0);
    assert!(close(scaled[0], 1.0) && close(scaled[5], unscaled(5.0) / 8.0));
    assert!(unscaled(2.0) / 8.0 < scaled[2] && scaled[2] < unscaled(2.0));
}

#[test]
fn what_the_decoder_does_not_compute_is_refused_by_name() {
    let text = fs::read_to_string(golden("backbones/qwen3/config.json")).unwrap();
    for (key, value, expected) in [
        ("model_type", json!("gemma"), "`gemma`"),
        ("rope_scaling", json!({ "type": "yarn" }), "`yarn`"),
        (
            "rope_parameters",
            json!({ "rope_type": "linear" }),
            "`linear`",
        ),
        ("rope_scaling", json!({ "rope_type": "llama3" }), "`factor`"),
        ("hidden_act", json!("gelu"), "`gelu`"),
        ("use_sliding_window", json!(true), "sliding"),
        (
            "layer_types",
            json!(["sliding_attention"]),
            "sliding_attention",
        ),
        ("attention_bias", json!(true), "attention_bias"),
        ("mlp_bias", json!(true), "mlp_bias"),
        ("quantization_config", json!({}), "quantised"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("num_key_value_heads", json!(0), "cannot share"),
    ] {
        let mut config: Value = serde_json::from_str(&text).unwrap();
        config[key] = value;
        assert_mentions(DecoderConfig::parse(&config.to_string()), expected);
    }
}

#[test]
fn rope_scaling_wins_over_rope_parameters_unless_it_is_empty() {
    let frequencies = |scaling: &Value, parameters: &Value| {
        let config = json!({
            "model_type": "llama", "vocab_size": 8, "hidden_size": 16, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 500.0,
            "rope_scaling": scaling, "rope_parameters": parameters,
        });
        DecoderConfig::parse(&config.to_string()).map(|config| config.rope_frequencies)
    };
    let plain = json!({ "rope_type": "default" });
    let scaled = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    let wanted = frequencies(&scaled, &Value::Null).unwrap();
    assert_ne!(frequencies(&Value::Null, &plain).unwrap(), wanted);
    assert_eq!(frequencies(&scaled, &plain).unwrap(), wanted);
    assert_eq!(frequencies(&json!({}), &scaled).unwrap(), wanted);
    assert_mentions(frequencies(&json!({ "type": "yarn" }), &plain), "`yarn`");
}
