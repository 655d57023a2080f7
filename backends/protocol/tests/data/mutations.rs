//! Damaged files are refused or read, but never make a reader panic or hang.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use protocol::corpus::{Corpus, LabelRange};
use protocol::prepare;
use protocol::torch::Archive;
use tempfile::TempDir;

use crate::{fixture, golden};

const PICKLES: &[&str] = &[
    "same/plain_numpy1_protocol3.pkl",
    "same/plain_numpy2_protocol4.pkl",
    "same/dtypes_protocol2.pkl",
    "same/orders_protocol5.pkl",
    "same/lists_protocol5.pkl",
    "same/scalars_protocol2.pkl",
    "same/strangers_protocol5.pkl",
];
/// A processed file's pickle lies in its first bytes; changing a feature would test little.
const STRUCTURE_BYTES: usize = 8000;

/// A place, how many bytes to remove there, and what to put in.
type Edit = (Index, usize, Vec<u8>);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let byte = || prop_oneof![any::<u8>(), 0..6_u8, Just(0xff)];
    let replace = (any::<Index>(), byte()).prop_map(|(place, byte)| (place, 1, vec![byte]));
    let splice = (
        any::<Index>(),
        0..12_usize,
        prop::collection::vec(byte(), 0..12),
    );
    prop::collection::vec(prop_oneof![5 => replace, 1 => splice], 1..4)
}

/// Runs `convert` on `bytes`. It must write a corpus that opens, or nothing.
fn converts_or_refuses(bytes: &[u8], convert: impl Fn(&Path, &Path) -> anyhow::Result<()>) -> bool {
    let folder = TempDir::new().unwrap();
    let (input, out) = (folder.path().join("input"), folder.path().join("out"));
    fs::write(&input, bytes).unwrap();
    let converted = convert(&input, &out).is_ok();
    assert_eq!(Corpus::open(&out).is_ok(), converted);
    assert_eq!(
        fs::read_dir(folder.path()).unwrap().count(),
        1 + usize::from(converted)
    );
    converted
}

fn from_pickle(input: &Path, out: &Path) -> anyhow::Result<()> {
    prepare::from_pickle(input, "custom", LabelRange::symmetric(1.0), 3, out)
}

fn mutated(path: &Path, edits: Vec<Edit>) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    for (place, removed, inserted) in edits {
        let start = place.index(bytes.len().min(STRUCTURE_BYTES));
        bytes.splice(start..bytes.len().min(start + removed), inserted);
    }
    bytes
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_mutated_pickle(name in select(PICKLES), edits in edits()) {
        converts_or_refuses(&mutated(&fixture(name), edits), from_pickle);
    }

    #[test]
    fn a_truncated_pickle_is_always_refused(name in select(PICKLES), end: Index) {
        let bytes = fs::read(fixture(name)).unwrap();
        prop_assert!(!converts_or_refuses(&bytes[..end.index(bytes.len())], from_pickle));
    }

    #[test]
    fn a_mutated_processed_file(edits in edits()) {
        let bytes = mutated(&golden("e2e/data/processed/sims.pt"), edits);
        converts_or_refuses(&bytes, |input, out| prepare::from_processed(input, "sims", LabelRange::symmetric(1.0), 6, out));
    }

    #[test]
    fn a_checkpoint_that_opens_has_whole_tensors(edits in edits()) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(file.path(), mutated(&fixture("views.pt"), edits)).unwrap();
        if let Ok(archive) = Archive::open(file.path()) {
            for name in archive.names() {
                let tensor = archive.tensor(name).unwrap();
                prop_assert_eq!(tensor.values.len(), tensor.shape.iter().product::<usize>());
            }
        }
    }
}

#[test]
fn deep_nesting_under_an_unread_key_needs_no_stack() {
    let plain = fs::read(fixture("same/plain_numpy2_protocol3.pkl")).unwrap();
    let (stop, corpus) = plain.split_last().unwrap();
    // Adds the entry "x": ((((None,),),),) with 200,000 levels.
    let bytes = [
        corpus,
        b"X\x01\0\0\0xN",
        &vec![0x85; 200_000],
        b"s",
        &[*stop],
    ]
    .concat();
    assert!(converts_or_refuses(&bytes, from_pickle));
}
