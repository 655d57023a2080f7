//! The pickle, `.pt` and recipe parsers, on damaged and on generated input.

mod checks;
mod lists;

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

const PICKLES: &[&str] = &[
    "same/plain_numpy1_protocol3.pkl",
    "same/plain_numpy2_protocol4.pkl",
    "same/dtypes_protocol2.pkl",
    "same/orders_protocol5.pkl",
    "same/lists_protocol5.pkl",
    "same/floats_protocol2.pkl",
    "same/scalars_protocol2.pkl",
    "same/extra_objects_protocol5.pkl",
];
const TENSORS: &[&str] = &["../../../../formats/tests/files/views.pt", "processed.pt"];
const RECIPES: &[&str] = &[
    "recipes/everything.toml",
    "recipes/extending.txt",
    "recipes/including.txt",
];

fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

fn fixture(name: &str) -> Vec<u8> {
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files");
    fs::read(files.join(name)).unwrap()
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).into()
}

/// A position, the number of bytes to remove there, and the bytes to insert.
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

fn mutated(mut bytes: Vec<u8>, edits: Vec<Edit>) -> Vec<u8> {
    for (place, removed, inserted) in edits {
        let start = place.index(bytes.len());
        bytes.splice(start..bytes.len().min(start + removed), inserted);
    }
    bytes
}

/// Mutates a recipe by dropping lines or copying one line's value to another. Unlike byte edits,
/// this usually leaves valid TOML.
fn with_values_moved(recipe: &str, moves: Vec<(Index, Index)>) -> String {
    let mut lines: Vec<_> = recipe.lines().map(String::from).collect();
    for (to, from) in moves {
        let line = match [to, from].map(|line| line.get(&lines).split_once('=')) {
            [Some((key, _)), Some((_, value))] => format!("{key}={value}"),
            _ => String::new(),
        };
        *to.get_mut(&mut lines) = line;
    }
    lines.join("\n")
}

#[test]
fn the_files_are_valid_before_they_are_mutated() {
    assert!(PICKLES.iter().all(|name| checks::pickle(&fixture(name))));
    assert!(TENSORS.iter().all(|name| checks::torch(&fixture(name))));
    assert!(
        RECIPES
            .iter()
            .all(|name| checks::recipe(&text(fixture(name))))
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_mutated_pickle(name in select(PICKLES), edits in edits()) {
        checks::pickle(&mutated(fixture(name), edits));
    }

    #[test]
    fn a_mutated_torch_file(name in select(TENSORS), edits in edits()) {
        checks::torch(&mutated(fixture(name), edits));
    }

    #[test]
    fn a_mutated_recipe(name in select(RECIPES), edits in edits()) {
        checks::recipe(&text(mutated(fixture(name), edits)));
    }

    #[test]
    fn a_recipe_with_values_in_the_wrong_places(name in select(RECIPES), moves in prop::collection::vec(any::<(Index, Index)>(), 1..3)) {
        checks::recipe(&with_values_moved(&text(fixture(name)), moves));
    }

    #[test]
    fn a_truncated_file_is_always_refused(pickle in select(PICKLES), torch in select(TENSORS), end: Index) {
        let [pickle, torch] = [pickle, torch].map(fixture);
        prop_assert!(!checks::pickle(&pickle[..end.index(pickle.len())]));
        prop_assert!(!checks::torch(&torch[..end.index(torch.len())]));
    }
}

#[test]
fn deep_nesting_under_an_unread_key_needs_no_stack() {
    let plain = fixture("same/plain_numpy2_protocol3.pkl");
    let (stop, corpus) = plain.split_last().unwrap();
    // Adds the entry "x": ((((None,),),),) with 200,000 levels.
    let entry = [&b"X\x01\0\0\0xN"[..], &[0x85; 200_000], b"s"].concat();
    assert!(checks::pickle(&[corpus, &entry, &[*stop]].concat()));
}
