//! Planning the nine baselines.

use super::*;
use cover_protocol::baselines::BASELINES;
use sweeps::{Params, Value};

/// The one training of a recipe on the demo corpus.
fn training(params: &str) -> Job {
    let plan = Project::new().plan(&format!("dataset = 'demo';{params}"));
    stage(&plan.unwrap(), "train")[0].clone()
}

fn number(params: &Params, key: &str) -> Option<f64> {
    params.get(key).and_then(Value::as_f64)
}

#[test]
fn table2_has_132_runs_and_iemocap_33() {
    for (recipe, runs) in [("table2", 132), ("iemocap", 33)] {
        let recipe = repository(&format!("recipes/{recipe}.toml"));
        let plan = Project::new().plan_file(&recipe, "").unwrap();
        assert_eq!(
            (plan.table.runs.len(), stage(&plan, "train").len()),
            (runs, runs)
        );
        let set = "dataset=demo backbone=demo seed=42 epochs=1";
        assert_eq!(
            Project::new()
                .plan_file(&recipe, set)
                .unwrap()
                .table
                .runs
                .len(),
            11
        );
    }
}

#[test]
fn a_baseline_needs_no_backbone_and_shares_a_gpu() {
    for baseline in BASELINES {
        let plan = Project::new()
            .plan(&format!("dataset = 'demo';method = '{}'", baseline.title))
            .unwrap();
        assert!(
            plan.graph.inputs.is_empty()
                && plan.preview.downloads.is_empty()
                && plan.preview.missing.is_empty()
        );
        let job = stage(&plan, "train")[0];
        assert!(job.resources.gpu_memory.is_some() && job.cost > 0.0);

        let mut wanted = baseline.preset("mosi");
        let common = [("method", baseline.name), ("missing", "dynamic")];
        let hidden = baseline
            .reads_hidden
            .then_some(("hidden_features", "targets"));
        wanted.extend(
            common
                .into_iter()
                .chain(hidden)
                .map(|(key, text)| (key.into(), text.into())),
        );
        wanted.insert("seed".into(), Value::Int(42));
        assert_eq!(job.params, wanted);
    }
    assert_eq!(training("method = 'misa'").resources.gpus, Some(0));
    assert_eq!(training("method = 'momke'").resources.gpus, None);
    let asked = training("method = 'misa';[resources];gpus = 1;gpu_memory = '1GiB'");
    assert_eq!(asked.resources.gpus, Some(1));
    assert_eq!(asked.resources.gpu_memory, Some(1 << 30));

    let reserved = |params: &str| training(params).resources.gpu_memory;
    assert!(reserved("method = 'misa'") < reserved("method = 'momke'"));
    assert!(reserved("method = 'momke'") < reserved("method = 'momke';batch = 64"));
    assert_eq!(reserved("method = 'momke';frames = 500"), None);
}

#[test]
fn every_preset_can_be_written_in_a_recipe() {
    for baseline in BASELINES {
        for dataset in ["mosi", "mosei", "sims", "simsv2", "iemocap"] {
            let preset = baseline.preset(dataset);
            let lines: String = preset
                .iter()
                .map(|(key, value)| format!(";{key} = {value}"))
                .collect();
            let job = training(&format!("method = '{}'{lines}", baseline.name));
            assert!(preset.iter().all(|(key, value)| job.params[key] == *value));
        }
        assert_eq!(baseline.preset("meld"), baseline.preset("iemocap"));
    }
}

#[test]
fn epochs_sets_each_stage_that_has_no_length_of_its_own() {
    let lengths = |params: &str| {
        let job = training(params);
        ["epochs", "stage1_epochs", "stage2_epochs"].map(|key| number(&job.params, key))
    };
    assert_eq!(
        lengths("method = 'lnln';epochs = 3"),
        [Some(3.0), None, None]
    );
    assert_eq!(
        lengths("method = 'mmin';epochs = 3"),
        [None, Some(3.0), Some(3.0)]
    );
    assert_eq!(
        lengths("method = 'mmin';epochs = 3;stage1_epochs = 5"),
        [None, Some(5.0), Some(3.0)]
    );
    assert_eq!(
        training("method = 'mmin';epochs = 40").id,
        training("method = 'mmin'").id
    );
}

#[test]
fn what_a_baseline_cannot_do_is_refused() {
    for (params, expected) in [
        (
            "method = 'tfr_net';frames = 39",
            "`frames` is 39, which is not a multiple",
        ),
        ("method = 'imder';frames = 40", "multiple of 8"),
        ("method = 'mult';frames = 4", "the widest kernel needs 5"),
        ("method = 'mult';heads = 7", "not a multiple of `heads`"),
        (
            "method = 'mult';mode = 'robust';tau_test = 0.3",
            "MulT has no robust mode",
        ),
        (
            "method = 'lnln';mode = 'steering'",
            "LNLN has no steering mode",
        ),
        (
            "method = 'mult';precision = 'bf16'",
            "no run reads `precision`",
        ),
        (
            "method = 'mult';hidden_features = 'never'",
            "no run reads `hidden_features`",
        ),
        (
            "method = 'cover';sampler_steps = 10",
            "it is read by `imder`",
        ),
        (
            "method = 'misa';accumulate = 99",
            "r.toml:4: an update of MISA takes 99 batches, and the 320 training samples make",
        ),
        (
            "method = 'mult';batch = 46",
            "takes 8 batches, and the 320 training samples make 7",
        ),
        ("method = 'mult';text_dropout = 1", "from 0 to under 1"),
    ] {
        Project::new().assert_rejects(&format!("dataset = 'demo';{params}"), expected);
    }
}

#[test]
fn an_epoch_needs_only_the_batches_of_one_update() {
    for params in [
        "method = 'mult';batch = 45",
        "method = 'tfr_net';accumulate = 99",
    ] {
        assert!(training(params).gpu);
    }
}
