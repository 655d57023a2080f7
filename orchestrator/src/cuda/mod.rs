//! Whether this machine's CUDA has every part that the trainer needs, in versions that fit.
//!
//! It asks the libraries itself, so that a build without the `cuda` feature can tell too.

mod libraries;

use std::fmt;
use std::path::{Path, PathBuf};

use sweeps::Fault;

/// The trainer calls functions that older drivers lack.
const OLDEST_DRIVER: Version = Version(12, 8);

/// A release of CUDA: its major and minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Version(i32, i32);

impl Version {
    /// From CUDA's own form, in which 12.8 is 12080.
    fn of_number(number: i32) -> Self {
        Self(number / 1000, number % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A part's name, and what was found of it or else what is wrong with it.
pub type Part = (&'static str, Result<String, Fault>);

/// The driver, NVRTC, cuBLAS and the headers.
pub fn survey() -> [Part; 4] {
    let (driver, nvrtc) = (libraries::driver(), libraries::nvrtc());
    let headers = check_headers(nvrtc.as_ref().ok().copied());
    let [driver, nvrtc, cublas] = compare(driver, nvrtc, libraries::cublas());
    [driver, nvrtc, cublas, ("headers", headers)]
}

type Probe = Result<Version, Fault>;

fn compare(driver: Probe, nvrtc: Probe, cublas: Probe) -> [Part; 3] {
    let known = driver.as_ref().ok().copied();
    let driver = driver.and_then(|own| match own < OLDEST_DRIVER {
        true => Err(Fault::new(format!(
            "the NVIDIA driver is for CUDA {own}, and orch needs {OLDEST_DRIVER} or newer"
        ))
        .hint("update the driver")),
        false => Ok(format!("for CUDA {own}")),
    });
    let fit = |name: &str, probe: Probe, too_new: fn(Version, Version) -> bool| {
        let own = probe?;
        match known.filter(|&driver| too_new(own, driver)) {
            Some(driver) => Err(Fault::new(format!(
                "{name} {own} is too new for the driver, which is for CUDA {driver}"
            ))
            .hint(format!(
                "update the driver, or put the lib64 folder of CUDA {driver} first in LD_LIBRARY_PATH"
            ))),
            None => Ok(own.to_string()),
        }
    };
    [
        ("driver", driver),
        // NVRTC writes the PTX of its own release, which no older driver reads.
        ("NVRTC", fit("NVRTC", nvrtc, |own, driver| own > driver)),
        (
            "cuBLAS",
            fit("cuBLAS", cublas, |own, driver| own.0 > driver.0),
        ),
    ]
}

/// Where CubeCL looks for the toolkit.
fn toolkit() -> Option<PathBuf> {
    let usual = [
        ("/usr/local/cuda", "/usr/local/cuda"),
        ("/opt/cuda", "/opt/cuda"),
        ("/usr/bin/nvcc", "/usr"),
    ];
    let found = usual.into_iter().find(|(sign, _)| Path::new(sign).exists());
    let named = std::env::var_os("CUDA_PATH").map(PathBuf::from);
    named.or(found.map(|(_, folder)| folder.into()))
}

fn check_headers(nvrtc: Option<Version>) -> Result<String, Fault> {
    let fault = |message: String| {
        Fault::new(message)
            .hint("set CUDA_PATH to a complete CUDA toolkit, and put its lib64 in LD_LIBRARY_PATH")
    };
    let toolkit = toolkit().ok_or_else(|| fault("no CUDA toolkit was found".into()))?;
    let folder = toolkit.join("include");
    let header = folder.join("cuda_runtime_api.h");
    let text = std::fs::read_to_string(&header)
        .map_err(|error| fault(format!("cannot read {}: {error}", header.display())))?;
    let number = |line: &str| {
        line.strip_prefix("#define CUDART_VERSION")?
            .trim()
            .parse()
            .ok()
    };
    let own = text.lines().find_map(number).map(Version::of_number);
    let own = own.ok_or_else(|| fault(format!("{} names no version", header.display())))?;
    let found = format!("{own}, in {}", folder.display());
    match nvrtc {
        None => Ok(found + "; not tried, for want of NVRTC"),
        Some(nvrtc) if nvrtc.0 != own.0 => Err(fault(format!(
            "the headers are of CUDA {found}, and NVRTC is {nvrtc}"
        ))),
        Some(_) => match libraries::compile_headers(&folder)? {
            None => Ok(found),
            Some(error) => Err(fault(format!("NVRTC cannot compile the headers: {error}"))),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults(versions: [(i32, i32); 3]) -> Vec<&'static str> {
        let [driver, nvrtc, cublas] = versions.map(|(major, minor)| Ok(Version(major, minor)));
        let parts = compare(driver, nvrtc, cublas).into_iter();
        parts
            .filter_map(|(name, state)| state.is_err().then_some(name))
            .collect()
    }

    #[test]
    fn a_library_may_be_older_than_the_driver_and_cublas_a_little_newer() {
        assert!(faults([(13, 0), (13, 0), (13, 1)]).is_empty());
        assert!(faults([(13, 0), (12, 8), (12, 8)]).is_empty());
        assert_eq!(faults([(13, 0), (13, 1), (13, 0)]), ["NVRTC"]);
        assert_eq!(faults([(12, 9), (12, 9), (13, 0)]), ["cuBLAS"]);
        assert_eq!(faults([(12, 4), (12, 4), (12, 4)]), ["driver"]);
    }

    #[test]
    fn a_missing_driver_is_not_blamed_on_the_libraries() {
        let new = || Ok(Version(13, 2));
        let parts = compare(Err(Fault::new("none")), new(), new());
        assert_eq!(parts.map(|(_, state)| state.is_ok()), [false, true, true]);
    }
}
