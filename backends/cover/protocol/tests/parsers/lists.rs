//! A pickled list must give its numbers however the writer split it into frames and batches.

use cover_protocol::corpus::{Corpus, LabelRange};
use cover_protocol::modality::Modality;
use half::f16;
use proptest::prelude::*;

/// Whether a number is written as an integer, and the boundary that follows it.
type Encoding = (bool, Boundary);

#[derive(Clone, Copy, Debug)]
enum Boundary {
    None,
    NewFrame,
    NewBatch,
}

fn encoding() -> impl Strategy<Value = Encoding> {
    let boundary = prop_oneof![8 => Just(Boundary::None), 1 => Just(Boundary::NewFrame), 1 => Just(Boundary::NewBatch)];
    (prop::bool::weighted(0.1), boundary)
}

fn list(numbers: &[(u8, Encoding)]) -> Vec<u8> {
    let mut bytes = b"](".to_vec();
    for &(number, (as_integer, boundary)) in numbers {
        if as_integer {
            bytes.extend([b'K', number]);
        } else {
            bytes.push(b'G');
            bytes.extend(f64::from(number).to_be_bytes());
        }
        bytes.extend(match boundary {
            Boundary::None => &b""[..],
            Boundary::NewFrame => b"\x95\x01\0\0\0\0\0\0\0",
            Boundary::NewBatch => b"e(",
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
    fn a_row_is_read_in_order(row in prop::collection::vec((0..40_u8, encoding()), 1..30)) {
        let folder = tempfile::tempdir().unwrap();
        let input = folder.path().join("input");
        let out = folder.path().join("out");
        std::fs::write(&input, corpus_of(&list(&row))).unwrap();
        cover_protocol::prepare::from_pickle(&input, "custom", LabelRange::symmetric(1.0), 1, &out).unwrap();
        let corpus = Corpus::open(&out).unwrap();
        let expected: Vec<_> = row.iter().map(|&(number, _)| f16::from(number)).collect();
        prop_assert_eq!(corpus.test().features(Modality::Text), expected);
    }
}
