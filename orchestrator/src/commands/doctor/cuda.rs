//! The checks of CUDA: the build, the driver, the libraries and the self-test for each model of GPU.

use std::collections::BTreeSet;
use std::slice;

use cuda_toolkit::{Component, Error, Version};
use launch::{Card, Mark, Share};

use super::Findings;
use crate::{cuda, machine};

/// Whatever is missing is a note, since a user's own program brings its own CUDA.
pub fn check(findings: &mut Findings) {
    if cfg!(feature = "cuda") {
        findings.ok("build", "with the `cuda` feature");
    } else {
        findings.note(
            "build",
            "without the `cuda` feature, so the paper's methods train on the CPU only\n\
             (hint: build with `--features cuda`; your own programs get GPUs without it)",
        );
    }
    match cuda::driver() {
        Ok(version) => findings.ok("driver", format!("for CUDA {version}")),
        Err(error) => return note(findings, &error),
    }
    let cards = launch::visible_cards().unwrap_or_default();
    let mut capabilities: BTreeSet<_> = cards.iter().map(|card| card.capability).collect();
    if capabilities.is_empty() {
        capabilities.insert(None);
    }
    for capability in capabilities {
        if let Err(error) = check_toolkit(findings, capability) {
            note(findings, &error);
        }
    }
    for card in &cards {
        if let Some(Err(error)) = card.capability.map(cuda::check_bf16) {
            findings.note("bf16", format!("{card}, {}: {error}", card.name));
        }
    }
    let usable = |card: &&Card| cuda::check_gpu(card.capability, false).is_ok();
    let models: BTreeSet<_> = cards.iter().filter(usable).map(|card| &card.name).collect();
    for model in models {
        self_test(
            findings,
            model,
            cards.iter().filter(|card| card.name == *model),
        );
    }
}

/// Tests the first of `cards` that is free. The test's memory could make a running job fail.
fn self_test<'a>(findings: &mut Findings, model: &str, cards: impl Iterator<Item = &'a Card>) {
    for card in cards {
        let reserved =
            machine::ledger().reserve(slice::from_ref(card), Share::Whole, Mark::random());
        let Some(Some(_reservation)) = findings.judge("self-test", reserved) else {
            continue;
        };
        match cuda::self_test::run_on(card) {
            Ok(count) => findings.ok(
                "self-test",
                format!("{card}: {count} comparisons with the CPU agree"),
            ),
            Err(error) => findings.problem("self-test", format!("{card}: {error:#}")),
        }
        return;
    }
    findings.note("self-test", format!("skipped: no {model} is free"));
}

fn check_toolkit(findings: &mut Findings, capability: Option<Version>) -> Result<(), Error> {
    let toolkit = cuda::toolkit(capability)?;
    let target = capability.map_or(String::new(), |gpu| format!(", for {}", gpu.sm()));
    let mut found = |component: Component, what: String| findings.ok(component.name(), what);
    found(Component::Nvrtc, format!("{}{target}", toolkit.nvrtc));
    found(Component::Headers, toolkit.headers.to_string());
    toolkit.check_cublas()?;
    found(Component::Cublas, toolkit.cublas.to_string());
    toolkit.environment()?;
    match toolkit.kernel_cache() {
        Some(folder) => found(
            Component::Cache,
            format!("kernels are kept in {}", folder.display()),
        ),
        None => findings.note(
            Component::Cache.name(),
            "no local disk can be written, so every job compiles its kernels\n\
             (hint: set XDG_CACHE_HOME to a folder on a local disk)",
        ),
    }
    Ok(())
}

/// One note for each problem. The hint mends them all, and follows the last.
fn note(findings: &mut Findings, error: &Error) {
    for (position, (component, message)) in error.problems.iter().enumerate() {
        let mut message = message.clone();
        if position + 1 == error.problems.len() {
            message += &format!("\n(hint: {})", error.hint);
        }
        findings.note(component.name(), message);
    }
}
