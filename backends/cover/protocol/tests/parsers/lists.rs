//! A pickle's lists give their numbers, however its writer has cut them up.

use cover_protocol::corpus::{Corpus, LabelRange};
use cover_protocol::modality::Modality;
use half::f16;
use proptest::prelude::*;

/// Whether a number is written as an integer, and what the writer does after it.
type Spelling = (bool, Pause);

#[derive(Clone, Copy, Debug)]
enum Pause {
    None,
    NewFrame,
    NewBatch,
}

fn spelling() -> impl Strategy<Value = Spelling> {
    let pause =
        prop_oneof![8 => Just(Pause::None), 1 => Just(Pause::NewFrame), 1 => Just(Pause::NewBatch)];
    (prop::bool::weighted(0.1), pause)
}

fn list(numbers: &[(u8, Spelling)]) -> Vec<u8> {
    let mut bytes = b"](".to_vec();
    for &(number, (whole, pause)) in numbers {
        match whole {
            true => bytes.extend([b'K', number]),
            false => bytes.extend([&b"G"[..], &f64::from(number).to_be_bytes()].concat()),
        }
        bytes.extend(match pause {
            Pause::None => &b""[..],
            Pause::NewFrame => b"\x95\x01\0\0\0\0\0\0\0",
            Pause::NewBatch => b"e(",
        });
    }
    bytes.push(b'e');
    bytes
}

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

fn dict(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let entry = |(key, value): &(&str, &[u8])| [&text(key), *value, b"s"].concat();
    std::iter::once(b'}')
        .chain(entries.iter().flat_map(entry))
        .collect()
}

/// Each split has one sample of one step, with this row as the features of every modality.
fn corpus_of(row: &[u8]) -> Vec<u8> {
    let features = [b"]]", row, b"aa"].concat();
    let split = dict(&[
        ("id", b"]K\x07a"),
        ("regression_labels", b"]K\0a"),
        ("text", &features),
        ("audio", &features),
        ("vision", &features),
    ]);
    let splits = dict(&[("train", &split), ("valid", &split), ("test", &split)]);
    [b"\x80\x04", &splits[..], b"."].concat()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_row_is_read_in_order(row in prop::collection::vec((0..40_u8, spelling()), 1..30)) {
        let folder = tempfile::tempdir().unwrap();
        let (input, out) = (folder.path().join("input"), folder.path().join("out"));
        std::fs::write(&input, corpus_of(&list(&row))).unwrap();
        cover_protocol::prepare::from_pickle(&input, "custom", LabelRange::symmetric(1.0), 1, &out).unwrap();
        let corpus = Corpus::open(&out).unwrap();
        let expected: Vec<_> = row.iter().map(|&(number, _)| f16::from(number)).collect();
        prop_assert_eq!(corpus.test().features(Modality::Text), expected);
    }
}
