//! Gives libFuzzer's inputs to the check that `PARSER` names. `fuzz/run` starts it.

#![no_main]

#[path = "../backends/protocol/tests/parsers/checks.rs"]
mod checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match std::env::var("PARSER").as_deref() {
        Ok("pickle") => checks::pickle(bytes),
        Ok("torch") => checks::torch(bytes),
        Ok("recipe") => str::from_utf8(bytes).is_ok_and(checks::recipe),
        _ => panic!("set PARSER to pickle, torch or recipe"),
    };
});
