//! Preparing a corpus from pickles and processed files.

use std::fs;
use std::path::Path;

use cover_protocol::corpus::{Corpus, LabelRange, SplitName, known};
use cover_protocol::modality::Modality;
use cover_protocol::prepare::{self, CorpusSummary};
use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::{TestCorpus, assert_rejected, fixture, golden};

const UNIT: LabelRange = LabelRange::symmetric(1.0);

fn from_pickle(input: &Path) -> anyhow::Result<TestCorpus> {
    TestCorpus::write_with(|out| prepare::from_pickle(input, "custom", UNIT, 3, out))
}

#[test]
fn pickles_are_preprocessed_as_the_authors_do() {
    for (name, frames) in [("sims", 6), ("mosi", 8), ("meld", 50)] {
        let known = known::find(name).unwrap();
        let input = golden("e2e/data/raw").join(known.raw_file);
        let ours = TestCorpus::write_with(|out| {
            prepare::from_pickle(&input, name, known.label_range, frames, out)
        })
        .unwrap()
        .corpus;
        let theirs = TestCorpus::reference(name).corpus;
        assert_eq!(ours.description(), theirs.description());
        assert_eq!(ours.split(SplitName::Pool).is_some(), name == "meld");
        assert_eq!(ours.has_unimodal_labels(), name == "sims");
        let survey = CorpusSummary {
            train_samples: theirs.train().len(),
            has_unimodal_labels: name == "sims",
            has_partial_unimodal_labels: false,
            transposed_text_bert: false,
        };
        assert_eq!(prepare::inspect_pickle(&input).unwrap(), survey);
        for theirs in SplitName::ALL
            .into_iter()
            .filter_map(|split| theirs.split(split))
        {
            let ours = ours.split(theirs.name()).unwrap();
            assert_eq!(
                (ours.ids(), ours.labels(), ours.unimodal_labels()),
                (theirs.ids(), theirs.labels(), theirs.unimodal_labels())
            );
            for modality in Modality::ALL {
                for (a, b) in ours
                    .features(modality)
                    .iter()
                    .zip(theirs.features(modality))
                {
                    let a = a.to_f32();
                    let b = b.to_f32();
                    assert!(
                        (a - b).abs() <= 1e-5 + 1e-3 * b.abs(),
                        "{name} {modality:?}: {a} is not {b}"
                    );
                }
            }
        }
    }
}

#[test]
fn processed_files_are_copied_bit_for_bit() {
    for name in ["sims", "mosi"] {
        let ours = fs::read(&TestCorpus::reference(name).path).unwrap();
        let theirs = fs::read(golden(&format!("e2e/data/processed/{name}.safetensors"))).unwrap();
        let [ours, theirs] = [&ours, &theirs].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
        for (tensor, expected) in theirs
            .iter()
            .filter(|(tensor, _)| !tensor.starts_with("norm."))
        {
            assert!(ours.tensor(tensor).unwrap() == expected, "{name} {tensor}");
        }
    }
}

#[test]
fn a_processed_file_for_other_settings_is_refused() {
    let input = golden("e2e/data/processed/sims.pt");
    let convert = |range, frames| {
        TestCorpus::write_with(|out| prepare::from_processed(&input, "sims", range, frames, out))
    };
    assert_rejected(convert(UNIT, 50), &["6 frames, not 50"]);
    assert_rejected(
        convert(LabelRange::symmetric(3.0), 6),
        &["label range", "[-3, 3]"],
    );
}

#[test]
fn every_spelling_of_a_pickle_gives_the_same_file() {
    let bytes = |input: &Path| fs::read(&from_pickle(input).unwrap().path).unwrap();
    let expected = bytes(&fixture("same/plain_numpy2_protocol4.pkl"));
    let inputs: Vec<_> = fs::read_dir(fixture("same"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert_eq!(inputs.len(), 20);
    for input in inputs {
        assert!(bytes(&input) == expected, "{}", input.display());
    }
}

#[test]
fn a_pickle_with_a_mistake_is_refused_by_its_cause() {
    let cases: [(&str, &[&str]); 13] = [
        ("label_outside", &["`test`", "\"253\" is 2.5", "[-1, 1]"]),
        ("label_nan", &["`test`", "\"253\" is NaN"]),
        ("few_labels", &["`train`", "3 ids but 2 labels"]),
        (
            "few_features",
            &["`train`", "`audio`", "2 samples", "3 ids"],
        ),
        (
            "few_lengths",
            &["`audio_lengths`", "2 lengths for 3 samples"],
        ),
        (
            "other_width",
            &["visual", "3 wide in `train`, but 4 in `valid`"],
        ),
        ("ragged", &["`audio`", "[5, 2] and [4, 2]"]),
        ("repeated_id", &["`valid`", "\"a\" is repeated"]),
        ("one_unimodal", &["no `regression_labels_A`"]),
        ("unknown_call", &["`text`", "builtins.print"]),
        ("expanding", &["`text`", "far more than the file's size"]),
        ("empty_split", &["`valid` has no samples"]),
        ("no_split", &["no `valid`"]),
    ];
    for (name, words) in cases {
        assert_rejected(
            from_pickle(&fixture(&format!("refused/{name}.pkl"))),
            &[words, &[name]].concat(),
        );
    }
}

#[test]
fn a_failed_download_is_named_and_leaves_nothing() {
    let pickle = fs::read(golden("e2e/data/raw/SIMS/unaligned_39.pkl")).unwrap();
    let archive = fs::read(golden("e2e/data/processed/sims.pt")).unwrap();
    let cases: [(&[u8], &str); 5] = [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>Quota exceeded</html>", "HTML page"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
            "Git LFS pointer",
        ),
        (&pickle[..pickle.len() / 2], "incomplete"),
        (&archive[..archive.len() / 2], "incomplete"),
    ];
    for (bytes, cause) in cases {
        let folder = TempDir::new().unwrap();
        let input = folder.path().join("download");
        let out = folder.path().join("out");
        fs::write(&input, bytes).unwrap();
        if !bytes.starts_with(b"PK") {
            assert_rejected(
                prepare::from_pickle(&input, "sims", UNIT, 6, &out),
                &[cause],
            );
        }
        if !bytes.starts_with(&pickle[..2]) {
            assert_rejected(
                prepare::from_processed(&input, "sims", UNIT, 6, &out),
                &[cause],
            );
        }
        assert_rejected(Corpus::open(&input), &["not a whole prepared corpus"]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

#[test]
fn a_name_of_over_a_kilobyte_is_refused() {
    let plain = fs::read(fixture("same/plain_numpy2_protocol3.pkl")).unwrap();
    let dtype = b"X\x02\0\0\0f4";
    let start = plain
        .windows(dtype.len())
        .position(|bytes| bytes == dtype)
        .unwrap();
    let long = [&b"X\x02\x04\0\0f"[..], &[b'0'; 1024], b"4"].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        [&plain[..start], &long, &plain[start + dtype.len()..]].concat(),
    )
    .unwrap();
    assert_rejected(from_pickle(file.path()), &["over 1024 bytes"]);
}
