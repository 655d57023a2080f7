//! The trainer against the reference vectors, and against itself, on every kind of device.
//!
//! The CUDA tests are ignored unless asked for. `.ci/run` runs them on the emulated GPU, and
//! `benches/gpu-check` on a card.

mod agreement;
#[cfg(feature = "cuda")]
mod bf16;
mod expert;
#[cfg(feature = "cuda")]
mod formulas;
mod forward;
mod step;
mod support;
mod trajectory;

macro_rules! on_device {
    ($(#[$attribute:meta])* $device:ident = $engine:expr) => {
        mod $device {
            use crate::{agreement, forward, step, trajectory};

            on_device!(@tests [$(#[$attribute])*] $engine;
                forward_qwen3 = |engine| forward::table(engine, "qwen3"),
                forward_qwen2 = |engine| forward::table(engine, "qwen2"),
                forward_llama = |engine| forward::table(engine, "llama"),
                forward_deep = |engine| forward::table(engine, "qwen3_deep"),
                forward_steering = forward::steering,
                forward_learned_gate = forward::learned_gate,
                step_qwen3 = |engine| step::cases(engine, "qwen3"),
                step_qwen2 = |engine| step::cases(engine, "qwen2"),
                step_llama = |engine| step::cases(engine, "llama"),
                hidden_features_enter_only_the_default_norm = step::hidden_features,
                trajectory_cover = |engine| trajectory::replay(engine, "cover"),
                trajectory_permanent = |engine| trajectory::replay(engine, "permanent"),
                dropout_gives_the_cpus_gradient = agreement::with_the_cpu,
                lora_is_the_cpus = agreement::of_lora,
                sums_are_right_along_any_axis = agreement::of_sums,
                recomputation_changes_nothing = agreement::under_recomputation,
            );
        }
    };
    (@tests $attributes:tt $engine:expr; $($name:ident = $test:expr,)*) => {
        $(on_device!(@test $attributes $engine; $name = $test);)*
    };
    (@test [$($attribute:tt)*] $engine:expr; $name:ident = $test:expr) => {
        #[test]
        $($attribute)*
        fn $name() {
            let test: fn(&trainer::Engine) = $test;
            test(&$engine);
        }
    };
}

on_device!(cpu = trainer::Engine::cpu());
#[cfg(feature = "cuda")]
on_device!(
    #[ignore = "needs a CUDA card, or tests/cuda/run"]
    cuda = trainer::Engine::cuda(cover_protocol::settings::Precision::F32).unwrap()
);

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a CUDA card, or tests/cuda/run"]
fn formulas_on_cuda_are_the_cpus() {
    let precision = cover_protocol::settings::Precision::F32;
    formulas::agree_with_the_cpus(&trainer::Engine::cuda(precision).unwrap());
}
