//! Tests of `nn` and the fusion model against the authors' reference vectors, on each backend.
//!
//! The CUDA tests are ignored unless asked for. `.ci/run` runs them on the emulated GPU, and
//! `benches/gpu-check` on a real one.

mod agreement;
#[cfg(feature = "cuda")]
mod bf16;
mod expert;
#[cfg(feature = "cuda")]
mod expressions;
mod forward;
mod history;
mod step;
mod support;
mod trajectory;

/// Defines a module that runs every backend-independent test on one backend.
macro_rules! on_device {
    ($(#[$attribute:meta])* $device:ident = $backend:expr) => {
        mod $device {
            use crate::{agreement, forward, step, trajectory};

            on_device!(@tests [$(#[$attribute])*] $backend;
                forward_qwen3 = |backend| forward::table(backend, "qwen3"),
                forward_qwen2 = |backend| forward::table(backend, "qwen2"),
                forward_llama = |backend| forward::table(backend, "llama"),
                forward_deep = |backend| forward::table(backend, "qwen3_deep"),
                forward_steering = forward::steering,
                forward_learned_gate = forward::learned_gate,
                step_qwen3 = |backend| step::cases(backend, "qwen3"),
                step_qwen2 = |backend| step::cases(backend, "qwen2"),
                step_llama = |backend| step::cases(backend, "llama"),
                hidden_features_enter_only_the_default_norm = step::hidden_features,
                trajectory_cover = |backend| trajectory::replay(backend, "cover"),
                trajectory_permanent = |backend| trajectory::replay(backend, "permanent"),
                dropout_gives_the_cpus_gradient = agreement::with_the_cpu,
                lora_is_the_cpus = agreement::of_lora,
                sums_are_right_along_any_axis = agreement::of_sums,
                recomputation_changes_nothing = agreement::under_recomputation,
            );
        }
    };
    (@tests $attributes:tt $backend:expr; $($name:ident = $test:expr,)*) => {
        $(on_device!(@test $attributes $backend; $name = $test);)*
    };
    (@test [$($attribute:tt)*] $backend:expr; $name:ident = $test:expr) => {
        #[test]
        $($attribute)*
        fn $name() {
            let test: fn(&nn::Backend) = $test;
            test(&$backend);
        }
    };
}

on_device!(cpu = nn::Backend::cpu());
#[cfg(feature = "cuda")]
on_device!(
    #[ignore = "needs a CUDA GPU, or tests/cuda/run"]
    cuda = cover_models::cuda_backend(cover_protocol::settings::Precision::F32).unwrap()
);

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a CUDA GPU, or tests/cuda/run"]
fn formulas_on_cuda_are_the_cpus() {
    let precision = cover_protocol::settings::Precision::F32;
    expressions::agree_with_the_cpus(&cover_models::cuda_backend(precision).unwrap());
}
