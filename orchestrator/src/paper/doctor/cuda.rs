//! Checks CUDA: the build, the driver, the libraries, and a self-test on each model of GPU.

use std::collections::BTreeSet;
use std::slice;

use cover_models::cuda;
use cuda_toolkit::{Component, Error, Version};
use diagnostic::Diagnostic;
use engine::machine;
use launch::{Gpu, MemoryRequest, ProcessTag};

use crate::commands::doctor::Findings;
use crate::paper::self_test;

/// Checks what the paper's methods need to train on a GPU. A missing part is only a note, because
/// users' own programs bring their own CUDA.
pub fn check_gpu_libraries(findings: &mut Findings) {
    if cuda::ENABLED {
        findings.ok("build", "with the `cuda` feature");
    } else {
        let message = "without the `cuda` feature, so the paper's methods train on the CPU only";
        let hint = "build with `--features cuda`; your own programs get GPUs without it";
        findings.note("build", Diagnostic::new(message).hint(hint));
    }
    match cuda_toolkit::probe_driver() {
        Ok(version) => findings.ok("driver", format!("for CUDA {version}")),
        Err(error) => return note_problems(findings, &error),
    }
    let gpus = launch::visible_gpus().unwrap_or_default();
    let mut capabilities: BTreeSet<_> = gpus.iter().map(|gpu| gpu.capability).collect();
    if capabilities.is_empty() {
        capabilities.insert(None);
    }
    for capability in capabilities {
        if let Err(error) = check_toolkit(findings, capability) {
            note_problems(findings, &error);
        }
    }
    for gpu in &gpus {
        if let Some(Err(error)) = gpu.capability.map(cuda::check_bf16) {
            findings.note("bf16", format!("{gpu}, {}: {error}", gpu.name));
        }
    }
    let usable = gpus
        .iter()
        .filter(|gpu| cuda::check_gpu(gpu.capability, false).is_ok());
    let models: BTreeSet<_> = usable.map(|gpu| &gpu.name).collect();
    for model in models {
        test_gpu_model(findings, model, &gpus);
    }
}

/// Runs the self-test on the first free GPU of this model. On a busy GPU, the test's memory could
/// make a running job fail.
fn test_gpu_model(findings: &mut Findings, model: &str, gpus: &[Gpu]) {
    for gpu in gpus.iter().filter(|gpu| gpu.name == model) {
        let reserved = machine::gpu_reservations().reserve(
            slice::from_ref(gpu),
            MemoryRequest::Whole,
            ProcessTag::random(),
        );
        let Some(Some(_reservation)) = findings.value_or_problem("self-test", reserved) else {
            continue;
        };
        match self_test::run_on(gpu) {
            Ok(count) => findings.ok(
                "self-test",
                format!("{gpu}: {count} comparisons with the CPU agree"),
            ),
            Err(error) => findings.problem("self-test", format!("{gpu}: {error:#}")),
        }
        return;
    }
    findings.note("self-test", format!("skipped: no {model} is free"));
}

/// Reports the libraries and the kernel cache that a GPU of this compute capability would use.
fn check_toolkit(findings: &mut Findings, capability: Option<Version>) -> Result<(), Error> {
    let toolkit = cuda::toolkit(capability)?;
    let target = capability.map_or(String::new(), |capability| {
        format!(", for {}", capability.sm())
    });
    findings.ok(
        Component::Nvrtc.name(),
        format!("{}{target}", toolkit.nvrtc),
    );
    findings.ok(Component::Headers.name(), &toolkit.headers);
    toolkit.check_cublas()?;
    findings.ok(Component::Cublas.name(), &toolkit.cublas);
    toolkit.environment()?;
    let cache = Component::Cache.name();
    if let Some(folder) = toolkit.kernel_cache() {
        findings.ok(cache, format!("kernels are kept in {}", folder.display()));
    } else {
        let message = "no local disk can be written, so every job compiles its kernels";
        let hint = "set XDG_CACHE_HOME to a folder on a local disk";
        findings.note(cache, Diagnostic::new(message).hint(hint));
    }
    Ok(())
}

/// Adds a note for each of the error's problems. The hint covers them all, and follows the last.
fn note_problems(findings: &mut Findings, error: &Error) {
    for (index, (component, message)) in error.problems.iter().enumerate() {
        let mut note = Diagnostic::new(message);
        if index + 1 == error.problems.len() {
            note = note.hint(&error.hint);
        }
        findings.note(component.name(), note);
    }
}
