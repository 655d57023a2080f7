//! The search for CUDA's libraries, tested with fake ones.
//!
//! A real toolkit on the test machine is found too. The fakes therefore either claim a
//! release newer than any real one, or run under a driver of CUDA 12.0.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use crate::doctor::{compile_library, findings_of};
use crate::project::{Output, Project, assert_has};

/// The `LD_LIBRARY_PATH` that `command` is given.
fn library_path(command: &Command) -> OsString {
    let mut variables = command.get_envs();
    let path = variables.find(|(name, _)| *name == "LD_LIBRARY_PATH");
    path.unwrap().1.unwrap().to_owned()
}

/// A project with a fake CUDA driver, and no other part of CUDA.
struct Machine(Project);

impl Machine {
    fn new(project: Project) -> Self {
        compile_library(&project, "fake_cuda.c", "driver/libcuda.so.1");
        Self(project)
    }

    /// Lays out NVRTC, cuBLAS and the headers of one release, such as "12.4", in three folders.
    fn install(&self, [nvrtc, cublas, headers]: [&str; 3], release: &str) {
        let (major, minor) = release.split_once('.').unwrap();
        for file in [
            format!("{nvrtc}/libnvrtc.so.{major}"),
            format!("{nvrtc}/libnvrtc-builtins.so.{release}"),
            format!("{cublas}/libcublas.so.{release}.0"),
        ] {
            self.0.write(&file, "");
            fs::copy(self.0.path("driver/libcuda.so.1"), self.0.path(&file)).unwrap();
        }
        self.0.write(
            &format!("{headers}/cuda_runtime_api.h"),
            &format!("#define CUDART_VERSION  {major}0{minor}0\n"),
        );
    }

    fn install_toolkit(&self, root: &str, release: &str) {
        let lib = format!("{root}/lib64");
        let include = format!("{root}/include");
        self.install([&lib, &lib, &include], release);
    }

    /// `orch` under a driver for CUDA 40.4, which is on the loader's path with the fake NVML.
    fn command(&self, arguments: &str) -> Command {
        let mut command = self.0.command(arguments);
        command.env("FAKE_DRIVER", "40040");
        self.add_to_library_path(&mut command, "driver");
        command
    }

    fn add_to_library_path(&self, command: &mut Command, folder: &str) {
        let mut path = library_path(command);
        path.push(":");
        path.push(self.0.path(folder));
        command.env("LD_LIBRARY_PATH", path);
    }

    fn run(&self, command: &mut Command, status: i32) -> Output {
        self.0.spawn(command).ends_with(status)
    }

    /// The findings of one check of `orch doctor`. `prepare` sets the command's environment.
    fn doctor(&self, check: &str, prepare: impl FnOnce(&mut Command)) -> String {
        let mut command = self.command("doctor --format json");
        prepare(&mut command);
        findings_of(&self.run(&mut command, 0).stdout.parse().unwrap(), check)
    }
}

#[test]
fn every_usual_place_is_searched() {
    let machine = Machine::new(Project::empty());
    machine.install_toolkit("toolkit", "40.1");
    machine.install(["conda/lib", "conda/lib", "conda/include"], "40.2");
    let site = "venv/lib/python3.12/site-packages";
    let folders = ["cuda_nvrtc/lib", "cublas/lib", "cuda_runtime/include"]
        .map(|folder| format!("{site}/nvidia/{folder}"));
    machine.install(folders.each_ref().map(String::as_str), "40.3");
    machine.0.write("toolkit/bin/nvcc", "");
    let places = [
        ("CUDA_PATH", "toolkit", "40.1"),
        ("CUDA_HOME", "toolkit", "40.1"),
        ("PATH", "toolkit/bin", "40.1"),
        ("CONDA_PREFIX", "conda", "40.2"),
        ("VIRTUAL_ENV", "venv", "40.3"),
    ];
    for (variable, folder, release) in places {
        let found = machine.doctor("NVRTC", |command| {
            command.env(variable, machine.0.path(folder));
        });
        assert_has(&found, &["\"ok\"", release]);
    }
    let found = machine.doctor("headers", |command| {
        machine.add_to_library_path(command, "toolkit/lib64");
    });
    assert_has(&found, &["\"ok\"", "40.1", "toolkit/include"]);
}

#[test]
#[ignore = "needs python3"]
fn the_python_path_is_searched() {
    crate::project::require_program("python3");
    let machine = Machine::new(Project::empty());
    let lib = "site/nvidia/cu40/lib";
    machine.install([lib, lib, "site/nvidia/cu40/include"], "40.4");
    let found = machine.doctor("NVRTC", |command| {
        command.env("PYTHONPATH", machine.0.path("site"));
    });
    assert_has(&found, &["\"ok\"", "40.4"]);
}

#[test]
fn the_pip_line_leaves_the_wheels_of_a_virtualenv_as_they_are() {
    let machine = Machine::new(Project::empty());
    let install_wheels = |site: &str, release| {
        let folders = ["cuda_nvrtc/lib", "cublas/lib", "cuda_runtime/include"]
            .map(|folder| format!("{site}/nvidia/{folder}"));
        machine.install(folders.each_ref().map(String::as_str), release);
    };
    let nvrtc = || {
        machine.doctor("NVRTC", |command| {
            command.env("VIRTUAL_ENV", machine.0.path("venv"));
            command.env("FAKE_DRIVER", "12000");
        })
    };
    let target = ".local/share/orch/cuda/12.0";
    install_wheels("venv/lib/python3.12/site-packages", "12.8");
    assert_has(&nvrtc(), &["\"note\"", &format!("--target ~/{target}`")]);
    install_wheels(&format!("home/{target}"), "12.0");
    assert_has(&nvrtc(), &["\"ok\"", target]);
}

#[test]
fn each_part_of_cuda_that_does_not_fit_is_named() {
    let machine = Machine::new(Project::empty());
    machine.install_toolkit("cuda", "40.4");
    let pip = "pip install 'nvidia-cuda-nvrtc-cu12==12.0.*' 'nvidia-cuda-runtime-cu12==12.0.*' 'nvidia-cublas-cu12==12.0.*'";
    for (variable, value, check, cause) in [
        (
            "FAKE_DRIVER",
            "11080",
            "driver",
            "11.8, and orch needs 12.0",
        ),
        ("FAKE_INIT", "803", "driver", "CUDA error 803"),
        ("FAKE_INIT", "100", "driver", "no visible GPU"),
        ("FAKE_INIT", "34", "driver", "stubs"),
        ("FAKE_DRIVER", "12000", "NVRTC", "40.4 is too new"),
        ("FAKE_DRIVER", "12000", "cuBLAS", "40.4 is too new"),
        ("FAKE_DRIVER", "12000", "cuBLAS", pip),
    ] {
        let found = machine.doctor(check, |command| {
            command.env("CUDA_PATH", "cuda").env(variable, value);
        });
        assert_has(&found, &["\"note\"", cause]);
    }

    machine.install_toolkit("old", "12.0");
    let under_old_driver = |check, variable, value| {
        machine.doctor(check, |command| {
            command.env("CUDA_PATH", "old").env("FAKE_DRIVER", "12000");
            command.env(variable, value);
        })
    };
    assert_has(
        &under_old_driver("NVRTC", "FAKE_INIT", "0"),
        &["\"ok\"", "12.0"],
    );
    assert_has(
        &under_old_driver("headers", "FAKE_LOG", "error: no vector_types.h"),
        &["\"note\"", "no vector_types.h", pip],
    );
}

#[test]
fn the_kernel_cache_of_a_network_home_is_on_a_local_disk() {
    let machine = Machine::new(Project::empty());
    machine.install_toolkit("cuda", "40.4");
    compile_library(&machine.0, "fake_mounts.c", "mounts.so");
    for folder in ["home/.keep", "node-disk/.keep"] {
        machine.0.write(folder, "");
    }
    let cache_where_local_is = |local| {
        machine.doctor("cache", |command| {
            command
                .env("CUDA_PATH", "cuda")
                .env("LD_PRELOAD", "./mounts.so");
            command.env("TMPDIR", machine.0.path("node-disk"));
            command.env("FAKE_LOCAL", local);
        })
    };
    assert_has(
        &cache_where_local_is("/"),
        &["\"ok\"", "home/.cache/orch/kernels/nvrtc-40.4"],
    );
    assert_has(
        &cache_where_local_is("node-disk"),
        &["\"ok\"", "node-disk/orch-cache-"],
    );
    assert_has(
        &cache_where_local_is("nothing is"),
        &["\"note\"", "XDG_CACHE_HOME"],
    );
}

#[test]
fn a_users_program_keeps_its_library_path() {
    let script = r#"note path "$LD_LIBRARY_PATH|$CUDA_PATH|$ORCH_KERNEL_CACHE""#;
    let machine = Machine::new(Project::new(1, script).gpus(1));
    machine.install_toolkit("cuda", "40.4");
    let mut command = machine.command("sweep r.toml");
    assert_has(
        &machine.run(command.env("CUDA_HOME", "cuda"), 0).stderr,
        &["on GPU 0"],
    );
    let given = library_path(&command);
    assert_eq!(machine.0.events("path"), [format!("{}||", given.display())]);
}

/// As soon as a process starts to compute, the fake driver prints the libraries that the process has
/// loaded, and ends it.
#[cfg(feature = "cuda")]
mod training {
    use super::*;

    const SWEEP: &str = "sweep t.toml";

    /// A machine with GPUs of these compute capabilities, and a recipe of two bf16 trainings.
    fn with_gpus(capabilities: &[&str]) -> Machine {
        let machine = Machine::new(Project::empty().gpus(capabilities.len()));
        for (gpu, capability) in capabilities.iter().enumerate() {
            machine
                .0
                .write(&format!("nvml/capability-{gpu}"), capability);
        }
        machine.install_toolkit("cuda", "40.4");
        machine.0.write(
            "t.toml",
            "params = { dataset = 'demo', backbone = 'demo', method = 'llm_fusion', precision = 'bf16' }\n\
             matrix = { seed = [1, 2] }",
        );
        machine
    }

    #[test]
    fn workers_and_commands_load_the_chosen_set_whatever_the_loaders_path_has_first() {
        let machine = with_gpus(&["89"]);
        machine.install_toolkit("too-new", "41.0");
        for name in ["libnvrtc.so", "libcublas.so"] {
            let too_new = machine.0.path("too-new/lib64").join(name);
            fs::copy(machine.0.path("driver/libcuda.so.1"), too_new).unwrap();
        }
        for (arguments, status) in [(SWEEP, 1), ("bench", 42), ("bench --device cuda", 42)] {
            let mut command = machine.command(arguments);
            machine.add_to_library_path(&mut command, "too-new/lib64");
            command.env("CUDA_HOME", machine.0.path("cuda"));
            command
                .env("FAKE_NVRTC", "41000")
                .env("FAKE_CUBLAS", "41000");
            assert_has(
                &machine.run(&mut command, status).stderr,
                &[
                    "cuda/lib64/libnvrtc.so.40\n",
                    "cuda/lib64/libcublas.so.40.4.0\n",
                    "cuda/include\n",
                    "kernels/nvrtc-40.4",
                ],
            );
        }
    }

    #[test]
    fn a_sweep_without_fitting_libraries_is_refused_with_the_pip_line() {
        let machine = with_gpus(&["89"]);
        let mut command = machine.command(SWEEP);
        command.env("CUDA_HOME", "cuda").env("FAKE_DRIVER", "12000");
        assert_has(
            &machine.run(&mut command, 2).stderr,
            &[
                "40.4 is too new",
                "pip install 'nvidia-cuda-nvrtc-cu12==12.0.*'",
            ],
        );
    }

    #[test]
    fn a_gpu_older_than_sm_80_gets_no_bf16_job() {
        let machine = with_gpus(&["75", "89"]);
        let sweep = |flags: &str, status| {
            let mut command = machine.command(&format!("{SWEEP} {flags}"));
            machine.run(command.env("CUDA_HOME", "cuda"), status).stderr
        };
        let reason =
            "GPU 0 cannot be used: bf16 needs a GPU of sm_80 or newer, and this one is sm_75";
        assert_has(&sweep("--devices 0", 2), &[reason]);
        let mixed = sweep("", 1);
        assert_has(&mixed, &[reason, "on GPU 1"]);
        assert!(!mixed.contains("on GPU 0"), "{mixed}");
        assert_has(
            &sweep("--devices 0 --set precision=f32", 1),
            &["on GPU 0", "nvrtc="],
        );
        // The fake driver runs no kernel, so the self-test is a problem and the exit status is 1.
        let mut doctor = machine.command("doctor --format json");
        let output = machine.run(doctor.env("CUDA_HOME", "cuda"), 1);
        let findings = output.stdout.parse().unwrap();
        assert_has(
            &findings_of(&findings, "bf16"),
            &["\"note\"", "GPU 0", "sm_75"],
        );
        assert_has(
            &findings_of(&findings, "self-test"),
            &["\"problem\"", "crashed"],
        );
    }

    /// On a Slurm node too, only the worker sees the GPU.
    #[test]
    fn a_worker_refuses_bf16_on_a_gpu_that_the_coordinator_could_not_judge() {
        let machine = with_gpus(&[""]);
        let mut command = machine.command(SWEEP);
        command.env("CUDA_HOME", "cuda").env("FAKE_SM", "75");
        let stderr = machine.run(&mut command, 1).stderr;
        assert_has(
            &stderr,
            &["bf16 needs a GPU of sm_80 or newer, and this one is sm_75"],
        );
        assert!(!stderr.contains("nvrtc="), "{stderr}");
    }
}
