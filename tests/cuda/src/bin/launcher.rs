//! Starts a command in an environment where the emulator takes the place of NVIDIA's libraries.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};
use cuda_toolkit::{Toolkit, Version};
use emulated_gpu::settings::{COUNT_ONLY, DRIVER, LIBRARIES, SETTINGS};

/// `libcuda.so.1` is left out: NVRTC 13 opens that name itself, and needs a real driver behind it.
const LIBRARY_NAMES: [&str; 3] = ["libcuda.so", "libcublas.so", "libnvidia-ml.so.1"];

fn main() -> Result<()> {
    let mut arguments = env::args_os().skip(1).peekable();
    let count_only = arguments
        .next_if(|argument| argument == "--count")
        .is_some();
    let program = arguments
        .next()
        .context("usage: tests/cuda/run [--count] COMMAND...")?;

    let emulator = env::current_exe()?.with_file_name("libemulated_gpu.so");
    let libraries = link_libraries(&emulator)?;
    // SAFETY: this process has one thread. The search below must see the emulator's cuBLAS.
    unsafe { env::set_var("LD_LIBRARY_PATH", prepend(&libraries, "LD_LIBRARY_PATH")) };

    let mut command = Command::new(&program);
    command.args(arguments);
    command.env(LIBRARIES, &libraries);
    command.env("LD_PRELOAD", prepend(&emulator, "LD_PRELOAD"));
    if count_only {
        command.env(COUNT_ONLY, "1");
    }
    // Without a toolkit the command still runs, and reports what is missing as it would with a GPU.
    if let Ok(toolkit) = find_toolkit() {
        command.envs(toolkit.environment()?);
        if SETTINGS.driver.is_none() {
            command.env(DRIVER, toolkit.nvrtc.version.to_string());
        }
    }
    Err(command.exec()).with_context(|| format!("cannot run {}", program.display()))
}

/// The toolkit that orch would choose. Unless a driver is asked for, any NVRTC fits.
fn find_toolkit() -> Result<Toolkit, cuda_toolkit::Error> {
    let version =
        |(major, minor): (u32, u32)| Version::new(major.cast_signed(), minor.cast_signed());
    let driver = SETTINGS.driver.unwrap_or((99, 0));
    Toolkit::find(version(driver), Some(version(SETTINGS.compute_capability)))
}

/// Makes a folder beside the emulator that has it under each of NVIDIA's names.
fn link_libraries(emulator: &Path) -> Result<PathBuf> {
    let folder = emulator.with_file_name("libraries");
    fs::create_dir_all(&folder)?;
    for name in LIBRARY_NAMES {
        match symlink("../libemulated_gpu.so", folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
    }
    Ok(folder)
}

/// The value of a variable that lists paths, with `first` in front.
fn prepend(first: &Path, variable: &str) -> OsString {
    let mut list = OsString::from(first);
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        list.push(":");
        list.push(rest);
    }
    list
}
