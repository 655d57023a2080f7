use std::fs;

use formats::backbone::DecoderConfig;
use serde_json::json;

use crate::{User, assert_mentions, golden, ids};

fn config(name: &str) -> DecoderConfig {
    DecoderConfig::read(&golden("backbones").join(name)).unwrap()
}

#[test]
fn each_family_has_its_particulars() {
    let particulars = |c: DecoderConfig| {
        (
            c.head_dim,
            c.kv_heads,
            c.qk_norm,
            c.qkv_bias,
            c.rms_norm_eps,
        )
    };
    assert_eq!(particulars(config("qwen3")), (16, 2, true, false, 1e-6));
    assert_eq!(particulars(config("qwen2")), (8, 2, false, true, 1e-6));
    assert_eq!(particulars(config("llama")), (12, 1, false, false, 1e-3));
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
        let mut config: serde_json::Value = serde_json::from_str(&text).unwrap();
        config[key] = value;
        assert_mentions(DecoderConfig::parse(&config.to_string()), expected);
    }
}

#[test]
fn a_folder_is_pinned_by_its_content() {
    let user = User::new();
    for file in [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ] {
        user.copy(
            &format!("backbones/qwen3/{file}"),
            &format!("models/mine/{file}"),
        );
    }
    let mine = "dataset = 'demo';backbone = 'models/mine'";
    let original = user
        .plan(&format!(
            "dataset = 'demo';backbone = {:?}",
            golden("backbones/qwen3")
        ))
        .unwrap();
    assert_eq!(ids(&user.plan(mine).unwrap()), ids(&original));
    assert_eq!(
        ids(&user.plan(&format!("{mine};backbone_layers = 3")).unwrap()),
        ids(&original)
    );
    user.refuses(
        &format!("{mine};mode = 'steering'"),
        "r.toml:3: steering needs a backbone of 4 layers or more, not 3",
    );

    user.copy(
        "backbones/qwen2/model.safetensors",
        "models/mine/model.safetensors",
    );
    assert_ne!(ids(&user.plan(mine).unwrap()), ids(&original));
    user.write(
        "models/mine/model.safetensors",
        "version https://git-lfs.github.com/spec/v1",
    );
    user.refuses(mine, "Git LFS pointer");
    assert_eq!(
        user.plan("dataset = 'demo';backbone = './gone'")
            .unwrap()
            .preview
            .missing[0]
            .path,
        user.path("gone")
    );
}

#[test]
fn a_hidden_size_that_the_fusion_head_cannot_use_is_refused() {
    let text = fs::read_to_string(golden("backbones/qwen3/config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_str(&text).unwrap();
    config["hidden_size"] = json!(30);
    let user = User::new();
    user.write("models/mine/config.json", config.to_string());
    user.refuses("dataset = 'demo';backbone = 'models/mine'", "multiple of 4");
}
