//! Finds the NVRTC, cuBLAS and CUDA headers on this machine that fit its driver and a GPU.
//!
//! [`Toolkit::find`] searches toolkits, conda, the loader's path and Python's `nvidia-*` wheels.
//! cudarc loads libraries by their bare names, and the loader reads `LD_LIBRARY_PATH` only at
//! startup, so the chosen set is used by starting a process under [`Toolkit::environment`].

mod cache;
mod components;
mod driver;
mod environment;
mod ffi;
mod locations;
mod pip;
mod select;
#[cfg(test)]
mod tests;
mod version;

use std::fmt;

use diagnostic::Diagnostic;

pub use components::{Headers, Library};
pub use driver::{compute_capability, probe_driver};
pub use environment::load_cublas;
pub use select::Toolkit;
pub use version::{MIN_BF16_CAPABILITY, MIN_CUDA, Version};

/// A part of a CUDA installation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Driver,
    Nvrtc,
    Cublas,
    Headers,
    /// The folder of links and compiled kernels.
    Cache,
}

impl Component {
    /// The name that messages use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Driver => "driver",
            Self::Nvrtc => "NVRTC",
            Self::Cublas => "cuBLAS",
            Self::Headers => "headers",
            Self::Cache => "cache",
        }
    }
}

/// Why CUDA cannot be used, and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    /// What is wrong with each component that is missing or was rejected. Never empty.
    pub problems: Vec<(Component, String)>,
    pub hint: String,
}

impl Error {
    fn new(component: Component, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            problems: vec![(component, message.into())],
            hint: hint.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages: Vec<&str> = self
            .problems
            .iter()
            .map(|(_, text)| text.as_str())
            .collect();
        Diagnostic::new(messages.join(";\n"))
            .hint(&self.hint)
            .fmt(f)
    }
}
