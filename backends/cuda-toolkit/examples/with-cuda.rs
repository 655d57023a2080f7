//! Runs a command with the CUDA libraries that fit the first visible GPU.
//!
//! `orch` selects its libraries itself. Test binaries do not, so `benches/gpu-check` runs them here.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use cuda_toolkit::Toolkit;

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let Some(program) = arguments.next() else {
        eprintln!("usage: with-cuda COMMAND...");
        return ExitCode::FAILURE;
    };
    let mut command = Command::new(&program);
    match find_toolkit().and_then(|toolkit| toolkit.environment()) {
        Ok(variables) => {
            let error = command.args(arguments).envs(variables).exec();
            eprintln!("cannot run {}: {error}", program.display());
        }
        Err(error) => eprintln!("{error}"),
    }
    ExitCode::FAILURE
}

fn find_toolkit() -> Result<Toolkit, cuda_toolkit::Error> {
    let driver = cuda_toolkit::probe_driver()?;
    Toolkit::find(driver, Some(cuda_toolkit::compute_capability()?))
}
