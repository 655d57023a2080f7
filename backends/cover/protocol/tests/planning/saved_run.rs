//! Reading a run folder's `config.json`.

use cover_protocol::SavedRunConfig;
use cover_protocol::settings::{GateTargets, Method, Precision};

use crate::{Project, assert_mentions, golden};

fn read(run: &str, set: &[&str]) -> anyhow::Result<SavedRunConfig> {
    let set: Vec<_> = set.iter().map(|setting| setting.to_string()).collect();
    SavedRunConfig::read(&golden("e2e/results/runs").join(run), &set, true)
}

#[test]
fn the_authors_configs_are_read() {
    let gate = read("sims/learned_gate_s42", &[]).unwrap();
    assert_eq!(
        (
            gate.training().unwrap().method,
            gate.training().unwrap().lora_r,
            gate.training().unwrap().tau
        ),
        (Method::LearnedGate, 3, None)
    );
    assert_eq!(
        gate.training().unwrap().learned_gate.unwrap().gate_targets,
        GateTargets::Unimodal
    );
    assert_eq!(
        (&*gate.dataset, gate.training().unwrap().precision),
        ("sims", Precision::F32)
    );
    assert!(
        gate.training()
            .unwrap()
            .backbone
            .ends_with("/../backbones/llama")
            && gate.data_dir.ends_with("data/processed")
    );
    let cover = read("sims/cover_s42", &[]).unwrap();
    assert!(
        cover.training().unwrap().tau.is_some()
            && cover.evaluation.tau_test == cover.training().unwrap().tau
    );
    let meld = read("meld/llm_fusion_s42", &[]).unwrap().evaluation;
    assert_eq!((meld.rate_streams, meld.tau_test), (4, None));
}

#[test]
fn set_overrides_in_either_vocabulary() {
    let set = [
        "llm_path=org/model",
        "data_dir=/my data",
        "rate_streams=3",
        "steering_alpha=0.5",
        "tau=null",
    ];
    let config = read("sims/cover_s42", &set).unwrap();
    assert_eq!(
        (
            &*config.training().unwrap().backbone,
            config.data_dir.to_str()
        ),
        ("org/model", Some("/my data"))
    );
    assert_eq!(
        (
            config.evaluation.rate_streams,
            matches!(config.steering, cover_protocol::settings::SteeringChoice::Fixed(steering) if steering.alpha == 0.5),
            config.training().unwrap().tau
        ),
        (3, true, None)
    );
    assert_mentions(
        read("sims/cover_s42", &["lora_rr=1"]),
        "did you mean `lora_r`?",
    );
    assert_mentions(read("sims/cover_s42", &["lora_r=[1, 2]"]), "single value");
}

#[test]
fn unknown_keys_are_tolerated_and_a_null_tau_is_no_gate() {
    let project = Project::new();
    project.write("config.json", r#"{"method": "cover", "dataset": "mine", "tau": null, "missing": "permanent", "new": {"a": 1}}"#);
    let config = SavedRunConfig::read(&project.path(""), &[], false).unwrap();
    assert_eq!(
        (
            &*config.dataset,
            config.training().unwrap().tau,
            config.evaluation.tau_test
        ),
        ("mine", None, None)
    );
    assert_mentions(
        SavedRunConfig::read(&golden("backbones/llama"), &[], false),
        "no `method`",
    );
}
