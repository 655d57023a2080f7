//! Finding and pinning corpora and annotations.

use std::fs;

use cover_protocol::settings::{AnnotateSettings, CorpusSource, PrepareSettings};
use sweeps::{Plan, from_params};

use crate::{Project, assert_mentions, golden, ids};

const MOSI: &str = "dataset = 'mosi';backbone = 'demo'";
const PICKLE: &str = "e2e/data/raw/MOSI/aligned_50.pkl";

fn annotate(plan: &Plan) -> AnnotateSettings {
    from_params(&plan.graph.jobs[1].params).unwrap()
}

#[test]
fn a_corpus_has_one_id_wherever_its_file_is() {
    let first = Project::new();
    first.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    let planned = first.plan(MOSI).unwrap();
    assert!(planned.preview.missing.is_empty());
    for place in [
        "data/MOSI/Processed/aligned_50.pkl",
        "data/raw/MOSI/Processed/aligned_50.pkl",
        "我的 data/m.pkl",
    ] {
        let mut project = Project::new();
        project.copy(PICKLE, place);
        if !place.starts_with("data") {
            project.files.insert("CMU-MOSI".into(), project.path(place));
        }
        assert_eq!(ids(&project.plan(MOSI).unwrap()), ids(&planned));
        assert_eq!(
            planned.graph.inputs[0]
                .resolve(&project.planner(), &project.context())
                .unwrap(),
            project.path(place)
        );
    }
    first.write("data/raw/MOSI/aligned_50.pkl", "other");
    assert_mentions(
        planned.graph.inputs[0].resolve(&first.planner(), &first.context()),
        "aligned_50.pkl is not what it was",
    );
    let longer = [fs::read(golden(PICKLE)).unwrap(), vec![0]].concat();
    first.write("data/raw/MOSI/aligned_50.pkl", longer);
    assert!(ids(&first.plan(MOSI).unwrap()).is_disjoint(&ids(&planned)));
}

#[test]
fn a_file_named_in_data_is_the_only_one_tried() {
    let mut project = Project::new();
    project.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    project
        .files
        .insert("mosi".into(), project.path("gone.pkl"));
    assert_eq!(
        project.plan(MOSI).unwrap().preview.missing[0].path,
        project.path("gone.pkl")
    );
    project.files.insert("simsv3".into(), project.path("x.pkl"));
    project.assert_rejects(MOSI, "unknown dataset `simsv3` in `[data]`");
}

#[test]
fn a_processed_file_is_used_only_with_the_wanted_frames() {
    let project = Project::new();
    project.copy("e2e/data/processed/mosi.pt", "data/processed/mosi.pt");
    assert!(
        project.plan(MOSI).unwrap().preview.missing[0]
            .source
            .contains("has 8 frames, not 50")
    );
    project.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    for (frames, source) in [(8, CorpusSource::Processed), (50, CorpusSource::Raw)] {
        let plan = project.plan(&format!("{MOSI};frames = {frames}")).unwrap();
        assert_eq!(
            from_params::<PrepareSettings>(&plan.graph.jobs[0].params)
                .unwrap()
                .source,
            source
        );
    }
}

#[test]
fn supplied_annotations_replace_the_experts() {
    let project = Project::new();
    project.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    assert_eq!(
        annotate(&project.plan(MOSI).unwrap()),
        AnnotateSettings::Experts {
            expert_epochs: 40,
            expert_seeds: 3
        }
    );
    for split in ["train", "valid", "test"] {
        let name = format!("data/mrbench_a/mosi_{split}.jsonl");
        project.copy(&format!("e2e/{name}"), &name);
    }
    let plan = project.plan(MOSI).unwrap();
    assert_eq!(
        annotate(&plan),
        AnnotateSettings::Supplied {
            dataset: "mosi".into()
        }
    );
    assert_eq!(
        ids(&project.plan(&format!("{MOSI};expert_epochs = 3")).unwrap()),
        ids(&plan)
    );
    fs::remove_file(project.path("data/mrbench_a/mosi_train.jsonl")).unwrap();
    assert_eq!(
        project.plan(MOSI).unwrap().preview.missing[0].path,
        project.path("data/mrbench_a/mosi_train.jsonl")
    );
}

#[test]
fn a_users_pickle_has_human_labels_if_it_holds_them() {
    let project = Project::new();
    let params = |name: &str, batch: u32| {
        format!("dataset = '{name}';label_range = [-3, 3];backbone = 'demo';batch = {batch}")
    };
    project.copy(PICKLE, "plain.pkl");
    project.copy("e2e/data/raw/SIMS/unaligned_39.pkl", "labelled.pkl");
    assert_eq!(
        annotate(&project.plan(&params("labelled.pkl", 2)).unwrap()),
        AnnotateSettings::Human
    );
    let plain = project.plan(&params("plain.pkl", 2)).unwrap();
    assert!(matches!(annotate(&plain), AnnotateSettings::Experts { .. }));
    assert_eq!(
        ids(&project
            .plan(&params(golden(PICKLE).to_str().unwrap(), 2))
            .unwrap()),
        ids(&plain)
    );
    project.assert_rejects(&params("plain.pkl", 999), "no step would be made");
    let missing = project
        .plan(&params("~/no such corpus.pkl", 2))
        .unwrap()
        .preview
        .missing;
    assert_eq!(
        missing[0].path,
        std::env::home_dir().unwrap().join("no such corpus.pkl")
    );
}

#[test]
fn each_of_mmsas_downloads_is_found_in_its_own_layout() {
    for (dataset, place) in [
        ("CMU-MOSEI", "MOSEI/Processed/aligned_50.pkl"),
        ("CH-SIMS", "SIMS/Processed/unaligned_39.pkl"),
        ("CH-SIMS v2", "CH-SIMS v2(s)/Processed/unaligned.pkl"),
        ("SIMSv2", "SIMSv2/Processed/sims_unaligned.pkl"),
    ] {
        let project = Project::new();
        let place = format!("data/{place}");
        project.copy("e2e/data/raw/SIMS/unaligned_39.pkl", &place);
        let plan = project.plan(&MOSI.replace("mosi", dataset)).unwrap();
        assert!(plan.preview.missing.is_empty());
        assert_eq!(plan.graph.inputs[0].path, project.path(&place));
    }
}

#[test]
fn a_failed_download_is_refused_before_anything_runs() {
    let whole = fs::read(golden(PICKLE)).unwrap();
    let empty = crate::repository("backends/cover/protocol/tests/files/refused/empty_split.pkl");
    let cases: [(&[u8], &str); 4] = [
        (
            &whole[..whole.len() / 2],
            "its download or copy is incomplete",
        ),
        (b"<!DOCTYPE html>", "it is an HTML page"),
        (
            b"version https://git-lfs.github.com/spec/v1",
            "git lfs pull",
        ),
        (
            &fs::read(empty).unwrap(),
            "the split `valid` has no samples",
        ),
    ];
    for (bytes, cause) in cases {
        let project = Project::new();
        project.write("data/raw/MOSI/aligned_50.pkl", bytes);
        project.assert_rejects(MOSI, cause);
    }
}

#[test]
fn a_batch_is_checked_against_the_file_and_not_the_published_size() {
    let project = Project::new();
    project.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    project.copy("e2e/data/processed/mosi.pt", "data/processed/mosi.pt");
    for frames in [8, 50] {
        project.assert_rejects(
            &format!("{MOSI};frames = {frames};batch = 71"),
            "has 70 samples",
        );
    }
}

#[test]
fn unimodal_labels_and_annotations_that_would_not_be_read_are_named() {
    let project = Project::new();
    let partial = crate::repository("backends/cover/protocol/tests/files/refused/one_unimodal.pkl");
    let params = format!("dataset = {partial:?};label_range = [-1, 1];batch = 2");
    let notes = project.plan(&params).unwrap().table.notes;
    assert!(notes[0].contains("only some of its splits"), "{notes:?}");

    project.write("data/mrbench_a/mosi_test.jsonl.gz", "");
    project.assert_rejects("dataset = 'mosi'", "mosi_test.jsonl.gz is compressed");
}
