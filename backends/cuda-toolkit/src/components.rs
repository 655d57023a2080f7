//! The libraries and headers in a folder, and their versions.
//!
//! Versions come from file names and headers where those tell them, because cuBLAS is half a
//! gigabyte to load.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use crate::locations::entries;
use crate::{Version, ffi};

/// One copy of NVRTC or cuBLAS.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    pub version: Version,
    /// The library's file, with links resolved.
    pub file: PathBuf,
    /// The files that the library itself loads, by the names under which it asks for them.
    pub(crate) dependencies: BTreeMap<String, PathBuf>,
}

/// The headers of one CUDA runtime.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Headers {
    pub version: Version,
    /// The `include` folder, with links resolved.
    pub folder: PathBuf,
}

impl Library {
    /// Reads the NVRTC at `path`. Its builtins are a second library, named for the exact release.
    pub(crate) fn nvrtc(path: &Path) -> Result<Self, String> {
        let file = path.canonicalize().map_err(|error| error.to_string())?;
        let from_builtins = |major| {
            let prefix = format!("libnvrtc-builtins.so.{major}.");
            let builtins = entries(file.parent()?, &prefix);
            let mut minors: Vec<i32> = (builtins.iter())
                .filter_map(|builtins| name_numbers(builtins).get(1).copied())
                .collect();
            minors.dedup();
            (minors.len() == 1).then(|| Version::new(major, minors[0]))
        };
        let named = match name_numbers(&file)[..] {
            [major, minor, _, ..] => Some(Version::new(major, minor)),
            [major] => from_builtins(major),
            _ => None,
        };
        let version = named.map_or_else(|| ffi::nvrtc_version(&file), Ok)?;
        let builtins = format!("libnvrtc-builtins.so.{version}");
        Ok(Self::with_dependency(path, file, version, builtins))
    }

    /// Reads the cuBLAS at `path`. A wheel names only the major version, and ships the header.
    pub(crate) fn cublas(path: &Path) -> Result<Self, String> {
        let file = path.canonicalize().map_err(|error| error.to_string())?;
        let from_header = |major| {
            let header = fs::read_to_string(file.parent()?.join("../include/cublas_api.h")).ok()?;
            let version = Version::new(
                defined_number(&header, "CUBLAS_VER_MAJOR")?,
                defined_number(&header, "CUBLAS_VER_MINOR")?,
            );
            (version.major == major).then_some(version)
        };
        let named = match name_numbers(&file)[..] {
            [major, minor, ..] => Some(Version::new(major, minor)),
            [major] => from_header(major),
            [] => None,
        };
        let version = named.map_or_else(|| ffi::cublas_version(&file), Ok)?;
        let cublas_lt = format!("libcublasLt.so.{}", version.major);
        Ok(Self::with_dependency(path, file, version, cublas_lt))
    }

    /// A dependency that is not beside the library is left to the loader's own search.
    fn with_dependency(path: &Path, file: PathBuf, version: Version, name: String) -> Self {
        let beside = |library: &Path| library.with_file_name(&name).canonicalize().ok();
        let dependency = beside(&file).or_else(|| beside(path));
        Self {
            version,
            file,
            dependencies: dependency.map(|found| (name, found)).into_iter().collect(),
        }
    }
}

impl Headers {
    /// The CUDA headers in `folder`, if it has any. Only compiling them shows that they are complete.
    pub(crate) fn read(folder: &Path) -> Option<Self> {
        let api = fs::read_to_string(folder.join("cuda_runtime_api.h")).ok()?;
        Some(Self {
            version: Version::from_number(defined_number(&api, "CUDART_VERSION")?),
            folder: folder.canonicalize().ok()?,
        })
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, in {}", self.version, self.file.display())
    }
}

impl fmt::Display for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, in {}", self.version, self.folder.display())
    }
}

/// The numbers after `.so.` in a file's name.
fn name_numbers(file: &Path) -> Vec<i32> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let numbers = name.split_once(".so.").unwrap_or_default().1.split('.');
    numbers.map_while(|number| number.parse().ok()).collect()
}

/// The value of `#define NAME 123` in a header.
fn defined_number(header: &str, name: &str) -> Option<i32> {
    header.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? != "#define" || words.next()? != name {
            return None;
        }
        words.next()?.parse().ok()
    })
}
