use std::fs;

use cover_protocol::settings::{AnnotateSettings, CorpusSource, PrepareSettings};
use sweeps::{Plan, from_params};

use crate::{User, assert_mentions, golden, ids};

const MOSI: &str = "dataset = 'mosi';backbone = 'demo'";
const PICKLE: &str = "e2e/data/raw/MOSI/aligned_50.pkl";

fn annotate(plan: &Plan) -> AnnotateSettings {
    from_params(&plan.graph.jobs[1].params).unwrap()
}

#[test]
fn a_corpus_has_one_id_wherever_it_lies() {
    let first = User::new();
    first.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    let planned = first.plan(MOSI).unwrap();
    assert!(planned.preview.missing.is_empty());
    for place in [
        "data/MOSI/Processed/aligned_50.pkl",
        "data/raw/MOSI/Processed/aligned_50.pkl",
        "我的 data/m.pkl",
    ] {
        let mut user = User::new();
        user.copy(PICKLE, place);
        if !place.starts_with("data") {
            user.files.insert("CMU-MOSI".into(), user.path(place));
        }
        assert_eq!(ids(&user.plan(MOSI).unwrap()), ids(&planned));
        assert_eq!(
            planned.graph.inputs[0]
                .resolve(&user.paper(), &user.host())
                .unwrap(),
            user.path(place)
        );
    }
    first.write("data/raw/MOSI/aligned_50.pkl", "other");
    assert_mentions(
        planned.graph.inputs[0].resolve(&first.paper(), &first.host()),
        "aligned_50.pkl is not what it was",
    );
    let longer = [fs::read(golden(PICKLE)).unwrap(), vec![0]].concat();
    first.write("data/raw/MOSI/aligned_50.pkl", longer);
    assert!(ids(&first.plan(MOSI).unwrap()).is_disjoint(&ids(&planned)));
}

#[test]
fn a_file_named_in_data_is_the_only_one_tried() {
    let mut user = User::new();
    user.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    user.files.insert("mosi".into(), user.path("gone.pkl"));
    assert_eq!(
        user.plan(MOSI).unwrap().preview.missing[0].path,
        user.path("gone.pkl")
    );
    user.files.insert("simsv3".into(), user.path("x.pkl"));
    user.refuses(MOSI, "unknown dataset `simsv3` in `[data]`");
}

#[test]
fn a_processed_file_is_used_only_with_the_wanted_frames() {
    let user = User::new();
    user.copy("e2e/data/processed/mosi.pt", "data/processed/mosi.pt");
    assert!(
        user.plan(MOSI).unwrap().preview.missing[0]
            .source
            .contains("has 8 frames, not 50")
    );
    user.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    for (frames, source) in [(8, CorpusSource::Processed), (50, CorpusSource::Raw)] {
        let plan = user.plan(&format!("{MOSI};frames = {frames}")).unwrap();
        assert_eq!(
            from_params::<PrepareSettings>(&plan.graph.jobs[0].params)
                .unwrap()
                .source,
            source
        );
    }
}

#[test]
fn supplied_annotations_take_the_experts_place() {
    let user = User::new();
    user.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    assert_eq!(
        annotate(&user.plan(MOSI).unwrap()),
        AnnotateSettings::Experts {
            expert_epochs: 40,
            expert_seeds: 3
        }
    );
    for split in ["train", "valid", "test"] {
        let name = format!("data/mrbench_a/mosi_{split}.jsonl");
        user.copy(&format!("e2e/{name}"), &name);
    }
    let plan = user.plan(MOSI).unwrap();
    assert_eq!(
        annotate(&plan),
        AnnotateSettings::Supplied {
            dataset: "mosi".into()
        }
    );
    assert_eq!(
        ids(&user.plan(&format!("{MOSI};expert_epochs = 3")).unwrap()),
        ids(&plan)
    );
    fs::remove_file(user.path("data/mrbench_a/mosi_train.jsonl")).unwrap();
    assert_eq!(
        user.plan(MOSI).unwrap().preview.missing[0].path,
        user.path("data/mrbench_a/mosi_train.jsonl")
    );
}

#[test]
fn a_users_pickle_has_human_labels_if_it_holds_them() {
    let user = User::new();
    let params = |name: &str, batch: u32| {
        format!("dataset = '{name}';label_range = [-3, 3];backbone = 'demo';batch = {batch}")
    };
    user.copy(PICKLE, "plain.pkl");
    user.copy("e2e/data/raw/SIMS/unaligned_39.pkl", "labelled.pkl");
    assert_eq!(
        annotate(&user.plan(&params("labelled.pkl", 2)).unwrap()),
        AnnotateSettings::Human
    );
    let plain = user.plan(&params("plain.pkl", 2)).unwrap();
    assert!(matches!(annotate(&plain), AnnotateSettings::Experts { .. }));
    assert_eq!(
        ids(&user
            .plan(&params(golden(PICKLE).to_str().unwrap(), 2))
            .unwrap()),
        ids(&plain)
    );
    user.refuses(&params("plain.pkl", 999), "no step would be made");
    let missing = user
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
fn each_of_mmsas_downloads_is_found_as_it_comes() {
    for (dataset, place) in [
        ("CMU-MOSEI", "MOSEI/Processed/aligned_50.pkl"),
        ("CH-SIMS", "SIMS/Processed/unaligned_39.pkl"),
        ("CH-SIMS v2", "CH-SIMS v2(s)/Processed/unaligned.pkl"),
        ("SIMSv2", "SIMSv2/Processed/sims_unaligned.pkl"),
    ] {
        let user = User::new();
        let place = format!("data/{place}");
        user.copy("e2e/data/raw/SIMS/unaligned_39.pkl", &place);
        let plan = user.plan(&MOSI.replace("mosi", dataset)).unwrap();
        assert!(plan.preview.missing.is_empty());
        assert_eq!(plan.graph.inputs[0].path, user.path(&place));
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
        let user = User::new();
        user.write("data/raw/MOSI/aligned_50.pkl", bytes);
        user.refuses(MOSI, cause);
    }
}

#[test]
fn a_batch_is_held_against_the_file_and_not_the_published_size() {
    let user = User::new();
    user.copy(PICKLE, "data/raw/MOSI/aligned_50.pkl");
    user.copy("e2e/data/processed/mosi.pt", "data/processed/mosi.pt");
    for frames in [8, 50] {
        user.refuses(
            &format!("{MOSI};frames = {frames};batch = 71"),
            "has 70 samples",
        );
    }
}

#[test]
fn unimodal_labels_and_annotations_that_would_not_be_read_are_named() {
    let user = User::new();
    let partial = crate::repository("backends/cover/protocol/tests/files/refused/one_unimodal.pkl");
    let params = format!("dataset = {partial:?};label_range = [-1, 1];batch = 2");
    let notes = user.plan(&params).unwrap().table.notes;
    assert!(notes[0].contains("only some of its splits"), "{notes:?}");

    user.write("data/mrbench_a/mosi_test.jsonl.gz", "");
    user.refuses("dataset = 'mosi'", "mosi_test.jsonl.gz is compressed");
}
