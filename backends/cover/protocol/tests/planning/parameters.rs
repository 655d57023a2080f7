//! Defaults, validation, and how parameters determine jobs and their ids.

use cover_protocol::settings::{
    AnnotateSettings, EvalSettings, Method, Mode, Precision, PrepareSettings, Steering,
    TrainSettings, UnimodalLabels,
};
use sweeps::{Plan, Value, from_params};

use crate::{Project, assert_mentions, golden, ids, repository, stage};

fn counts(plan: &Plan) -> [usize; 4] {
    ["prepare", "annotate", "train", "predict"].map(|name| stage(plan, name).len())
}

fn training(plan: &Plan) -> TrainSettings {
    from_params(&stage(plan, "train")[0].params).unwrap()
}

#[test]
fn presets_are_the_authors() {
    let text = std::fs::read_to_string(golden("functions/recipes.json")).unwrap();
    let cases: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    assert_eq!(cases.len(), 3 * 7 * 2);
    for case in cases {
        let params = format!(
            "method = {};dataset = {};preset = {}",
            case["method"], case["dataset"], case["recipe"]
        );
        let plan = Project::new().plan(&params).unwrap();
        let training = serde_json::to_value(training(&plan)).unwrap();
        let of_run = |key: &str| plan.table.runs[0].params.get(key).cloned();
        for (key, expected) in case["expected"].as_object().unwrap() {
            let found = match key.as_ref() {
                "llm_path" => of_run("backbone"),
                "num_workers" => of_run("rate_streams"),
                "recipe" => of_run("preset"),
                "dataset" => of_run(key),
                _ => training[key].clone().try_into().ok(),
            };
            assert_eq!(
                found.as_ref().map(Value::normalized),
                Value::try_from(expected.clone())
                    .ok()
                    .as_ref()
                    .map(Value::normalized),
                "{key} of {params}"
            );
        }
    }
}

#[test]
fn table1_is_80_runs_from_50_trainings() {
    let project = Project::new();
    let plan = project.table1("");
    assert_eq!((plan.table.runs.len(), counts(&plan)), (80, [2, 2, 50, 10]));
    let missing: Vec<_> = plan
        .preview
        .missing
        .iter()
        .map(|file| file.path.clone())
        .collect();
    assert_eq!(
        missing,
        [
            "data/raw/MOSI/aligned_50.pkl",
            "data/raw/SIMSv2/sims_unaligned.pkl"
        ]
        .map(|name| project.path(name))
    );
    assert!(plan.preview.missing[0].source.contains("MMSA"));
    assert_eq!(plan.preview.downloads, ["Qwen/Qwen3-0.6B"]);
    assert_eq!(std::fs::read_dir(project.path("")).unwrap().count(), 0);
}

#[test]
fn every_job_and_run_of_table1_has_typed_settings() {
    let plan = Project::new().table1("seed=42 dataset=simsv2");
    assert_eq!(
        from_params::<PrepareSettings>(&plan.graph.jobs[0].params)
            .unwrap()
            .label_range,
        [-1.0, 1.0]
    );
    assert_eq!(
        from_params::<AnnotateSettings>(&plan.graph.jobs[1].params).unwrap(),
        AnnotateSettings::Human
    );
    let predict = stage(&plan, "predict")[0];
    assert_eq!(
        from_params::<Steering>(&predict.params).unwrap(),
        Steering {
            alpha: 0.1,
            tau_d: 0.15,
            text_only: false
        }
    );
    assert_eq!(
        from_params::<TrainSettings>(&predict.params).unwrap(),
        training(&plan)
    );

    let trainings = stage(&plan, "train")
        .into_iter()
        .map(|job| from_params::<TrainSettings>(&job.params).unwrap());
    let found: Vec<_> = trainings
        .map(|t| {
            (
                t.method,
                t.tau,
                t.conflict_weight,
                t.learned_gate.is_some(),
                t.unimodal_labels,
            )
        })
        .collect();
    let human = Some(UnimodalLabels::Human);
    let expected = [
        (Method::LlmFusion, None, 1.0, false, None),
        (Method::LearnedGate, None, 1.0, true, human),
        (Method::LlmFusion, None, 5.0, false, None),
        (Method::Cover, None, 1.0, false, human),
        (Method::Cover, Some(0.3), 1.0, false, human),
    ];
    assert_eq!(found, expected);

    let evaluations = plan
        .table
        .runs
        .iter()
        .map(|run| from_params::<EvalSettings>(&run.evaluation).unwrap());
    let special: Vec<_> = evaluations
        .map(|e| (e.mode, e.tau_test))
        .filter(|e| *e != (Mode::Accuracy, None))
        .collect();
    assert_eq!(
        special,
        [
            (Mode::Steering, None),
            (Mode::Robust, Some(0.3)),
            (Mode::Robust, Some(0.3))
        ]
    );
}

#[test]
fn a_training_waits_for_annotations_only_if_it_reads_them() {
    let waiting = |set| {
        let plan = Project::new().table1(set);
        Vec::from_iter(
            stage(&plan, "train")
                .iter()
                .map(|job| job.needs.contains_key("annotate")),
        )
    };
    assert_eq!(
        waiting("seed=42 dataset=mosi"),
        [false, false, true, true, true]
    );
    assert_eq!(
        waiting("seed=42 dataset=simsv2"),
        [false, false, true, false, false]
    );
}

#[test]
fn a_change_gives_new_ids_only_to_the_jobs_that_read_it() {
    let project = Project::new();
    let before = ids(&project.table1(""));
    for (set, new_jobs) in [
        ("seed+=[47]", 12),
        ("tau=[0.3,0.4]", 10),
        ("tau_test=0.2 rate_streams=4 eval_batch=8", 0),
        ("steering_alpha=0.3", 10),
        ("expert_epochs=3", 1 + 15),
        ("epochs=3", 60),
        ("frames=10", 64),
    ] {
        assert_eq!(
            ids(&project.table1(set)).difference(&before).count(),
            new_jobs,
            "{set}"
        );
    }
}

#[test]
fn the_demo_needs_no_file_and_says_what_it_is() {
    let project = Project {
        dry_run: false,
        ..Project::new()
    };
    let plan = project
        .plan_file(&repository("recipes/demo.toml"), "")
        .unwrap();
    assert_eq!((plan.table.runs.len(), counts(&plan)), (40, [1, 1, 25, 5]));
    assert!(plan.graph.inputs.is_empty() && plan.table.notes[0].contains("synthetic"));
    assert_eq!(training(&plan).precision, Precision::F32);
}

#[test]
fn a_short_run_on_the_cpu_plans() {
    let project = Project {
        cpu: true,
        ..Project::new()
    };
    let plan = project.table1(
        "dataset=mosi backbone=HuggingFaceTB/SmolLM2-135M-Instruct backbone_layers=4 frames=10 \
         epochs=3 seed=42 expert_epochs=3 expert_seeds=1",
    );
    assert_eq!((plan.table.runs.len(), counts(&plan)), (8, [1, 1, 5, 1]));
    assert_eq!(
        from_params::<AnnotateSettings>(&plan.graph.jobs[1].params).unwrap(),
        AnnotateSettings::Experts {
            expert_epochs: 3,
            expert_seeds: 1
        }
    );
    assert_eq!(
        (training(&plan).precision, training(&plan).backbone_layers),
        (Precision::F32, Some(4))
    );
    assert_eq!(
        training(&Project::new().table1("")).precision,
        Precision::Bf16
    );
    project.assert_rejects(
        "dataset = 'mosi';precision = 'bf16'",
        "r.toml:3: the CPU runs f32 only, and `precision` is bf16\n(hint: leave `precision` out, add `--set precision=f32`",
    );
}

#[test]
fn other_spellings_give_the_same_jobs() {
    let project = Project::new();
    let clean = "dataset = 'mosi';method = 'llm_fusion';lr = 0.0001;batch = 1000;epochs = 30";
    for respelled in [
        "dataset = 'MOSI';method = 'LLM-Fusion';lr = '1e-4';batch = 1e3;epochs = 30.0",
        "batch = '1000';lr = 1e-4;method = 'llm_fusion';dataset = 'CMU-MOSI';share_views = 'True';backbone = 'Qwen/Qwen3-0.6B@main'",
    ] {
        assert_eq!(
            ids(&project.plan(respelled).unwrap()),
            ids(&project.plan(clean).unwrap())
        );
    }
}

#[test]
fn a_recipe_as_an_editor_on_windows_saves_it_gives_the_same_jobs() {
    let project = Project::new();
    let pickle = "e2e/data/raw/SIMS/unaligned_39.pkl";
    project.copy(pickle, "plain.pkl");
    project.copy(pickle, "mes données/语料 1.pkl");
    let clean =
        "dataset = 'plain.pkl';label_range = [-1, 1];method = 'tfr_net';[matrix];seed = [7]";
    let saved = "\u{feff}# Été\n[params]\ndataset = '语料 1.pkl'\nlabel_range = ['-1', 1.0]\n\
                 [matrix]\nseed = 7.0\n[[variant]]\nlabel = '模型 é'\nmethod = 'TFR-Net'\n";
    project.write("mes données/表 1.toml", saved.replace('\n', "\r\n"));
    let plan = project
        .plan_file(&project.path("mes données/表 1.toml"), "")
        .unwrap();
    assert_eq!(ids(&plan), ids(&project.plan(clean).unwrap()));
    assert_eq!(
        (&*plan.name, &*plan.table.runs[0].label),
        ("表 1", "模型 é")
    );
}

#[test]
fn bad_parameters_are_refused() {
    let project = Project::new();
    for (params, expected) in [
        (
            "lamda_uni = 1",
            "r.toml:3: unknown parameter `lamda_uni`\n(hint: did you mean `lambda_uni`?)",
        ),
        ("num_workers = 1", "did you mean `rate_streams`?"),
        ("method = 'covr'", "did you mean `cover`?"),
        (
            "missing = 'permanent';conflict_weight = 5",
            "permanent missingness hides",
        ),
        (
            "missing = 'permanent';mode = 'steering';steering = 'calibrated'",
            "complete validation samples",
        ),
        ("steering = 'calibrated'", "no run reads `steering`"),
        ("diagnose = 'TAX'", "`diagnose` cannot be `TAX`"),
        (
            "method = 'learned_gate';diagnose = 'TAV'",
            "no run reads `diagnose`",
        ),
        ("mrbench_h = 'r.toml'", "on line 1"),
        ("epochs = 2.5", "`epochs` must be a whole number"),
        ("epochs = true", "`epochs` must be a whole number"),
        ("lr = 0", "`lr` must be a number above 0"),
        ("lr = 'inf'", "`lr` must be a number above 0"),
        ("lr = '0,001'", "a decimal 0.5"),
        ("lr = [1, 2]", "belongs in a `matrix`"),
        ("dropout = 1", "from 0 to under 1"),
        (
            "method = 'llm_fusion';tau = 0.3",
            "r.toml:4: no run reads `tau`",
        ),
        (
            "tau_test = 0.3",
            "it is read by runs with `mode = \"robust\"`",
        ),
        ("label_range = [-1, 1]", "no run reads `label_range`"),
        ("label_range = [1, 5]", "with 0 in the middle"),
        (
            "gate = false;mode = 'robust'",
            "r.toml:4: robust mode needs a threshold",
        ),
        (
            "method = 'learned_gate';mode = 'steering'",
            "cannot be steered",
        ),
        (
            "mode = 'steering';backbone_layers = 3",
            "r.toml:4: steering needs a backbone of 4 layers",
        ),
        (
            "backbone = 'demo';backbone_layers = 99",
            "r.toml:4: `backbone_layers` is 99",
        ),
        (
            "batch = 1285",
            "r.toml:3: `batch` is 1285, but the training split has 1284",
        ),
        (
            "[[select]];search = { lr = [1, 2] };metric = 'val.corr'",
            "r.toml:5: unknown metric `val.corr`\n(hint: select on `valid.Corr`)",
        ),
        (
            "[[select]];search = { lr = [1, 2] };metric = 'Avg.Corr'",
            "measured on the test split",
        ),
        (
            "[report];metrics = ['Avg.corr']",
            "did you mean `Avg.Corr`?",
        ),
    ] {
        project.assert_rejects(&format!("dataset = 'mosi';{params}"), expected);
    }
    project.assert_rejects("", "no `dataset` is given");
    project.assert_rejects("dataset = 'mosii'", "did you mean `mosi`?");
    project.assert_rejects("dataset = 'mine.pkl'", "needs a `label_range`");
    assert_mentions(
        project.plan_file(&repository("recipes/table1.toml"), "gate=false"),
        "identical",
    );
}

/// A changed id makes every store run the job again. Update an id only when raising a version.
#[test]
fn job_ids_are_stable() {
    for (params, name, expected) in [
        (
            "method='cover';backbone='demo'",
            "prepare",
            "4b83bc5a482fc78f",
        ),
        (
            "method='cover';backbone='demo'",
            "annotate",
            "45cb4fb9f0bd59ad",
        ),
        (
            "method='cover';backbone='demo'",
            "train",
            "57ac514ebaeaca40",
        ),
        (
            "method='llm_fusion';backbone='demo';backbone_layers=2",
            "train",
            "374dd94f5edac82a",
        ),
        (
            "method='learned_gate';backbone='demo'",
            "train",
            "f7077a477cd41647",
        ),
        ("method='mult'", "train", "ce3a58643782f8f8"),
        ("method='mmin';epochs=3", "train", "1237ce799c9ba228"),
        (
            "method='lnln';missing='permanent';mask_seed=3",
            "hide",
            "6a4f465576928995",
        ),
        (
            "method='lnln';missing='permanent';mask_seed=3",
            "train",
            "041d38c96c7b08e0",
        ),
    ] {
        let plan = Project::new()
            .plan(&format!("dataset='demo';{params}"))
            .unwrap();
        let id = stage(&plan, name)[0].id.to_string();
        assert!(
            id.starts_with(expected),
            "the `{name}` job of {params} is {id}"
        );
    }
}
