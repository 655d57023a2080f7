//! Gives libFuzzer's inputs to the check that `PARSER` names. `fuzz/run` starts it.

#![no_main]

#[path = "../backends/cover/protocol/tests/parsers/checks.rs"]
mod checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match std::env::var("PARSER").as_deref() {
        Ok("pickle") => checks::pickle(bytes),
        Ok("torch") => checks::torch(bytes),
        Ok("recipe") => {
            str::from_utf8(bytes).is_ok_and(|text| is_modest(text) && checks::recipe(text))
        }
        _ => panic!("set PARSER to pickle, torch or recipe"),
    };
});

/// A short recipe may rightly ask for a million runs, which would pass for a hang. The product of
/// its lists' lengths is a rough measure of that.
fn is_modest(text: &str) -> bool {
    let lists = text.split('[').filter_map(|rest| rest.split_once(']'));
    let lengths = lists.map(|(items, _)| items.split(',').count());
    lengths.fold(1, usize::saturating_mul) <= 20_000
}
