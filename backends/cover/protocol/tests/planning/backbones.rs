//! Planning with a backbone in a local folder.

use std::fs;

use serde_json::json;

use crate::{Project, golden, ids};

#[test]
fn a_folder_is_pinned_by_its_content() {
    let project = Project::new();
    for file in [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ] {
        project.copy(
            &format!("backbones/qwen3/{file}"),
            &format!("models/mine/{file}"),
        );
    }
    let mine = "dataset = 'demo';backbone = 'models/mine'";
    let original = project
        .plan(&format!(
            "dataset = 'demo';backbone = {:?}",
            golden("backbones/qwen3")
        ))
        .unwrap();
    assert_eq!(ids(&project.plan(mine).unwrap()), ids(&original));
    assert_eq!(
        ids(&project
            .plan(&format!("{mine};backbone_layers = 3"))
            .unwrap()),
        ids(&original)
    );
    project.assert_rejects(
        &format!("{mine};mode = 'steering'"),
        "r.toml:3: steering needs a backbone of 4 layers or more, not 3",
    );

    project.copy(
        "backbones/qwen2/model.safetensors",
        "models/mine/model.safetensors",
    );
    assert_ne!(ids(&project.plan(mine).unwrap()), ids(&original));
    project.write(
        "models/mine/model.safetensors",
        "version https://git-lfs.github.com/spec/v1",
    );
    project.assert_rejects(mine, "Git LFS pointer");
    assert_eq!(
        project
            .plan("dataset = 'demo';backbone = './gone'")
            .unwrap()
            .preview
            .missing[0]
            .path,
        project.path("gone")
    );
}

#[test]
fn a_hidden_size_that_the_fusion_head_cannot_use_is_refused() {
    let text = fs::read_to_string(golden("backbones/qwen3/config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_str(&text).unwrap();
    config["hidden_size"] = json!(30);
    let project = Project::new();
    project.write("models/mine/config.json", config.to_string());
    project.assert_rejects("dataset = 'demo';backbone = 'models/mine'", "multiple of 4");
}
